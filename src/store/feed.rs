//! One subscriber's view of the store: what may be waiting there, and how much to fetch ahead.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::batch::weight;
use super::lane::Lane;
use crate::bus::{AnyEvent, EventType, Parcel, SubscriberLine, Verdict};
use crate::error::Error;

/// A process fetches ahead what its handlers get through in about this time, and in the time of two
/// claims. So fast handlers are fed in large batches, and slow deliveries stay free for others.
pub(super) const HORIZON: Duration = Duration::from_millis(40);
const LARGEST_CLAIM: usize = 4096;
/// Bounds what a crash can make run twice.
const MOST_UNRECORDED: usize = 4 * LARGEST_CLAIM;
/// A lower priority gets one delivery for this many of those above it.
const PRIORITY_SHARE: usize = 16;

pub(super) struct Feed {
    /// The subscriber's id in the store.
    pub(super) id: i64,
    pub(super) line: SubscriberLine,
    pub(super) state: Mutex<FeedState>,
    /// The payloads that have been claimed, and have not started.
    pub(super) waiting_bytes: AtomicUsize,
    signals: Arc<Signals>,
}

/// How feeds call the store's tasks.
#[derive(Default)]
pub(super) struct Signals {
    pub(super) pump: Notify,
    pub(super) wants_poll: AtomicBool,
    pub(super) scheduler: Notify,
    /// Indexed as [`FeedState::results`] is.
    pub(super) recorders: [Notify; 2],
}

pub(super) struct FeedState {
    pub(super) lanes: [Hint; Lane::WATCHED.len()],
    pub(super) next_due: Option<Instant>,
    pub(super) paused: bool,
    /// Results that wait to be recorded. The second are those that free a key, which takes a lock.
    pub(super) results: [VecDeque<Settled>; 2],
    /// Claimed, with no result recorded yet.
    pub(super) held: usize,
    /// Of those, the ones whose result the database refuses.
    pub(super) refused: usize,
    /// The weight of the results that have yet to be recorded or refused.
    pub(super) unrecorded: usize,
    /// Deliveries on their way back. Until they are there, a claim would overtake them.
    returning: usize,
    pub(super) holds_suspect: bool,
    /// The mean size of the payloads of the last claim.
    pub(super) payload_size: usize,
    /// Claimed, and waiting or running in the line.
    in_line: usize,
    /// Deliveries that ended in the span that began at `window`, and in the one before.
    ended: [usize; 2],
    window: Instant,
    passed_over: [usize; 3],
    /// The pump has been told of the room in the line.
    has_called: bool,
}

/// What is known of one lane.
///
/// PostgreSQL keeps the index entries of finished deliveries until it vacuums, and a claim that
/// began at the start would wade through them all. So claims begin at a cursor.
#[derive(Clone, Copy, Default)]
pub(super) struct Hint {
    pub(super) may_have_work: bool,
    /// The next claim looks at ids above this.
    cursor: i64,
    /// Where the cursor returns when the lane seems empty, since ids do not commit in order. What
    /// commits later still is found by the next poll.
    floor: i64,
    highest: i64,
    highest_at_poll: i64,
    /// The lowest id that this process has given back since its last claim.
    returned: Option<i64>,
}

impl Hint {
    pub(super) fn polled(&mut self, lowest: Option<i64>) {
        self.floor = std::mem::replace(&mut self.highest_at_poll, self.highest);
        if let Some(lowest) = lowest {
            self.may_have_work = true;
            self.cursor = lowest - 1;
        }
    }

    fn claimed(&mut self, last: Option<i64>, is_full: bool) {
        self.highest = self.highest.max(last.unwrap_or_default());
        if let Some(last) = last.filter(|_| is_full) {
            (self.cursor, self.may_have_work) = (last, true);
        } else {
            self.may_have_work |= self.cursor > self.floor;
            self.cursor = self.floor;
        }
    }
}

/// A claim to make for one subscriber.
#[derive(Clone, Copy)]
pub(super) struct ClaimRequest {
    pub(super) lane: Lane,
    pub(super) after: i64,
    pub(super) count: usize,
    /// The claim ends with the payload that reaches this.
    pub(super) bytes: usize,
}

/// What a result is recorded against. A result whose owner no longer holds the row is ignored.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub(super) subscriber: i64,
    pub(super) id: i64,
    pub(super) owner: i64,
    /// Tells this claim from a later one of the same row, made once it has been given back.
    pub(super) claim: i64,
    pub(super) lane: Lane,
    pub(super) has_key: bool,
    pub(super) payload_size: usize,
}

/// A result to record.
pub(super) struct Settled {
    pub(super) receipt: Receipt,
    pub(super) verdict: Verdict,
}

impl Settled {
    pub(super) fn frees_key(&self) -> bool {
        self.receipt.has_key && matches!(self.verdict, Verdict::Done | Verdict::Dead { .. })
    }

    /// The payload counts, since the database copies or deletes it.
    pub(super) fn weight(&self) -> usize {
        let error = if let Verdict::Dead { error, .. } = &self.verdict { error.len() } else { 0 };
        weight(self.receipt.payload_size + error)
    }
}

pub(super) struct Claimed {
    pub(super) feed: Arc<Feed>,
    pub(super) receipt: Receipt,
    /// Freed when the delivery starts: a retry or a dead letter is made from the stored row.
    pub(super) payload: Mutex<String>,
}

impl Claimed {
    fn take_payload(&self) -> String {
        let payload = std::mem::take(&mut *self.payload.lock());
        if !payload.is_empty() {
            self.feed.waiting_bytes.fetch_sub(payload.len(), Ordering::Relaxed);
        }
        payload
    }
}

impl Parcel for Claimed {
    fn decode(&self, event: &EventType) -> Result<AnyEvent, Error> {
        (event.decode)(&self.take_payload())
    }

    fn settle(&self, verdict: Verdict) {
        self.take_payload();
        let Feed { line, state, signals, .. } = &*self.feed;
        let settled = Settled { receipt: self.receipt, verdict };
        let queue = usize::from(settled.frees_key());
        let mut state = state.lock();
        state.in_line -= 1;
        state.unrecorded += settled.weight();
        if settled.verdict == Verdict::Return {
            state.returning += 1;
            let returned = &mut state.lanes[self.receipt.lane as usize].returned;
            *returned = Some(returned.map_or(self.receipt.id, |id| id.min(self.receipt.id)));
        } else {
            state.ended[0] += 1;
        }
        state.results[queue].push_back(settled);
        let is_first_result = state.results[queue].len() == 1;
        let calls = state.is_hungry(line.policy.concurrency)
            && !std::mem::replace(&mut state.has_called, true);
        drop(state);
        if is_first_result {
            signals.recorders[queue].notify_one();
        }
        if calls {
            signals.pump.notify_one();
        }
    }
}

impl Feed {
    pub(super) fn new(id: i64, line: SubscriberLine, signals: &Arc<Signals>) -> Arc<Self> {
        let state = FeedState {
            lanes: Default::default(),
            next_due: None,
            paused: false,
            results: Default::default(),
            held: 0,
            refused: 0,
            unrecorded: 0,
            returning: 0,
            holds_suspect: false,
            payload_size: 0,
            in_line: 0,
            ended: [0; 2],
            window: Instant::now(),
            passed_over: [0; 3],
            has_called: false,
        };
        let (state, signals) = (Mutex::new(state), Arc::clone(signals));
        Arc::new(Self { id, line, state, waiting_bytes: AtomicUsize::new(0), signals })
    }

    /// Whether a suspect may be waiting, and a worker is free for it or soon will be.
    pub(super) fn can_take_suspect(&self) -> bool {
        let state = self.state.lock();
        state.lanes[Lane::Suspect as usize].may_have_work
            && !state.paused
            && state.in_line < self.line.policy.concurrency + state.ahead()
    }

    /// The claim that is due, if one is. Its lane counts as empty until a wake or the claim says
    /// otherwise. It fetches ahead no more than `spare_bytes`.
    pub(super) fn next_request(
        &self,
        horizon: Duration,
        spare_bytes: usize,
        takes_suspect: bool,
    ) -> Option<ClaimRequest> {
        let concurrency = self.line.policy.concurrency;
        let mut state = self.state.lock();
        state.has_called = false;
        state.age(horizon);
        if state.paused || state.returning > 0 || state.is_overheld(concurrency) {
            return None;
        }
        let free_workers = concurrency.saturating_sub(state.in_line);
        if takes_suspect {
            state.lanes[Lane::Suspect as usize].may_have_work = false;
            return Some(ClaimRequest { lane: Lane::Suspect, after: 0, count: 1, bytes: 1 });
        }
        if !state.is_hungry(concurrency) {
            return None;
        }
        let affordable = free_workers + spare_bytes / state.payload_size.max(1);
        let room = (concurrency + state.ahead() - state.in_line).min(affordable).min(LARGEST_CLAIM);
        let mut waiting =
            Lane::READY.into_iter().filter(|&lane| state.lanes[lane as usize].may_have_work);
        let first = waiting.next().filter(|_| room > 0)?;
        let owed = |lane: Lane| state.passed_over[lane as usize] / PRIORITY_SHARE;
        let (lane, count) = waiting
            .find(|&lane| owed(lane) > 0)
            .map_or((first, room), |lane| (lane, owed(lane).min(room)));
        // Payloads may turn out larger than the last ones. Only those that start at once are free.
        let bytes = if count <= free_workers { usize::MAX } else { spare_bytes.max(1) };
        let hint = &mut state.lanes[lane as usize];
        hint.may_have_work = false;
        hint.cursor = hint.returned.take().map_or(hint.cursor, |id| hint.cursor.min(id - 1));
        Some(ClaimRequest { lane, after: hint.cursor, count, bytes })
    }

    /// Takes note of what a request brought, and tells whether the line may have it.
    pub(super) fn received(&self, request: &ClaimRequest, receipts: &[Receipt]) -> bool {
        let bytes: usize = receipts.iter().map(|receipt| receipt.payload_size).sum();
        self.waiting_bytes.fetch_add(bytes, Ordering::Relaxed);
        let mut state = self.state.lock();
        state.held += receipts.len();
        state.in_line += receipts.len();
        state.payload_size = bytes.checked_div(receipts.len()).unwrap_or(state.payload_size);
        state.holds_suspect |= request.lane == Lane::Suspect && !receipts.is_empty();
        let is_full = receipts.len() == request.count || bytes >= request.bytes;
        state.lanes[request.lane as usize].claimed(receipts.last().map(|last| last.id), is_full);
        for lane in Lane::READY {
            let is_passed = lane > request.lane && state.lanes[lane as usize].may_have_work;
            let passed = &mut state.passed_over[lane as usize];
            *passed = if lane == request.lane {
                0
            } else {
                *passed + usize::from(is_passed) * receipts.len()
            };
        }
        state.returning == 0
    }

    /// Whether far more has been fetched than the handlers now get through.
    pub(super) fn is_over_fetched(&self, horizon: Duration) -> bool {
        let mut state = self.state.lock();
        state.age(horizon);
        state.in_line > 2 * (self.line.policy.concurrency + state.ahead())
            && state.ended[0] + state.ended[1] < state.in_line / 16
    }
}

impl FeedState {
    /// Takes note that a result has been recorded or refused, and no longer holds up claims.
    pub(super) fn release(&mut self, settled: &Settled) {
        self.unrecorded -= settled.weight();
        self.holds_suspect &= settled.receipt.lane != Lane::Suspect;
        if settled.verdict == Verdict::Return {
            self.returning -= 1;
            self.lanes[settled.receipt.lane as usize].may_have_work = true;
        }
    }

    /// Whether so many results wait to be recorded that no more may be claimed.
    pub(super) fn is_overheld(&self, concurrency: usize) -> bool {
        self.held >= MOST_UNRECORDED + concurrency
    }

    /// Has the scheduler look at the subscriber no later than `time`.
    pub(super) fn expect_due(&mut self, time: Option<Instant>) {
        self.next_due = self.next_due.into_iter().chain(time).min();
    }

    fn ahead(&self) -> usize {
        self.ended[0].max(self.ended[1]).min(2 * LARGEST_CLAIM)
    }

    fn is_hungry(&self, concurrency: usize) -> bool {
        let has_work = |lane: &Lane| self.lanes[*lane as usize].may_have_work;
        self.in_line < concurrency + self.ahead() / 2 && Lane::READY.iter().any(has_work)
    }

    fn age(&mut self, horizon: Duration) {
        let elapsed = self.window.elapsed();
        if elapsed >= horizon {
            let scaled = self.ended[0] as f64 * horizon.div_duration_f64(elapsed);
            (self.ended, self.window) = ([0, scaled as usize], Instant::now());
        }
    }
}
