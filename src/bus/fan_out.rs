//! Handing one event to several lines in memory: to all of them, or to none.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::delivery::{Deliveries, Delivery};
use crate::error::Error;
use crate::queue::line::{Controls, Entry, Line, Placement, Pool, Refusal, Ticket};
use crate::work::{Origin, Outcome};

pub(crate) type SubscriberLine = Arc<Line<Deliveries>>;

/// Whether to wait for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WhenFull {
    Wait,
    Refuse,
}

/// Room with every subscriber. Dropping it gives the room back.
pub(super) struct Reservation<'a> {
    lines: &'a [SubscriberLine],
    seats: SmallVec<[Seat<'a>; 4]>,
}

enum Seat<'a> {
    Held(Ticket<'a, Deliveries>),
    /// The delivery becomes a failure record, so that the others can go on.
    Stalled,
    Duplicate,
}

impl<'a> Reservation<'a> {
    /// Every publisher goes through the lines in the same order, so none waits for another in a ring.
    #[inline]
    pub(super) async fn make(
        lines: &'a [SubscriberLine],
        placement: &Placement,
        when_full: WhenFull,
        stall_timeout: Duration,
    ) -> Result<Self, Error> {
        let pool = placement.pool();
        // Delayed work stands still by design.
        let patience = (pool == Pool::Capacity).then_some(stall_timeout);
        let mut seats = SmallVec::with_capacity(lines.len());
        for line in lines {
            let ticket = match when_full {
                _ if placement.unique.as_ref().is_some_and(|key| line.holds_unique(key)) => {
                    Err(Refusal::Duplicate)
                }
                WhenFull::Refuse => line.try_reserve(pool, patience),
                WhenFull::Wait => match line.reserve_now(pool) {
                    Err(Refusal::Full) => line.wait_for_room(pool, patience).await,
                    ticket => ticket,
                },
            };
            seats.push(match ticket {
                Ok(ticket) => Seat::Held(ticket),
                Err(Refusal::Stalled) => Seat::Stalled,
                Err(Refusal::Duplicate) => Seat::Duplicate,
                Err(refusal) => return Err(line.refusal_error(refusal)),
            });
        }
        Ok(Self { lines, seats })
    }

    /// Delivers without a pause, so no cancellation can come between two subscribers. Gives the
    /// number that took the event; the rest had a duplicate waiting.
    #[inline]
    pub(super) fn deliver(self, delivery: Delivery, placement: &Placement) -> usize {
        let copies = std::iter::repeat_n((delivery, Origin::capture()), self.lines.len());
        let mut taken = 0;
        for ((line, seat), (delivery, origin)) in self.lines.iter().zip(self.seats).zip(copies) {
            let controls = (!placement.is_plain()).then(|| Controls::placed(placement.clone()));
            let entry = Entry::new(delivery, controls, origin);
            match seat {
                Seat::Duplicate => continue,
                Seat::Stalled => line.settle_unstarted(entry, &Outcome::TurnedAway),
                Seat::Held(ticket) => match ticket.push(entry).map_err(|refused| *refused) {
                    Ok(()) => {}
                    Err((Refusal::Duplicate, ..)) => continue,
                    // Halted since the reservation. Others may have the event, so this one gets a record.
                    Err((_, entry, _ticket)) => {
                        line.settle_unstarted(entry, &Outcome::NeverStarted)
                    }
                },
            }
            taken += 1;
        }
        taken
    }
}
