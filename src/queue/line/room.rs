//! An exact limit on waiting work, which producers check without a lock.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::Refusal;

/// How far past its capacity running work may fill a line.
pub(super) const FOLLOW_UP_ALLOWANCE: usize = 100_000;

/// Only follow-ups may enter.
const CLOSED: u64 = 1 << 63;
/// Nothing may enter.
const HALTED: u64 = 1 << 62;
const COUNT: u64 = HALTED - 1;

/// Who asks for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Producer {
    Outside,
    /// A job or handler of this host, on its own task.
    Worker,
}

/// Two counters that only grow, so that producers and workers each write a cache line of their own.
pub(super) struct Room {
    capacity: u64,
    allowance: u64,
    intake: CachePadded<Intake>,
    /// Tickets given back. Written only under the line's lock.
    freed: CachePadded<AtomicU64>,
    /// For each [`Producer`], the waiters with a lower number have been handed a ticket.
    served: [AtomicU64; 2],
}

struct Intake {
    /// Tickets taken, and the flags above. One word, so that no ticket is taken after closing.
    taken: AtomicU64,
    /// An earlier `freed + capacity`: below it there is room for certain.
    known_limit: AtomicU64,
}

impl Room {
    pub(super) fn new(capacity: usize, allowance: usize) -> Self {
        let intake = Intake { taken: AtomicU64::new(0), known_limit: AtomicU64::new(0) };
        Self {
            capacity: capacity as u64,
            allowance: allowance as u64,
            intake: CachePadded::new(intake),
            freed: CachePadded::new(AtomicU64::new(0)),
            served: Default::default(),
        }
    }

    /// Takes a ticket and gives its number. `producer` is asked only if the answer matters.
    #[inline]
    pub(super) fn take(
        &self,
        producer: impl Fn() -> Producer,
        may_overfill: bool,
    ) -> Result<u64, Refusal> {
        let Intake { taken, known_limit } = &*self.intake;
        let mut seen = taken.load(Ordering::Relaxed);
        loop {
            // A flag makes `seen` larger than any limit.
            if seen >= known_limit.load(Ordering::Relaxed) {
                let limit = self.freed.load(Ordering::Acquire) + self.capacity;
                known_limit.store(limit, Ordering::Relaxed);
                if seen >= limit {
                    self.check_exception(seen, limit, producer(), may_overfill)?;
                }
            }
            match taken.compare_exchange_weak(seen, seen + 1, Ordering::AcqRel, Ordering::Relaxed) {
                Ok(_) => return Ok(seen & COUNT),
                Err(now) => seen = now,
            }
        }
    }

    fn check_exception(
        &self,
        seen: u64,
        limit: u64,
        producer: Producer,
        may_overfill: bool,
    ) -> Result<(), Refusal> {
        let extra = if producer == Producer::Worker && may_overfill { self.allowance } else { 0 };
        if shuts_out(seen, producer) {
            Err(Refusal::Closed)
        } else if seen & COUNT >= limit + extra {
            Err(Refusal::Full)
        } else {
            Ok(())
        }
    }

    /// Hands a ticket on to the longest waiter that may have it, or else frees it.
    ///
    /// `waiters` proves that the caller holds the line's lock.
    #[inline]
    pub(super) fn give_back(&self, waiters: &mut Waiters) -> Option<Waker> {
        if !waiters.is_empty() {
            let seen = self.intake.taken.load(Ordering::Acquire);
            let has_room = self.held() <= self.capacity;
            for (producer, fits) in [(Producer::Worker, true), (Producer::Outside, has_room)] {
                if fits
                    && !shuts_out(seen, producer)
                    && let Some((number, waker)) = waiters.lines[producer as usize].pop_front()
                {
                    self.served[producer as usize].store(number + 1, Ordering::Release);
                    return Some(waker);
                }
            }
        }
        self.freed.store(self.freed.load(Ordering::Relaxed) + 1, Ordering::Release);
        None
    }

    pub(super) fn has_served(&self, producer: Producer, number: u64) -> bool {
        number < self.served[producer as usize].load(Ordering::Acquire)
    }

    /// Tickets that are out. Exact under the line's lock.
    pub(super) fn held(&self) -> u64 {
        (self.intake.taken.load(Ordering::Acquire) & COUNT) - self.freed.load(Ordering::Relaxed)
    }

    pub(super) fn is_full(&self) -> bool {
        self.held() >= self.capacity
    }

    pub(super) fn is_closed_to(&self, producer: Producer) -> bool {
        shuts_out(self.intake.taken.load(Ordering::Acquire), producer)
    }

    pub(super) fn close(&self) {
        self.intake.taken.fetch_or(CLOSED, Ordering::AcqRel);
    }

    pub(super) fn halt(&self) {
        self.intake.taken.fetch_or(HALTED, Ordering::AcqRel);
    }
}

fn shuts_out(flags: u64, producer: Producer) -> bool {
    flags & HALTED != 0 || (flags & CLOSED != 0 && producer == Producer::Outside)
}

/// Producers that wait for a ticket, in the order they came.
#[derive(Default)]
pub(super) struct Waiters {
    lines: [VecDeque<(u64, Waker)>; 2],
    next_number: u64,
}

impl Waiters {
    #[inline]
    fn is_empty(&self) -> bool {
        self.lines.iter().all(VecDeque::is_empty)
    }

    pub(super) fn join(&mut self, producer: Producer, waker: Waker) -> u64 {
        let number = self.next_number;
        self.next_number += 1;
        self.lines[producer as usize].push_back((number, waker));
        number
    }

    /// `None` if the waiter has been served.
    pub(super) fn waker(&mut self, producer: Producer, number: u64) -> Option<&mut Waker> {
        let index = self.position(producer, number)?;
        Some(&mut self.lines[producer as usize][index].1)
    }

    /// `None` if the waiter has been served.
    pub(super) fn leave(&mut self, producer: Producer, number: u64) -> Option<Waker> {
        let index = self.position(producer, number)?;
        self.lines[producer as usize].remove(index).map(|(_, waker)| waker)
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Waker> {
        self.lines.iter().flatten().map(|(_, waker)| waker.clone())
    }

    fn position(&self, producer: Producer, number: u64) -> Option<usize> {
        self.lines[producer as usize].binary_search_by_key(&number, |(number, _)| *number).ok()
    }
}
