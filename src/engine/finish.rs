//! What happens to an item when its attempt has ended.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::permits::Producer;
use super::state::{Activity, Effects, ExecutorPhase, State};
use super::worker::{Next, WorkerState};
use super::{Entry, Executor, Limit, Source};
use crate::work::{Counter, Failure, Interrupt, Outcome, Value, discard};

impl<S: Source> Executor<S> {
    /// Accounts for the worker's item, and gives it its next one.
    ///
    /// `took` is `None` for an item that was not timed. `yields` says that the worker has had its
    /// thread for long enough.
    #[inline]
    pub(super) fn finish(
        &self,
        worker: &mut WorkerState<S>,
        took: Option<Duration>,
        yields: bool,
    ) -> Next {
        let (mut ended, mut unsettled, mut retried) = (None, None, None);
        let next = self.update(|state, effects| {
            let slot = &mut state.slots[worker.slot];
            ended = slot.entry.take();
            // The executor has halted, and has counted the item as aborted.
            let Some(entry) = &ended else { return Next::Exit };
            if let Some(took) = took {
                state.running_time.record(took);
            }
            let (failure, is_leased) = (worker.attempt.failure.as_ref(), self.source.is_leased());
            // Unless it is leased, a success or a retry needs no settling, and so no second lock.
            if failure.is_none() && slot.interrupt.is_none() && !is_leased {
                state.counts.count(Counter::Succeeded);
                state.backlog.release_key(entry);
                return self.next_item(state, effects, worker, yields);
            }
            let outcome = self.outcome_of(entry, failure, slot.effective_interrupt());
            slot.activity = Activity::Settling(outcome.counter());
            slot.abort.store(false, Ordering::Relaxed);
            if let Outcome::Retry(failure, delay) = &outcome {
                state.retries += 1;
                retried = Some((entry.attempts, failure.clone(), *delay));
                if let Some(mut entry) = ended.take_if(|_| !is_leased) {
                    S::restore(&mut entry.item, worker.attempt.take_task());
                    self.defer(state, effects, entry, failure.clone(), *delay);
                    return self.next_item(state, effects, worker, yields);
                }
            }
            unsettled = Some(outcome);
            Next::Sleep
        });
        if let Some((attempt, failure, retry_in)) = retried {
            // The span names the work.
            let _entered = worker.attempt.span.enter();
            let (item, error) = (S::ITEM_NOUN, failure.message());
            tracing::warn!(target: "sidework", attempt, error, ?retry_in, "{item} failed, and will be retried");
        }
        match (ended, unsettled) {
            (Some(entry), Some(outcome)) => return self.settle(worker, entry, outcome, yields),
            (Some(entry), None) if entry.controls.is_some() => {
                self.complete(entry, &Outcome::Succeeded, worker.attempt.value.take(), next);
            }
            (entry, _) => discard(entry),
        }
        worker.attempt.clear();
        next
    }

    /// Settles items that end without a worker. The caller has counted their dismissal.
    pub(crate) fn dismiss(&self, entries: Vec<(Entry<S::Item>, Outcome)>) {
        for (entry, outcome) in entries {
            S::settle(self, &entry, &outcome);
            self.update(|state, _| state.dismissing -= 1);
            self.complete(entry, &outcome, None, Next::Sleep);
        }
    }

    /// Tells the item's handle, if it has one, and drops the item.
    #[inline]
    fn complete(
        &self,
        mut entry: Entry<S::Item>,
        outcome: &Outcome,
        value: Option<Value>,
        next: Next,
    ) {
        if let Some(completion) =
            entry.controls.as_mut().and_then(|controls| controls.completion.take())
        {
            completion.reply(outcome, value);
            if next == Next::Run {
                // Invariant 5.
                self.runtime.vacate_lifo_slot();
            }
            return discard(entry);
        }
        discard(value);
        discard(entry);
    }

    /// For a retry it takes a `Deferred` permit, unless the item is leased.
    fn outcome_of(
        &self,
        entry: &Entry<S::Item>,
        failure: Option<&Failure>,
        interrupt: Option<Interrupt>,
    ) -> Outcome {
        if let Some(reason) = interrupt.filter(|it| it.is_preemption() && S::CAN_RERUN) {
            return Outcome::Cancelled(reason);
        }
        match Outcome::of_attempt(failure, interrupt, S::retry(self, entry), entry.attempts) {
            Outcome::Retry(failure, _)
                if !self.source.is_leased()
                    && self.permits(Limit::Deferred).take(|| Producer::Worker, false).is_err() =>
            {
                Outcome::Failed(failure.with_note("not retried: max_deferred is reached"))
            }
            outcome => outcome,
        }
    }

    /// Logs and records before it counts, so that whoever sees the count also finds the record.
    fn settle(
        &self,
        worker: &mut WorkerState<S>,
        entry: Entry<S::Item>,
        outcome: Outcome,
        yields: bool,
    ) -> Next {
        worker.attempt.span.in_scope(|| S::settle(self, &entry, &outcome));
        worker.attempt.clear();
        let next = self.update(|state, effects| {
            if state.phase == ExecutorPhase::Halted {
                return Next::Exit;
            }
            state.counts.count(outcome.counter());
            state.backlog.release_key(&entry);
            self.next_item(state, effects, worker, yields)
        });
        self.complete(entry, &outcome, None, next);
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
        entry.limit = Some(Limit::Deferred);
        entry.ready_at = self.sampler.stamp_if_sampled(state.retries);
        let due = (!delay.is_zero()).then(|| Instant::now() + delay);
        if let Some(due) = due {
            state.set_timer(due, effects);
        }
        state.backlog.insert(entry, due);
    }

    #[inline]
    fn next_item(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        worker: &mut WorkerState<S>,
        yields: bool,
    ) -> Next {
        state.running -= 1;
        if yields {
            state.slots[worker.slot].activity = Activity::Searching;
            state.searching += 1;
            return Next::Yield;
        }
        self.take_next(state, effects, worker)
    }
}
