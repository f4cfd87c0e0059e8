//! An item in an executor, and the controls that may come with it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Completion;
use super::sampler::Stamp;
use crate::config::Retry;
use crate::work::{Failure, Origin, Placement, Priority, wall_time};

/// The limit that waiting work counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Capacity,
    Deferred,
}

impl Limit {
    pub(crate) fn of(placement: &Placement) -> Self {
        if placement.due.is_some() { Self::Deferred } else { Self::Capacity }
    }
}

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
    pub(crate) completion: Option<Completion>,
    /// Present while a retry is pending. The item then holds its key.
    pub(crate) last_failure: Option<Failure>,
    /// When deferred work falls due.
    pub(super) due: Option<Instant>,
}

impl Controls {
    #[inline]
    pub(crate) fn placed(placement: &Placement) -> Option<Box<Self>> {
        (!placement.is_plain())
            .then(|| Box::new(Self { placement: placement.clone(), ..Self::default() }))
    }
}

pub(crate) struct Entry<T> {
    pub(crate) item: T,
    pub(crate) controls: Option<Box<Controls>>,
    pub(crate) origin: Option<Arc<Origin>>,
    /// Attempts that have started.
    pub(crate) attempts: u32,
    /// The limit whose permit it holds. Leased work holds none: its backend bounds it.
    pub(super) limit: Option<Limit>,
    pub(super) ready_at: Option<Stamp>,
}

impl<T> Entry<T> {
    #[inline]
    pub(crate) fn new(
        item: T,
        controls: Option<Box<Controls>>,
        origin: Option<Arc<Origin>>,
    ) -> Self {
        Self { item, controls, origin, attempts: 0, limit: None, ready_at: None }
    }

    /// Whether it only joins the back of the backlog, and so can travel through the channel.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.controls.as_ref().is_none_or(|c| c.placement.is_plain() && c.completion.is_none())
    }

    #[inline]
    pub(super) fn key(&self) -> Option<&Arc<str>> {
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

    pub(super) fn completion(&self) -> Option<&Completion> {
        self.controls.as_ref()?.completion.as_ref()
    }

    pub(super) fn last_failure(&self) -> Option<&Failure> {
        self.controls.as_ref()?.last_failure.as_ref()
    }
}
