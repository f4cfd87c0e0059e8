//! What happens to an item when its attempt has ended.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::room::Producer;
use super::state::{Activity, Effects, Phase, State};
use super::worker::{Hands, Next};
use super::{Entry, Line, Pool, Source};
use crate::work::{Failure, Interrupt, Outcome, Tally, Value, discard};

impl<S: Source> Line<S> {
    /// Accounts for the worker's item, and gives it its next one.
    ///
    /// `took` is `None` for an item that was not timed. `yields` says that the worker has had its
    /// thread for long enough.
    #[inline]
    pub(super) fn finish(
        &self,
        hands: &mut Hands<S>,
        took: Option<Duration>,
        yields: bool,
    ) -> Next {
        let (mut ended, mut unsettled) = (None, None);
        let next = self.update(|state, effects| {
            let seat = &mut state.seats[hands.seat];
            ended = seat.entry.take();
            // The line has halted, and has counted the item as aborted.
            let Some(entry) = &ended else { return Next::Exit };
            if let Some(took) = took {
                state.running_time.record(took);
                self.meter.ran(took);
            }
            let failure = hands.attempt.failure.as_ref();
            if failure.is_some() || seat.interrupt.is_some() || S::is_remote(&entry.item) {
                let outcome = self.judge(entry, failure, seat.interrupt);
                seat.activity = Activity::Settling(outcome.tally());
                seat.abort.store(false, Ordering::Relaxed);
                unsettled = Some(outcome);
                return Next::Rest;
            }
            // A local success needs no settling, so this one visit to the lock does everything.
            self.count(state, Tally::Succeeded);
            state.backlog.release_key(entry);
            self.move_on(state, effects, hands, yields)
        });
        match (ended, unsettled) {
            (Some(entry), Some(outcome)) => return self.settle(hands, entry, outcome, yields),
            (Some(entry), None) if entry.controls.is_some() => {
                self.conclude(entry, &Outcome::Succeeded, hands.attempt.value.take(), next);
            }
            (entry, _) => discard(entry),
        }
        hands.attempt.clear();
        next
    }

    /// Settles an item that has left the line without a seat. The caller has raised `dismissing`.
    pub(super) fn dismiss(&self, mut entry: Entry<S::Item>, outcome: &Outcome) {
        S::settle(self, &mut entry, outcome);
        self.update(|state, _| state.dismissing -= 1);
        self.conclude(entry, outcome, None, Next::Rest);
    }

    /// Counts an item that leaves the line without a seat, ahead of [`Self::dismiss`].
    pub(super) fn count_dismissal(&self, state: &mut State<S::Item>, tally: Tally) {
        state.dismissing += 1;
        self.count(state, tally);
    }

    #[inline]
    pub(super) fn count(&self, state: &mut State<S::Item>, tally: Tally) {
        state.counts.count(tally);
        self.meter.ended(tally);
    }

    /// Tells the item's handle, if it has one, and drops the item.
    #[inline]
    pub(super) fn conclude(
        &self,
        mut entry: Entry<S::Item>,
        outcome: &Outcome,
        value: Option<Value>,
        next: Next,
    ) {
        if let Some(watch) = entry.controls.as_mut().and_then(|controls| controls.watch.take()) {
            watch.reply(outcome, value);
            if next == Next::Run {
                // Invariant 5.
                self.runtime.vacate_lifo_slot();
            }
            return discard(entry);
        }
        discard(value);
        discard(entry);
    }

    /// A local retry that this returns holds a ticket.
    fn judge(
        &self,
        entry: &Entry<S::Item>,
        failure: Option<&Failure>,
        interrupt: Option<Interrupt>,
    ) -> Outcome {
        match Outcome::judge(failure, interrupt, S::retry(self, entry), entry.attempts) {
            Outcome::Retry(failure, _)
                if !S::is_remote(&entry.item)
                    && self.room(Pool::Deferred).take(|| Producer::Worker, false).is_err() =>
            {
                Outcome::Failed(failure.with_note("not retried: max_deferred is reached"))
            }
            outcome => outcome,
        }
    }

    /// Logs and records before it counts, so that whoever sees the count also finds the record.
    fn settle(
        &self,
        hands: &mut Hands<S>,
        mut entry: Entry<S::Item>,
        mut outcome: Outcome,
        yields: bool,
    ) -> Next {
        hands.attempt.span.in_scope(|| S::settle(self, &mut entry, &outcome));
        let mut retry = None;
        if let Outcome::Retry(failure, delay) = &outcome
            && !S::is_remote(&entry.item)
        {
            S::restore(&mut entry.item, hands.attempt.take_task());
            entry.pool = Some(Pool::Deferred);
            retry = Some((failure.clone(), *delay));
        }
        hands.attempt.clear();

        let (ended, next) = self.update(|state, effects| {
            if state.phase == Phase::Halted {
                self.release(state, effects, entry.pool.take());
                return (Some(entry), Next::Exit);
            }
            if matches!(outcome, Outcome::Retry(..)) {
                state.retries += 1;
                self.meter.retried();
            }
            // The handle may have looked for the job while it was in neither seat nor backlog.
            if retry.is_some() && entry.watch().is_some_and(|watch| watch.is_cancelled()) {
                self.release(state, effects, entry.pool.take());
                (retry, outcome) = (None, Outcome::Cancelled(Interrupt::Request));
            }
            let ended = if let Some((failure, delay)) = retry.take() {
                self.defer(state, effects, entry, failure, delay);
                None
            } else {
                self.count(state, outcome.tally());
                state.backlog.release_key(&entry);
                Some(entry)
            };
            (ended, self.move_on(state, effects, hands, yields))
        });

        if let Some(mut entry) = ended {
            if let Some((failure, _)) = retry {
                outcome = Outcome::NeverRetried(failure);
                S::settle(self, &mut entry, &outcome);
            }
            self.conclude(entry, &outcome, None, next);
        }
        next
    }

    fn defer(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        mut entry: Entry<S::Item>,
        failure: Failure,
        delay: Duration,
    ) {
        let controls = entry.controls.get_or_insert_default();
        controls.last_failure = Some(failure);
        controls.due = None;
        entry.ready_at = self.pace.stamp_if_sampled(state.retries);
        let due = (!delay.is_zero()).then(|| Instant::now() + delay);
        if let Some(due) = due {
            state.set_alarm(due, effects);
        }
        self.meter.waiting(entry.pool, 1);
        state.backlog.insert(entry, due);
    }

    #[inline]
    fn move_on(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        hands: &mut Hands<S>,
        yields: bool,
    ) -> Next {
        state.running -= 1;
        self.meter.running(-1);
        if yields {
            state.seats[hands.seat].activity = Activity::Searching;
            state.searching += 1;
            return Next::Yield;
        }
        self.take_next(state, effects, hands)
    }
}
