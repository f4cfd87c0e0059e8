//! What happens to an item when its attempt has ended.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::room::Producer;
use super::state::{Activity, Effects, Phase, State};
use super::worker::{Hands, Next};
use super::{Entry, Kind, Line, Pool, Source};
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
        let (mut ended, mut unsettled, mut retried) = (None, None, None);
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
            // A local success or retry needs no settling, so this one visit to the lock does it all.
            if failure.is_none() && seat.interrupt.is_none() && !S::is_remote(&entry.item) {
                self.count(state, Tally::Succeeded);
                state.backlog.release_key(entry);
                return self.move_on(state, effects, hands, yields);
            }
            let outcome = self.judge(entry, failure, seat.effective_interrupt());
            seat.activity = Activity::Settling(outcome.tally());
            seat.abort.store(false, Ordering::Relaxed);
            if let Outcome::Retry(failure, delay) = &outcome {
                state.retries += 1;
                self.meter.retried();
                retried = Some((entry.attempts, failure.clone(), *delay));
                if let Some(mut entry) = ended.take_if(|entry| !S::is_remote(&entry.item)) {
                    S::restore(&mut entry.item, hands.attempt.take_task());
                    self.defer(state, effects, entry, failure.clone(), *delay);
                    return self.move_on(state, effects, hands, yields);
                }
            }
            unsettled = Some(outcome);
            Next::Rest
        });
        if let Some((attempt, failure, retry_in)) = retried {
            // The span names the work.
            let _entered = hands.attempt.span.enter();
            let (item, error) = (S::KIND.item_noun(), failure.message());
            tracing::warn!(target: "sidework", attempt, error, ?retry_in, "{item} failed, and will be retried");
        }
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
        // A handler may well panic on its cancelled token, and a delivery can be run again.
        if let Some(reason) =
            interrupt.filter(|it| it.is_blameless() && S::KIND == Kind::Subscriber)
        {
            return Outcome::Cancelled(reason);
        }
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
        outcome: Outcome,
        yields: bool,
    ) -> Next {
        hands.attempt.span.in_scope(|| S::settle(self, &mut entry, &outcome));
        hands.attempt.clear();
        let next = self.update(|state, effects| {
            if state.phase == Phase::Halted {
                return Next::Exit;
            }
            self.count(state, outcome.tally());
            state.backlog.release_key(&entry);
            self.move_on(state, effects, hands, yields)
        });
        self.conclude(entry, &outcome, None, next);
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
        entry.pool = Some(Pool::Deferred);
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
