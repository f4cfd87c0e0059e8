//! What a handler is told about its delivery.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use tokio_util::sync::CancellationToken;

use super::delivery::Deliveries;
use super::event::Micros;
use super::{Bus, EventId};
use crate::queue::Queue;
use crate::queue::line::{Line, Turn};

/// The delivery that a handler is running, and its way to more work.
#[derive(Clone)]
pub struct Context {
    desk: Arc<Desk>,
    turn: u64,
    attempt: u32,
    event_id: EventId,
    published_at: Micros,
    /// Made on demand: a token costs more than all the rest of a delivery.
    token: OnceLock<CancellationToken>,
}

/// One for each worker, so that workers do not share a reference count.
pub(crate) struct Desk {
    pub(crate) queue: Queue,
    pub(crate) bus: Bus,
    /// `None` for a handler that a test runs inline.
    pub(crate) seat: Option<(Arc<Line<Deliveries>>, usize)>,
}

impl Context {
    #[inline]
    pub(crate) fn new(
        desk: Arc<Desk>,
        turn: &Turn,
        event_id: EventId,
        published_at: Micros,
    ) -> Self {
        Self {
            desk,
            turn: turn.id,
            attempt: turn.attempt,
            event_id,
            published_at,
            token: OnceLock::new(),
        }
    }

    /// Cancelled when this attempt should stop: at a timeout, at shutdown, or on request.
    ///
    /// A handler that returns after that does not count as done, whatever it returns.
    pub fn token(&self) -> &CancellationToken {
        self.token.get_or_init(|| match &self.desk.seat {
            Some((line, seat)) => line.token_for(*seat, self.turn),
            None => CancellationToken::new(),
        })
    }

    /// The host's default queue.
    pub fn queue(&self) -> Queue {
        self.desk.queue.clone()
    }

    /// The host's bus.
    pub fn bus(&self) -> Bus {
        self.desk.bus.clone()
    }

    /// The same for every attempt and replay, so it can serve to recognise a repeat.
    pub fn event_id(&self) -> EventId {
        self.event_id
    }

    /// When the event was first published; for a schedule, the time of its tick.
    pub fn published_at(&self) -> SystemTime {
        self.published_at.into()
    }

    /// Counted from 1. A replay starts at 1 again.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("event_id", &self.event_id)
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
