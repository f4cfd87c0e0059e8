//! The one timer of a line: delays, retries, rate limits, timeouts and the warning about slow work.
//!
//! It is a task apart from the workers, so that it can cancel an item that never yields. With
//! nothing to wait for, it sets no timer.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::state::{Effects, Phase, State};
use super::{Control, Line, Source};
use crate::work::Interrupt;

/// Keeps the lock free for workers while a mass of deferred work falls due.
const MOST_PROMOTIONS: usize = 1024;
/// Within the reach of tokio's timer wheel.
const LONGEST_SLEEP: Duration = Duration::from_secs(365 * 24 * 3600);

/// Accounts for the line's work if the runtime is dropped under it.
pub(super) struct HaltOnDrop<S: Source>(pub(super) Arc<Line<S>>);

impl<S: Source> Drop for HaltOnDrop<S> {
    fn drop(&mut self) {
        self.0.halt();
    }
}

pub(super) async fn run<S: Source>(guard: HaltOnDrop<S>) {
    let line = &guard.0;
    loop {
        let now = Instant::now();
        let mut slow = Vec::new();
        let (phase, alarm) = line.update(|state, effects| {
            line.tick(state, effects, now, &mut slow);
            (state.phase, state.alarm)
        });
        for (name, running_for) in slow {
            let running_for = Duration::from_millis(running_for.as_millis() as u64);
            tracing::warn!(
                target: "sidework",
                work = name.as_str(),
                "{} {:?} has work that is still running after {}",
                S::KIND.noun(),
                line.name,
                humantime::format_duration(running_for),
            );
        }
        match alarm {
            _ if phase == Phase::Halted => return,
            Some(alarm) if alarm <= now => tokio::task::yield_now().await,
            Some(alarm) => {
                let alarm = alarm.min(now + LONGEST_SLEEP);
                let _ = tokio::time::timeout_at(alarm, line.alarm.notified()).await;
            }
            None => line.alarm.notified().await,
        }
    }
}

impl<S: Source> Line<S> {
    fn tick(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        now: Instant,
        slow: &mut Vec<(String, Duration)>,
    ) {
        // An alarm that has not rung stays, even if the item that set it has ended. Otherwise the
        // next item would have to wake this task again.
        if state.alarm.is_none_or(|alarm| alarm > now) {
            return;
        }
        if state.backlog.next_due().is_some_and(|due| due <= now) {
            state.receive_all();
            state.backlog.promote(now, MOST_PROMOTIONS);
        }
        if state.review_at.take_if(|review_at| *review_at <= now).is_some() {
            // Nothing else would end the sampling if the line has gone quiet.
            self.pace.set_brisk(false);
        }
        let mut alarms = vec![state.backlog.next_due(), state.review_at];
        for seat in &mut state.seats {
            let Some(entry) = &seat.entry else { continue };
            let (timeout, is_blocking) =
                (self.timeout_of(entry), entry.controls.as_ref().is_some_and(|c| c.blocking));
            if seat.deadline.take_if(|deadline| *deadline <= now).is_some() {
                if seat.timed_out {
                    seat.abort.store(true, Ordering::Relaxed);
                    effects.rare().wakers.extend(seat.waker.clone());
                } else if let Some(limit) = timeout {
                    seat.timed_out = true;
                    seat.interrupt(Interrupt::Timeout(limit), effects);
                    // A thread cannot be aborted. It keeps its worker, so that the limits hold.
                    seat.deadline = (!is_blocking).then(|| now + self.policy.timeout_grace);
                }
            }
            let since = *seat.since.get_or_insert(now);
            let slow_at = since + self.policy.slow_after;
            if slow_at <= now && !seat.reported_slow {
                seat.reported_slow = true;
                slow.extend(seat.entry.as_ref().map(|entry| (S::describe(entry), now - since)));
            }
            alarms.extend([seat.deadline, (!seat.reported_slow).then_some(slow_at)]);
        }
        state.alarm = alarms.into_iter().flatten().min();
    }
}
