//! The one task that claims: it keeps every inbox fed, and polls the store about once a second.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Common;
use super::batch::{BatchLimit, LARGEST_BATCH, weight};
use super::claim::{self, ClaimId};
use super::driver::{ErrorClass, SqlResult};
use super::feed::{ClaimRequest, Feed, PREFETCH_WINDOW};
use super::lease::Lease;
use super::poll::Poller;
use super::recovery::Recovery;

/// The payloads that the whole process may fetch ahead. Each subscriber is sure of an equal share
/// even while others have taken it all, so the hard bound is twice this.
const PREFETCH_BUDGET: usize = 32 << 20;
/// As `PREFETCH_BUDGET`, for the weight of results that wait to be recorded.
const RESULT_BUDGET: usize = 64 << 20;
const MOST_REQUESTS: usize = 64;
/// A slower claim does not make the process fetch further ahead.
const LONGEST_LATENCY: Duration = Duration::from_millis(250);
/// A quicker claim shows that round trips cost little.
const QUICK_CLAIM: Duration = Duration::from_millis(2);
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// How long a subscriber is left out after the database has refused its claim.
const REFUSED_FOR: Duration = Duration::from_secs(1);

const TASK: &str = "claim deliveries";

pub(super) struct Claimer {
    common: Arc<Common>,
    lease: Arc<Lease>,
    poller: Poller,
    recovery: Recovery,
    limit: BatchLimit,
    claims: i64,
    has_failed_claim: bool,
    /// How long the last two claims took.
    latencies: [Duration; 2],
    /// The feed to ask first, so that all get their turn when one claim cannot serve them all.
    first: usize,
    /// The feed that had the last suspect.
    last_suspect: usize,
    /// By subscriber: until when it is left out.
    refused: HashMap<i64, Instant>,
}

impl Claimer {
    pub(super) fn new(common: Arc<Common>, lease: Arc<Lease>) -> Self {
        Self {
            poller: Poller::new(),
            recovery: Recovery::new(),
            limit: BatchLimit::new(common.config.timeout),
            claims: 0,
            has_failed_claim: false,
            latencies: [Duration::ZERO; 2],
            first: 0,
            last_suspect: 0,
            refused: HashMap::new(),
            common,
            lease,
        }
    }

    pub(super) async fn run(mut self) {
        let common = Arc::clone(&self.common);
        let Common { feeds, health, .. } = &*common;
        while !feeds.stopping.is_cancelled() {
            match self.round().await {
                Ok(None) => {}
                Ok(Some(time)) => drop(timeout_at(time, feeds.notifiers.claimer.notified()).await),
                Err(error) => {
                    health.failed(TASK, &error);
                    // The failed claim has cleared `may_have_work`, so only a poll finds its rows
                    // again.
                    feeds.notifiers.wants_poll.store(true, Ordering::Relaxed);
                    feeds.stopping.run_until_cancelled(sleep(RETRY_AFTER)).await;
                }
            }
        }
        feeds.all.iter().for_each(|feed| feed.inbox.return_waiting());
        if let Err(error) = self.recovery.free_unconfirmed(&common).await {
            health.failed(TASK, &error);
        }
    }

    /// If there was nothing to do, gives the time at which to look again.
    async fn round(&mut self) -> SqlResult<Option<Instant>> {
        let common = Arc::clone(&self.common);
        let Some(owner) = self.lease.owner() else {
            return Ok(Some(Instant::now() + RETRY_AFTER));
        };
        // Shutdown may interrupt the poll, but no claim: that may have committed.
        match common.feeds.stopping.run_until_cancelled(self.poll_if_due(owner)).await {
            Some(looked) => looked?,
            None => return Ok(None),
        }
        let requests = self.requests(&common.feeds.all);
        if requests.is_empty() {
            self.has_failed_claim &= common.feeds.notifiers.wants_poll.load(Ordering::Relaxed);
            return Ok(Some(self.poller.next_poll(&common)));
        }
        let is_refusal = |error: &_| common.connections.dialect.class(error) == ErrorClass::Refused;
        let claimed = self.claim(owner, &requests).await;
        if !claimed.as_ref().is_err_and(is_refusal) {
            return claimed.map(|()| None);
        }
        // The database may refuse a row of one subscriber, which must not hold up the others.
        for request in requests.chunks(1) {
            let feed = request[0].0;
            match self.claim(owner, request).await {
                Err(error) if is_refusal(&error) => {
                    common.health.failed(&claim_task(feed), &error);
                    self.refused.insert(feed.id, Instant::now() + REFUSED_FOR);
                }
                claimed => claimed?,
            }
        }
        Ok(None)
    }

    async fn poll_if_due(&mut self, owner: i64) -> SqlResult<()> {
        let (common, window) = (&*self.common, self.window());
        self.recovery.free_unconfirmed(common).await?;
        if self.poller.next_poll(common) <= Instant::now() {
            let has_expired_lease = self.poller.poll(common, owner, window).await?;
            self.recovery.sweep(common, &self.lease, owner, has_expired_lease).await;
            if !self.has_failed_claim {
                common.health.succeeded(TASK);
            }
        }
        Ok(())
    }

    /// The shorter of two samples, so that one stall changes nothing.
    fn latency(&self) -> Duration {
        self.latencies[0].min(self.latencies[1])
    }

    fn window(&self) -> Duration {
        PREFETCH_WINDOW + 2 * self.latency().min(LONGEST_LATENCY)
    }

    /// What to claim next: no more than one statement should carry.
    fn requests<'a>(&mut self, feeds: &'a [Arc<Feed>]) -> Vec<(&'a Arc<Feed>, ClaimRequest)> {
        let waiting_bytes = |feed: &Feed| feed.waiting_bytes.load(Ordering::Relaxed);
        let (mut waiting, mut unrecorded, mut holds_suspect) = (0, 0, false);
        for feed in feeds {
            let state = feed.state.lock();
            waiting += waiting_bytes(feed);
            unrecorded += state.unrecorded;
            holds_suspect |= state.holds_suspect;
        }
        // One suspect at a time, so that a crash can be blamed on it. Subscribers take turns.
        let from = |first: usize| (first..first + feeds.len()).map(|at| at % feeds.len());
        let suspect =
            from(self.last_suspect + 1).find(|&at| !holds_suspect && feeds[at].can_take_suspect());

        let (now, window, limit) = (Instant::now(), self.window(), self.limit.get());
        let (mut requests, mut least_weight) = (Vec::new(), 0);
        for at in from(self.first) {
            if requests.len() == MOST_REQUESTS || least_weight >= limit {
                self.first = at;
                break;
            }
            let feed = &feeds[at];
            let (own_unrecorded, payload_size) = {
                let state = feed.state.lock();
                (state.unrecorded, state.payload_size)
            };
            if (unrecorded >= RESULT_BUDGET && own_unrecorded >= RESULT_BUDGET / feeds.len())
                || self.refused.get(&feed.id).is_some_and(|until| *until > now)
            {
                continue;
            }
            let own_share = (PREFETCH_BUDGET / feeds.len()).saturating_sub(waiting_bytes(feed));
            let spare = own_share.max(PREFETCH_BUDGET.saturating_sub(waiting));
            if let Some(request) = feed.next_request(window, spare, suspect == Some(at)) {
                least_weight += weight(payload_size);
                waiting += payload_size * request.count;
                requests.push((feed, request));
                self.last_suspect = suspect.filter(|&it| it == at).unwrap_or(self.last_suspect);
            }
        }
        let share = (limit / requests.len().max(1)).max(weight(0));
        // SQLite copies what it returns several times, which is quicker in small lots.
        let most_bytes =
            if self.common.connections.dialect.is_file { LARGEST_BATCH / 8 } else { limit };
        for (_, request) in &mut requests {
            request.count = request.count.min(share / weight(0));
            request.bytes = request.bytes.min(share).min(most_bytes);
        }
        requests
    }

    async fn claim(
        &mut self,
        owner: i64,
        requests: &[(&Arc<Feed>, ClaimRequest)],
    ) -> SqlResult<()> {
        self.claims += 1;
        let (id, began) = (ClaimId { owner, number: self.claims }, Instant::now());
        let connections = &self.common.connections;
        let claimed = claim::take_rows(connections, id, requests, self.latency() < QUICK_CLAIM)
            .await
            .map(|rows| {
                let bytes = rows.iter().flatten().map(|row| row.payload.len()).sum();
                let is_owner = self.lease.owner() == Some(owner);
                for ((feed, request), rows) in requests.iter().zip(rows) {
                    claim::hand_over(feed, request, id, rows, is_owner);
                }
                weight(bytes)
            });
        self.limit.observe(*claimed.as_ref().unwrap_or(&usize::MAX), began);
        self.latencies = [self.latencies[1], began.elapsed()];
        if claimed.as_ref().is_err_and(|error| connections.dialect.leaves_in_doubt(error)) {
            self.recovery.note_unconfirmed(id);
        }
        self.has_failed_claim = claimed.is_err();
        claimed?;
        for (feed, _) in requests {
            if self.refused.remove(&feed.id).is_some() {
                self.common.health.succeeded(&claim_task(feed));
            }
        }
        Ok(())
    }
}

fn claim_task(feed: &Feed) -> String {
    format!("claim the deliveries of subscriber {:?}", feed.inbox.name())
}
