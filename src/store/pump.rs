//! The one task that claims: it keeps every line fed, and looks the store over once a second.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::connections::Access;
use super::driver::{Arg, SqlResult};
use super::feed::{Feed, Order};
use super::lane::Lane;
use super::wake::Wake;
use super::{Shared, order};
use crate::queue::line::Control;

const SURVEY_EVERY: Duration = Duration::from_secs(1);
/// Surveys take at most one part in this many of the time, however much they are asked for.
const SURVEY_SHARE: u32 = 10;
/// How often to look for deliveries that no ended lease or failed claim points to. On PostgreSQL a
/// sweep steps over all that has finished since the last one, so short spans keep recovery quick.
const SWEEP_EVERY: Duration = Duration::from_secs(5);
const SWEEP_SHARE: u32 = 50;
/// How long a suspect waits for running deliveries to end. Those that last longer are not harmed by
/// it: they can be blamed for two crashes at most before they run alone themselves.
const LONGEST_HUSH: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(200);
const CLAIMS_AT_ONCE: usize = 3;

struct Pump {
    shared: Arc<Shared>,
    next_survey: Instant,
    earliest_survey: Instant,
    next_sweep: Instant,
    isolation: Isolation,
}

enum Isolation {
    None,
    /// Claiming nothing, so that the process falls quiet for a suspect.
    Hushing {
        until: Instant,
    },
    /// A suspect runs, and nothing else is claimed until its result is recorded.
    Running {
        feed: Arc<Feed>,
        claim: u64,
    },
}

pub(super) async fn run(shared: Arc<Shared>) {
    let now = Instant::now();
    let mut pump = Pump {
        shared,
        next_survey: now,
        earliest_survey: now,
        next_sweep: now,
        isolation: Isolation::None,
    };
    // Never abandoned half way: a claim may have committed.
    while !pump.shared.stopping.is_cancelled() {
        let wait_until = match pump.round().await {
            Ok(true) => continue,
            Ok(false) => pump.next_alarm(),
            Err(error) => {
                pump.shared.note_failure("cannot claim deliveries", &error);
                *pump.shared.claim_failed_at.lock() = Some(Instant::now());
                pump.shared.stopping.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
                (pump.next_survey, pump.next_sweep) = (Instant::now(), Instant::now());
                continue;
            }
        };
        let _ = timeout_at(wait_until, pump.shared.signals.pump.notified()).await;
    }
    pump.shared.feeds.iter().for_each(|feed| feed.line.return_waiting());
}

impl Shared {
    pub(super) fn hear(&self, wake: &Wake) {
        match wake {
            Wake::Anything => self.wants_survey.store(true, Ordering::Relaxed),
            Wake::Arrival(lane, event) => {
                for feed in self.feeds.iter().filter(|feed| feed.line.source.event.name == event) {
                    let mut state = feed.state.lock();
                    match state.lanes.get_mut(*lane as usize) {
                        Some(hint) => hint.may_have_work = true,
                        // Only the store knows when a deferred delivery is due.
                        None => self.wants_survey.store(true, Ordering::Relaxed),
                    }
                }
            }
        }
        self.signals.pump.notify_one();
    }
}

impl Pump {
    /// Tells whether it did anything.
    async fn round(&mut self) -> SqlResult<bool> {
        let shared = Arc::clone(&self.shared);
        let Some(owner) = shared.owner() else {
            self.next_survey = Instant::now() + RETRY_AFTER;
            return Ok(false);
        };
        if self.survey_time() <= Instant::now() {
            self.survey(owner).await?;
        }
        let may_claim = self.isolate(owner).await?;
        let steps: Vec<_> =
            shared.feeds.iter().filter_map(|feed| Step::next(feed, may_claim)).collect();
        let is_busy = !steps.is_empty();
        let steps: Vec<_> = steps.into_iter().map(|step| step.take(&shared, owner)).collect();
        // All of them run to their end, even if one fails.
        let results: Vec<_> =
            futures_util::stream::iter(steps).buffer_unordered(CLAIMS_AT_ONCE).collect().await;
        if is_busy && shared.owner() != Some(owner) {
            shared.abandon_deliveries();
        }
        results.into_iter().collect::<SqlResult<()>>().map(|()| is_busy)
    }

    fn survey_time(&self) -> Instant {
        if self.shared.wants_survey.load(Ordering::Relaxed) {
            self.earliest_survey.min(self.next_survey)
        } else {
            self.next_survey
        }
    }

    fn next_alarm(&self) -> Instant {
        if self.shared.owner().is_none() {
            return self.next_survey;
        }
        let dues = self.shared.feeds.iter().filter_map(|feed| feed.state.lock().next_due);
        dues.fold(self.survey_time(), Instant::min)
    }

    /// Reads, for all subscribers in one statement, what no wake may have told.
    async fn survey(&mut self, owner: i64) -> SqlResult<()> {
        let (shared, began) = (&self.shared, Instant::now());
        shared.wants_survey.store(false, Ordering::Relaxed);
        let mut session = shared.connections.open(Access::ReadTransaction).await?;
        let surveying = shared.surveying.lock().await;
        let (dialect, now) = (session.dialect, session.dialect.now);
        let lowest = Lane::WATCHED.map(|lane| {
            format!("(SELECT id FROM sidework_deliveries WHERE subscriber = s.id AND lane = {lane} ORDER BY id LIMIT 1)")
        });
        let sql = format!(
            "SELECT (SELECT count(*) FROM sidework_workers WHERE expires_at <= {now}), paused, {} - {now}, {}
             FROM sidework_subscribers s WHERE id {} ORDER BY s.id",
            order::next_due("s.id"),
            lowest.join(", "),
            (dialect.among)(&format!("SELECT value FROM {}", (dialect.list)("$1"))),
        );
        let ids: Vec<i64> = shared.feeds.iter().map(|feed| feed.id).collect();
        let rows = session.fetch(&sql, &[Arg::Ints(&ids)]).await?;
        session.end().await?;
        let pause = began.elapsed() * SURVEY_SHARE;
        self.earliest_survey = began + pause;
        self.next_survey = began + pause.max(SURVEY_EVERY.min(shared.config.lease / 4));

        let mut has_dead = false;
        for (feed, row) in shared.feeds.iter().zip(&rows) {
            has_dead = row.get::<i64>(0)? > 0;
            let paused = row.get::<i64>(1)? != 0;
            let mut state = feed.state.lock();
            let has_changed = std::mem::replace(&mut state.paused, paused) != paused;
            state.next_due = row.get::<Option<i64>>(2)?.map(after_micros);
            for (column, hint) in (3..).zip(&mut state.lanes) {
                hint.surveyed(row.get(column)?);
            }
            drop(state);
            if has_changed {
                feed.line.set_paused(paused);
            }
            if paused || feed.is_hoarding() {
                feed.line.return_waiting();
            }
        }
        drop(surveying);
        let sweeps = self.next_sweep <= began;
        if (has_dead || sweeps) && shared.may_recover_others() {
            shared.recover(owner).await?;
        }
        if sweeps {
            if shared.may_have_strays() {
                shared.free_strays(owner).await?;
            }
            self.next_sweep = began + SWEEP_EVERY.max(began.elapsed() * SWEEP_SHARE);
        }
        Ok(())
    }

    /// Runs deliveries that have seen two crashes one at a time, with nothing beside them. Tells
    /// whether others may be claimed.
    async fn isolate(&mut self, owner: i64) -> SqlResult<bool> {
        let feeds = &self.shared.feeds;
        if let Isolation::Running { feed, claim } = &self.isolation
            && feed.state.lock().held.iter().any(|held| held.1 == *claim)
        {
            return Ok(false);
        }
        let has_suspect = |feed: &&Arc<Feed>| {
            let state = feed.state.lock();
            !state.paused && state.lanes[Lane::Suspect as usize].may_have_work
        };
        while let Some(feed) = feeds.iter().find(has_suspect) {
            if matches!(self.isolation, Isolation::None) {
                feeds.iter().for_each(|feed| feed.line.return_waiting());
                self.isolation = Isolation::Hushing { until: Instant::now() + LONGEST_HUSH };
            }
            if matches!(self.isolation, Isolation::Hushing { until } if until > Instant::now())
                && feeds.iter().any(|feed| !feed.state.lock().held.is_empty())
            {
                return Ok(false);
            }
            feed.state.lock().lanes[Lane::Suspect as usize].may_have_work = false;
            let order = Order { lane: Lane::Suspect, after: 0, count: 1, bytes: 1 };
            if let Some(claim) = self.shared.claim(feed, owner, &order).await? {
                self.isolation = Isolation::Running { feed: Arc::clone(feed), claim };
                return Ok(false);
            }
        }
        self.isolation = Isolation::None;
        Ok(true)
    }
}

/// What one feed needs done.
struct Step<'a> {
    feed: &'a Arc<Feed>,
    promotes: bool,
    sorts: bool,
    order: Option<Order>,
}

impl<'a> Step<'a> {
    fn next(feed: &'a Arc<Feed>, may_claim: bool) -> Option<Self> {
        let order = may_claim.then(|| feed.next_order()).flatten();
        let mut state = feed.state.lock();
        let promotes = state.next_due.take_if(|due| *due <= Instant::now()).is_some();
        let sorts = std::mem::take(&mut state.lanes[Lane::Arriving as usize].may_have_work);
        (promotes || sorts || order.is_some()).then_some(Self { feed, promotes, sorts, order })
    }

    async fn take(self, shared: &Shared, owner: i64) -> SqlResult<()> {
        let Self { feed, promotes, sorts, order } = self;
        if let Some(order) = order {
            shared.claim(feed, owner, &order).await?;
        }
        if promotes {
            let next_due = shared.promote_due(feed).await?.map(after_micros);
            feed.state.lock().next_due = next_due;
        }
        if sorts && shared.sort_arrivals(feed).await? {
            feed.state.lock().lanes[Lane::Arriving as usize].may_have_work = true;
        }
        Ok(())
    }
}

/// A time on the database's clock, given as its distance from now.
fn after_micros(micros: i64) -> Instant {
    // The next survey comes long before a wait that is cut short here ends.
    Instant::now()
        + Duration::from_micros(micros.try_into().unwrap_or_default())
            .min(Duration::from_secs(3600))
}
