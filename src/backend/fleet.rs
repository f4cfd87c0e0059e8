//! What all the processes of a backend share: subscribers, and the ticks of schedules.

use std::time::SystemTime;

use async_trait::async_trait;
use serde::Serialize;

use crate::error::Result;
use crate::event::{Message, Micros};

#[async_trait]
pub(crate) trait Fleet: Sync {
    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        Ok(Vec::new())
    }

    /// Gives the number of deliveries that the command ended, or `None` if it does not apply here.
    async fn command(&self, _subscriber: &str, _: Command) -> Result<Option<u64>> {
        Ok(None)
    }

    /// `tick` is addressed to the schedule. `own` is what this process knows of it, which stands
    /// unless the backend shares ticks among processes.
    async fn read_tick(&self, _tick: &Message, own: TickState) -> Result<TickState> {
        Ok(own)
    }

    /// Sets the rule and the next tick, and fires `tick`, if the next tick is still that of `from`.
    async fn change_tick(
        &self,
        _tick: Message,
        _from: &TickState,
        _to: &TickState,
        _: Fire,
    ) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    SetPaused(bool),
    /// What waits becomes dead letters.
    Retire,
    /// The running work with this id, in another process.
    Cancel(u64),
}

pub(crate) struct TickState {
    pub(crate) now: Micros,
    pub(crate) rule: Option<String>,
    pub(crate) next: Option<Micros>,
    /// The end of the last pause, or now if it lasts.
    pub(crate) paused_until: Option<Micros>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fire {
    No,
    /// Unless an earlier run has not ended.
    IfIdle,
    Always,
}

/// One subscriber as the store or broker sees it, across all processes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Backlog {
    /// The subscriber's name.
    pub subscriber: String,
    /// The name of its event.
    pub event: String,
    /// Deliveries that are due, and wait for a process or for their key.
    pub waiting: u64,
    /// Deliveries whose delay, or wait for a retry, has not ended.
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
