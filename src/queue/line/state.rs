//! What a line keeps under its lock, and the rule that decides when to wake a worker.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::{Context, Waker};

use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::pace::{RateWindow, Stamp};
use super::room::Waiters;
use super::{Entry, Line, Pool, Source, Timing, worker};
use crate::config::Policy;
use crate::work::{Counts, Interrupt, Scope, Tally};

/// The most items to take from the channel in one visit.
const BATCH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The host is starting: work is accepted, and waits.
    Held,
    Open,
    /// Running work has been cancelled, and nothing new starts.
    Cancelling,
    /// Everything has been accounted for.
    Halted,
}

/// What every item writes comes first, so that few cache lines follow the lock from core to core.
#[repr(C)]
pub(super) struct State<T> {
    pub(super) counts: Counts,
    pub(super) started: u64,
    pub(super) running: usize,
    pub(super) backlog: Backlog<T>,

    pub(super) phase: Phase,
    pub(super) paused: bool,
    pub(super) receiver: mpsc::Receiver<Entry<T>>,
    received: Vec<Entry<T>>,

    /// Indexed by [`Pool`].
    pub(super) waiters: [Waiters; 2],
    /// Producers that have been handed a ticket, and do not know yet.
    pub(super) unwoken: Vec<Waker>,
    pub(super) rate: Option<RateWindow>,

    /// One for each worker so far. Workers are spawned as they are needed.
    pub(super) seats: Vec<Seat<T>>,
    /// The most recently used seat is last, and is woken first: its memory is still in the cache.
    pub(super) idle: Vec<usize>,
    pub(super) searching: usize,

    /// Items that are being settled without having had a seat.
    pub(super) dismissing: usize,

    pub(super) retries: u64,
    pub(super) waiting_time: Timing,
    pub(super) running_time: Timing,

    /// The time of the last start, if it was timed.
    pub(super) last_start: Option<Instant>,
    /// When the newest item was accepted, if it was timed.
    pub(super) last_arrival: Option<Stamp>,
    /// When the pace was last checked.
    pub(super) checkpoint: Option<Instant>,
    /// When the clock task will look at the items that a brisk line started without timing them.
    pub(super) review_at: Option<Instant>,
    /// `started`, and the time since which a full line has stayed at that count.
    pub(super) standstill: Option<(u64, Instant)>,
    pub(super) alarm: Option<Instant>,
    /// Someone waits for the line to fall quiet.
    pub(super) observed: bool,
}

/// A worker's place. Its fields are written where they stand: building a struct for each item and
/// moving it in costs a fifth of a tiny job.
#[repr(align(64))]
pub(super) struct Seat<T> {
    pub(super) activity: Activity,
    /// `None` until the worker's task first runs.
    pub(super) waker: Option<Waker>,
    /// Tells the worker to drop its item. Outside the lock, as it is read before each poll.
    pub(super) abort: Arc<AtomicBool>,

    /// The item that runs. The fields below describe its attempt.
    pub(super) entry: Option<Entry<T>>,
    pub(super) id: u64,
    pub(super) token: Option<CancellationToken>,
    pub(super) interrupt: Option<Interrupt>,
    /// `None` until the review, if the start was not timed.
    pub(super) since: Option<Instant>,
    /// When it times out; after that, when it is aborted.
    pub(super) deadline: Option<Instant>,
    pub(super) timed_out: bool,
    pub(super) reported_slow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    Idle,
    /// Awake, and bound to look at the backlog before it runs anything.
    Searching,
    Running,
    /// Logging and recording outside the lock. Halting counts the item this way.
    Settling(Tally),
}

impl<T> Seat<T> {
    fn new(abort: Arc<AtomicBool>) -> Self {
        Self {
            activity: Activity::Searching,
            waker: None,
            abort,
            entry: None,
            id: 0,
            token: None,
            interrupt: None,
            since: None,
            deadline: None,
            timed_out: false,
            reported_slow: false,
        }
    }

    /// Cancels the token of the item that runs. The first reason stands, but a timeout, which
    /// would lead to a retry, gives way to a request, and a reason that does not count gives way
    /// to any.
    pub(super) fn interrupt(&mut self, reason: Interrupt, effects: &mut Effects) {
        if self.effective_interrupt().is_none() || (reason == Interrupt::Request && self.timed_out)
        {
            self.interrupt = Some(reason);
        }
        effects.rare().tokens.extend(self.token.clone());
    }

    /// The interrupt that decides the outcome. A handler that never asked for its token cannot have
    /// stopped early for shutdown or a lost lease, so its own result stands.
    #[inline]
    pub(super) fn effective_interrupt(&self) -> Option<Interrupt> {
        self.interrupt.filter(|reason| self.token.is_some() || !reason.is_blameless())
    }
}

/// What a change of state owes the outside, done once the lock is released (invariant 4).
#[derive(Default)]
pub(super) struct Effects {
    worker: Option<Waker>,
    producer: Option<Waker>,
    rare: Option<Box<RareEffects>>,
    clock: bool,
    quiet: bool,
    /// The caller goes on to run an item.
    pub(super) runs_next: bool,
}

#[derive(Default)]
pub(super) struct RareEffects {
    spawn: Option<(usize, Arc<AtomicBool>)>,
    pub(super) wakers: Vec<Waker>,
    pub(super) tokens: Vec<CancellationToken>,
}

impl Effects {
    fn wake_producer(&mut self, waker: Waker) {
        if let Some(earlier) = self.producer.replace(waker) {
            self.rare().wakers.push(earlier);
        }
    }

    pub(super) fn rare(&mut self) -> &mut RareEffects {
        self.rare.get_or_insert_default()
    }
}

impl<T> State<T> {
    pub(super) fn new(receiver: mpsc::Receiver<Entry<T>>, policy: &Policy) -> Self {
        Self {
            phase: Phase::Held,
            paused: false,
            receiver,
            received: Vec::new(),
            backlog: Backlog::default(),
            waiters: Default::default(),
            rate: policy.rate_limit.map(RateWindow::new),
            unwoken: Vec::new(),
            last_arrival: None,
            seats: Vec::new(),
            idle: Vec::new(),
            searching: 0,
            running: 0,
            dismissing: 0,
            counts: Counts::default(),
            started: 0,
            retries: 0,
            waiting_time: Timing::default(),
            running_time: Timing::default(),
            last_start: None,
            checkpoint: None,
            review_at: None,
            standstill: None,
            alarm: None,
            observed: false,
        }
    }

    /// Moves a batch from the channel to the backlog. It stops at a send that is half done, whose
    /// producer has yet to look at `wants_wake`.
    fn receive_batch(&mut self) {
        // Far cheaper than polling, which registers a waker.
        if self.receiver.is_empty() {
            return;
        }
        let batch = self.receiver.recv_many(&mut self.received, BATCH);
        // Workers yield by rules of their own, and are woken through `wants_wake`.
        let _ =
            pin!(tokio::task::unconstrained(batch)).poll(&mut Context::from_waker(Waker::noop()));
        self.counts.accepted += self.received.len() as u64;
        self.last_arrival = self.received.last().and_then(|entry| entry.ready_at);
        self.backlog.extend_plain(self.received.drain(..));
    }

    /// Moves everything whose send has completed from the channel to the backlog.
    pub(super) fn receive_all(&mut self) {
        while let Ok(entry) = self.receiver.try_recv() {
            self.take_in(entry);
        }
    }

    pub(super) fn take_in(&mut self, entry: Entry<T>) {
        self.counts.accepted += 1;
        self.last_arrival = entry.ready_at;
        self.backlog.extend_plain(std::iter::once(entry));
    }

    /// Whether an item may start now.
    #[inline]
    pub(super) fn can_start(&mut self, effects: &mut Effects) -> bool {
        if self.phase != Phase::Open || self.paused {
            return false;
        }
        if !self.backlog.has_normal() {
            self.receive_batch();
        }
        if !self.backlog.has_ready() {
            return false;
        }
        let blocked = self.rate.as_mut().and_then(|rate| rate.blocked_until(Instant::now()));
        blocked.inspect(|&until| self.set_alarm(until, effects)).is_none()
    }

    /// Has the clock task look at the line no later than `time`.
    pub(super) fn set_alarm(&mut self, time: Instant, effects: &mut Effects) {
        if self.alarm.is_none_or(|alarm| time < alarm) {
            self.alarm = Some(time);
            effects.clock = true;
        }
    }

    pub(super) fn busy_seats(&mut self) -> impl Iterator<Item = &mut Seat<T>> {
        self.seats.iter_mut().filter(|seat| seat.entry.is_some())
    }

    fn wake_worker(&mut self, effects: &mut Effects) {
        self.searching += 1;
        if let Some(seat) = self.idle.pop() {
            let seat = &mut self.seats[seat];
            seat.activity = Activity::Searching;
            effects.worker.clone_from(&seat.waker);
        } else {
            let abort = Arc::new(AtomicBool::new(false));
            effects.rare().spawn = Some((self.seats.len(), Arc::clone(&abort)));
            self.seats.push(Seat::new(abort));
        }
    }
}

impl<S: Source> Line<S> {
    /// Changes the state, restores invariant 3, and then does what the change owes the outside.
    #[inline]
    pub(super) fn update<R>(
        &self,
        change: impl FnOnce(&mut State<S::Item>, &mut Effects) -> R,
    ) -> R {
        let mut effects = Effects::default();
        let mut state = self.state.lock();
        let result = change(&mut state, &mut effects);
        self.dispatch(&mut state, &mut effects);
        drop(state);
        self.apply(&mut effects);
        result
    }

    /// Gives back the ticket of an item that no longer waits.
    #[inline]
    pub(super) fn release(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        pool: Option<Pool>,
    ) {
        let Some(pool) = pool else { return };
        let Some(waker) = self.room(pool).give_back(&mut state.waiters[pool as usize]) else {
            return;
        };
        // On a brisk line, producers refill it in one go when the worker stops. Woken now, one would
        // sit in the LIFO slot, where an item that turns out to be slow would keep it. Left here,
        // it is woken by the clock's review at the latest.
        if effects.runs_next && self.pace.is_brisk() {
            state.unwoken.push(waker);
        } else {
            effects.wake_producer(waker);
        }
    }

    #[inline]
    fn dispatch(&self, state: &mut State<S::Item>, effects: &mut Effects) {
        if state.searching == 0 && state.running < self.policy.concurrency {
            let can_start = state.can_start(effects) || {
                self.wants_wake.store(true, Ordering::Relaxed);
                // Pairs with the fence in `Ticket::push`.
                fence(Ordering::SeqCst);
                state.can_start(effects)
            };
            if can_start {
                self.stop_wanting_wake();
                state.wake_worker(effects);
            }
        } else {
            self.stop_wanting_wake();
        }
        if !state.unwoken.is_empty() && (!effects.runs_next || !self.pace.is_brisk()) {
            state.unwoken.drain(..).for_each(|waker| effects.wake_producer(waker));
        }
        if state.observed && state.running == 0 {
            state.observed = false;
            effects.quiet = true;
        }
    }

    /// Writes only a change, so that producers keep their copy of the cache line.
    #[inline]
    fn stop_wanting_wake(&self) {
        if self.wants_wake.load(Ordering::Relaxed) {
            self.wants_wake.store(false, Ordering::Relaxed);
        }
    }

    #[inline]
    fn apply(&self, effects: &mut Effects) {
        let mut urgent = false;
        if let Some(waker) = effects.producer.take() {
            urgent = true;
            waker.wake();
        }
        if let Some(waker) = effects.worker.take() {
            urgent = true;
            waker.wake();
        }
        if let Some(rare) = effects.rare.take() {
            urgent = true;
            self.apply_rare(*rare);
        }
        if effects.clock {
            urgent = true;
            self.alarm.notify_one();
        }
        if effects.quiet {
            self.quiet.notify_waiters();
        }
        // Invariant 5. In a scope, the item is running already and has called into this line.
        if urgent && (effects.runs_next || Scope::current().is_some()) {
            self.runtime.vacate_lifo_slot();
        }
    }

    #[cold]
    fn apply_rare(&self, RareEffects { spawn, wakers, tokens }: RareEffects) {
        tokens.iter().for_each(CancellationToken::cancel);
        wakers.into_iter().for_each(Waker::wake);
        if let Some(((seat, abort), line)) = spawn.zip(self.this.upgrade()) {
            self.runtime.spawn(worker::run(line, seat, abort));
        }
    }
}
