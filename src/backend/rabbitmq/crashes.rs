//! Counting the crashes that a message has been through.
//!
//! The broker tells only that a message has been delivered before, which a pause or a shutdown also
//! causes. So before such a message runs, its consumer leaves a mark for it on the broker, and
//! takes that away when the message is settled. The marks that other consumers have left are
//! crashes.
//!
//! A message with a mark is a suspect. A process runs one suspect at a time, and marks it only
//! then, so a message that merely waited beside the culprit gets no second mark.
//!
//! Marks that cannot be read or written count as none: messages then run as they would without
//! them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::document::Document;
use super::message::{self, AmqpMessage};
use super::queues::Rejection;
use super::{Broker, timed_out};
use crate::backend::monitor::Severity;
use crate::error::Result;
use crate::event::Micros;

pub(super) const NAME: &str = "crashes";
/// The first crash leaves no mark, so four marks are five crashes, as on a store.
pub(super) const MARKS_TO_GIVE_UP: usize = 4;

const TASK: &str = "count the crashes of messages";
/// A consumer waits for its marks, but no longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// How long to look for a mark that is to go. Another process may hold the marks for a moment.
const LONGEST_SEARCH: Duration = Duration::from_secs(5);
/// Marks expire after this: their message was purged, or settled just before a crash.
const LONGEST_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

/// What is the same at each delivery of a message to a subscriber.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    pub(super) fn of(subscriber: &str, amqp: &AmqpMessage) -> Self {
        let (id, body) = (message::id_of(&amqp.properties), message::id_from(amqp.body.as_bytes()));
        let id = id.map(|id| id.to_string()).unwrap_or_default();
        let parts = format!("{subscriber} {id} {} {body}", amqp.failed_attempts());
        Self(message::id_from(parts.as_bytes()).0.as_u64_pair().1)
    }
}

/// Stored as JSON: a message, the consumer that took it on, and when, in seconds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Mark(Fingerprint, u64, u64);

/// A message, and the consumer whose mark is to go; or `None` for all of its marks.
pub(super) type Removal = (Fingerprint, Option<u64>);

pub(super) struct Crashes {
    /// It has one permit, which the suspect that runs holds.
    pub(super) suspect: Arc<Semaphore>,
    /// Marks to remove, and since when.
    removals: Mutex<HashMap<Removal, Instant>>,
    /// The time before which not to read the marks. Its lock is held while they are read.
    next_try: tokio::sync::Mutex<Instant>,
}

impl Crashes {
    pub(super) fn new() -> Self {
        let (suspect, next_try) = (Arc::new(Semaphore::new(1)), Instant::now().into());
        Self { suspect, removals: Mutex::default(), next_try }
    }

    /// Has marks removed at the next look at them.
    pub(super) fn remove(&self, removal: Removal) {
        self.removals.lock().insert(removal, Instant::now());
    }
}

impl Broker {
    /// Gives how many other consumers have marked each of these messages, and marks those that have
    /// no more than `most` marks.
    pub(super) async fn mark(
        &self,
        consumer: u64,
        messages: &[Fingerprint],
        most: usize,
    ) -> HashMap<Fingerprint, usize> {
        let mut next_try = self.crashes.next_try.lock().await;
        if *next_try > Instant::now() {
            return HashMap::new();
        }
        let began = Instant::now();
        let updated = timeout(LONGEST_WAIT, self.update_marks(consumer, messages, most)).await;
        match updated.unwrap_or_else(|_| Err(timed_out())) {
            Ok(counts) => {
                self.monitor.succeeded(TASK);
                counts
            }
            Err(error) => {
                self.monitor.failed(TASK, Severity::Warning, &error);
                // A lost connection is no reason to leave marks behind once it is back.
                if began.elapsed() >= LONGEST_WAIT || Rejection::of(&error).is_some() {
                    *next_try = Instant::now() + PAUSE_AFTER_FAILURE;
                }
                HashMap::new()
            }
        }
    }

    pub(super) async fn remove_marks(&self) {
        if !self.crashes.removals.lock().is_empty() {
            self.mark(0, &[], 0).await;
        }
    }

    async fn update_marks(
        &self,
        consumer: u64,
        messages: &[Fingerprint],
        most: usize,
    ) -> Result<HashMap<Fingerprint, usize>> {
        let (held, parts) = Document::hold::<BTreeSet<Mark>>(self.connections(), NAME).await?;
        let stored: BTreeSet<_> = parts.into_iter().flatten().collect();
        let now = Micros::now().0.unsigned_abs() / 1_000_000;
        let (mut marks, mut removed) = (stored.clone(), HashSet::new());
        let removals = self.crashes.removals.lock().clone();
        marks.retain(|&Mark(message, by, at)| {
            let asked = [(message, None), (message, Some(by))];
            let asked: Vec<_> = asked.into_iter().filter(|it| removals.contains_key(it)).collect();
            removed.extend(asked.iter().copied());
            asked.is_empty() && now.saturating_sub(at) < LONGEST_LIFE.as_secs()
        });

        let mut counts = HashMap::new();
        for &message in messages {
            let own = marks.range(Mark(message, 0, 0)..=Mark(message, u64::MAX, u64::MAX));
            let others: HashSet<_> = own.map(|mark| mark.1).filter(|by| *by != consumer).collect();
            counts.insert(message, others.len());
            if others.len() <= most {
                marks.insert(Mark(message, consumer, now));
                // Otherwise a pending removal of an earlier mark would remove this one.
                removed.extend([(message, None), (message, Some(consumer))]);
            }
        }
        if marks == stored {
            held.give_back(&marks).await?;
        } else {
            held.replace(&marks).await?;
        }
        self.crashes.removals.lock().retain(|removal, since| {
            removals.get(removal) != Some(since)
                || (!removed.contains(removal) && since.elapsed() < LONGEST_SEARCH)
        });
        Ok(counts)
    }
}
