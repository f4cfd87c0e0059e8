//! Turning the deliveries in memory that fail, or that shutdown leaves undone, into records.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::letters::DeadLetters;
use crate::event::{EventId, FailureRecord, Payload};

/// Beyond this, the deliveries of one event share a record and a log line. Otherwise shutdown would
/// need time and memory for as many copies of each payload as there are subscribers.
const MOST_COPIED: usize = 8 << 20;

/// A record whose payload has not been serialized yet.
pub(crate) struct FailedDelivery {
    pub(crate) record: FailureRecord,
    pub(crate) payload: Arc<dyn Payload>,
    pub(crate) is_sensitive: bool,
}

impl FailedDelivery {
    /// Logs the record, and keeps a dead letter for each of its subscribers. `to_come` counts down
    /// the dead letters that are yet to be kept, these included.
    fn log_and_keep(self, letters: &DeadLetters, to_come: &mut usize) -> FailureRecord {
        let Self { mut record, payload, is_sensitive } = self;
        match payload.to_json() {
            Ok(json) => record.payload = json,
            Err(cause) => record.error = format!("{} ({cause})", record.error),
        }
        crate::work::discard(payload);
        record.log(!is_sensitive);
        for subscriber in record.subscriber.iter().chain(&record.other_subscribers) {
            *to_come -= 1;
            letters.keep_unless_evicted(*to_come, || record.of_subscriber(subscriber));
        }
        record
    }

    /// The id and the payload's pointer, since replays of one id may differ in payload.
    fn identity(&self) -> (EventId, usize) {
        (self.record.id, Arc::as_ptr(&self.payload).cast::<()>().addr())
    }
}

pub(crate) struct Failures {
    pub(super) letters: DeadLetters,
    /// For the shutdown report.
    undone: Mutex<Vec<FailureRecord>>,
    /// Present while the host halts its executors.
    gathered: Mutex<Option<Vec<FailedDelivery>>>,
}

impl Failures {
    pub(crate) fn new(most_records: usize) -> Self {
        let (letters, (undone, gathered)) = (DeadLetters::new(most_records), Default::default());
        Self { letters, undone, gathered }
    }

    pub(crate) fn add_dead(&self, delivery: FailedDelivery) {
        delivery.log_and_keep(&self.letters, &mut 1);
    }

    pub(crate) fn add_undone(&self, delivery: FailedDelivery) {
        if let Some(gathered) = self.gathered.lock().as_mut() {
            return gathered.push(delivery);
        }
        let record = delivery.log_and_keep(&self.letters, &mut 1);
        self.undone.lock().push(record);
    }

    /// Collects what `halt` leaves undone, and then logs and keeps it all at once.
    pub(crate) fn gather_undone(&self, halt: impl FnOnce()) {
        self.gathered.lock().get_or_insert_default();
        halt();
        let deliveries = self.gathered.lock().take().unwrap_or_default();
        let records = log_and_keep_all(deliveries, &self.letters);
        self.undone.lock().extend(records);
    }

    pub(crate) fn take_undone(&self) -> Vec<FailureRecord> {
        std::mem::take(&mut self.undone.lock())
    }

    pub(crate) fn evicted(&self) -> u64 {
        self.letters.evicted()
    }
}

fn log_and_keep_all(deliveries: Vec<FailedDelivery>, letters: &DeadLetters) -> Vec<FailureRecord> {
    let (mut sizes, mut copied) = (HashMap::new(), 0);
    for delivery in &deliveries {
        let size = || delivery.payload.to_json().ok().flatten().map_or(0, |it| it.len());
        let is_copy = sizes.contains_key(&delivery.identity());
        copied += usize::from(is_copy) * *sizes.entry(delivery.identity()).or_insert_with(size);
        if copied > MOST_COPIED {
            break;
        }
    }
    let mut to_come = deliveries.len();
    let shared = if copied > MOST_COPIED { share_records(deliveries) } else { deliveries };
    shared.into_iter().map(|delivery| delivery.log_and_keep(letters, &mut to_come)).collect()
}

/// Merges the records of each event that differ only in their subscriber. Each subscriber's
/// deliveries of a key keep their order, so that a replay of the log has it too.
fn share_records(deliveries: Vec<FailedDelivery>) -> Vec<FailedDelivery> {
    let mut shared: Vec<FailedDelivery> = Vec::new();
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
