//! The inbox of a subscriber whose deliveries a store or broker holds, and leases to this process.

use super::Inbox;
use crate::config::Policy;
use crate::engine::{Controls, Entry};
use crate::event::Delivery;
use crate::work::{Failure, Interrupt, JobError, Outcome, Placement, Priority};

/// A delivery, and how many of its attempts have failed.
pub(super) type Leased = (Delivery, u32);

impl Inbox {
    pub(super) fn policy(&self) -> &Policy {
        &self.0.policy
    }

    /// Adds deliveries to run. They take no permits, so the backend must bound their number. It has
    /// also honoured their keys and delays.
    pub(super) fn push(&self, deliveries: impl IntoIterator<Item = Leased>, priority: Priority) {
        let entries: Vec<_> = deliveries.into_iter().map(|each| entry(each, priority)).collect();
        if !entries.is_empty() {
            for (_, refused) in self.0.insert(entries) {
                self.0.settle_unstarted(refused, Outcome::NeverStarted);
            }
        }
    }

    /// Settles a delivery without running it: as a dead letter with this error, or else as
    /// returned.
    pub(super) fn reject(&self, delivery: Leased, error: Option<String>) {
        let failure = error.map(|error| Failure::error(JobError::permanent(error)));
        let outcome = failure.map_or(Outcome::NeverStarted, Outcome::Failed);
        self.0.settle_unstarted(entry(delivery, Priority::Normal), outcome);
    }

    /// Gives back the deliveries that have not started.
    pub(super) fn return_waiting(&self) {
        self.0.dismiss(self.0.take_unfinished(false).unwrap_or_default());
    }

    /// For a lease that is lost: another process may be given all that is here.
    pub(super) fn revoke(&self) {
        self.return_waiting();
        self.0
            .interrupt_running(Interrupt::Preempted("cancelled: this process lost its hold on it"));
    }
}

fn entry((delivery, attempts): Leased, priority: Priority) -> Entry<Delivery> {
    let mut entry = Entry::new(
        delivery,
        Controls::placed(&Placement { priority, ..Placement::default() }),
        None,
    );
    entry.attempts = attempts;
    entry
}
