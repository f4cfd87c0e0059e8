//! Handing one event to several inboxes: to all of them, or to none.

use std::time::Duration;

use smallvec::SmallVec;

use crate::backend::inbox::Deliveries;
use crate::backend::{Inbox, PublishResult};
use crate::engine::{Controls, Entry, Limit, Permit, Refusal};
use crate::error::Result;
use crate::event::Delivery;
use crate::work::{Origin, Outcome, Placement};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WhenFull {
    Wait,
    Refuse,
}

/// A permit of every subscriber. Dropping it gives them back.
pub(crate) struct Reservation<'a> {
    inboxes: &'a [Inbox],
    admissions: SmallVec<[Admission<'a>; 4]>,
}

enum Admission<'a> {
    Permit(Permit<'a, Deliveries>),
    /// The delivery becomes a failure record, so that the others can go on.
    Stalled,
    Duplicate,
}

impl<'a> Reservation<'a> {
    /// Every publisher goes through the inboxes in the same order, so that none can deadlock.
    #[inline]
    pub(super) async fn make(
        inboxes: &'a [Inbox],
        placement: &Placement,
        when_full: WhenFull,
        stall_timeout: Duration,
    ) -> Result<Self> {
        let limit = Limit::of(placement);
        // Reaching `max_deferred` is not a stall.
        let stall_timeout = (limit == Limit::Capacity).then_some(stall_timeout);
        let mut admissions = SmallVec::with_capacity(inboxes.len());
        for Inbox(executor) in inboxes {
            let permit = match when_full {
                _ if placement.unique.as_ref().is_some_and(|key| executor.holds_unique(key)) => {
                    Err(Refusal::Duplicate)
                }
                WhenFull::Refuse => executor.try_reserve(limit, stall_timeout),
                WhenFull::Wait => match executor.reserve_now(limit) {
                    Err(Refusal::Full) => executor.wait_for_permit(limit, stall_timeout).await,
                    permit => permit,
                },
            };
            admissions.push(match permit {
                Ok(permit) => Admission::Permit(permit),
                Err(Refusal::Stalled) => Admission::Stalled,
                Err(Refusal::Duplicate) => Admission::Duplicate,
                Err(refusal) => return Err(executor.refusal_error(refusal)),
            });
        }
        Ok(Self { inboxes, admissions })
    }

    /// It does not await, so no cancellation can come between two subscribers. The event is a
    /// duplicate only if it is one for all of them.
    #[inline]
    pub(crate) fn deliver(self, delivery: Delivery) -> PublishResult {
        let copies = std::iter::repeat_n((delivery, Origin::capture()), self.inboxes.len());
        let mut result = PublishResult::Duplicate;
        for ((Inbox(executor), admission), (delivery, origin)) in
            self.inboxes.iter().zip(self.admissions).zip(copies)
        {
            let controls =
                delivery.envelope.options.as_ref().and_then(|it| Controls::placed(&it.placement));
            let entry = Entry::new(delivery, controls, origin);
            match admission {
                Admission::Duplicate => continue,
                Admission::Stalled => executor.settle_unstarted(entry, Outcome::Stalled),
                Admission::Permit(permit) => match permit.push(entry).map_err(|refused| *refused) {
                    Ok(()) => {}
                    Err((Refusal::Duplicate, ..)) => continue,
                    // Halted since the reservation. Others may have the event, so this one gets a
                    // record.
                    Err((_, entry, _permit)) => {
                        executor.settle_unstarted(entry, Outcome::NeverStarted)
                    }
                },
            }
            result = PublishResult::Accepted;
        }
        result
    }
}
