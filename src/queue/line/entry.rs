//! An item in a line, and the controls that may come with it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::pace::Stamp;
use crate::config::{LONGEST, Retry};
use crate::queue::handle::Watch;
use crate::work::{Failure, Origin, wall_time};

/// Which waiting work starts first.
///
/// A lower priority gets a turn after it has been passed over 16 times, so it never starves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Priority {
    /// Ahead of normal work.
    High,
    /// The default.
    #[default]
    Normal,
    /// Behind normal work.
    Low,
}

/// The limit that waiting work counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pool {
    Capacity,
    Deferred,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Due {
    After(Duration),
    At(SystemTime),
}

impl Due {
    pub(crate) fn remaining(self) -> Duration {
        let remaining = match self {
            Self::After(delay) => delay,
            Self::At(time) => time.duration_since(wall_time()).unwrap_or_default(),
        };
        remaining.min(LONGEST)
    }
}

/// When an item gets its turn.
#[derive(Clone, Debug, Default)]
pub(crate) struct Placement {
    pub(crate) due: Option<Due>,
    pub(crate) key: Option<Arc<str>>,
    pub(crate) unique: Option<Arc<str>>,
    pub(crate) priority: Priority,
    /// For a broker. A line ignores it.
    #[cfg(feature = "rabbitmq")]
    pub(crate) topic: Option<Arc<str>>,
}

impl Placement {
    pub(crate) fn is_plain(&self) -> bool {
        self.due.is_none()
            && self.key.is_none()
            && self.unique.is_none()
            && self.priority == Priority::Normal
    }

    pub(crate) fn pool(&self) -> Pool {
        if self.due.is_some() { Pool::Deferred } else { Pool::Capacity }
    }
}

/// The methods that jobs and publications share. The type supplies `placement_mut`.
macro_rules! placement_methods {
    () => {
        /// Runs no sooner than `delay` after it is accepted.
        ///
        /// Delayed work counts against `max_deferred`, not `capacity`. In memory, shutdown does
        /// not wait for it.
        #[must_use = "this returns the changed value"]
        pub fn delay(mut self, delay: std::time::Duration) -> Self {
            self.placement_mut().due = Some($crate::queue::line::Due::After(delay));
            self
        }

        /// Runs no sooner than `time`: a [`delay`](Self::delay) that ends then.
        #[must_use = "this returns the changed value"]
        pub fn at(mut self, time: impl Into<std::time::SystemTime>) -> Self {
            self.placement_mut().due = Some($crate::queue::line::Due::At(time.into()));
            self
        }

        /// Runs one at a time, and in order, with other work of the same key, across retries.
        ///
        /// Delayed work takes its place in the key's order when it falls due.
        #[must_use = "this returns the changed value"]
        pub fn key(mut self, key: impl AsRef<str>) -> Self {
            self.placement_mut().key = Some(key.as_ref().into());
            self
        }

        /// Is refused as a duplicate while work with the same unique key waits for its first
        /// attempt.
        #[must_use = "this returns the changed value"]
        pub fn unique(mut self, key: impl AsRef<str>) -> Self {
            self.placement_mut().unique = Some(key.as_ref().into());
            self
        }

        /// Starts ahead of, or behind, other waiting work.
        #[must_use = "this returns the changed value"]
        pub fn priority(mut self, priority: $crate::Priority) -> Self {
            self.placement_mut().priority = priority;
            self
        }
    };
}
pub(crate) use placement_methods;

/// Boxed, so that plain work pays one empty pointer for all of it.
#[derive(Default)]
pub(crate) struct Controls {
    pub(crate) placement: Placement,
    pub(crate) name: Option<Arc<str>>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) retry: Option<Retry>,
    pub(crate) repeatable: bool,
    /// Runs on a thread of its own, which nothing can abort.
    pub(crate) blocking: bool,
    pub(crate) watch: Option<Watch>,
    /// Present while a retry is pending. The item then holds its key.
    pub(crate) last_failure: Option<Failure>,
    /// When deferred work falls due.
    pub(super) due: Option<Instant>,
}

impl Controls {
    pub(crate) fn placed(placement: Placement) -> Box<Self> {
        Box::new(Self { placement, ..Self::default() })
    }
}

pub(crate) struct Entry<T> {
    pub(crate) item: T,
    pub(crate) controls: Option<Box<Controls>>,
    pub(crate) origin: Option<Arc<Origin>>,
    /// Attempts that have started.
    pub(crate) attempts: u32,
    /// The ticket that it holds. Work from a store or broker holds none.
    pub(super) pool: Option<Pool>,
    pub(super) ready_at: Option<Stamp>,
}

impl<T> Entry<T> {
    #[inline]
    pub(crate) fn new(
        item: T,
        controls: Option<Box<Controls>>,
        origin: Option<Arc<Origin>>,
    ) -> Self {
        Self { item, controls, origin, attempts: 0, pool: None, ready_at: None }
    }

    /// Whether it only joins the back of the line, and so can travel through the channel.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.controls.as_ref().is_none_or(|c| c.placement.is_plain() && c.watch.is_none())
    }

    #[inline]
    pub(crate) fn key(&self) -> Option<&Arc<str>> {
        self.controls.as_ref()?.placement.key.as_ref()
    }

    #[inline]
    pub(super) fn unique(&self) -> Option<&Arc<str>> {
        self.controls.as_ref()?.placement.unique.as_ref()
    }

    /// When its delay ends, if that is still to come.
    pub(crate) fn due_at(&self) -> Option<SystemTime> {
        let controls = self.controls.as_ref().filter(|_| self.attempts == 0)?;
        let left = match controls.due {
            Some(due) => due - Instant::now(),
            None => controls.placement.due?.remaining(),
        };
        (!left.is_zero()).then(|| wall_time() + left)
    }

    pub(super) fn priority(&self) -> Priority {
        self.controls.as_ref().map_or(Priority::Normal, |controls| controls.placement.priority)
    }

    pub(super) fn watch(&self) -> Option<&Watch> {
        self.controls.as_ref()?.watch.as_ref()
    }

    pub(super) fn last_failure(&self) -> Option<&Failure> {
        self.controls.as_ref()?.last_failure.as_ref()
    }
}
