//! A subscriber on the broker, and the messages that are leased to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use super::dotnet;
use super::message::{self, AmqpMessage};
use super::topology::SubscriberQueue;
use crate::backend::Inbox;
use crate::backend::leased::Leased;
use crate::error::Result;
use crate::event::{AnyEvent, Delivery, EventType, Micros, Payload, Verdict};

pub(super) struct Feed {
    pub(super) inbox: Inbox,
    pub(super) subscription: SubscriberQueue,
    pub(super) problem: Mutex<Option<String>>,
    /// Its prefetch is used up by messages whose retry or error copies cannot be stored.
    pub(super) is_stalled: AtomicBool,
    /// `None` until the marker has been read, or has turned out to be unreadable.
    pub(super) paused: watch::Sender<Option<bool>>,
    /// Asks for the pause marker to be read now.
    pub(super) poll_now: Notify,
    /// How often this process has changed the marker. Held while the inbox is paused or resumed.
    pause_changes: Mutex<u64>,
}

impl Feed {
    pub(super) fn new(inbox: Inbox, subscription: SubscriberQueue) -> Self {
        let (problem, is_stalled, paused, poll_now, pause_changes) = Default::default();
        Self { inbox, subscription, problem, is_stalled, paused, poll_now, pause_changes }
    }

    pub(super) fn problem(&self) -> Option<String> {
        let stalled = || {
            format!(
                "subscriber {:?} is stalled: its retries and errors cannot be stored",
                self.inbox.name()
            )
        };
        self.problem
            .lock()
            .clone()
            .or_else(|| self.is_stalled.load(Ordering::Relaxed).then(stalled))
    }

    /// Follows a change that this process has made to the pause marker.
    pub(super) fn set_paused(&self, paused: bool) {
        let mut changes = self.pause_changes.lock();
        *changes += 1;
        self.inbox.executor().set_paused(paused);
        self.paused.send_replace(Some(paused));
    }

    pub(super) fn pause_changes(&self) -> u64 {
        *self.pause_changes.lock()
    }

    /// Follows the marker, unless this process has changed it since the poll began.
    pub(super) fn polled(&self, paused: bool, changes_before: u64) {
        let changes = self.pause_changes.lock();
        if *changes == changes_before {
            self.inbox.executor().set_paused(paused);
            self.paused.send_if_modified(|known| known.replace(paused) != Some(paused));
        }
    }
}

/// A message in an inbox.
pub(super) struct LeasedMessage {
    pub(super) tag: u64,
    pub(super) amqp: AmqpMessage,
    has_started: AtomicBool,
    results: mpsc::UnboundedSender<PendingAck>,
}

/// A delivery tag and its verdict, with the message if a copy must be made of it.
pub(super) type PendingAck = (u64, Verdict, Option<Box<AmqpMessage>>);

impl LeasedMessage {
    pub(super) fn new(
        tag: u64,
        amqp: AmqpMessage,
        results: mpsc::UnboundedSender<PendingAck>,
    ) -> Arc<Self> {
        Arc::new(Self { tag, amqp, has_started: AtomicBool::new(false), results })
    }

    pub(super) fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
    }

    pub(super) fn into_leased(self: Arc<Self>) -> Leased {
        let (envelope, attempts) = (self.amqp.envelope(Micros::now), self.amqp.failed_attempts());
        (Delivery { envelope, payload: self }, attempts)
    }
}

impl Payload for LeasedMessage {
    fn into_event(self: Arc<Self>, event_type: &EventType) -> Result<AnyEvent> {
        self.has_started.store(true, Ordering::Relaxed);
        let (json, decode) = (message::payload_of(&self.amqp.body), event_type.decode);
        // The JSON is first tried as it is, since a type may expect the wrapping.
        let event = decode(json).or_else(|error| decode(&dotnet::unwrapped(json).ok_or(error)?));
        event?.into_event(event_type)
    }

    fn settle(&self, verdict: Verdict) {
        let needs_copy = matches!(verdict, Verdict::Retry { .. } | Verdict::Dead { .. });
        let amqp = needs_copy.then(|| Box::new(self.amqp.clone()));
        // If the channel is gone, the broker delivers the message again.
        let _ = self.results.send((self.tag, verdict, amqp));
    }
}
