//! Controlling an executor: opening, pausing, cancelling, and the steps of shutdown.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::backlog::Locator;
use super::permits::Permits;
use super::state::{Activity, Effects, ExecutorPhase, State};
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
        self.list_work(true)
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
            if state.phase == ExecutorPhase::Starting {
                state.phase = ExecutorPhase::Open;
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
        self.update(|state, _| state.phase = state.phase.max(ExecutorPhase::Cancelling));
        self.interrupt_running(Interrupt::SHUTDOWN);
    }

    fn halt(&self) {
        let Some(left) = self.take_unfinished(true) else { return };
        self.timer_changed.notify_one();
        self.warn_of_undone(&left);
        self.dismiss(left);
        self.source.release();
    }
}

type Unfinished<T> = Vec<(Entry<T>, Outcome)>;

impl<S: Source> Executor<S> {
    /// The token of a running item that was started without one.
    pub(crate) fn token_for(&self, slot: usize, id: u64) -> CancellationToken {
        let token = CancellationToken::new();
        let mut state = self.state.lock();
        let slot = &mut state.slots[slot];
        // An attempt that has ended gets a cancelled token: nothing could cancel it later.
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

    /// Takes out and counts all that waits, for [`Self::dismiss`]. If it `halts`, all that runs too;
    /// then it gives `None` to any later caller, who so finds complete counts and nothing to do.
    pub(crate) fn take_unfinished(&self, halts: bool) -> Option<Unfinished<S::Item>> {
        self.update(|state, effects| {
            let mut left = if halts { self.abort_running(state, effects)? } else { Vec::new() };
            state.receive_all();
            for mut entry in std::mem::take(&mut state.backlog).into_entries() {
                self.release(state, effects, entry.limit.take());
                let failure = entry.last_failure().cloned();
                left.push((entry, failure.map_or(Outcome::NeverStarted, Outcome::NeverRetried)));
            }
            left.iter().for_each(|(_, outcome)| state.count_dismissal(outcome.counter()));
            Some(left)
        })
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
            || (is_pushing && state.phase != ExecutorPhase::Cancelling)
            || (has_work && state.phase == ExecutorPhase::Open && !state.paused);
        state.observed |= is_busy;
        (!is_busy).then_some(state.counts.accepted + state.started)
    }

    /// Enters the phase `Halted`, and takes the items from the workers. `None` if it had halted.
    fn abort_running(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
    ) -> Option<Unfinished<S::Item>> {
        if std::mem::replace(&mut state.phase, ExecutorPhase::Halted) == ExecutorPhase::Halted {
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
        Some(aborted)
    }

    fn warn_of_undone(&self, left: &Unfinished<S::Item>) {
        let mut groups: BTreeMap<&str, BTreeMap<String, usize>> = BTreeMap::new();
        for (entry, outcome) in left {
            let how = match outcome {
                Outcome::Aborted => "aborted",
                // What is leased goes back to its holder, and nothing is lost.
                _ if self.source.is_leased() => continue,
                Outcome::NeverRetried(_) => "awaiting a retry",
                _ => "never started",
            };
            *groups.entry(how).or_default().entry(S::describe(entry)).or_default() += 1;
        }
        for (how, names) in groups {
            let count: usize = names.values().sum();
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
}

fn wake_producers<T>(state: &State<T>, effects: &mut Effects) {
    effects.rare().wakers.extend(state.waiters.iter().flat_map(|waiters| waiters.wakers()));
}
