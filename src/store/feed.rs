//! One subscriber's view of the store: what may be waiting there, and how much to fetch ahead.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::lane::Lane;
use crate::bus::{Parcel, SubscriberLine, Verdict};

/// A process fetches ahead what its handlers get through in about this time. So fast handlers are
/// fed in large batches, and slow deliveries stay free for other processes.
const HORIZON: Duration = Duration::from_millis(40);
const LARGEST_CLAIM: usize = 4096;
/// Bounds what a crash can make run twice.
const MOST_UNRECORDED: usize = 4 * LARGEST_CLAIM;
const MOST_BYTES: usize = 32 << 20;
/// A lower priority gets one delivery for this many of those above it.
const PRIORITY_SHARE: usize = 16;

pub(super) struct Feed {
    /// The subscriber's id in the store.
    pub(super) id: i64,
    pub(super) line: SubscriberLine,
    pub(super) state: Mutex<FeedState>,
    signals: Arc<Signals>,
}

/// How feeds call the store's tasks.
#[derive(Default)]
pub(super) struct Signals {
    pub(super) pump: Notify,
    pub(super) recorder: Notify,
}

pub(super) struct FeedState {
    pub(super) lanes: [Hint; Lane::WATCHED.len()],
    pub(super) next_due: Option<Instant>,
    pub(super) paused: bool,
    /// Claimed, with no result recorded yet.
    pub(super) held: HashSet<(i64, u64)>,
    /// Results that wait to be recorded.
    pub(super) results: Vec<(Receipt, Verdict)>,
    /// Claimed, and waiting or running in the line.
    pub(super) in_line: usize,
    bytes: usize,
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
    /// commits later still is found by the survey.
    floor: i64,
    highest: i64,
    highest_at_survey: i64,
}

impl Hint {
    pub(super) fn surveyed(&mut self, lowest: Option<i64>) {
        self.floor = std::mem::replace(&mut self.highest_at_survey, self.highest);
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

/// A claim to make.
pub(super) struct Order {
    pub(super) lane: Lane,
    pub(super) after: i64,
    pub(super) count: usize,
    pub(super) bytes: usize,
}

/// What a result is recorded against. A result whose owner no longer holds the row is ignored.
#[derive(Clone)]
pub(super) struct Receipt {
    pub(super) row: i64,
    pub(super) owner: i64,
    /// Tells this claim from a later one of the same row, made once it has been given back.
    pub(super) claim: u64,
    pub(super) key: Option<String>,
}

pub(super) struct Claimed {
    pub(super) feed: Arc<Feed>,
    pub(super) receipt: Receipt,
    pub(super) payload: String,
}

impl Parcel for Claimed {
    fn payload(&self) -> &str {
        &self.payload
    }

    fn settle(&self, verdict: Verdict) {
        let Feed { line, state, signals, .. } = &*self.feed;
        let mut state = state.lock();
        state.in_line -= 1;
        state.bytes -= self.payload.len();
        state.ended[0] += usize::from(!matches!(verdict, Verdict::Return));
        state.results.push((self.receipt.clone(), verdict));
        let is_first_result = state.results.len() == 1;
        let calls = state.is_hungry(line.policy.concurrency)
            && !std::mem::replace(&mut state.has_called, true);
        drop(state);
        if is_first_result {
            signals.recorder.notify_one();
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
            held: HashSet::new(),
            results: Vec::new(),
            in_line: 0,
            bytes: 0,
            ended: [0; 2],
            window: Instant::now(),
            passed_over: [0; 3],
            has_called: false,
        };
        Arc::new(Self { id, line, state: Mutex::new(state), signals: Arc::clone(signals) })
    }

    /// The claim that is due, if one is. Its lane counts as empty until a wake or the claim says otherwise.
    pub(super) fn next_order(&self) -> Option<Order> {
        let concurrency = self.line.policy.concurrency;
        let mut state = self.state.lock();
        state.has_called = false;
        state.age();
        if state.paused
            || !state.is_hungry(concurrency)
            || state.held.len() >= MOST_UNRECORDED + concurrency
        {
            return None;
        }
        let room = (concurrency + state.ahead() - state.in_line).min(LARGEST_CLAIM);
        let mut waiting =
            Lane::READY.into_iter().filter(|&lane| state.lanes[lane as usize].may_have_work);
        let first = waiting.next()?;
        let owed = |lane: Lane| state.passed_over[lane as usize] / PRIORITY_SHARE;
        let (lane, count) = waiting
            .find(|&lane| owed(lane) > 0)
            .map_or((first, room), |lane| (lane, owed(lane).min(room)));
        let bytes = MOST_BYTES - state.bytes;
        let hint = &mut state.lanes[lane as usize];
        hint.may_have_work = false;
        Some(Order { lane, after: hint.cursor, count, bytes })
    }

    /// Takes note of what an order brought.
    pub(super) fn received(&self, order: &Order, parcels: &[Arc<Claimed>]) {
        let bytes: usize = parcels.iter().map(|parcel| parcel.payload.len()).sum();
        let mut state = self.state.lock();
        state.held.extend(parcels.iter().map(|parcel| (parcel.receipt.row, parcel.receipt.claim)));
        state.in_line += parcels.len();
        state.bytes += bytes;
        let is_full = parcels.len() == order.count || bytes >= order.bytes;
        state.lanes[order.lane as usize]
            .claimed(parcels.last().map(|parcel| parcel.receipt.row), is_full);
        for lane in Lane::READY {
            let is_passed = lane > order.lane && state.lanes[lane as usize].may_have_work;
            let passed = &mut state.passed_over[lane as usize];
            *passed = if lane == order.lane {
                0
            } else {
                *passed + usize::from(is_passed) * parcels.len()
            };
        }
    }

    /// Whether far more has been fetched than the handlers now get through.
    pub(super) fn is_hoarding(&self) -> bool {
        let mut state = self.state.lock();
        state.age();
        state.in_line > 2 * (self.line.policy.concurrency + state.ahead())
            && state.ended[0] + state.ended[1] < state.in_line / 16
    }
}

impl FeedState {
    /// The results to record next.
    pub(super) fn take_results(&mut self) -> Vec<(Receipt, Verdict)> {
        let mut results = std::mem::take(&mut self.results);
        if results.iter().any(|(_, verdict)| *verdict == Verdict::Return) {
            // A return may have committed although its answer was lost. If this process has claimed
            // the row again since, a second return would free a delivery that runs.
            let mut held = Vec::from_iter(self.held.iter().copied());
            held.sort_unstable();
            for pair in held.windows(2).filter(|pair| pair[0].0 == pair[1].0) {
                let is_outdated = |(receipt, verdict): &mut (Receipt, Verdict)| {
                    (receipt.row, receipt.claim) == pair[0] && *verdict == Verdict::Return
                };
                if results.extract_if(.., is_outdated).count() > 0 {
                    self.held.remove(&pair[0]);
                }
            }
        }
        results
    }

    fn ahead(&self) -> usize {
        self.ended[0].max(self.ended[1]).min(2 * LARGEST_CLAIM)
    }

    fn is_hungry(&self, concurrency: usize) -> bool {
        self.in_line < concurrency + self.ahead() / 2
            && self.bytes < MOST_BYTES
            && Lane::READY.iter().any(|&lane| self.lanes[lane as usize].may_have_work)
    }

    fn age(&mut self) {
        let elapsed = self.window.elapsed();
        if elapsed >= HORIZON {
            let scaled = self.ended[0] as f64 * HORIZON.div_duration_f64(elapsed);
            (self.ended, self.window) = ([0, scaled as usize], Instant::now());
        }
    }
}
