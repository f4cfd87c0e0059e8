//! What an executor tells about itself.

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use super::{Entry, Executor, Source};
use crate::work::Counts;

/// One queue or subscriber in this process, at one instant.
///
/// `counts.accepted` equals the other counts plus `waiting`, `deferred` and `running`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The name of the queue or subscriber.
    pub name: String,
    /// How much work may wait.
    pub capacity: usize,
    /// How much work may run at once.
    pub concurrency: usize,
    /// Whether it is paused.
    pub paused: bool,
    /// The depth: work that is due, and waits for a worker or for its key.
    pub waiting: usize,
    /// Work whose delay, or wait for a retry, has not ended.
    pub deferred: usize,
    /// Work that runs.
    pub running: usize,
    /// Outcomes since the host started.
    pub counts: Counts,
    /// Failed attempts that were given a retry.
    pub retries: u64,
    /// From being accepted, or falling due, to starting.
    pub waiting_time: Timing,
    /// From starting to ending, for each attempt.
    pub running_time: Timing,
}

/// Durations measured since the host started.
///
/// Every item is timed, up to about 100,000 a second. Above that, one in 64 is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// How many items were timed.
    pub samples: u64,
    /// The sum of their durations.
    pub total: Duration,
    /// The longest of them.
    pub max: Duration,
}

impl Timing {
    /// The average, or zero with no samples.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.samples.max(1) as f64)
    }

    pub(super) fn record(&mut self, duration: Duration) {
        self.samples += 1;
        self.total = self.total.saturating_add(duration);
        self.max = self.max.max(duration);
    }
}

/// A job or delivery that runs in this process.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunningWork {
    /// Tells it apart within its queue or subscriber, in whichever process, for cancelling.
    pub id: u64,
    /// The job's name or place, or the delivery's event and id.
    pub name: String,
    /// Counted from 1.
    pub attempt: u32,
    /// How long this attempt has run. On a very busy queue or subscriber it can be up to 50 ms
    /// short.
    pub running_for: Duration,
}

impl<S: Source> Executor<S> {
    pub(super) fn read_stats(&self) -> Stats {
        let name = self.name.to_string();
        let mut state = self.state.lock();
        state.receive_all();
        Stats {
            name,
            capacity: self.policy.capacity,
            concurrency: self.policy.concurrency,
            paused: state.paused,
            waiting: state.backlog.waiting(),
            deferred: state.backlog.deferred(),
            running: state.running,
            counts: state.counts,
            retries: state.retries,
            waiting_time: state.waiting_time,
            running_time: state.running_time,
        }
    }

    /// The items that run, or else those that wait, which have no id and have run for no time.
    pub(crate) fn list_work(&self, is_running: bool) -> Vec<RunningWork> {
        let describe = |entry: &Entry<S::Item>, id, since: Option<Instant>| RunningWork {
            id,
            name: S::describe(entry),
            attempt: entry.attempts,
            running_for: since.map(|since| since.elapsed()).unwrap_or_default(),
        };
        let mut state = self.state.lock();
        if !is_running {
            state.receive_all();
            return state.backlog.entries().map(|entry| describe(entry, 0, None)).collect();
        }
        let host = self.runtime.host;
        let slots = state.slots.iter();
        slots
            .filter_map(|it| Some(describe(it.entry.as_ref()?, host.work_id(it.id), it.since)))
            .collect()
    }
}
