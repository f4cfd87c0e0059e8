//! Admission: a producer first takes a permit, and then pushes its item.
//!
//! The steps are apart so that one producer can hold permits of several executors before it pushes
//! to any.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::permits::{FOLLOW_UP_ALLOWANCE, Producer};
use super::state::ExecutorPhase;
use super::{Completion, Entry, Executor, Limit, Source};
use crate::error::{Error, ErrorKind};
use crate::work::{Counter, Interrupt, Outcome, Scope};

/// How long running work waits for a permit of an executor that starts nothing.
const FOLLOW_UP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Full,
    Closed,
    Duplicate,
    /// The executor is full, and has started nothing for the producer's stall timeout.
    Stalled,
    /// As `Stalled`, for running work that may be waiting on itself.
    Deadlocked,
}

/// A refused push. It keeps its permit, so that shutdown waits until the entry is dealt with.
/// Boxed, so that a push which succeeds returns one word.
type RefusedPush<'a, S> = Box<(Refusal, Entry<<S as Source>::Item>, Permit<'a, S>)>;

/// The right to push one item. Dropping it gives it back.
pub(crate) struct Permit<'a, S: Source> {
    executor: &'a Executor<S>,
    limit: Limit,
    number: u64,
}

impl<S: Source> Executor<S> {
    /// `stall_timeout` is how long a full executor may go without a start before it is stalled.
    #[inline]
    pub(crate) fn try_reserve(
        &self,
        limit: Limit,
        stall_timeout: Option<Duration>,
    ) -> Result<Permit<'_, S>, Refusal> {
        match (self.take_permit(limit, false), stall_timeout) {
            (Err(Refusal::Full), Some(stall_timeout))
                if self.stalled_since().elapsed() >= stall_timeout =>
            {
                Err(Refusal::Stalled)
            }
            (permit, _) => permit,
        }
    }

    /// The first step of a reservation that may wait. If it is `Full`, [`Self::wait_for_permit`]
    /// follows.
    #[inline]
    pub(crate) fn reserve_now(&self, limit: Limit) -> Result<Permit<'_, S>, Refusal> {
        self.take_permit(limit, true)
    }

    /// Cancel safe: a permit that was handed to an abandoned wait goes to the next one.
    pub(crate) async fn wait_for_permit(
        &self,
        limit: Limit,
        stall_timeout: Option<Duration>,
    ) -> Result<Permit<'_, S>, Refusal> {
        let producer = self.producer();
        let mut waiter = Waiter { executor: self, limit, producer, number: None };
        let (stall_timeout, refusal) = match (producer, stall_timeout) {
            (Producer::Worker, _) => (FOLLOW_UP_TIMEOUT, Refusal::Deadlocked),
            (Producer::Outside, Some(stall_timeout)) => (stall_timeout, Refusal::Stalled),
            (Producer::Outside, None) => return waiter.await,
        };

        let mut deadline = self.stalled_since() + stall_timeout;
        while deadline > Instant::now() {
            if let Ok(permit) = tokio::time::timeout_at(deadline, &mut waiter).await {
                return permit;
            }
            deadline = self.stalled_since() + stall_timeout;
        }
        Err(refusal)
    }

    /// Whether work with this unique key waits. The push checks again.
    pub(crate) fn holds_unique(&self, unique: &str) -> bool {
        self.state.lock().backlog.holds_unique(unique)
    }

    /// Accepts an item that is not to run, and settles it at once.
    pub(crate) fn settle_unstarted(&self, entry: Entry<S::Item>, outcome: Outcome) {
        self.update(|state, _| {
            state.counts.accepted += 1;
            state.count_dismissal(outcome.counter());
        });
        self.dismiss(vec![(entry, outcome)]);
    }

    pub(crate) fn refusal_error(&self, refusal: Refusal) -> Error {
        let executor = format!("{} {:?}", S::NOUN, self.name);
        let (kind, message) = match refusal {
            Refusal::Full | Refusal::Stalled => (ErrorKind::Full, format!("{executor} is full")),
            Refusal::Closed => {
                (ErrorKind::Closed, format!("{executor} is closed: the host is shutting down"))
            }
            Refusal::Duplicate => (
                ErrorKind::Duplicate,
                format!("{executor} already has work with this unique key waiting"),
            ),
            Refusal::Deadlocked => (
                ErrorKind::Full,
                format!(
                    "{executor} is full and has not moved for {FOLLOW_UP_TIMEOUT:?}; running work may \
                     exceed a capacity by {FOLLOW_UP_ALLOWANCE} items and `max_deferred` by none, \
                     and to wait longer could be a deadlock of a worker with its own queue"
                ),
            ),
        };
        Error::new(kind, message)
    }

    #[inline]
    fn take_permit(&self, limit: Limit, may_overfill: bool) -> Result<Permit<'_, S>, Refusal> {
        let number = self.permits(limit).take(|| self.producer(), may_overfill)?;
        Ok(Permit { executor: self, limit, number })
    }

    fn producer(&self) -> Producer {
        match Scope::current() {
            Some(scope) if scope.host == self.runtime.host => Producer::Worker,
            _ => Producer::Outside,
        }
    }

    /// Since when nothing has entered or left the executor, which is full. Waiting for the rate
    /// limit is no stall, so the time may lie ahead.
    pub(super) fn stalled_since(&self) -> Instant {
        let mut state = self.state.lock();
        state.receive_all();
        let since = match state.stalled_at {
            // All its permits are held by producers that wait for another executor.
            _ if state.backlog.len() == 0 => Instant::now(),
            Some((started, since)) if started == state.started => since,
            _ => {
                let arrived = state.last_arrival.map(|stamp| self.sampler.instant(stamp));
                let left = if state.started == 0 { arrived } else { state.last_start };
                // An untimed arrival or start counts as now.
                let since = arrived
                    .zip(left)
                    .map_or_else(Instant::now, |(arrived, left)| arrived.max(left));
                state.stalled_at = Some((state.started, since));
                since
            }
        };
        state
            .rate
            .as_ref()
            .and_then(|rate| rate.waits_until)
            .map_or(since, |until| until.max(since))
    }

    /// Wakes the worker and the producers that can now go on.
    #[inline(never)]
    pub(super) fn wake_waiting(&self) {
        self.update(|_, _| ());
    }

    fn give_back(&self, limit: Limit) {
        self.update(|state, effects| self.release(state, effects, Some(limit)));
    }

    /// Accepts entries straight into the backlog, and gives back those that it refuses.
    pub(crate) fn insert(
        &self,
        entries: impl IntoIterator<Item = Entry<S::Item>>,
    ) -> Vec<(Refusal, Entry<S::Item>)> {
        let (mut refused, mut cancelled, mut stamp) = (Vec::new(), Vec::new(), None);
        self.update(|state, effects| {
            // What is still in the channel was accepted earlier, and stays ahead.
            state.receive_all();
            for mut entry in entries {
                if entry.unique().is_some_and(|key| state.backlog.holds_unique(key)) {
                    refused.push((Refusal::Duplicate, entry));
                    continue;
                } else if state.phase == ExecutorPhase::Halted {
                    refused.push((Refusal::Closed, entry));
                    continue;
                }
                // Delayed work of the same key that is due stays ahead, even if the timer is late.
                if entry.key().is_some() && state.backlog.next_due().is_some() {
                    state.backlog.promote(Instant::now(), usize::MAX);
                }
                state.counts.accepted += 1;
                // An entry with a permit was stamped by its push.
                if entry.limit.is_none() && self.sampler.samples(state.counts.accepted) {
                    entry.ready_at = Some(*stamp.get_or_insert_with(|| self.sampler.stamp()));
                }
                state.last_arrival = entry.ready_at;
                if entry.completion().is_some_and(Completion::is_cancelled) {
                    self.release(state, effects, entry.limit.take());
                    state.count_dismissal(Counter::Cancelled);
                    cancelled.push((entry, Outcome::Cancelled(Interrupt::Request)));
                    continue;
                }
                let due = entry.controls.as_ref().and_then(|controls| controls.placement.due);
                let due = due.map(|due| Instant::now() + due.remaining());
                if let Some(due) = due {
                    state.set_timer(due, effects);
                }
                state.backlog.insert(entry, due);
            }
        });
        self.dismiss(cancelled);
        refused
    }

    /// For an entry that cannot go through the channel.
    fn insert_one(&self, entry: Entry<S::Item>) -> Result<(), (Refusal, Entry<S::Item>)> {
        if let Some((controls, completion)) = entry.controls.as_ref().zip(entry.completion()) {
            completion.bind(self.this.clone(), &controls.placement);
        }
        self.insert([entry]).pop().map_or(Ok(()), Err)
    }
}

impl<'a, S: Source> Permit<'a, S> {
    /// Accepts the entry, or gives it back.
    #[inline(always)]
    pub(crate) fn push(self, mut entry: Entry<S::Item>) -> Result<(), RefusedPush<'a, S>> {
        let Self { executor, limit, number } = self;
        std::mem::forget(self);
        entry.limit = Some(limit);
        entry.ready_at = executor.sampler.stamp_if_sampled(number);
        let refuse =
            |(refusal, entry)| Box::new((refusal, entry, Self { executor, limit, number }));
        if !entry.is_plain() {
            return executor.insert_one(entry).map_err(refuse);
        }
        executor.report(|meter| meter.sent(1));
        // The channel holds as many items as there are permits, so only halting can refuse this.
        if let Err(refused) = executor.sender.try_send(entry) {
            executor.report(|meter| meter.sent(-1));
            return Err(refuse((Refusal::Closed, refused.into_inner())));
        }
        if executor.wake_request.take() {
            executor.wake_waiting();
        }
        Ok(())
    }
}

impl<S: Source> Drop for Permit<'_, S> {
    fn drop(&mut self) {
        self.executor.give_back(self.limit);
    }
}

struct Waiter<'a, S: Source> {
    executor: &'a Executor<S>,
    limit: Limit,
    producer: Producer,
    /// Its place among the waiters, while it has one or an unclaimed permit.
    number: Option<u64>,
}

impl<'a, S: Source> Future for Waiter<'a, S> {
    type Output = Result<Permit<'a, S>, Refusal>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { executor, limit, producer, number } = *self;
        let permits = executor.permits(limit);
        let Some(number) = number else {
            // Permits come back under the lock, so none is missed between this try and joining.
            let mut state = executor.state.lock();
            return match permits.take(|| producer, true) {
                Err(Refusal::Full) => {
                    self.number =
                        Some(state.waiters[limit as usize].join(producer, cx.waker().clone()));
                    Poll::Pending
                }
                taken => Poll::Ready(taken.map(|number| Permit { executor, limit, number })),
            };
        };
        if !permits.has_served(producer, number)
            && let Some(waker) =
                executor.state.lock().waiters[limit as usize].waker(producer, number)
        {
            if permits.is_closed_to(producer) {
                return Poll::Ready(Err(Refusal::Closed));
            }
            waker.clone_from(cx.waker());
            return Poll::Pending;
        }
        self.number = None;
        Poll::Ready(Ok(Permit { executor, limit, number }))
    }
}

impl<S: Source> Drop for Waiter<'_, S> {
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let waker =
            self.executor.state.lock().waiters[self.limit as usize].leave(self.producer, number);
        if waker.is_none() {
            self.executor.give_back(self.limit);
        }
    }
}
