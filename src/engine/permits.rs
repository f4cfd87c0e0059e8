//! An exact limit on waiting work, which producers check without a lock.

use std::collections::VecDeque;
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::Refusal;
use super::atomic::{AtomicU64, Ordering};

/// How far past its capacity running work may fill an executor.
pub(super) const FOLLOW_UP_ALLOWANCE: usize = 100_000;

/// Only follow-ups may enter.
const CLOSED: u64 = 1 << 63;
/// Nothing may enter.
const HALTED: u64 = 1 << 62;
const COUNT: u64 = HALTED - 1;

/// Who asks for a permit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Producer {
    Outside,
    /// A job or handler of this host, on its own task.
    Worker,
}

/// Two counters that only grow, so that producers and workers each write a cache line of their own.
pub(super) struct Permits {
    capacity: u64,
    allowance: u64,
    intake: CachePadded<Intake>,
    /// Permits given back. Written only under the executor's lock.
    freed: CachePadded<AtomicU64>,
    /// For each [`Producer`], the waiters with a lower number have been handed a permit.
    served: [AtomicU64; 2],
}

struct Intake {
    /// Permits taken, and the flags above. One word, so that no permit is taken after closing.
    taken: AtomicU64,
    /// An earlier `freed + capacity`: below it there is room for certain.
    known_limit: AtomicU64,
}

impl Permits {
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

    /// Takes a permit and gives its number. `producer` is asked only if the answer matters.
    #[inline]
    pub(super) fn take(
        &self,
        producer: impl Fn() -> Producer,
        may_overfill: bool,
    ) -> Result<u64, Refusal> {
        let Intake { taken, known_limit } = &*self.intake;
        let mut seen = taken.load(Ordering::Relaxed);
        loop {
            // With `CLOSED` or `HALTED` set, `seen` exceeds any limit.
            if seen >= known_limit.load(Ordering::Relaxed) {
                let limit = self.freed.load(Ordering::Acquire) + self.capacity;
                known_limit.store(limit, Ordering::Relaxed);
                if seen >= limit {
                    self.check_past_limit(seen, limit, producer(), may_overfill)?;
                }
            }
            match taken.compare_exchange_weak(seen, seen + 1, Ordering::AcqRel, Ordering::Relaxed) {
                Ok(_) => return Ok(seen & COUNT),
                Err(now) => seen = now,
            }
        }
    }

    fn check_past_limit(
        &self,
        seen: u64,
        limit: u64,
        producer: Producer,
        may_overfill: bool,
    ) -> Result<(), Refusal> {
        let extra = if producer == Producer::Worker && may_overfill { self.allowance } else { 0 };
        if is_closed_to(seen, producer) {
            Err(Refusal::Closed)
        } else if seen & COUNT >= limit + extra {
            Err(Refusal::Full)
        } else {
            Ok(())
        }
    }

    /// Passes a permit to the longest waiter that may have it, or else frees it.
    ///
    /// `waiters` proves that the caller holds the executor's lock.
    #[inline]
    pub(super) fn give_back(&self, waiters: &mut Waiters) -> Option<Waker> {
        if !waiters.is_empty() {
            let seen = self.intake.taken.load(Ordering::Acquire);
            let has_room = self.held() <= self.capacity;
            for (producer, fits) in [(Producer::Worker, true), (Producer::Outside, has_room)] {
                if fits
                    && !is_closed_to(seen, producer)
                    && let Some((number, waker)) = waiters.queues[producer as usize].pop_front()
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

    /// Permits that are out. Exact under the executor's lock.
    pub(super) fn held(&self) -> u64 {
        (self.intake.taken.load(Ordering::Acquire) & COUNT) - self.freed.load(Ordering::Relaxed)
    }

    pub(super) fn is_full(&self) -> bool {
        self.held() >= self.capacity
    }

    pub(super) fn is_closed_to(&self, producer: Producer) -> bool {
        is_closed_to(self.intake.taken.load(Ordering::Acquire), producer)
    }

    pub(super) fn close(&self) {
        self.intake.taken.fetch_or(CLOSED, Ordering::AcqRel);
    }

    pub(super) fn halt(&self) {
        self.intake.taken.fetch_or(HALTED, Ordering::AcqRel);
    }
}

fn is_closed_to(flags: u64, producer: Producer) -> bool {
    flags & HALTED != 0 || (flags & CLOSED != 0 && producer == Producer::Outside)
}

/// Producers that wait for a permit, in the order they came.
#[derive(Default)]
pub(super) struct Waiters {
    queues: [VecDeque<(u64, Waker)>; 2],
    next_number: u64,
}

impl Waiters {
    #[inline]
    fn is_empty(&self) -> bool {
        self.queues.iter().all(VecDeque::is_empty)
    }

    pub(super) fn join(&mut self, producer: Producer, waker: Waker) -> u64 {
        let number = self.next_number;
        self.next_number += 1;
        self.queues[producer as usize].push_back((number, waker));
        number
    }

    /// `None` if the waiter has been served.
    pub(super) fn waker(&mut self, producer: Producer, number: u64) -> Option<&mut Waker> {
        let index = self.position(producer, number)?;
        Some(&mut self.queues[producer as usize][index].1)
    }

    /// `None` if the waiter has been served.
    pub(super) fn leave(&mut self, producer: Producer, number: u64) -> Option<Waker> {
        let index = self.position(producer, number)?;
        self.queues[producer as usize].remove(index).map(|(_, waker)| waker)
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Waker> {
        self.queues.iter().flatten().map(|(_, waker)| waker.clone())
    }

    fn position(&self, producer: Producer, number: u64) -> Option<usize> {
        self.queues[producer as usize].binary_search_by_key(&number, |(number, _)| *number).ok()
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::{Arc, Mutex};
    use loom::thread::spawn;

    use super::*;

    fn take(permits: &Permits) -> Result<u64, Refusal> {
        permits.take(|| Producer::Outside, true)
    }

    #[test]
    fn a_permit_that_comes_back_admits_exactly_one() {
        loom::model(|| {
            let permits = Arc::new(Permits::new(1, 0));
            take(&permits).unwrap();
            let racing =
                [permits.clone(), permits.clone()].map(|it| spawn(move || take(&it).is_ok()));
            permits.give_back(&mut Waiters::default());
            let taken =
                racing.map(|it| it.join().unwrap()).into_iter().chain([take(&permits).is_ok()]);
            assert_eq!(taken.filter(|is_taken| *is_taken).count(), 1);
        });
    }

    #[test]
    fn whoever_closes_sees_every_permit_that_is_ever_taken() {
        loom::model(|| {
            let permits = Arc::new(Permits::new(1, 0));
            let producer = permits.clone();
            let producer = spawn(move || take(&producer));
            permits.close();
            let held = permits.held();
            assert_eq!(
                producer.join().unwrap(),
                if held == 1 { Ok(0) } else { Err(Refusal::Closed) }
            );
        });
    }

    #[test]
    fn a_waiter_is_neither_missed_nor_overtaken() {
        loom::model(|| {
            let shared = Arc::new((Permits::new(1, 0), Mutex::new(Waiters::default())));
            take(&shared.0).unwrap();
            let [worker, other] = [shared.clone(), shared.clone()];
            let worker = spawn(move || worker.0.give_back(&mut worker.1.lock().unwrap()));
            let other = spawn(move || take(&other.0).is_ok());
            let mut waiters = shared.1.lock().unwrap();
            let was_freed = shared.0.freed.load(Ordering::Relaxed) == 1;
            let number = take(&shared.0)
                .err()
                .map(|_| waiters.join(Producer::Outside, Waker::noop().clone()));
            drop(waiters);
            worker.join().unwrap();
            let has_permit = number.is_none_or(|it| shared.0.has_served(Producer::Outside, it));
            assert_ne!(has_permit, other.join().unwrap());
            assert!(has_permit || was_freed);
        });
    }
}
