//! The poll: one statement that finds work for all subscribers, in case a wake was lost.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::connections::Access;
use super::driver::SqlResult;
use super::state::RowState;
use super::{Common, cancel, scheduler};

/// So that rows inserted with no wake are found within a second.
const POLL_EVERY: Duration = Duration::from_millis(900);
/// After a poll, the next waits this many times its duration, up to one period.
const POLL_SHARE: u32 = 10;

pub(super) struct Poller {
    /// When to poll unasked.
    latest: Instant,
    /// When to poll if a wake asks for it.
    earliest: Instant,
    last_took: Duration,
}

impl Poller {
    pub(super) fn new() -> Self {
        Self { latest: Instant::now(), earliest: Instant::now(), last_took: Duration::ZERO }
    }

    pub(super) fn next_poll(&self, common: &Common) -> Instant {
        if common.feeds.notifiers.wants_poll.load(Ordering::Relaxed) {
            self.earliest
        } else {
            self.latest
        }
    }

    /// Tells whether some lease has run out.
    pub(super) async fn poll(
        &mut self,
        common: &Common,
        owner: i64,
        window: Duration,
    ) -> SqlResult<bool> {
        let began = Instant::now();
        common.feeds.notifiers.wants_poll.store(false, Ordering::Relaxed);
        let pause_changes = *common.feeds.pause_changes.lock();
        let rows = common.connections.in_one_trip(Access::Read, &query(common, owner)).await?;

        // The shorter of two samples, and capped, so that polls are not slow long after a stall.
        let (took, period) = (began.elapsed(), POLL_EVERY.min(common.config.lease / 4));
        let usual = took.min(std::mem::replace(&mut self.last_took, took));
        self.earliest = began + took + (usual * POLL_SHARE).min(period);
        self.latest = (began + period).max(self.earliest);

        for row in &rows {
            let Some(feed) = common.feeds.get(row.get(0)?) else { continue };
            let changes = common.feeds.pause_changes.lock();
            // An answer from before a pause or resume must not undo it. Another poll follows.
            if *changes == pause_changes {
                let paused = row.get::<i64>(3)? != 0;
                if std::mem::replace(&mut feed.state.lock().paused, paused) != paused {
                    feed.inbox.executor().set_paused(paused);
                }
            }
            drop(changes);
            let mut state = feed.state.lock();
            let next_due = row.get::<Option<i64>>(4)?.map(scheduler::after_micros);
            state.expect_due(next_due);
            for (column, polled) in (5..).zip(RowState::POLLED) {
                state.cursors[polled].polled(row.get(column)?);
            }
            let paused = state.paused;
            if next_due.is_some() || state.cursors[RowState::Arriving].may_have_work {
                common.feeds.notifiers.scheduler.notify_one();
            }
            drop(state);
            if paused || feed.is_over_fetched(window) {
                feed.inbox.return_waiting();
            }
        }
        let Some(row) = rows.first() else { return Ok(false) };
        if let Some(request) = row.get::<Option<String>>(2)? {
            cancel::answer_request(common, owner, &request).await?;
        }
        Ok(row.get::<i64>(1)? > 0)
    }
}

fn query(common: &Common, owner: i64) -> String {
    let now = common.connections.dialect.now;
    let lowest = RowState::POLLED.map(|lane| {
        format!("(SELECT id FROM sidework_deliveries WHERE subscriber = s.id AND lane = {lane} ORDER BY id LIMIT 1)")
    });
    let ids: Vec<_> = common.feeds.all.iter().map(|feed| feed.id.to_string()).collect();
    format!(
        "SELECT id, (SELECT count(*) FROM sidework_workers WHERE expires_at <= {now}),
                (SELECT cancel_request FROM sidework_workers WHERE id = {owner} AND cancel_result IS NULL),
                is_paused, {} - {now}, {}
         FROM sidework_subscribers s WHERE id IN ({})",
        scheduler::next_due("s.id"),
        lowest.join(", "),
        ids.join(", ")
    )
}
