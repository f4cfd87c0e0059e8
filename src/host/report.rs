//! What a host tells about itself.

use std::fmt;

use serde::Serialize;

use crate::engine::Stats;
use crate::error::Error;
use crate::event::FailureRecord;
use crate::work::Counts;

/// What became of all the work that a host accepted, over its whole life.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// The jobs of all queues.
    pub jobs: Counts,
    /// The deliveries that this process took on.
    pub deliveries: Counts,
    /// The deliveries in memory that shutdown left undone. Each has been logged too.
    ///
    /// Where their copies of the payloads would pass 8 MiB, the deliveries of one event share a
    /// record: see [`FailureRecord::other_subscribers`].
    pub undone: Vec<FailureRecord>,
    /// The services that had not returned in time.
    pub aborted_services: Vec<String>,
    /// The first failure of a service. [`Builder::run`](crate::Builder::run) returns it as its
    /// error, with the report [inside](Error::shutdown_report).
    pub service_error: Option<Error>,
}

impl fmt::Display for ShutdownReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "jobs: {}; deliveries: {}", self.jobs, self.deliveries)
    }
}

/// Every queue and subscriber in this process, sorted by name.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HostStats {
    /// The queues. The default one is named `"default"`.
    pub queues: Vec<Stats>,
    /// The subscribers and schedules.
    pub subscribers: Vec<Stats>,
    /// Events that were published with no subscriber.
    pub unheard_events: u64,
    /// Dead letters that newer ones pushed out of memory.
    pub evicted_dead_letters: u64,
}

impl HostStats {
    /// The queue or subscriber with this name.
    pub fn get(&self, name: &str) -> Option<&Stats> {
        self.queues.iter().chain(&self.subscribers).find(|stats| stats.name == name)
    }
}
