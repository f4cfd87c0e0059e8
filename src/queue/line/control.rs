//! Steering a line from outside: opening, pausing, cancelling, and the steps of shutdown.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::mpsc::error::TryRecvError;
use tokio_util::sync::CancellationToken;

use super::room::Room;
use super::state::{Activity, Effects, Phase, State};
use super::worker::Next;
use super::{Entry, Line, Pool, RunningWork, Source, Stats, Whereabouts};
use crate::work::{Interrupt, Outcome, Tally, must_log};

/// How many different names a warning about work left undone lists.
const MOST_NAMES: usize = 20;

/// What may be left in a line that counts as quiet. Paused work always may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quiet {
    /// Delays and retries that are not yet due.
    Drained,
    #[cfg(feature = "testing")]
    Idle,
}

/// A line of any kind of work, as the host sees it.
#[async_trait]
pub(crate) trait Control: Send + Sync {
    fn name(&self) -> &str;
    fn stats(&self) -> Stats;
    fn running_work(&self) -> Vec<RunningWork>;
    fn is_running(&self) -> bool;
    /// Whether it is full, and has not moved for `patience`.
    fn is_stalled(&self, patience: Duration) -> bool;
    fn set_paused(&self, paused: bool);
    /// Cancels the token of the running item with this id, if it still runs.
    fn cancel_running(&self, id: u64) -> bool;

    /// Lets work start.
    fn open(&self);
    /// Refuses all but follow-ups, and sends waiting producers away.
    fn close(&self);
    /// Waits until nothing runs or can start, and gives a number that changes with any activity.
    async fn quiet(&self, until: Quiet) -> u64;
    /// Cancels the tokens of running work, and starts nothing more.
    fn cancel_all(&self);
    /// Aborts what runs, and accounts for everything that is left.
    fn halt(&self);
}

#[async_trait]
impl<S: Source> Control for Line<S> {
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

    fn is_stalled(&self, patience: Duration) -> bool {
        let is_full = self.update(|_, _| self.room(Pool::Capacity).is_full());
        is_full && self.still_since().elapsed() >= patience
    }

    fn set_paused(&self, paused: bool) {
        self.update(|state, _| state.paused = paused);
    }

    fn cancel_running(&self, id: u64) -> bool {
        self.update(|state, effects| {
            let seat = state.busy_seats().find(|seat| self.runtime.host.work_id(seat.id) == id);
            seat.map(|seat| seat.interrupt(Interrupt::Request, effects)).is_some()
        })
    }

    fn open(&self) {
        self.update(|state, _| {
            if state.phase == Phase::Held {
                state.phase = Phase::Open;
            }
        });
    }

    fn close(&self) {
        self.update(|state, effects| {
            self.rooms.iter().for_each(Room::close);
            wake_producers(state, effects);
        });
    }

    async fn quiet(&self, until: Quiet) -> u64 {
        loop {
            let changed = self.quiet.notified();
            if let Some(activity) = self.check_quiet(until) {
                return activity;
            }
            changed.await;
        }
    }

    fn cancel_all(&self) {
        self.update(|state, effects| {
            if state.phase != Phase::Halted {
                state.phase = Phase::Cancelling;
            }
            state.busy_seats().for_each(|seat| seat.interrupt(Interrupt::Shutdown, effects));
        });
    }

    fn halt(&self) {
        let Some(left) = self.update(|state, effects| self.empty(state, effects)) else { return };
        self.alarm.notify_one();
        self.warn_of_undone(&left);
        for (mut entry, outcome) in left {
            S::settle(self, &mut entry, &outcome);
            self.conclude(entry, &outcome, None, Next::Rest);
        }
        self.source.release();
    }
}

type Left<T> = Vec<(Entry<T>, Outcome)>;

impl<S: Source> Line<S> {
    /// The token of a running item that was started without one.
    pub(crate) fn token_for(&self, seat: usize, id: u64) -> CancellationToken {
        let token = CancellationToken::new();
        let mut state = self.state.lock();
        let seat = &mut state.seats[seat];
        // An attempt that is over has no more to do, and its tasks can be told nothing later.
        let mut is_cancelled = true;
        if seat.id == id && seat.entry.is_some() {
            // Copies of a context share their token.
            if let Some(earlier) = &seat.token {
                return earlier.clone();
            }
            seat.token = Some(token.clone());
            is_cancelled = seat.interrupt.is_some();
        }
        if is_cancelled {
            token.cancel();
        }
        token
    }

    /// Cancels the job whose handle has this id, whether it waits or runs.
    pub(crate) fn cancel_watched(&self, id: u64, place: &Whereabouts) {
        let removed = self.update(|state, effects| {
            let is_it =
                |entry: &Entry<S::Item>| entry.watch().is_some_and(|watch| watch.id() == id);
            if let Some(seat) =
                state.busy_seats().find(|seat| seat.entry.as_ref().is_some_and(is_it))
            {
                seat.interrupt(Interrupt::Request, effects);
                return None;
            }
            let mut entry = state.backlog.remove(id, place)?;
            self.meter.waiting(entry.pool, -1);
            self.release(state, effects, entry.pool.take());
            self.count_dismissal(state, Tally::Cancelled);
            Some(entry)
        });
        if let Some(entry) = removed {
            self.dismiss(entry, &Outcome::Cancelled(Interrupt::Request));
        }
    }

    #[cfg(feature = "testing")]
    pub(crate) fn waiting_names(&self) -> Vec<String> {
        let mut state = self.state.lock();
        state.receive_all();
        state.backlog.entries().map(S::describe).collect()
    }

    /// For a recorder, whose jobs are not meant to run and so need no warning.
    #[cfg(feature = "testing")]
    pub(crate) fn forget_waiting(&self) {
        let forgotten = self.update(|state, _| {
            state.receive_all();
            std::mem::take(&mut state.backlog)
        });
        drop(forgotten);
    }

    fn check_quiet(&self, until: Quiet) -> Option<u64> {
        let mut state = self.state.lock();
        state.receive_all();
        // A producer between its ticket and its push is about to be told `Ok`.
        let is_pushing = [Pool::Capacity, Pool::Deferred]
            .into_iter()
            .any(|pool| self.room(pool).held() > state.backlog.tickets(pool) as u64);
        let has_work =
            state.backlog.has_ready() || (until != Quiet::Drained && state.backlog.len() > 0);
        let is_busy = state.running > 0
            || state.dismissing > 0
            || (is_pushing && state.phase != Phase::Cancelling)
            || (has_work && state.phase == Phase::Open && !state.paused);
        state.observed |= is_busy;
        (!is_busy).then_some(state.counts.accepted + state.started)
    }

    /// Halts the line and counts all that is in it. `None` if it had halted before.
    fn empty(&self, state: &mut State<S::Item>, effects: &mut Effects) -> Option<Left<S::Item>> {
        if std::mem::replace(&mut state.phase, Phase::Halted) == Phase::Halted {
            return None;
        }
        self.rooms.iter().for_each(Room::halt);
        wake_producers(state, effects);
        state.receiver.close();
        // A send that began before the close still completes, within a few instructions.
        loop {
            match state.receiver.try_recv() {
                Ok(entry) => state.take_in(entry),
                Err(TryRecvError::Empty) => std::thread::yield_now(),
                Err(TryRecvError::Disconnected) => break,
            }
        }

        let mut left = Vec::new();
        for index in 0..state.seats.len() {
            let seat = &mut state.seats[index];
            seat.abort.store(true, Ordering::Relaxed);
            effects.rare().wakers.extend(seat.waker.take());
            match std::mem::replace(&mut seat.activity, Activity::Idle) {
                Activity::Running => {
                    seat.interrupt(Interrupt::Shutdown, effects);
                    left.extend(seat.entry.take().map(|entry| (entry, Outcome::Aborted)));
                }
                Activity::Settling(tally) => self.count(state, tally),
                Activity::Idle | Activity::Searching => continue,
            }
            self.meter.running(-1);
        }
        state.running = 0;
        for mut entry in std::mem::take(&mut state.backlog).into_entries() {
            self.meter.waiting(entry.pool, -1);
            self.release(state, effects, entry.pool.take());
            let outcome =
                entry.last_failure().cloned().map_or(Outcome::NeverStarted, Outcome::NeverRetried);
            left.push((entry, outcome));
        }
        left.iter().for_each(|(_, outcome)| self.count(state, outcome.tally()));
        Some(left)
    }

    fn warn_of_undone(&self, left: &Left<S::Item>) {
        let mut groups: BTreeMap<&str, BTreeMap<String, usize>> = BTreeMap::new();
        for (entry, outcome) in left {
            let fate = match outcome {
                Outcome::Aborted => "aborted",
                // A store or broker takes these back, and nothing is lost.
                _ if S::is_remote(&entry.item) => continue,
                Outcome::NeverRetried(_) => "awaiting a retry",
                _ => "never started",
            };
            *groups.entry(fate).or_default().entry(S::describe(entry)).or_default() += 1;
        }
        for (fate, names) in groups {
            let count: usize = names.values().sum();
            let listed =
                names.iter().take(MOST_NAMES).map(|(name, count)| format!("{count} × {name:?}"));
            let more = (names.len() > MOST_NAMES).then(|| "…".to_owned());
            let names = listed.chain(more).collect::<Vec<_>>().join(", ");
            let (noun, name) = (S::KIND.noun(), &self.name);
            must_log!(
                WARN,
                "sidework",
                "{noun} {name:?} stopped with work left undone, {count} {fate}: {names}"
            );
        }
    }
}

fn wake_producers<T>(state: &State<T>, effects: &mut Effects) {
    effects.rare().wakers.extend(state.waiters.iter().flat_map(|waiters| waiters.wakers()));
}
