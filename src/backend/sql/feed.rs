//! One subscriber's view of the store: what may be waiting there, and how much to fetch ahead.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::batch::weight;
use super::cursors::ClaimCursors;
use super::state::RowState;
use crate::backend::Inbox;
use crate::error::Result;
use crate::event::{AnyEvent, EventType, Payload, Verdict};

/// A process fetches ahead what its handlers get through in about this time, and in the time of two
/// claims. So fast handlers are fed in large batches, and slow deliveries stay free for others.
pub(super) const PREFETCH_WINDOW: Duration = Duration::from_millis(40);
const LARGEST_CLAIM: usize = 4096;
/// Bounds what a crash can make run twice.
const MOST_UNRECORDED: usize = 4 * LARGEST_CLAIM;

/// The subscribers that this process runs.
pub(super) struct Feeds {
    /// Sorted by id.
    pub(super) all: Vec<Arc<Feed>>,
    pub(super) notifiers: Arc<Notifiers>,
    /// How often this process has paused or resumed. Held while an inbox is told.
    pub(super) pause_changes: Mutex<u64>,
    /// Cancelled when nothing more is to be claimed.
    pub(super) stopping: CancellationToken,
}

impl Feeds {
    pub(super) fn new(inboxes: impl Iterator<Item = (i64, Inbox)>) -> Self {
        let (notifiers, pause_changes, stopping) = Default::default();
        let mut all: Vec<_> = inboxes.map(|(id, inbox)| Feed::new(id, inbox, &notifiers)).collect();
        all.sort_by_key(|feed| feed.id);
        Self { all, notifiers, pause_changes, stopping }
    }

    pub(super) fn get(&self, subscriber: i64) -> Option<&Arc<Feed>> {
        self.all.binary_search_by_key(&subscriber, |feed| feed.id).ok().map(|at| &self.all[at])
    }
}

pub(super) struct Feed {
    /// The subscriber's id in the store.
    pub(super) id: i64,
    pub(super) inbox: Inbox,
    pub(super) state: Mutex<FeedState>,
    /// Payload bytes of the claimed deliveries that have not started.
    pub(super) waiting_bytes: AtomicUsize,
    notifiers: Arc<Notifiers>,
}

/// How feeds call the store's tasks.
#[derive(Default)]
pub(super) struct Notifiers {
    pub(super) claimer: Notify,
    pub(super) wants_poll: AtomicBool,
    pub(super) scheduler: Notify,
    /// Indexed as [`FeedState::results`] is.
    pub(super) writers: [Notify; 2],
}

pub(super) struct FeedState {
    pub(super) cursors: ClaimCursors,
    pub(super) next_due: Option<Instant>,
    pub(super) paused: bool,
    /// Results that wait to be recorded. Queue 1 has those that free a key, which takes a lock.
    pub(super) results: [VecDeque<PendingResult>; 2],
    /// Claimed, with no result recorded yet.
    pub(super) held: usize,
    /// Of those, the ones whose result the database refuses.
    pub(super) refused: usize,
    /// The weight of the results that have yet to be recorded or refused.
    pub(super) unrecorded: usize,
    /// Deliveries whose return is not recorded yet. Until it is, a claim would overtake them.
    returning: usize,
    pub(super) holds_suspect: bool,
    /// The mean size of the payloads of the last claim.
    pub(super) payload_size: usize,
    /// Claimed, and waiting or running in the inbox.
    in_inbox: usize,
    /// Deliveries that ended in the span that began at `window_start`, and in the one before.
    ended: [usize; 2],
    window_start: Instant,
    /// The claimer has been notified that the inbox needs more.
    has_notified: bool,
}

/// A claim to make for one subscriber.
#[derive(Clone, Copy)]
pub(super) struct ClaimRequest {
    pub(super) from: RowState,
    pub(super) after: i64,
    pub(super) count: usize,
    /// The claim stops once its payloads total this.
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
    pub(super) from: RowState,
    pub(super) has_key: bool,
    pub(super) payload_size: usize,
}

/// A result to record.
pub(super) struct PendingResult {
    pub(super) receipt: Receipt,
    pub(super) verdict: Verdict,
}

impl PendingResult {
    pub(super) fn frees_key(&self) -> bool {
        self.receipt.has_key && matches!(self.verdict, Verdict::Done | Verdict::Dead { .. })
    }

    /// The payload counts, since the database copies or deletes it.
    pub(super) fn weight(&self) -> usize {
        let error = if let Verdict::Dead { error, .. } = &self.verdict { error.len() } else { 0 };
        weight(self.receipt.payload_size + error)
    }
}

pub(super) struct LeasedRow {
    pub(super) feed: Arc<Feed>,
    pub(super) receipt: Receipt,
    /// Freed when the delivery starts: a retry or a dead letter is made from the stored row.
    pub(super) payload: Mutex<String>,
}

impl LeasedRow {
    fn take_payload(&self) -> String {
        let payload = std::mem::take(&mut *self.payload.lock());
        if !payload.is_empty() {
            self.feed.waiting_bytes.fetch_sub(payload.len(), Ordering::Relaxed);
        }
        payload
    }
}

impl Payload for LeasedRow {
    fn into_event(self: Arc<Self>, event_type: &EventType) -> Result<AnyEvent> {
        (event_type.decode)(&self.take_payload())?.into_event(event_type)
    }

    fn settle(&self, verdict: Verdict) {
        self.take_payload();
        let Feed { inbox, state, notifiers, .. } = &*self.feed;
        let result = PendingResult { receipt: self.receipt, verdict };
        let queue = usize::from(result.frees_key());
        let mut state = state.lock();
        state.in_inbox -= 1;
        state.unrecorded += result.weight();
        if result.verdict == Verdict::Return {
            state.returning += 1;
            state.cursors[self.receipt.from].note_returned(self.receipt.id);
        } else {
            state.ended[0] += 1;
        }
        state.results[queue].push_back(result);
        let is_first_result = state.results[queue].len() == 1;
        let calls = state.needs_claim(inbox.policy().concurrency)
            && !std::mem::replace(&mut state.has_notified, true);
        drop(state);
        if is_first_result {
            notifiers.writers[queue].notify_one();
        }
        if calls {
            notifiers.claimer.notify_one();
        }
    }
}

impl Feed {
    fn new(id: i64, inbox: Inbox, notifiers: &Arc<Notifiers>) -> Arc<Self> {
        let state = FeedState {
            cursors: Default::default(),
            next_due: None,
            paused: false,
            results: Default::default(),
            held: 0,
            refused: 0,
            unrecorded: 0,
            returning: 0,
            holds_suspect: false,
            payload_size: 0,
            in_inbox: 0,
            ended: [0; 2],
            window_start: Instant::now(),
            has_notified: false,
        };
        let (state, notifiers) = (Mutex::new(state), Arc::clone(notifiers));
        Arc::new(Self { id, inbox, state, waiting_bytes: AtomicUsize::new(0), notifiers })
    }

    /// Whether a suspect may be waiting, and a worker is free for it or soon will be.
    pub(super) fn can_take_suspect(&self) -> bool {
        let state = self.state.lock();
        state.cursors[RowState::Suspect].may_have_work
            && !state.paused
            && state.in_inbox < self.inbox.policy().concurrency + state.ahead()
    }

    /// The claim that is due, if one is. It fetches ahead no more than `spare_bytes`.
    pub(super) fn next_request(
        &self,
        window: Duration,
        spare_bytes: usize,
        takes_suspect: bool,
    ) -> Option<ClaimRequest> {
        let concurrency = self.inbox.policy().concurrency;
        let mut state = self.state.lock();
        state.has_notified = false;
        state.age(window);
        if state.paused || state.returning > 0 || state.has_too_many_held(concurrency) {
            return None;
        }
        let free_workers = concurrency.saturating_sub(state.in_inbox);
        if takes_suspect {
            state.cursors[RowState::Suspect].may_have_work = false;
            return Some(ClaimRequest { from: RowState::Suspect, after: 0, count: 1, bytes: 1 });
        }
        if !state.needs_claim(concurrency) {
            return None;
        }
        let affordable = free_workers + spare_bytes / state.payload_size.max(1);
        let room =
            (concurrency + state.ahead() - state.in_inbox).min(affordable).min(LARGEST_CLAIM);
        let (from, count) = state.cursors.next_ready(room)?;
        // Payloads may turn out larger than the last ones. Only those that start at once escape the
        // budget.
        let bytes = if count <= free_workers { usize::MAX } else { spare_bytes.max(1) };
        Some(ClaimRequest { from, after: state.cursors[from].begin_claim(), count, bytes })
    }

    /// Counts claimed rows in. With `false` they must not start: they would overtake returned ones.
    pub(super) fn received(&self, request: &ClaimRequest, receipts: &[Receipt]) -> bool {
        let bytes: usize = receipts.iter().map(|receipt| receipt.payload_size).sum();
        self.waiting_bytes.fetch_add(bytes, Ordering::Relaxed);
        let mut state = self.state.lock();
        state.held += receipts.len();
        state.in_inbox += receipts.len();
        state.payload_size = bytes.checked_div(receipts.len()).unwrap_or(state.payload_size);
        state.holds_suspect |= request.from == RowState::Suspect && !receipts.is_empty();
        let is_full = receipts.len() == request.count || bytes >= request.bytes;
        state.cursors[request.from].claimed(receipts.last().map(|last| last.id), is_full);
        state.cursors.note_served(request.from, receipts.len());
        state.returning == 0
    }

    /// Whether far more has been fetched than the handlers now get through.
    pub(super) fn is_over_fetched(&self, window: Duration) -> bool {
        let mut state = self.state.lock();
        state.age(window);
        state.in_inbox > 2 * (self.inbox.policy().concurrency + state.ahead())
            && state.ended[0] + state.ended[1] < state.in_inbox / 16
    }
}

impl FeedState {
    /// For a result that has been recorded or refused, and so no longer holds up claims.
    pub(super) fn release(&mut self, result: &PendingResult) {
        self.unrecorded -= result.weight();
        self.holds_suspect &= result.receipt.from != RowState::Suspect;
        if result.verdict == Verdict::Return {
            self.returning -= 1;
            self.cursors[result.receipt.from].may_have_work = true;
        }
    }

    /// Whether so many results wait to be recorded that no more may be claimed.
    pub(super) fn has_too_many_held(&self, concurrency: usize) -> bool {
        self.held >= MOST_UNRECORDED + concurrency
    }

    /// Has the scheduler look at the subscriber no later than `time`.
    pub(super) fn expect_due(&mut self, time: Option<Instant>) {
        self.next_due = self.next_due.into_iter().chain(time).min();
    }

    fn ahead(&self) -> usize {
        self.ended[0].max(self.ended[1]).min(2 * LARGEST_CLAIM)
    }

    fn needs_claim(&self, concurrency: usize) -> bool {
        let has_work = |from: &RowState| self.cursors[*from].may_have_work;
        self.in_inbox < concurrency + self.ahead() / 2 && RowState::READY.iter().any(has_work)
    }

    fn age(&mut self, window: Duration) {
        let elapsed = self.window_start.elapsed();
        if elapsed >= window {
            let scaled = self.ended[0] as f64 * window.div_duration_f64(elapsed);
            (self.ended, self.window_start) = ([0, scaled as usize], Instant::now());
        }
    }
}
