//! A worker: a long-lived task that runs items inline, one after another.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::pace::{BRISK, CHECK_EVERY};
use super::state::{Activity, Effects, Phase, State};
use super::{Entry, Kind, Line, Source, Turn};
use crate::work::{Attempt, Origin, Scope};

/// A worker yields its thread after this many items in a row, or after this long.
const LONGEST_STREAK: u32 = 256;
const LONGEST_SLICE: Duration = Duration::from_millis(1);
/// How soon the clock task sees an item that was started without being timed.
const REVIEW_AFTER: Duration = Duration::from_millis(50);

/// What a worker does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Run,
    /// Wait to be woken.
    Rest,
    /// Let other tasks run, then look again.
    Yield,
    Exit,
}

/// What a worker carries to the lock and back. As with a seat, its fields are written in place.
pub(super) struct Hands<S: Source> {
    pub(super) seat: usize,
    pub(super) attempt: Attempt,
    /// The seat's copy of the next job's token, made ahead so as not to allocate under the lock.
    /// Taking a job swaps it for the last job's, which is dropped outside.
    pub(super) token: Option<CancellationToken>,
    launch: Option<S::Launch>,
    turn: Turn,
    repeatable: bool,
    /// Producers wait to be woken when this worker gives its thread up.
    owes_wakes: bool,
    origin: Option<Arc<Origin>>,
    /// When the item started, if it is timed.
    started_at: Option<Instant>,
}

/// How long a worker has had its thread.
#[derive(Default)]
struct Slice {
    streak: u32,
    began: Option<Instant>,
}

pub(super) async fn run<S: Source>(line: Arc<Line<S>>, seat: usize, abort: Arc<AtomicBool>) {
    let Some(worker) = S::worker(&line, seat) else { return };
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    line.state.lock().seats[seat].waker = Some(waker.clone());
    let mut hands = Hands::new(seat);
    let mut slice = Slice::default();
    let mut next = line.look(&mut hands);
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
            next = line.look(&mut hands);
            continue;
        }

        line.runtime.note_activity();
        slice.streak += 1;
        if hands.start(&line, &worker, &mut Context::from_waker(&waker)).is_pending() {
            if hands.owes_wakes {
                line.visit();
            }
            suspend().await;
            let attempt = &mut hands.attempt;
            poll_fn(
                |cx| if abort.load(Ordering::Relaxed) { attempt.abort() } else { attempt.poll(cx) },
            )
            .await;
            slice = Slice::default();
        }

        let mut yields = slice.streak >= LONGEST_STREAK;
        let took = hands.started_at.map(|started_at| {
            let now = Instant::now();
            yields |=
                slice.streak > 0 && now - *slice.began.get_or_insert(started_at) > LONGEST_SLICE;
            now - started_at
        });
        hands.renew_token();
        next = line.finish(&mut hands, took, yields);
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

impl<S: Source> Hands<S> {
    fn new(seat: usize) -> Self {
        let mut hands = Self {
            seat,
            attempt: Attempt::new(),
            token: None,
            launch: None,
            turn: Turn { id: 0, attempt: 0, token: None },
            repeatable: false,
            owes_wakes: false,
            origin: None,
            started_at: None,
        };
        hands.renew_token();
        hands
    }

    /// Tokens have no parent: a shared one would be a lock that every job takes twice.
    #[inline]
    fn renew_token(&mut self) {
        self.token = (S::KIND == Kind::Queue).then(CancellationToken::new);
        self.turn.token = self.token.clone();
    }

    #[inline]
    fn start(&mut self, line: &Line<S>, worker: &S::Worker, cx: &mut Context<'_>) -> Poll<()> {
        let Self { attempt, launch, turn, origin, .. } = self;
        let origin = origin.take();
        attempt.scope = Some(Scope::new(line.runtime.host, origin.as_deref()));
        attempt.repeatable = self.repeatable;
        if let Some(launch) = launch.as_ref().filter(|_| Origin::is_tracing()) {
            attempt.span = Origin::span(origin.as_deref(), |parent| S::span(line, launch, parent));
        }
        attempt.start(cx, |task| S::launch(worker, launch, turn, task))
    }
}

impl<S: Source> Line<S> {
    fn look(&self, hands: &mut Hands<S>) -> Next {
        self.update(|state, effects| match state.seats[hands.seat].activity {
            _ if state.phase == Phase::Halted => Next::Exit,
            Activity::Searching => {
                state.searching -= 1;
                self.take_next(state, effects, hands)
            }
            // An earlier item kept this task's waker, and has used it.
            _ => Next::Rest,
        })
    }

    /// Seats the next item, or puts the worker to rest.
    #[inline]
    pub(super) fn take_next(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        hands: &mut Hands<S>,
    ) -> Next {
        let can_start = state.can_start(effects);
        let seat = &mut state.seats[hands.seat];
        let Some(entry) = can_start.then(|| state.backlog.pop_into(&mut seat.entry)).flatten()
        else {
            seat.activity = Activity::Idle;
            state.idle.push(hands.seat);
            return Next::Rest;
        };
        state.running += 1;
        state.started += 1;
        entry.attempts = entry.attempts.saturating_add(1);
        let (pool, ready_at, timeout) =
            (entry.pool.take(), entry.ready_at.take(), self.timeout_of(entry));
        let due = entry.controls.as_ref().and_then(|controls| controls.due);

        hands.launch = Some(S::prepare(entry));
        hands.turn.id = state.started;
        hands.turn.attempt = entry.attempts;
        hands.repeatable = entry.controls.as_ref().is_some_and(|controls| controls.repeatable);
        hands.origin.clone_from(&entry.origin);
        hands.started_at = None;
        seat.activity = Activity::Running;
        seat.id = state.started;
        std::mem::swap(&mut seat.token, &mut hands.token);
        (seat.interrupt, seat.since, seat.deadline) = (None, None, None);
        (seat.timed_out, seat.reported_slow) = (false, false);

        effects.runs_next = true;
        self.meter.waiting(pool, -1);
        self.meter.running(1);
        self.release(state, effects, pool);
        hands.owes_wakes = !state.unwoken.is_empty();
        if state.last_start.is_some() {
            state.last_start = None;
        }
        if self.pace.samples(state.started)
            || ready_at.is_some()
            || timeout.is_some()
            || state.rate.is_some()
        {
            let ready_at = ready_at.map(|stamp| due.unwrap_or_else(|| self.pace.instant(stamp)));
            hands.started_at = Some(self.time_start(state, effects, hands.seat, ready_at, timeout));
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
        seat: usize,
        ready_at: Option<Instant>,
        timeout: Option<Duration>,
    ) -> Instant {
        let now = Instant::now();
        state.last_start = Some(now);
        state.seats[seat].since = Some(now);
        if let Some(timeout) = timeout {
            state.seats[seat].deadline = Some(now + timeout);
            state.set_alarm(now + timeout, effects);
        }
        if let Some(rate) = &mut state.rate {
            rate.record(now);
        }
        if let Some(ready_at) = ready_at {
            state.waiting_time.record(now - ready_at);
            self.meter.waited(now - ready_at);
        }
        if state.started.is_multiple_of(CHECK_EVERY) {
            let is_brisk = state.checkpoint.replace(now).is_some_and(|last| now - last < BRISK);
            self.pace.set_brisk(is_brisk);
            if is_brisk {
                let review_at =
                    *state.review_at.get_or_insert(now + REVIEW_AFTER.min(self.policy.slow_after));
                state.set_alarm(review_at, effects);
            }
        }
        state.set_alarm(now + self.policy.slow_after, effects);
        now
    }
}
