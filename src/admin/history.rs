//! The last five minutes, so that a page opens with its charts drawn.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, MissedTickBehavior};

use super::Admin;
use super::api::{AdminState, ApiResult};
use super::letters::Search;
use crate::Stats;

const PERIOD: Duration = Duration::from_secs(2);
const KEPT: usize = 151;

#[derive(Default)]
pub(super) struct History(Mutex<VecDeque<Sample>>);

#[derive(Clone, Serialize)]
pub(super) struct Sample {
    /// Milliseconds since 1970, advancing steadily from when the router was built.
    at: u64,
    local: BTreeMap<String, Totals>,
    /// What waits in the store. Counted only while someone looks, so it has gaps.
    shared: Option<BTreeMap<String, u64>>,
    dead_letters: Option<u64>,
}

/// All but `waiting` only grow: a rate or a mean is the difference between two samples.
#[derive(Clone, Copy, Serialize)]
struct Totals {
    waiting: usize,
    succeeded: u64,
    failed: u64,
    waits: u64,
    wait_seconds: f64,
    runs: u64,
    run_seconds: f64,
}

impl From<&Stats> for Totals {
    fn from(stats: &Stats) -> Self {
        Self {
            waiting: stats.waiting,
            succeeded: stats.counts.succeeded,
            failed: stats.counts.failed + stats.counts.panicked,
            waits: stats.waiting_time.samples,
            wait_seconds: stats.waiting_time.total.as_secs_f64(),
            runs: stats.running_time.samples,
            run_seconds: stats.running_time.total.as_secs_f64(),
        }
    }
}

/// Takes samples until the router is dropped. It never queries the store.
pub(super) fn keep(admin: &Arc<Admin>) {
    let admin = Arc::downgrade(admin);
    let (began, epoch) = (Instant::now(), std::time::UNIX_EPOCH.elapsed().unwrap_or_default());
    tokio::spawn(async move {
        let mut ticks = tokio::time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let Some(admin) = admin.upgrade() else { return };
            let sample = take(&admin, (epoch + began.elapsed()).as_millis() as u64);
            let mut samples = admin.history.0.lock();
            if samples.len() == KEPT {
                samples.pop_front();
            }
            samples.push_back(sample);
        }
    });
}

fn take(admin: &Admin, at: u64) -> Sample {
    let stats = admin.host.stats();
    let rows = stats.queues.iter().chain(&stats.subscribers);
    let shared = admin.backlogs.peek(&()).and_then(|cached| {
        let mut waiting = BTreeMap::new();
        for backlog in cached.result.as_ref().ok()? {
            *waiting.entry(backlog.subscriber.clone()).or_default() += backlog.waiting;
        }
        Some(waiting)
    });
    let groups = admin.groups.peek(&Search::default());
    Sample {
        at,
        local: rows.map(|stats| (stats.name.clone(), stats.into())).collect(),
        shared,
        dead_letters: groups.and_then(|cached| Some(cached.result.as_ref().ok()?.total())),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Since {
    #[serde(default)]
    after: u64,
}

pub(super) async fn get(
    State(admin): AdminState,
    query: Result<Query<Since>, QueryRejection>,
) -> ApiResult<Vec<Sample>> {
    let after = query?.after;
    Ok(Json(admin.history.0.lock().iter().filter(|sample| sample.at > after).cloned().collect()))
}
