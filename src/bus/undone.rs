//! The deliveries in memory that shutdown leaves undone.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::event::{AnyEvent, EventType};
use super::memory::MemoryLetters;
use super::{EventId, FailureRecord};
use crate::error::Error;

/// Beyond this, the deliveries of one event share a record and a log line. Otherwise shutdown would
/// need time and memory for as many copies of each payload as there are subscribers.
const MOST_COPIED: usize = 8 << 20;

/// The record of a delivery in memory, before its event is serialized.
pub(super) struct Unserialized {
    pub(super) record: FailureRecord,
    pub(super) event: AnyEvent,
    pub(super) event_type: EventType,
}

impl Unserialized {
    /// Logs the record, and keeps a dead letter for each of its subscribers. `to_come` counts down
    /// the dead letters that are yet to be kept, these included.
    pub(super) fn file(self, letters: &MemoryLetters, to_come: &mut usize) -> FailureRecord {
        let payload = self.serialize();
        let Self { mut record, event, event_type } = self;
        crate::work::discard(event);
        match payload {
            Ok(payload) => record.payload = payload,
            Err(cause) => record.error = format!("{} ({cause})", record.error),
        }
        record.log(!event_type.sensitive);
        for subscriber in record.subscriber.iter().chain(&record.other_subscribers) {
            *to_come -= 1;
            letters.keep_unless_pushed_out(*to_come, || record.of_subscriber(subscriber));
        }
        record
    }

    fn serialize(&self) -> Result<Option<String>, Error> {
        (self.event_type.encode)(&*self.event).transpose()
    }

    /// Two replays of one id may have different payloads, so the address counts too.
    fn identity(&self) -> (EventId, usize) {
        (self.record.id, Arc::as_ptr(&self.event).cast::<()>().addr())
    }
}

#[derive(Default)]
pub(crate) struct Undone {
    records: Mutex<Vec<FailureRecord>>,
    /// Present while the host halts its lines.
    gathered: Mutex<Option<Vec<Unserialized>>>,
}

impl Undone {
    pub(super) fn add(&self, delivery: Unserialized, letters: &MemoryLetters) {
        let mut gathered = self.gathered.lock();
        if let Some(gathered) = gathered.as_mut() {
            return gathered.push(delivery);
        }
        drop(gathered);
        let record = delivery.file(letters, &mut 1);
        self.records.lock().push(record);
    }

    /// Collects what `halt` leaves undone, and then logs and keeps it all at once.
    pub(crate) fn gather(&self, letters: &MemoryLetters, halt: impl FnOnce()) {
        self.gathered.lock().get_or_insert_default();
        halt();
        let deliveries = self.gathered.lock().take().unwrap_or_default();
        let records = file_all(deliveries, letters);
        self.records.lock().extend(records);
    }

    pub(crate) fn take(&self) -> Vec<FailureRecord> {
        std::mem::take(&mut self.records.lock())
    }
}

fn file_all(deliveries: Vec<Unserialized>, letters: &MemoryLetters) -> Vec<FailureRecord> {
    let (mut sizes, mut copied) = (HashMap::new(), 0);
    for delivery in &deliveries {
        let size = || delivery.serialize().ok().flatten().map_or(0, |it| it.len());
        let is_copy = sizes.contains_key(&delivery.identity());
        copied += usize::from(is_copy) * *sizes.entry(delivery.identity()).or_insert_with(size);
        if copied > MOST_COPIED {
            break;
        }
    }
    let mut to_come = deliveries.len();
    let shared = if copied > MOST_COPIED { share_records(deliveries) } else { deliveries };
    shared.into_iter().map(|delivery| delivery.file(letters, &mut to_come)).collect()
}

/// Merges the records of each event that differ only in their subscriber. Each subscriber's
/// deliveries of a key keep their order, so that a replay of the log has it too.
fn share_records(deliveries: Vec<Unserialized>) -> Vec<Unserialized> {
    let mut shared: Vec<Unserialized> = Vec::new();
    let mut places = HashMap::<_, usize>::new();
    let mut last_places = HashMap::new();
    // From the end, which is the part that backlogs of different lengths have in common.
    for delivery in deliveries.into_iter().rev() {
        let FailureRecord { subscriber, key, attempts, error, .. } = &delivery.record;
        let alike = (delivery.identity(), *attempts, error.clone());
        let last = last_places.entry((subscriber.clone(), key.clone())).or_insert(None);
        match places.get(&alike).copied().filter(|&place| Some(place) > *last) {
            Some(place) => {
                *last = Some(place);
                shared[place].record.other_subscribers.extend(delivery.record.subscriber);
            }
            None => {
                *last = Some(shared.len());
                places.insert(alike, shared.len());
                shared.push(delivery);
            }
        }
    }
    shared.reverse();
    shared
}
