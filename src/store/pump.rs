//! The one task that claims: it keeps every line fed, and polls the store about once a second.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Shared;
use super::batch::{BatchLimit, LARGEST_BATCH, weight};
use super::claim::ClaimId;
use super::driver::{Fault, SqlResult};
use super::feed::{ClaimRequest, Feed, HORIZON};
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
const NEAR: Duration = Duration::from_millis(2);
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// How long a subscriber is left out after the database has refused its claim.
const REFUSED_FOR: Duration = Duration::from_secs(1);

const TASK: &str = "claim deliveries";

struct Pump {
    shared: Arc<Shared>,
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

pub(super) async fn run(shared: Arc<Shared>) {
    let mut pump = Pump {
        shared: Arc::clone(&shared),
        poller: Poller::new(),
        recovery: Recovery::new(),
        limit: BatchLimit::new(shared.config.timeout),
        claims: 0,
        has_failed_claim: false,
        latencies: [Duration::ZERO; 2],
        first: 0,
        last_suspect: 0,
        refused: HashMap::new(),
    };
    while !shared.stopping.is_cancelled() {
        match pump.round().await {
            Ok(None) => {}
            Ok(Some(alarm)) => drop(timeout_at(alarm, shared.signals.pump.notified()).await),
            Err(error) => {
                shared.note_failure(TASK, &error);
                // The lanes that were asked have been marked as empty.
                shared.signals.wants_poll.store(true, Ordering::Relaxed);
                shared.stopping.run_until_cancelled(sleep(RETRY_AFTER)).await;
            }
        }
    }
    shared.feeds.iter().for_each(|feed| feed.line.return_waiting());
    if let Err(error) = pump.recovery.free_unconfirmed(&shared).await {
        shared.note_failure(TASK, &error);
    }
}

impl Pump {
    /// If there was nothing to do, gives the time at which to look again.
    async fn round(&mut self) -> SqlResult<Option<Instant>> {
        let shared = Arc::clone(&self.shared);
        let Some(owner) = shared.lease.owner() else {
            return Ok(Some(Instant::now() + RETRY_AFTER));
        };
        // A claim is never abandoned, since it may have committed. The rest can be.
        match shared.stopping.run_until_cancelled(self.look_around(owner)).await {
            Some(looked) => looked?,
            None => return Ok(None),
        }
        let requests = self.requests(&shared.feeds);
        if requests.is_empty() {
            self.has_failed_claim &= shared.signals.wants_poll.load(Ordering::Relaxed);
            return Ok(Some(self.poller.next_poll(&shared)));
        }
        let is_refusal = |error: &_| shared.connections.dialect.fault(error) == Fault::Refused;
        let claimed = self.claim(owner, &requests).await;
        if !claimed.as_ref().is_err_and(is_refusal) {
            return claimed.map(|()| None);
        }
        // The database may refuse a row of one subscriber, which must not hold up the others.
        for request in requests.chunks(1) {
            let feed = request[0].0;
            match self.claim(owner, request).await {
                Err(error) if is_refusal(&error) => {
                    shared.note_failure(&claim_task(feed), &error);
                    self.refused.insert(feed.id, Instant::now() + REFUSED_FOR);
                }
                claimed => claimed?,
            }
        }
        Ok(None)
    }

    async fn look_around(&mut self, owner: i64) -> SqlResult<()> {
        let (shared, horizon) = (&*self.shared, self.horizon());
        self.recovery.free_unconfirmed(shared).await?;
        if self.poller.next_poll(shared) <= Instant::now() {
            let has_expired_lease = self.poller.poll(shared, owner, horizon).await?;
            self.recovery.sweep(shared, owner, has_expired_lease).await;
            if !self.has_failed_claim {
                shared.tasks.succeeded(TASK);
            }
        }
        Ok(())
    }

    /// The shorter of two samples, so that one stall changes nothing.
    fn latency(&self) -> Duration {
        self.latencies[0].min(self.latencies[1])
    }

    fn horizon(&self) -> Duration {
        HORIZON + 2 * self.latency().min(LONGEST_LATENCY)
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

        let (now, horizon, limit) = (Instant::now(), self.horizon(), self.limit.get());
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
            if let Some(request) = feed.next_request(horizon, spare, suspect == Some(at)) {
                least_weight += weight(payload_size);
                waiting += payload_size * request.count;
                requests.push((feed, request));
                self.last_suspect = suspect.filter(|&it| it == at).unwrap_or(self.last_suspect);
            }
        }
        let share = (limit / requests.len().max(1)).max(weight(0));
        // SQLite copies what it returns several times, which is quicker in small lots.
        let most_bytes =
            if self.shared.connections.dialect.is_file { LARGEST_BATCH / 8 } else { limit };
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
        let claimed = self.shared.claim(id, requests, self.latency() < NEAR).await;
        self.limit.observe(claimed.as_ref().map_or(usize::MAX, |bytes| weight(*bytes)), began);
        self.latencies = [self.latencies[1], began.elapsed()];
        // A pooler that loses its server answers with an error, also after a commit.
        let dialect = self.shared.connections.dialect;
        if claimed.as_ref().is_err_and(|error| {
            error.as_database_error().is_none() || dialect.fault(error) == Fault::Disconnected
        }) {
            self.recovery.note_unconfirmed(id);
        }
        self.has_failed_claim = claimed.is_err();
        claimed?;
        for (feed, _) in requests {
            if self.refused.remove(&feed.id).is_some() {
                self.shared.tasks.succeeded(&claim_task(feed));
            }
        }
        Ok(())
    }
}

fn claim_task(feed: &Feed) -> String {
    format!("claim the deliveries of subscriber {:?}", feed.line.name)
}
