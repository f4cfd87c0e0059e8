//! What the bus asks of a store or broker.
#![cfg_attr(
    not(any(feature = "sqlite", feature = "postgres")),
    allow(dead_code, reason = "much of this is for the SQL stores alone")
)]

use std::any::Any;
use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use serde::Serialize;

use super::{AnyEvent, ErrorGroup, EventId, EventType, FailureRecord, Filter, Micros, Replayed};
use crate::error::Error;
use crate::health::Health;
use crate::queue::line::Placement;

/// An event on its way out of the process.
pub(crate) struct Message {
    pub(crate) id: EventId,
    pub(crate) event: Cow<'static, str>,
    /// `None` for all of the event's subscribers.
    pub(crate) subscriber: Option<String>,
    pub(crate) published_at: Micros,
    pub(crate) payload: String,
    pub(crate) placement: Placement,
    pub(crate) keep_unheard: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Accepted,
    Unheard,
    Duplicate,
}

/// A delivery that a store or broker has lent to this process.
pub(crate) trait Parcel: Send + Sync {
    /// Called at most once.
    fn decode(&self, event: &EventType) -> Result<AnyEvent, Error>;

    /// Called once, and never under a line's lock.
    fn settle(&self, verdict: Verdict);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Done,
    Retry {
        attempts: u32,
        delay: Duration,
    },
    Dead {
        attempts: u32,
        error: String,
    },
    /// Not finished, through no fault of its own: it is due again at once, with its attempts unchanged.
    Return,
}

/// A place outside the process where deliveries wait.
#[async_trait]
pub(crate) trait Store: Any + Send + Sync {
    /// Begins to feed the subscribers' lines.
    fn start(&self);
    /// Takes no more deliveries, and gives back those that have not started.
    fn stop_claiming(&self);
    /// Records the last results, and gives back what is unfinished.
    async fn close(&self) -> Result<(), Error>;
    /// Ends its tasks at once.
    fn abandon(&self);
    /// Adds its problems and warnings.
    fn report(&self, health: &mut Health);
    /// Whether this process runs that subscriber's deliveries.
    #[cfg(feature = "testing")]
    fn consumes(&self, subscriber: &str, event: &str) -> bool;

    /// Returns once the messages would survive a power cut, with the fate of each.
    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<Fate>, Error>;
    /// Publishes a failure record, and takes it off the dead letters.
    async fn resend(&self, message: Message) -> Result<Fate, Error>;

    /// Newest first.
    async fn dead_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error>;
    async fn dead_letter_groups(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<ErrorGroup>, Error>;
    /// How many lie beyond the reach of the two calls above.
    async fn unlisted_dead_letters(&self) -> Result<u64, Error> {
        Ok(0)
    }
    /// By subscriber, as far as that is known without reading any.
    async fn dead_letter_counts(&self) -> Result<Vec<(Option<String>, u64)>, Error>;
    async fn replay(&self, filter: &Filter) -> Result<Replayed, Error>;
    async fn discard(&self, filter: &Filter) -> Result<u64, Error>;

    async fn backlogs(&self) -> Result<Vec<Backlog>, Error>;
    /// Tells whether it has such a subscriber.
    async fn set_paused(&self, subscriber: &str, paused: bool) -> Result<bool, Error>;
    /// Gives the number of deliveries that became dead letters, if it has such a subscriber.
    async fn retire(&self, subscriber: &str) -> Result<Option<u64>, Error>;

    /// Cancels a delivery that runs in another process, and tells whether it still ran. `None` if
    /// that process cannot be reached this way.
    async fn cancel_elsewhere(&self, _subscriber: &str, _id: u64) -> Result<Option<bool>, Error> {
        Ok(None)
    }

    fn calendar(&self) -> Option<&dyn Calendar> {
        None
    }
}

/// Keeps the next tick of schedules for a whole fleet. `tick` is addressed to the schedule.
#[async_trait]
pub(crate) trait Calendar: Send + Sync {
    async fn read_tick(&self, tick: &Message) -> Result<TickState, Error>;
    async fn change_tick(&self, tick: &Message, change: &TickChange<'_>) -> Result<(), Error>;
}

pub(crate) struct TickState {
    /// On the store's clock.
    pub(crate) now: Micros,
    pub(crate) rule: Option<String>,
    pub(crate) next: Option<Micros>,
    /// The end of the last pause, or now if it lasts.
    pub(crate) paused_until: Option<Micros>,
}

/// Made only if the next tick is still `from`.
pub(crate) struct TickChange<'a> {
    pub(crate) rule: &'a str,
    pub(crate) from: Option<Micros>,
    pub(crate) to: Micros,
    pub(crate) fires: bool,
    pub(crate) overlaps: bool,
}

/// One subscriber as the store or broker sees it, across all processes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Backlog {
    /// The subscriber's name.
    pub subscriber: String,
    /// The name of its event.
    pub event: String,
    /// Deliveries that wait for a process, or for their key.
    pub waiting: u64,
    /// Deliveries that are delayed or await a retry.
    pub deferred: u64,
    /// Deliveries that a process runs or has fetched ahead. A broker does not tell.
    pub claimed: u64,
    /// How many living processes run it. With none, its deliveries pile up.
    pub processes: u64,
    /// Whether it is paused.
    pub paused: bool,
    /// Whether it is retired. It is then listed only while deliveries remain.
    pub retired: bool,
    /// Its rule, if it is a schedule.
    pub schedule: Option<String>,
    /// Its next tick, if it is a schedule.
    pub next_tick: Option<SystemTime>,
}
