//! The one exit of a delivery: its outcome is logged, and its backend is told.

use std::sync::Arc;

use crate::backend::memory::{FailedDelivery, Failures};
use crate::engine::Entry;
use crate::event::{Delivery, EventType, FailureRecord, Verdict};
use crate::work::{Interrupt, Outcome};

pub(super) struct Settler {
    pub(super) subscriber: String,
    pub(super) event_type: EventType,
    /// `None` if the subscriber's deliveries are leased from a store or broker.
    pub(super) in_memory: Option<Arc<Failures>>,
}

impl Settler {
    pub(super) fn settle(&self, entry: &Entry<Delivery>, outcome: &Outcome) {
        let (Delivery { envelope, payload }, attempts) = (&entry.item, entry.attempts);
        if let Outcome::Cancelled(reason) = outcome {
            let (subscriber, id) = (self.subscriber.as_str(), envelope.id);
            tracing::info!(target: "sidework", subscriber, %id, "delivery {}", reason.describe());
        }
        let (error, is_dead) = match outcome {
            Outcome::Succeeded => return payload.settle(Verdict::Done),
            Outcome::Retry(_, delay) => {
                return payload.settle(Verdict::Retry { attempts, delay: *delay });
            }
            Outcome::Failed(failure) => (failure.message().to_owned(), true),
            Outcome::Stalled => {
                ("not started: the subscriber is stalled, with its backlog full".to_owned(), true)
            }
            Outcome::Cancelled(reason) => {
                (reason.describe().to_owned(), *reason == Interrupt::Request)
            }
            Outcome::Aborted => ("aborted by shutdown".to_owned(), false),
            Outcome::NeverStarted => ("not started before shutdown".to_owned(), false),
            Outcome::NeverRetried(failure) => {
                (format!("{} (not retried before shutdown)", failure.message()), false)
            }
        };
        let record = |error| {
            let (event, subscriber) = (self.event_type.name.to_owned(), self.subscriber.clone());
            let mut record =
                FailureRecord::new(envelope.clone(), event, Some(subscriber), attempts, error);
            record.due_at = entry.due_at();
            record
        };
        match &self.in_memory {
            // The log is the only lasting copy, so unfinished work gets a record too.
            Some(failures) => {
                let (record, payload) = (record(error), Arc::clone(payload));
                let failed =
                    FailedDelivery { record, payload, is_sensitive: self.event_type.sensitive };
                if is_dead { failures.add_dead(failed) } else { failures.add_undone(failed) }
            }
            None if is_dead => {
                record(error.clone()).log(false);
                payload.settle(Verdict::Dead { attempts, error });
            }
            None => payload.settle(Verdict::Return),
        }
    }
}
