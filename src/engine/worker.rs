//! A worker: a long-lived task that runs items inline, one after another.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::sampler::{CHECK_EVERY, SAMPLING_WITHIN};
use super::state::{Activity, Effects, ExecutorPhase, State};
use super::{AttemptInfo, Entry, Executor, Source};
use crate::work::{Attempt, Origin, Scope};

/// A worker yields its thread after this many items in a row, or after this long.
const LONGEST_STREAK: u32 = 256;
const LONGEST_SLICE: Duration = Duration::from_millis(1);
/// How soon the timer task sees an item that was started without being timed.
const SAMPLING_LASTS: Duration = Duration::from_millis(50);

/// What a worker does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Run,
    /// Wait to be woken.
    Sleep,
    /// Let other tasks run, then look again.
    Yield,
    Exit,
}

/// What a worker owns, and lends to each change under the lock. As with a slot, its fields are
/// written in place.
pub(super) struct WorkerState<S: Source> {
    pub(super) slot: usize,
    pub(super) attempt: Attempt,
    /// The slot's copy of the next job's token, made ahead so as not to allocate under the lock.
    /// Taking a job swaps it for the last job's, which is dropped outside.
    pub(super) token: Option<CancellationToken>,
    launch: Option<S::Launch>,
    info: AttemptInfo,
    repeatable: bool,
    /// Producers are to be woken when this worker gives its thread up.
    has_pending_wakes: bool,
    origin: Option<Arc<Origin>>,
    /// When the item started, if it is timed.
    started_at: Option<Instant>,
    /// How long it had waited, if that is timed and there is a meter to tell.
    waited: Option<Duration>,
}

/// How long a worker has had its thread.
#[derive(Default)]
struct Slice {
    streak: u32,
    began: Option<Instant>,
}

pub(super) async fn run<S: Source>(
    executor: Arc<Executor<S>>,
    slot: usize,
    abort: Arc<AtomicBool>,
) {
    let Some(context) = S::worker(&executor, slot) else { return };
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    executor.state.lock().slots[slot].waker = Some(waker.clone());
    let mut worker = WorkerState::new(slot);
    let mut slice = Slice::default();
    let mut next = executor.find_work(&mut worker);
    loop {
        if next == Next::Exit {
            return;
        }
        if next != Next::Run {
            if next == Next::Yield {
                // Unlike `yield_now`, this leaves the task where another thread can steal it.
                waker.wake_by_ref();
            }
            suspend().await;
            slice = Slice::default();
            next = executor.find_work(&mut worker);
            continue;
        }

        executor.runtime.note_activity();
        if let Some(waited) = worker.waited {
            worker.waited = None;
            executor.report(|meter| meter.waited(waited));
        }
        slice.streak += 1;
        if worker.start(&executor, &context, &mut Context::from_waker(&waker)).is_pending() {
            if worker.has_pending_wakes {
                executor.wake_waiting();
            }
            suspend().await;
            let attempt = &mut worker.attempt;
            poll_fn(
                |cx| if abort.load(Ordering::Relaxed) { attempt.abort() } else { attempt.poll(cx) },
            )
            .await;
            slice = Slice::default();
        }

        let mut yields = slice.streak >= LONGEST_STREAK;
        let took = worker.started_at.map(|started_at| {
            let now = Instant::now();
            yields |=
                slice.streak > 0 && now - *slice.began.get_or_insert(started_at) > LONGEST_SLICE;
            executor.report(|meter| meter.ran(now - started_at));
            now - started_at
        });
        worker.renew_token();
        next = executor.finish(&mut worker, took, yields);
    }
}

/// Returns to the scheduler once.
async fn suspend() {
    let mut resumed = false;
    poll_fn(
        |_| if std::mem::replace(&mut resumed, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await;
}

impl<S: Source> WorkerState<S> {
    fn new(slot: usize) -> Self {
        let mut worker = Self {
            slot,
            attempt: Attempt::new(),
            token: None,
            launch: None,
            info: AttemptInfo { id: 0, attempt: 0, token: None },
            repeatable: false,
            has_pending_wakes: false,
            origin: None,
            started_at: None,
            waited: None,
        };
        worker.renew_token();
        worker
    }

    /// Tokens have no parent: a shared one would be a lock that every job takes twice.
    #[inline]
    fn renew_token(&mut self) {
        self.token = S::HAS_EAGER_TOKEN.then(CancellationToken::new);
        self.info.token = self.token.clone();
    }

    #[inline]
    fn start(
        &mut self,
        executor: &Executor<S>,
        context: &S::Worker,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let Self { attempt, launch, info, origin, .. } = self;
        let origin = origin.take();
        attempt.scope = Some(Scope::new(executor.runtime.host, origin.as_deref()));
        attempt.repeatable = self.repeatable;
        if let Some(launch) = launch.as_ref().filter(|_| Origin::is_tracing()) {
            attempt.span =
                Origin::span(origin.as_deref(), |parent| S::span(executor, launch, parent));
        }
        attempt.start(cx, |task| S::launch(context, launch, info, task))
    }
}

impl<S: Source> Executor<S> {
    fn find_work(&self, worker: &mut WorkerState<S>) -> Next {
        self.update(|state, effects| match state.slots[worker.slot].activity {
            _ if state.phase == ExecutorPhase::Halted => Next::Exit,
            Activity::Searching => {
                state.searching -= 1;
                self.take_next(state, effects, worker)
            }
            // An earlier item kept this task's waker, and has used it.
            _ => Next::Sleep,
        })
    }

    /// Moves the next item into the worker's slot, or puts the worker to sleep.
    #[inline]
    pub(super) fn take_next(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        worker: &mut WorkerState<S>,
    ) -> Next {
        let can_start = state.can_start(effects);
        let slot = &mut state.slots[worker.slot];
        let Some(entry) = can_start.then(|| state.backlog.pop_into(&mut slot.entry)).flatten()
        else {
            slot.activity = Activity::Idle;
            state.idle.push(worker.slot);
            return Next::Sleep;
        };
        state.running += 1;
        state.started += 1;
        entry.attempts = entry.attempts.saturating_add(1);
        let (limit, ready_at, timeout) =
            (entry.limit.take(), entry.ready_at.take(), self.timeout_of(entry));
        let due = entry.controls.as_ref().and_then(|controls| controls.due);

        worker.launch = Some(S::prepare(entry));
        worker.info.id = state.started;
        worker.info.attempt = entry.attempts;
        worker.repeatable = entry.controls.as_ref().is_some_and(|controls| controls.repeatable);
        worker.origin.clone_from(&entry.origin);
        worker.started_at = None;
        slot.activity = Activity::Running;
        slot.id = state.started;
        std::mem::swap(&mut slot.token, &mut worker.token);
        (slot.interrupt, slot.since, slot.deadline) = (None, None, None);
        (slot.timed_out, slot.reported_slow) = (false, false);

        effects.runs_next = true;
        self.release(state, effects, limit);
        worker.has_pending_wakes = !state.pending_wakes.is_empty();
        if state.last_start.is_some() {
            state.last_start = None;
        }
        if self.sampler.samples(state.started)
            || ready_at.is_some()
            || timeout.is_some()
            || state.rate.is_some()
        {
            let ready_at = ready_at.map(|stamp| due.unwrap_or_else(|| self.sampler.instant(stamp)));
            let now = self.time_start(state, effects, worker.slot, timeout);
            worker.started_at = Some(now);
            if let Some(ready_at) = ready_at {
                state.waiting_time.record(now - ready_at);
                worker.waited = self.meter.is_some().then(|| now - ready_at);
            }
        }
        Next::Run
    }

    #[inline]
    pub(super) fn timeout_of(&self, entry: &Entry<S::Item>) -> Option<Duration> {
        entry.controls.as_ref().and_then(|controls| controls.timeout).or(self.policy.timeout)
    }

    fn time_start(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        slot: usize,
        timeout: Option<Duration>,
    ) -> Instant {
        let now = Instant::now();
        state.last_start = Some(now);
        state.slots[slot].since = Some(now);
        if let Some(timeout) = timeout {
            state.slots[slot].deadline = Some(now + timeout);
            state.set_timer(now + timeout, effects);
        }
        if let Some(rate) = &mut state.rate {
            rate.record(now);
        }
        if state.started.is_multiple_of(CHECK_EVERY) {
            let is_sampling =
                state.checkpoint.replace(now).is_some_and(|last| now - last < SAMPLING_WITHIN);
            self.sampler.set_sampling(is_sampling);
            if is_sampling {
                let sampling_ends_at = *state
                    .sampling_ends_at
                    .get_or_insert(now + SAMPLING_LASTS.min(self.policy.slow_after));
                state.set_timer(sampling_ends_at, effects);
            }
        }
        state.set_timer(now + self.policy.slow_after, effects);
        now
    }
}
