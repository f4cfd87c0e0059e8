//! What an executor keeps under its lock, and the rule that decides when to wake a worker.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Waker};

use tokio::sync::mpsc::{self, error::TryRecvError};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::backlog::WaitingItems;
use super::permits::Waiters;
use super::rate::RateWindow;
use super::sampler::Stamp;
use super::{Entry, Executor, Figures, Limit, Source, Timing, worker};
use crate::config::Policy;
use crate::work::{Counter, Counts, Interrupt, Scope};

/// The most items to take from the channel in one visit.
const BATCH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ExecutorPhase {
    /// The host is starting: work is accepted, and waits.
    Starting,
    Open,
    /// Running work has been cancelled, and nothing new starts.
    Cancelling,
    /// Nothing enters or starts, and what ran has been aborted.
    Halted,
}

/// Fields written for every item come first, so that few cache lines move between cores.
#[repr(C)]
pub(super) struct State<T> {
    pub(super) counts: Counts,
    pub(super) started: u64,
    pub(super) running: usize,
    pub(super) backlog: WaitingItems<T>,

    pub(super) phase: ExecutorPhase,
    pub(super) paused: bool,
    receiver: mpsc::Receiver<Entry<T>>,
    batch: Vec<Entry<T>>,
    /// How many items have come through the channel.
    pub(super) received: u64,
    pub(super) reported: Figures,

    /// Indexed by [`Limit`].
    pub(super) waiters: [Waiters; 2],
    /// Producers that have been given a permit, and not yet woken.
    pub(super) pending_wakes: Vec<Waker>,
    pub(super) rate: Option<RateWindow>,

    /// One for each worker so far. Workers are spawned as they are needed.
    pub(super) slots: Vec<WorkerSlot<T>>,
    /// The most recently used slot is last, and is woken first: its memory is still in the cache.
    pub(super) idle: Vec<usize>,
    pub(super) searching: usize,

    /// Items that are being settled without having had a slot.
    pub(super) dismissing: usize,

    pub(super) retries: u64,
    pub(super) waiting_time: Timing,
    pub(super) running_time: Timing,

    /// The time of the last start, if it was timed.
    pub(super) last_start: Option<Instant>,
    /// When the newest item was accepted, if it was timed.
    pub(super) last_arrival: Option<Stamp>,
    /// When the rate of starts was last checked.
    pub(super) checkpoint: Option<Instant>,
    /// When the timer task turns sampling off, and stamps the items that started untimed.
    pub(super) sampling_ends_at: Option<Instant>,
    /// For detecting stalls: the value of `started`, and since when it is unchanged.
    pub(super) stalled_at: Option<(u64, Instant)>,
    pub(super) next_timer: Option<Instant>,
    /// Someone waits for the executor to be idle.
    pub(super) observed: bool,
}

/// What the lock guards of one worker. Its fields are written in place: building a struct for each
/// item and moving it in costs a fifth of a tiny job.
#[repr(align(64))]
pub(super) struct WorkerSlot<T> {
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
    /// `None` until the sampling ends, if the start was not timed.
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
    /// Logging and recording outside the lock. A halt adds it to this counter.
    Settling(Counter),
}

impl<T> WorkerSlot<T> {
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
        self.interrupt.filter(|reason| self.token.is_some() || !reason.is_preemption())
    }
}

/// The wakes and cancellations that a change of state calls for, done once the lock is released
/// (invariant 4).
#[derive(Default)]
pub(super) struct Effects {
    worker: Option<Waker>,
    producer: Option<Waker>,
    rare: Option<Box<RareEffects>>,
    timer_changed: bool,
    maybe_idle: bool,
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
            phase: ExecutorPhase::Starting,
            paused: false,
            receiver,
            batch: Vec::new(),
            received: 0,
            reported: Figures::default(),
            backlog: WaitingItems::default(),
            waiters: Default::default(),
            rate: policy.rate_limit.map(RateWindow::new),
            pending_wakes: Vec::new(),
            last_arrival: None,
            slots: Vec::new(),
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
            sampling_ends_at: None,
            stalled_at: None,
            next_timer: None,
            observed: false,
        }
    }

    /// Moves a batch from the channel to the backlog. It stops at a send that is half done, whose
    /// producer has yet to look at the wake request.
    fn receive_batch(&mut self) {
        // Far cheaper than polling, which registers a waker.
        if self.receiver.is_empty() {
            return;
        }
        let receive = tokio::task::unconstrained(self.receiver.recv_many(&mut self.batch, BATCH));
        // Workers yield by rules of their own, and are woken through the wake request.
        let _ = pin!(receive).poll(&mut Context::from_waker(Waker::noop()));
        self.accept_batch();
    }

    /// Moves everything whose send has completed from the channel to the backlog.
    pub(super) fn receive_all(&mut self) {
        while let Ok(entry) = self.receiver.try_recv() {
            self.batch.push(entry);
            self.accept_batch();
        }
    }

    pub(super) fn close_channel(&mut self) {
        self.receiver.close();
        // A send that began before the close still completes, within a few instructions.
        loop {
            match self.receiver.try_recv() {
                Ok(entry) => self.batch.push(entry),
                Err(TryRecvError::Empty) => std::thread::yield_now(),
                Err(TryRecvError::Disconnected) => return self.accept_batch(),
            }
        }
    }

    #[inline]
    fn accept_batch(&mut self) {
        self.counts.accepted += self.batch.len() as u64;
        self.received += self.batch.len() as u64;
        self.last_arrival = self.batch.last().and_then(|entry| entry.ready_at);
        self.backlog.extend_plain(self.batch.drain(..));
    }

    /// Counts an item that ends without a worker, ahead of [`Executor::dismiss`].
    pub(super) fn count_dismissal(&mut self, counter: Counter) {
        self.dismissing += 1;
        self.counts.count(counter);
    }

    /// Whether an item may start now.
    #[inline]
    pub(super) fn can_start(&mut self, effects: &mut Effects) -> bool {
        if self.phase != ExecutorPhase::Open || self.paused {
            return false;
        }
        if !self.backlog.has_normal() {
            self.receive_batch();
        }
        if !self.backlog.has_ready() {
            return false;
        }
        let blocked = self.rate.as_mut().and_then(|rate| rate.blocked_until(Instant::now()));
        blocked.inspect(|&until| self.set_timer(until, effects)).is_none()
    }

    /// Has the timer task look at the executor no later than `time`.
    pub(super) fn set_timer(&mut self, time: Instant, effects: &mut Effects) {
        if self.next_timer.is_none_or(|next_timer| time < next_timer) {
            self.next_timer = Some(time);
            effects.timer_changed = true;
        }
    }

    pub(super) fn busy_slots(&mut self) -> impl Iterator<Item = &mut WorkerSlot<T>> {
        self.slots.iter_mut().filter(|slot| slot.entry.is_some())
    }

    fn wake_worker(&mut self, effects: &mut Effects) {
        self.searching += 1;
        if let Some(slot) = self.idle.pop() {
            let slot = &mut self.slots[slot];
            slot.activity = Activity::Searching;
            effects.worker.clone_from(&slot.waker);
        } else {
            let abort = Arc::new(AtomicBool::new(false));
            effects.rare().spawn = Some((self.slots.len(), Arc::clone(&abort)));
            self.slots.push(WorkerSlot::new(abort));
        }
    }
}

impl<S: Source> Executor<S> {
    /// Changes the state, restores invariant 3, and then applies the effects.
    #[inline]
    pub(super) fn update<R>(
        &self,
        change: impl FnOnce(&mut State<S::Item>, &mut Effects) -> R,
    ) -> R {
        let mut effects = Effects::default();
        let mut state = self.state.lock();
        let result = change(&mut state, &mut effects);
        self.dispatch(&mut state, &mut effects);
        if self.meter.is_some() {
            self.unlock_and_report(state);
        } else {
            drop(state);
        }
        self.apply(&mut effects);
        result
    }

    /// Gives back the permit of an item that no longer waits.
    #[inline]
    pub(super) fn release(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        limit: Option<Limit>,
    ) {
        let Some(limit) = limit else { return };
        let Some(waker) = self.permits(limit).give_back(&mut state.waiters[limit as usize]) else {
            return;
        };
        // While sampling, producers refill the executor in one go when the worker stops. Woken now,
        // one would sit in the LIFO slot, where an item that turns out to be slow would keep it.
        // Left here, it is woken by the timer task at the latest.
        if effects.runs_next && self.sampler.is_sampling() {
            state.pending_wakes.push(waker);
        } else {
            effects.wake_producer(waker);
        }
    }

    #[inline]
    fn dispatch(&self, state: &mut State<S::Item>, effects: &mut Effects) {
        if state.searching == 0 && state.running < self.policy.concurrency {
            if self.wake_request.find_work_or_request(|| state.can_start(effects)) {
                state.wake_worker(effects);
            }
        } else {
            self.wake_request.withdraw();
        }
        if !state.pending_wakes.is_empty() && (!effects.runs_next || !self.sampler.is_sampling()) {
            state.pending_wakes.drain(..).for_each(|waker| effects.wake_producer(waker));
        }
        if state.observed && state.running == 0 {
            state.observed = false;
            effects.maybe_idle = true;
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
        if effects.timer_changed {
            urgent = true;
            self.timer_changed.notify_one();
        }
        if effects.maybe_idle {
            self.maybe_idle.notify_waiters();
        }
        // Invariant 5. In a scope, the item is running already and has called into this executor.
        if urgent && (effects.runs_next || Scope::current().is_some()) {
            self.runtime.vacate_lifo_slot();
        }
    }

    #[cold]
    fn apply_rare(&self, RareEffects { spawn, wakers, tokens }: RareEffects) {
        tokens.iter().for_each(CancellationToken::cancel);
        wakers.into_iter().for_each(Waker::wake);
        if let Some(((slot, abort), executor)) = spawn.zip(self.this.upgrade()) {
            self.runtime.spawn(worker::run(executor, slot, abort));
        }
    }
}
