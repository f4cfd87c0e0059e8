//! One event on its way to one subscriber, and how that ends.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::{Envelope, Event, EventType, encode};
use crate::error::Error;

pub(crate) type AnyEvent = Arc<dyn Any + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Delivery {
    pub(crate) envelope: Envelope,
    pub(crate) payload: Arc<dyn Payload>,
}

/// In memory, the published value itself. From a store or broker, its JSON with the lease on it.
pub(crate) trait Payload: Send + Sync {
    /// For a handler. A leased payload is asked at most once.
    fn into_event(self: Arc<Self>, event_type: &EventType) -> Result<AnyEvent, Error>;

    /// For a failure record. `None` if it is leased, since its backend has the JSON.
    fn to_json(&self) -> Result<Option<String>, Error> {
        Ok(None)
    }

    /// Ends the lease. Called once, and never under an executor's lock.
    fn settle(&self, _: Verdict) {}
}

impl<E: Event> Payload for E {
    fn into_event(self: Arc<Self>, _: &EventType) -> Result<AnyEvent, Error> {
        Ok(self)
    }

    fn to_json(&self) -> Result<Option<String>, Error> {
        encode(self).map(Some)
    }
}

/// What a backend is to do with a delivery that has left its executor.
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
    /// Not finished, through no fault of its own: it is due again at once, with its attempts
    /// unchanged.
    Return,
}
