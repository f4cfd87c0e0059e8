//! A worker: a long-lived task that runs items inline, one after another.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::finish::Finished;
use super::pace::{BRISK, SAMPLE_EVERY};
use super::state::{Activity, Effects, Phase, Running, State};
use super::{Entry, Kind, Line, Source, Turn};
use crate::work::{Attempt, Origin, Scope};

/// A worker yields its thread after this many items in a row, or after this long.
const LONGEST_STREAK: u32 = 256;
const LONGEST_SLICE: Duration = Duration::from_millis(1);
/// How soon the clock task sees an item that was started without being timed.
const REVIEW_AFTER: Duration = Duration::from_secs(1);

/// What a worker does next.
pub(super) enum Next<S: Source> {
    Run(Start<S>),
    /// Wait to be woken.
    Rest,
    /// Let other tasks run, then look again.
    Yield,
    Exit,
}

pub(super) struct Start<S: Source> {
    launch: S::Launch,
    id: u64,
    attempt: u32,
    repeatable: bool,
    origin: Option<Arc<Origin>>,
    /// The time, if this item is timed.
    at: Option<Instant>,
}

/// What a worker brings to the lock.
pub(super) struct Place {
    pub(super) seat: usize,
    /// The seat's copy of the next job's token, made ahead so as not to allocate under the lock.
    token: Option<CancellationToken>,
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
    let mut place = Place { seat, token: None };
    let mut token = place.new_token(S::KIND);
    let mut slice = Slice::default();
    let mut next = line.look(&mut place);
    loop {
        let start = match next {
            Next::Run(start) => start,
            Next::Exit => return,
            Next::Rest | Next::Yield => {
                if matches!(next, Next::Yield) {
                    // Unlike `yield_now`, this leaves the task where another thread can steal it.
                    waker.wake_by_ref();
                }
                suspend().await;
                slice = Slice::default();
                next = line.look(&mut place);
                continue;
            }
        };
        line.runtime.note_activity();
        let Start { launch, id, attempt, repeatable, origin, at } = start;
        let turn = Turn { id, attempt, token: token.take() };
        let span = Origin::span(origin.as_deref(), |parent| S::span(&line, &launch, parent));
        let scope = Scope::new(line.runtime.host, origin.as_deref());
        let mut attempt = Attempt::new(Some(scope), span, repeatable);
        slice.streak += 1;
        slice.began = slice.began.or(at);

        let mut unstarted = Some((launch, turn));
        let (attempt_mut, slice_mut, worker, abort) = (&mut attempt, &mut slice, &worker, &*abort);
        let result = poll_fn(move |cx| match unstarted.take() {
            Some((launch, turn)) => {
                attempt_mut.start(cx, |task| S::launch(worker, launch, turn, task))
            }
            None if abort.load(Ordering::Relaxed) => attempt_mut.abort(),
            None => {
                *slice_mut = Slice::default();
                attempt_mut.poll(cx)
            }
        })
        .await;

        let ended = at.map(|_| Instant::now());
        let has_hogged =
            slice.began.zip(ended).is_some_and(|(began, now)| now - began > LONGEST_SLICE);
        let yields = has_hogged || slice.streak >= LONGEST_STREAK;
        let took = at.zip(ended).map(|(at, ended)| ended - at);
        token = place.new_token(S::KIND);
        next = line.finish(&mut place, Finished { attempt, result, took, yields });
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

impl Place {
    /// Tokens have no parent: a shared one would be a lock that every job takes twice.
    #[inline]
    fn new_token(&mut self, kind: Kind) -> Option<CancellationToken> {
        self.token = (kind == Kind::Queue).then(CancellationToken::new);
        self.token.clone()
    }
}

impl<S: Source> Line<S> {
    fn look(&self, place: &mut Place) -> Next<S> {
        self.update(|state, effects| match state.seats[place.seat].activity {
            _ if state.phase == Phase::Halted => Next::Exit,
            Activity::Searching => {
                state.searching -= 1;
                self.take_next(state, effects, place)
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
        place: &mut Place,
    ) -> Next<S> {
        let entry = if state.can_start(effects) { state.backlog.pop() } else { None };
        let Some(mut entry) = entry else {
            state.seats[place.seat].activity = Activity::Idle;
            state.idle.push(place.seat);
            return Next::Rest;
        };
        state.running += 1;
        state.started += 1;
        effects.runs_next = true;
        self.meter.waiting(entry.pool, -1);
        self.meter.running(1);
        self.release(state, effects, entry.pool.take());

        let timeout = self.timeout_of(&entry);
        let is_timed = self.pace.samples(state.started)
            || entry.ready_at.is_some()
            || timeout.is_some()
            || state.rate.is_some();
        let at = is_timed.then(|| self.time_start(state, effects, &mut entry));
        state.last_start = at;
        let deadline = at.zip(timeout).map(|(at, timeout)| at + timeout);
        if let Some(deadline) = deadline {
            state.set_alarm(deadline, effects);
        }

        entry.attempts = entry.attempts.saturating_add(1);
        let start = Start {
            launch: S::prepare(&mut entry),
            id: state.started,
            attempt: entry.attempts,
            repeatable: entry.controls.as_ref().is_some_and(|controls| controls.repeatable),
            origin: entry.origin.clone(),
            at,
        };
        state.seats[place.seat].activity = Activity::Running(Running {
            entry,
            id: start.id,
            token: place.token.take(),
            interrupt: None,
            since: at,
            deadline,
            timed_out: false,
            reported_slow: false,
        });
        Next::Run(start)
    }

    #[inline]
    pub(super) fn timeout_of(&self, entry: &Entry<S::Item>) -> Option<Duration> {
        entry.controls.as_ref().and_then(|controls| controls.timeout).or(self.policy.timeout)
    }

    fn time_start(
        &self,
        state: &mut State<S::Item>,
        effects: &mut Effects,
        entry: &mut Entry<S::Item>,
    ) -> Instant {
        let now = Instant::now();
        if let Some(rate) = &mut state.rate {
            rate.record(now);
        }
        if let Some(stamp) = entry.ready_at.take() {
            let due = entry.controls.as_ref().and_then(|controls| controls.due);
            let waited = now - due.unwrap_or_else(|| self.pace.instant(stamp));
            state.waiting_time.record(waited);
            self.meter.waited(waited);
        }
        if state.started.is_multiple_of(SAMPLE_EVERY) {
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
