//! Controlling an executor: opening, pausing, cancelling, and the steps of shutdown.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::backlog::Locator;
use super::permits::Permits;
use super::state::{Activity, Effects, Phase, State};
use super::{Entry, Executor, Limit, RunningWork, Source, Stats};
use crate::work::{Counter, Interrupt, Outcome, must_log};

/// How many different names a warning about work left undone lists.
const MOST_NAMES: usize = 20;

/// An executor of any kind of work, as the host sees it.
#[async_trait]
pub(crate) trait AnyExecutor: Send + Sync {
    fn name(&self) -> &str;
    fn stats(&self) -> Stats;
    fn running_work(&self) -> Vec<RunningWork>;
    fn is_running(&self) -> bool;
    /// Whether it is full, and has started nothing for `timeout`.
    fn is_stalled(&self, timeout: Duration) -> bool;
    fn set_paused(&self, paused: bool);
    /// Cancels the token of the running item with this id, if it still runs.
    fn cancel_running(&self, id: u64) -> bool;

    /// Cancels the item whose handle has this id, whether it waits or runs.
    fn cancel_by_handle(&self, id: u64, locator: &Locator);

    /// Lets work start.
    fn open(&self);
    /// Refuses all but follow-ups, waiting producers included.
    fn close(&self);
    /// Waits until nothing runs or can start, and gives a number that changes with any activity.
    /// Paused work does not count, and work that is not yet due only if `awaits_deferred`.
    async fn idle(&self, awaits_deferred: bool) -> u64;
    /// Cancels the tokens of running work, and starts nothing more.
    fn cancel_all(&self);
    /// Aborts what runs, and accounts for everything that is left.
    fn halt(&self);
}

#[async_trait]
impl<S: Source> AnyExecutor for Executor<S> {
    fn name(&self) -> &str {
        &self.name
    }

    fn stats(&self) -> Stats {
        self.read_stats()
    }

    fn running_work(&self) -> Vec<RunningWork> {
        self.read_running_work()
    }

    fn is_running(&self) -> bool {
        self.state.lock().running > 0
    }

    fn is_stalled(&self, timeout: Duration) -> bool {
        let is_full = self.update(|_, _| self.permits(Limit::Capacity).is_full());
        is_full && self.stalled_since().elapsed() >= timeout
    }

    fn set_paused(&self, paused: bool) {
        self.update(|state, _| state.paused = paused);
    }

    fn cancel_running(&self, id: u64) -> bool {
        self.update(|state, effects| {
            let slot = state.busy_slots().find(|slot| self.runtime.host.work_id(slot.id) == id);
            slot.map(|slot| slot.interrupt(Interrupt::Request, effects)).is_some()
        })
    }

    fn cancel_by_handle(&self, id: u64, locator: &Locator) {
        let removed = self.update(|state, effects| {
            let is_it = |entry: &Entry<S::Item>| entry.completion().is_some_and(|it| it.id() == id);
            if let Some(slot) = state.busy_slots().find(|it| it.entry.as_ref().is_some_and(is_it)) {
                slot.interrupt(Interrupt::Request, effects);
                return None;
            }
            let mut entry = state.backlog.remove(id, locator)?;
            self.release(state, effects, entry.limit.take());
            state.count_dismissal(Counter::Cancelled);
            Some((entry, Outcome::Cancelled(Interrupt::Request)))
        });
        self.dismiss(Vec::from_iter(removed));
    }

    fn open(&self) {
        self.update(|state, _| {
            if state.phase == Phase::Starting {
                state.phase = Phase::Open;
            }
        });
    }

    fn close(&self) {
        self.update(|state, effects| {
            self.permits.iter().for_each(Permits::close);
            wake_producers(state, effects);
        });
    }

    async fn idle(&self, awaits_deferred: bool) -> u64 {
        loop {
            let changed = self.maybe_idle.notified();
            if let Some(activity) = self.check_idle(awaits_deferred) {
                return activity;
            }
            changed.await;
        }
    }

    fn cancel_all(&self) {
        self.update(|state, _| state.phase = state.phase.max(Phase::Cancelling));
        self.interrupt_running(Interrupt::SHUTDOWN);
    }

    fn halt(&self) {
        if let Some(aborted) = self.update(|state, effects| self.abort_running(state, effects)) {
            self.timer_changed.notify_one();
            self.warn_of_undone("aborted", aborted.iter().map(|(entry, _)| S::describe(entry)));
            // What is leased goes back to its holder, and nothing is lost.
            if !self.source.is_leased() {
                let (retries, new): (Vec<_>, _) =
                    self.describe_waiting().into_iter().partition(|(_, is_retry)| *is_retry);
                self.warn_of_undone("awaiting a retry", retries.into_iter().map(|it| it.0));
                self.warn_of_undone("never started", new.into_iter().map(|it| it.0));
            }
            self.dismiss(aborted);
        }
        // Also in a second caller, which must not go on to read counts that are incomplete.
        self.dismiss_waiting();
        self.source.release();
    }
}

type Aborted<T> = Vec<(Entry<T>, Outcome)>;

impl<S: Source> Executor<S> {
    /// The token of a running item that was started without one.
    pub(crate) fn token_for(&self, slot: usize, id: u64) -> CancellationToken {
        let token = CancellationToken::new();
        let mut state = self.state.lock();
        let slot = &mut state.slots[slot];
        // An attempt that is over has no more to do, and its tasks can be told nothing later.
        let mut is_cancelled = true;
        if slot.id == id && slot.entry.is_some() {
            // Copies of a context share their token.
            if let Some(earlier) = &slot.token {
                return earlier.clone();
            }
            slot.token = Some(token.clone());
            is_cancelled = slot.interrupt.is_some();
        }
        if is_cancelled {
            token.cancel();
        }
        token
    }

    /// Cancels the tokens of all that runs.
    pub(crate) fn interrupt_running(&self, reason: Interrupt) {
        self.update(|state, effects| {
            state.busy_slots().for_each(|slot| slot.interrupt(reason, effects));
        });
    }

    /// Ends all that waits, as never started or never retried.
    pub(crate) fn dismiss_waiting(&self) {
        let waiting = self.update(|state, effects| {
            state.receive_all();
            let entries = std::mem::take(&mut state.backlog).into_entries().map(|mut entry| {
                self.release(state, effects, entry.limit.take());
                let failure = entry.last_failure().cloned();
                let outcome = failure.map_or(Outcome::NeverStarted, Outcome::NeverRetried);
                state.count_dismissal(outcome.counter());
                (entry, outcome)
            });
            entries.collect()
        });
        self.dismiss(waiting);
    }

    /// The name of each item that waits, and whether it waits for a retry.
    pub(crate) fn describe_waiting(&self) -> Vec<(String, bool)> {
        let mut state = self.state.lock();
        state.receive_all();
        state.backlog.entries().map(|it| (S::describe(it), it.last_failure().is_some())).collect()
    }

    fn check_idle(&self, awaits_deferred: bool) -> Option<u64> {
        let mut state = self.state.lock();
        state.receive_all();
        // A producer between its permit and its push is about to be told `Ok`.
        let is_pushing = [Limit::Capacity, Limit::Deferred]
            .into_iter()
            .any(|limit| self.permits(limit).held() > state.backlog.permits(limit) as u64);
        let has_work = state.backlog.has_ready() || (awaits_deferred && state.backlog.len() > 0);
        let is_busy = state.running > 0
            || state.dismissing > 0
            || (is_pushing && state.phase != Phase::Cancelling)
            || (has_work && state.phase == Phase::Open && !state.paused);
        state.observed |= is_busy;
        (!is_busy).then_some(state.counts.accepted + state.started)
    }

    /// Enters the phase `Halted`, and takes the items from the workers. `None` if that was done.
    fn abort_running(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
    ) -> Option<Aborted<S::Item>> {
        if std::mem::replace(&mut state.phase, Phase::Halted) == Phase::Halted {
            return None;
        }
        self.permits.iter().for_each(Permits::halt);
        wake_producers(state, effects);
        state.close_channel();
        let mut aborted = Vec::new();
        for slot in &mut state.slots {
            slot.abort.store(true, Ordering::Relaxed);
            effects.rare().wakers.extend(slot.waker.take());
            match std::mem::replace(&mut slot.activity, Activity::Idle) {
                Activity::Running => {
                    slot.interrupt(Interrupt::SHUTDOWN, effects);
                    aborted.extend(slot.entry.take().map(|entry| (entry, Outcome::Aborted)));
                }
                Activity::Settling(counter) => state.counts.count(counter),
                Activity::Idle | Activity::Searching => {}
            }
        }
        state.running = 0;
        aborted.iter().for_each(|_| state.count_dismissal(Counter::Aborted));
        Some(aborted)
    }

    fn warn_of_undone(&self, how: &str, items: impl Iterator<Item = String>) {
        let mut names = BTreeMap::<String, usize>::new();
        items.for_each(|name| *names.entry(name).or_default() += 1);
        let count @ 1.. = names.values().sum::<usize>() else { return };
        let listed =
            names.iter().take(MOST_NAMES).map(|(name, count)| format!("{count} × {name:?}"));
        let more = (names.len() > MOST_NAMES).then(|| "…".to_owned());
        let (noun, name, names) =
            (S::NOUN, &self.name, Vec::from_iter(listed.chain(more)).join(", "));
        must_log!(
            WARN,
            "sidework",
            "{noun} {name:?} stopped with work left undone, {count} {how}: {names}"
        );
    }
}

fn wake_producers<T>(state: &State<T>, effects: &mut Effects) {
    effects.rare().wakers.extend(state.waiters.iter().flat_map(|waiters| waiters.wakers()));
}
