//! When an item starts, among the others that wait.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::wall_time;
use crate::config::LONGEST;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) due: Option<Due>,
    pub(crate) key: Option<Arc<str>>,
    pub(crate) unique: Option<Arc<str>>,
    pub(crate) priority: Priority,
}

impl Placement {
    pub(crate) fn is_plain(&self) -> bool {
        self.due.is_none()
            && self.key.is_none()
            && self.unique.is_none()
            && self.priority == Priority::Normal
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
            self.placement_mut().due = Some($crate::work::Due::After(delay));
            self
        }

        /// Runs no sooner than `time`: a [`delay`](Self::delay) that ends then.
        #[must_use = "this returns the changed value"]
        pub fn at(mut self, time: impl Into<std::time::SystemTime>) -> Self {
            self.placement_mut().due = Some($crate::work::Due::At(time.into()));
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
