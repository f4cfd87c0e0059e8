//! Getting into a line: first a ticket, then the push.
//!
//! The two are apart so that an event can hold room with all its subscribers before it goes to any.

use std::pin::Pin;
use std::sync::atomic::{Ordering, fence};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::room::{FOLLOW_UP_ALLOWANCE, Producer};
use super::state::Phase;
use super::{Entry, Line, Pool, Source};
use crate::error::{Error, ErrorKind};
use crate::work::{Interrupt, Outcome, Scope, Tally};

/// How long running work waits on a line that it has overfilled and that does not move.
const FOLLOW_UP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Full,
    Closed,
    Duplicate,
    /// The line is full, and has stood still for longer than the producer's patience.
    Stalled,
    /// As `Stalled`, for running work that may be waiting on itself.
    Stuck,
}

/// How long a full line may stand still before a producer gives up on it. `None` is for ever.
pub(crate) type Patience = Option<Duration>;

/// The ticket comes back too: shutdown waits for it, and so for whatever is done about the entry.
/// Boxed, so that a push which succeeds returns one word.
type Refused<'a, S> = Box<(Refusal, Entry<<S as Source>::Item>, Ticket<'a, S>)>;

/// Room for one item. Dropping it gives the room back.
pub(crate) struct Ticket<'a, S: Source> {
    line: &'a Line<S>,
    pool: Pool,
    number: u64,
}

impl<S: Source> Line<S> {
    #[inline]
    pub(crate) fn try_reserve(
        &self,
        pool: Pool,
        patience: Patience,
    ) -> Result<Ticket<'_, S>, Refusal> {
        match (self.take_ticket(pool, false), patience) {
            (Err(Refusal::Full), Some(patience)) if self.still_since().elapsed() >= patience => {
                Err(Refusal::Stalled)
            }
            (ticket, _) => ticket,
        }
    }

    /// The first step of a reservation that may wait. If it is `Full`, [`Self::wait_for_room`]
    /// follows.
    #[inline]
    pub(crate) fn reserve_now(&self, pool: Pool) -> Result<Ticket<'_, S>, Refusal> {
        self.take_ticket(pool, true)
    }

    /// Cancel safe: a ticket that was handed to an abandoned wait goes to the next one.
    pub(crate) async fn wait_for_room(
        &self,
        pool: Pool,
        patience: Patience,
    ) -> Result<Ticket<'_, S>, Refusal> {
        let producer = self.producer();
        let mut waiter = Waiter { line: self, pool, producer, number: None };
        let (patience, refusal) = match (producer, patience) {
            (Producer::Worker, _) => (FOLLOW_UP_PATIENCE, Refusal::Stuck),
            (Producer::Outside, Some(patience)) => (patience, Refusal::Stalled),
            (Producer::Outside, None) => return waiter.await,
        };

        let mut deadline = self.still_since() + patience;
        while deadline > Instant::now() {
            if let Ok(ticket) = tokio::time::timeout_at(deadline, &mut waiter).await {
                return ticket;
            }
            deadline = self.still_since() + patience;
        }
        Err(refusal)
    }

    /// Whether work with this unique key waits. The push checks again.
    pub(crate) fn holds_unique(&self, unique: &str) -> bool {
        self.state.lock().backlog.holds_unique(unique)
    }

    /// Accepts an item that is not to run, and settles it at once.
    pub(crate) fn settle_unstarted(&self, entry: Entry<S::Item>, outcome: &Outcome) {
        self.update(|state, _| {
            state.counts.accepted += 1;
            self.count_dismissal(state, outcome.tally());
        });
        self.dismiss(entry, outcome);
    }

    pub(crate) fn refusal_error(&self, refusal: Refusal) -> Error {
        let line = format!("{} {:?}", S::KIND.noun(), self.name);
        let (kind, message) = match refusal {
            Refusal::Full | Refusal::Stalled => (ErrorKind::Full, format!("{line} is full")),
            Refusal::Closed => {
                (ErrorKind::Closed, format!("{line} is closed: the host is shutting down"))
            }
            Refusal::Duplicate => (
                ErrorKind::Duplicate,
                format!("{line} already has work with this unique key waiting"),
            ),
            Refusal::Stuck => (
                ErrorKind::Full,
                format!(
                    "{line} is full and has not moved for {FOLLOW_UP_PATIENCE:?}; running work may \
                     exceed a capacity by {FOLLOW_UP_ALLOWANCE} items and `max_deferred` by none, \
                     and to wait longer could be a deadlock of a worker with its own line"
                ),
            ),
        };
        Error::new(kind, message)
    }

    #[inline]
    fn take_ticket(&self, pool: Pool, may_overfill: bool) -> Result<Ticket<'_, S>, Refusal> {
        let number = self.room(pool).take(|| self.producer(), may_overfill)?;
        Ok(Ticket { line: self, pool, number })
    }

    fn producer(&self) -> Producer {
        match Scope::current() {
            Some(scope) if scope.host == self.runtime.host => Producer::Worker,
            _ => Producer::Outside,
        }
    }

    /// Since when nothing has entered or left the line, which is full. Waiting for the rate limit is
    /// no standstill, so the time may lie ahead.
    pub(super) fn still_since(&self) -> Instant {
        let mut state = self.state.lock();
        state.receive_all();
        let since = match state.standstill {
            // All its room is held by publishers that wait for another line.
            _ if state.backlog.len() == 0 => Instant::now(),
            Some((started, since)) if started == state.started => since,
            _ => {
                let arrived = state.last_arrival.map(|stamp| self.pace.instant(stamp));
                let left = if state.started == 0 { arrived } else { state.last_start };
                // What was not timed may have happened just now.
                let since = arrived
                    .zip(left)
                    .map_or_else(Instant::now, |(arrived, left)| arrived.max(left));
                state.standstill = Some((state.started, since));
                since
            }
        };
        state
            .rate
            .as_ref()
            .and_then(|rate| rate.waits_until)
            .map_or(since, |until| until.max(since))
    }

    /// Wakes whoever needs waking.
    #[inline(never)]
    pub(super) fn visit(&self) {
        self.update(|_, _| ());
    }

    fn give_back(&self, pool: Pool) {
        self.update(|state, effects| self.release(state, effects, Some(pool)));
    }

    /// Work that has to wait its turn goes straight to the backlog.
    fn place(&self, mut entry: Entry<S::Item>) -> Result<(), (Refusal, Entry<S::Item>)> {
        let due = entry.controls.as_ref().and_then(|controls| controls.placement.due);
        let due = due.map(|due| Instant::now() + due.remaining());
        let cancelled = self.update(|state, effects| {
            let is_duplicate = entry.unique().is_some_and(|key| state.backlog.holds_unique(key));
            if state.phase == Phase::Halted || is_duplicate {
                return Err((
                    if is_duplicate { Refusal::Duplicate } else { Refusal::Closed },
                    entry,
                ));
            }
            // What is still in the channel was accepted earlier, and stays ahead.
            state.receive_all();
            // So does delayed work of the same key that is due, even if the clock task is behind.
            if entry.key().is_some() && state.backlog.next_due().is_some() {
                state.backlog.promote(Instant::now(), usize::MAX);
            }
            state.counts.accepted += 1;
            state.last_arrival = entry.ready_at;
            if entry.watch().is_some_and(|watch| watch.is_cancelled()) {
                self.release(state, effects, entry.pool.take());
                self.count_dismissal(state, Tally::Cancelled);
                return Ok(Some(entry));
            }
            self.meter.waiting(entry.pool, 1);
            if let Some(due) = due {
                state.set_alarm(due, effects);
            }
            state.backlog.insert(entry, due);
            Ok(None)
        })?;
        if let Some(entry) = cancelled {
            self.dismiss(entry, &Outcome::Cancelled(Interrupt::Request));
        }
        Ok(())
    }
}

impl<'a, S: Source> Ticket<'a, S> {
    /// Accepts the entry, or hands it back.
    #[inline(always)]
    pub(crate) fn push(self, mut entry: Entry<S::Item>) -> Result<(), Refused<'a, S>> {
        let Self { line, pool, number } = self;
        std::mem::forget(self);
        entry.pool = Some(pool);
        entry.ready_at = line.pace.stamp_if_sampled(number);
        let refuse = |(refusal, entry)| Box::new((refusal, entry, Self { line, pool, number }));
        if !entry.is_plain() {
            return line.place(entry).map_err(refuse);
        }
        line.meter.waiting(entry.pool, 1);
        // The channel holds as many items as there are tickets, so only halting can refuse this.
        if let Err(refused) = line.sender.try_send(entry) {
            line.meter.waiting(Some(pool), -1);
            return Err(refuse((Refusal::Closed, refused.into_inner())));
        }
        // Pairs with the fence in `dispatch`: either it sees this item, or this sees its flag.
        fence(Ordering::SeqCst);
        if line.wants_wake.load(Ordering::Relaxed) && line.wants_wake.swap(false, Ordering::Relaxed)
        {
            line.visit();
        }
        Ok(())
    }
}

impl<S: Source> Drop for Ticket<'_, S> {
    fn drop(&mut self) {
        self.line.give_back(self.pool);
    }
}

struct Waiter<'a, S: Source> {
    line: &'a Line<S>,
    pool: Pool,
    producer: Producer,
    /// Its place among the waiters, while it has one or an unclaimed ticket.
    number: Option<u64>,
}

impl<'a, S: Source> Future for Waiter<'a, S> {
    type Output = Result<Ticket<'a, S>, Refusal>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { line, pool, producer, number } = *self;
        let room = line.room(pool);
        let Some(number) = number else {
            // Tickets come back under the lock, so none is missed between this try and joining.
            let mut state = line.state.lock();
            return match room.take(|| producer, true) {
                Err(Refusal::Full) => {
                    self.number =
                        Some(state.waiters[pool as usize].join(producer, cx.waker().clone()));
                    Poll::Pending
                }
                taken => Poll::Ready(taken.map(|number| Ticket { line, pool, number })),
            };
        };
        if !room.has_served(producer, number)
            && let Some(waker) = line.state.lock().waiters[pool as usize].waker(producer, number)
        {
            if room.is_closed_to(producer) {
                return Poll::Ready(Err(Refusal::Closed));
            }
            waker.clone_from(cx.waker());
            return Poll::Pending;
        }
        self.number = None;
        Poll::Ready(Ok(Ticket { line, pool, number }))
    }
}

impl<S: Source> Drop for Waiter<'_, S> {
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let waker = self.line.state.lock().waiters[self.pool as usize].leave(self.producer, number);
        if waker.is_none() {
            self.line.give_back(self.pool);
        }
    }
}
