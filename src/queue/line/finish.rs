//! What happens to an item when its attempt has ended.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::room::Producer;
use super::state::{Activity, Effects, Phase, Running, State};
use super::worker::{Next, Place};
use super::{Entry, Line, Pool, Source};
use crate::work::{Attempt, AttemptResult, Failure, Interrupt, Outcome, Tally, Value, discard};

pub(super) struct Finished {
    pub(super) attempt: Attempt,
    pub(super) result: AttemptResult,
    /// `None` if the item was not timed.
    pub(super) took: Option<Duration>,
    /// The worker has had its thread for long enough.
    pub(super) yields: bool,
}

/// What the first visit to the lock left to do.
enum Verdict<S: Source> {
    /// A local success, which needs no settling and has been counted.
    Counted(Running<S::Item>, Next<S>),
    Unsettled(Running<S::Item>, Outcome),
    /// The line has halted, and has counted the item as aborted.
    Gone,
}

impl<S: Source> Line<S> {
    /// Accounts for the worker's item, and gives it its next one.
    #[inline]
    pub(super) fn finish(&self, place: &mut Place, finished: Finished) -> Next<S> {
        let Finished { attempt, result, took, yields } = finished;
        let verdict = self.update(|state, effects| {
            let seat = &mut state.seats[place.seat];
            let Activity::Running(running) = std::mem::replace(&mut seat.activity, Activity::Idle)
            else {
                return Verdict::Gone;
            };
            if let Some(took) = took {
                state.running_time.record(took);
                self.meter.ran(took);
            }
            if result.is_ok() && running.interrupt.is_none() && !S::is_remote(&running.entry.item) {
                self.count(state, Tally::Succeeded);
                state.backlog.release_key(&running.entry);
                return Verdict::Counted(running, self.move_on(state, effects, place, yields));
            }
            let outcome = self.judge(&running, &result);
            let seat = &mut state.seats[place.seat];
            seat.activity = Activity::Settling(outcome.tally());
            seat.abort.store(false, Ordering::Relaxed);
            Verdict::Unsettled(running, outcome)
        });
        match verdict {
            Verdict::Counted(running, next) => {
                drop(attempt);
                self.conclude(running.entry, &Outcome::Succeeded, result.ok(), &next);
                next
            }
            Verdict::Unsettled(running, outcome) => {
                discard(result);
                self.settle(place, running.entry, outcome, attempt, yields)
            }
            Verdict::Gone => {
                discard(result);
                Next::Exit
            }
        }
    }

    /// Settles an item that has left the line without a seat. The caller has raised `dismissing`.
    pub(super) fn dismiss(&self, mut entry: Entry<S::Item>, outcome: &Outcome) {
        S::settle(self, &mut entry, outcome);
        self.update(|state, _| state.dismissing -= 1);
        self.conclude(entry, outcome, None, &Next::Rest);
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
        next: &Next<S>,
    ) {
        if let Some(watch) = entry.controls.as_mut().and_then(|controls| controls.watch.take()) {
            watch.reply(outcome, value);
            if matches!(next, Next::Run(_)) {
                // Invariant 5.
                self.runtime.vacate_lifo_slot();
            }
            return discard(entry);
        }
        discard(value);
        discard(entry);
    }

    /// A local retry that this returns holds a ticket.
    fn judge(&self, running: &Running<S::Item>, result: &AttemptResult) -> Outcome {
        let Running { entry, interrupt, .. } = running;
        match Outcome::judge(result, *interrupt, S::retry(self, entry), entry.attempts) {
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
        place: &mut Place,
        mut entry: Entry<S::Item>,
        mut outcome: Outcome,
        mut attempt: Attempt,
        yields: bool,
    ) -> Next<S> {
        attempt.span().in_scope(|| S::settle(self, &mut entry, &outcome));
        let mut retry = None;
        if let Outcome::Retry(failure, delay) = &outcome
            && !S::is_remote(&entry.item)
        {
            S::restore(&mut entry.item, attempt.take_task());
            entry.pool = Some(Pool::Deferred);
            retry = Some((failure.clone(), *delay));
        }
        drop(attempt);

        let (ended, next) = self.update(|state, effects| {
            if state.phase == Phase::Halted {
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
            (ended, self.move_on(state, effects, place, yields))
        });

        if let Some(mut entry) = ended {
            if let Some((failure, _)) = retry {
                outcome = Outcome::NeverRetried(failure);
                S::settle(self, &mut entry, &outcome);
            }
            self.conclude(entry, &outcome, None, &next);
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
        place: &mut Place,
        yields: bool,
    ) -> Next<S> {
        state.running -= 1;
        self.meter.running(-1);
        if yields {
            state.seats[place.seat].activity = Activity::Searching;
            state.searching += 1;
            return Next::Yield;
        }
        self.take_next(state, effects, place)
    }
}
