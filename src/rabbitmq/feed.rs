//! A subscriber on the broker, and the messages that are lent to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use super::dotnet;
use super::topology::Subscription;
use super::wire::{self, Letter};
use crate::bus::{AnyEvent, Delivery, EventType, Micros, Parcel, Payload, SubscriberLine, Verdict};
use crate::error::Error;
use crate::queue::line::{Control, Controls, Entry, Placement, Priority};

pub(super) struct Feed {
    pub(super) line: SubscriberLine,
    pub(super) subscription: Subscription,
    pub(super) problem: Mutex<Option<String>>,
    /// Its prefetch is used up by messages whose copies nothing takes.
    pub(super) is_stalled: AtomicBool,
    /// `None` until the marker has been read, or has turned out to be unreadable.
    pub(super) paused: watch::Sender<Option<bool>>,
    /// Asks for the pause marker to be read now.
    pub(super) poll_now: Notify,
    /// How often this process has changed the marker. Held while the line is paused or resumed.
    pause_changes: Mutex<u64>,
}

impl Feed {
    pub(super) fn new(line: SubscriberLine, subscription: Subscription) -> Self {
        let (problem, is_stalled, paused, poll_now, pause_changes) = Default::default();
        Self { line, subscription, problem, is_stalled, paused, poll_now, pause_changes }
    }

    pub(super) fn problem(&self) -> Option<String> {
        let stalled = || {
            format!(
                "subscriber {:?} is stalled: its retries and errors cannot be stored",
                self.line.name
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
        self.line.set_paused(paused);
        self.paused.send_replace(Some(paused));
    }

    pub(super) fn pause_changes(&self) -> u64 {
        *self.pause_changes.lock()
    }

    /// Follows the marker, unless this process has changed it since the poll began.
    pub(super) fn polled(&self, paused: bool, changes_before: u64) {
        let changes = self.pause_changes.lock();
        if *changes == changes_before {
            self.line.set_paused(paused);
            self.paused.send_if_modified(|known| known.replace(paused) != Some(paused));
        }
    }
}

/// A message in a line.
pub(super) struct Lent {
    pub(super) tag: u64,
    pub(super) letter: Letter,
    has_started: AtomicBool,
    results: mpsc::UnboundedSender<Settled>,
}

/// The letter comes along if a copy must be made of it.
pub(super) type Settled = (u64, Verdict, Option<Box<Letter>>);

impl Lent {
    pub(super) fn new(
        tag: u64,
        letter: Letter,
        results: mpsc::UnboundedSender<Settled>,
    ) -> Arc<Self> {
        Arc::new(Self { tag, letter, has_started: AtomicBool::new(false), results })
    }

    pub(super) fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
    }

    pub(super) fn into_entry(self: Arc<Self>, priority: Priority) -> Entry<Delivery> {
        let (id, attempts) = (self.letter.id, self.letter.failed_attempts());
        let published_at = self.letter.published_at().unwrap_or_else(Micros::now);
        let placed = || Controls::placed(Placement { priority, ..Placement::default() });
        let controls = (priority != Priority::Normal).then(placed);
        let mut entry = Entry::new(
            Delivery { id, published_at, payload: Payload::Remote(self) },
            controls,
            None,
        );
        entry.attempts = attempts;
        entry
    }
}

impl Parcel for Lent {
    fn decode(&self, event: &EventType) -> Result<AnyEvent, Error> {
        self.has_started.store(true, Ordering::Relaxed);
        let json = wire::payload_of(&self.letter.body);
        // As it is first, since a type may expect the wrapping.
        (event.decode)(json).or_else(|error| (event.decode)(&dotnet::unwrapped(json).ok_or(error)?))
    }

    fn settle(&self, verdict: Verdict) {
        let needs_copy = matches!(verdict, Verdict::Retry { .. } | Verdict::Dead { .. });
        let letter = needs_copy.then(|| Box::new(self.letter.clone()));
        // If the channel is gone, the broker delivers the message again.
        let _ = self.results.send((self.tag, verdict, letter));
    }
}
