//! The one timer of an executor: delays, retries, rate limits, timeouts and the warning about slow
//! work.
//!
//! It is a task apart from the workers, so that it can cancel an item that never yields. With
//! nothing to wait for, it sets no timer.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::state::{Effects, ExecutorPhase, State};
use super::{AnyExecutor, Executor, Source};
use crate::work::Interrupt;

/// Keeps the lock free for workers while a mass of deferred work falls due.
const MOST_PROMOTIONS: usize = 1024;
/// Within the reach of tokio's timer wheel.
const LONGEST_SLEEP: Duration = Duration::from_secs(365 * 24 * 3600);

/// Accounts for the executor's work if the runtime is dropped under it.
pub(super) struct HaltOnDrop<S: Source>(pub(super) Arc<Executor<S>>);

impl<S: Source> Drop for HaltOnDrop<S> {
    fn drop(&mut self) {
        self.0.halt();
    }
}

pub(super) async fn run<S: Source>(guard: HaltOnDrop<S>) {
    let executor = &guard.0;
    loop {
        let now = Instant::now();
        let mut slow = Vec::new();
        let (phase, next_timer) = executor.update(|state, effects| {
            executor.tick(state, effects, now, &mut slow);
            (state.phase, state.next_timer)
        });
        for (name, running_for) in slow {
            let running_for = Duration::from_millis(running_for.as_millis() as u64);
            tracing::warn!(
                target: "sidework",
                work = name.as_str(),
                "{} {:?} has work that is still running after {}",
                S::NOUN,
                executor.name,
                humantime::format_duration(running_for),
            );
        }
        match next_timer {
            _ if phase == ExecutorPhase::Halted => return,
            Some(next_timer) if next_timer <= now => tokio::task::yield_now().await,
            Some(next_timer) => {
                let next_timer = next_timer.min(now + LONGEST_SLEEP);
                let _ =
                    tokio::time::timeout_at(next_timer, executor.timer_changed.notified()).await;
            }
            None => executor.timer_changed.notified().await,
        }
    }
}

impl<S: Source> Executor<S> {
    fn tick(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        now: Instant,
        slow: &mut Vec<(String, Duration)>,
    ) {
        // A timer that has not fired stays, even if the item that set it has ended. Otherwise the
        // next item would have to wake this task again.
        if state.next_timer.is_none_or(|next_timer| next_timer > now) {
            return;
        }
        if state.backlog.next_due().is_some_and(|due| due <= now) {
            state.receive_all();
            state.backlog.promote(now, MOST_PROMOTIONS);
        }
        if state.sampling_ends_at.take_if(|sampling_ends_at| *sampling_ends_at <= now).is_some() {
            // Nothing else would end the sampling if the executor has become idle.
            self.sampler.set_sampling(false);
        }
        let mut times = vec![state.backlog.next_due(), state.sampling_ends_at];
        for slot in &mut state.slots {
            let Some(entry) = &slot.entry else { continue };
            let (timeout, is_blocking) =
                (self.timeout_of(entry), entry.controls.as_ref().is_some_and(|c| c.blocking));
            if slot.deadline.take_if(|deadline| *deadline <= now).is_some() {
                if slot.timed_out {
                    slot.abort.store(true, Ordering::Relaxed);
                    effects.rare().wakers.extend(slot.waker.clone());
                } else if let Some(limit) = timeout {
                    slot.timed_out = true;
                    slot.interrupt(Interrupt::Timeout(limit), effects);
                    // A thread cannot be aborted. It keeps its worker, so that the limits hold.
                    slot.deadline = (!is_blocking).then(|| now + self.policy.timeout_grace);
                }
            }
            let since = *slot.since.get_or_insert(now);
            let slow_at = since + self.policy.slow_after;
            if slow_at <= now && !slot.reported_slow {
                slot.reported_slow = true;
                slow.extend(slot.entry.as_ref().map(|entry| (S::describe(entry), now - since)));
            }
            times.extend([slot.deadline, (!slot.reported_slow).then_some(slow_at)]);
        }
        state.next_timer = times.into_iter().flatten().min();
    }
}
