//! What a handler is told about its delivery.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use tokio_util::sync::CancellationToken;

use super::Bus;
use crate::backend::Inbox;
use crate::engine::AttemptInfo;
use crate::event::{Envelope, EventId};
use crate::queue::Queue;

/// The delivery that a handler is running, and its way to more work.
#[derive(Clone)]
pub struct Context {
    inner: Arc<ContextInner>,
    attempt_id: u64,
    attempt: u32,
    pub(super) envelope: Envelope,
    /// Made on demand: a token costs more than all the rest of a delivery.
    token: OnceLock<CancellationToken>,
}

/// One for each worker, so that workers do not share a reference count.
pub(crate) struct ContextInner {
    pub(crate) queue: Queue,
    pub(crate) bus: Bus,
    /// `None` for a handler that a test runs inline.
    pub(crate) slot: Option<(Inbox, usize)>,
}

impl Context {
    #[inline]
    pub(crate) fn new(inner: Arc<ContextInner>, envelope: Envelope, info: &AttemptInfo) -> Self {
        Self { inner, attempt_id: info.id, attempt: info.attempt, envelope, token: OnceLock::new() }
    }

    /// Cancelled when this attempt should stop: at a timeout, at shutdown, or on request.
    ///
    /// A handler that returns after that does not count as done, whatever it returns.
    pub fn token(&self) -> &CancellationToken {
        self.token.get_or_init(|| match &self.inner.slot {
            Some((inbox, slot)) => inbox.token_for(*slot, self.attempt_id),
            None => CancellationToken::new(),
        })
    }

    /// The host's default queue.
    pub fn queue(&self) -> Queue {
        self.inner.queue.clone()
    }

    /// The host's bus.
    pub fn bus(&self) -> Bus {
        self.inner.bus.clone()
    }

    /// The same for every attempt and replay, so it can serve to recognise a repeat.
    pub fn event_id(&self) -> EventId {
        self.envelope.id
    }

    /// When the event was first published; for a schedule, the time of its tick.
    pub fn published_at(&self) -> SystemTime {
        self.envelope.published_at.into()
    }

    /// Counted from 1. A replay starts at 1 again.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("event_id", &self.envelope.id)
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
