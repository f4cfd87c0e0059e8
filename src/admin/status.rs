//! One picture from three sources: this process, the store's backlogs, and the dead letters.

use std::collections::BTreeMap;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use tokio::time::Instant;

use super::api::AdminState;
use super::letters::Search;
use super::{Admin, timestamp};
use crate::{Backlog, Counts, Error, Health, Stats, Timing};

#[derive(Default)]
struct DeadCounts {
    by_subscriber: Vec<(Option<String>, u64)>,
    is_partial: bool,
}

#[derive(Serialize)]
pub(super) struct Status {
    now: String,
    pub(super) ready: bool,
    problems: Vec<String>,
    warnings: Vec<String>,
    /// If set, the shared figures or the dead letters are missing.
    pub(super) store_error: Option<String>,
    /// The age of the older of the store's two answers.
    age_seconds: f64,
    pub(super) dead_letters: u64,
    dead_letters_partial: bool,
    pub(super) unheard_events: u64,
    pub(super) evicted_dead_letters: u64,
    #[serde(rename = "lines")]
    pub(super) rows: Vec<StatusRow>,
}

/// A queue, subscriber or schedule.
#[derive(Default, Serialize)]
pub(super) struct StatusRow {
    pub(super) name: String,
    pub(super) kind: &'static str,
    pub(super) paused: bool,
    pub(super) dead_letters: u64,
    schedule: Option<String>,
    next_run: Option<String>,
    pub(super) local: Option<Local>,
    pub(super) shared: Option<Stored>,
}

/// Its figures in this process.
#[derive(Serialize)]
pub(super) struct Local {
    capacity: usize,
    concurrency: usize,
    pub(super) waiting: usize,
    pub(super) deferred: usize,
    pub(super) running: usize,
    pub(super) counts: Counts,
    pub(super) retries: u64,
    pub(super) waiting_time: Seconds,
    pub(super) running_time: Seconds,
}

#[derive(Serialize)]
pub(super) struct Seconds {
    pub(super) samples: u64,
    pub(super) total_seconds: f64,
    max_seconds: f64,
}

/// Its figures in the store or broker, across all processes.
#[derive(Default, Serialize)]
pub(super) struct Stored {
    events: Vec<String>,
    pub(super) waiting: u64,
    pub(super) deferred: u64,
    pub(super) claimed: u64,
    pub(super) processes: u64,
    retired: bool,
}

pub(super) async fn get(State(admin): AdminState) -> Json<Status> {
    let dead_letters = async {
        let cached = admin.read_groups(Search::default()).await?;
        let counts = cached.result.as_ref().map_err(Error::clone).map(|groups| {
            let counts = groups.largest.iter().map(|group| (group.subscriber.clone(), group.count));
            DeadCounts { by_subscriber: counts.collect(), is_partial: groups.is_partial }
        });
        Some((counts, cached.taken))
    };
    Json(admin.status(dead_letters).await)
}

impl Admin {
    /// For metrics, which are scraped all the time, and so must read no message of a broker.
    pub(super) async fn brief_status(&self) -> Status {
        let bus = self.host.bus();
        let dead_letters = async {
            let cached = self.counts.get((), async move { bus.dead_letter_counts().await }).await?;
            Some((
                cached.result.clone().map(|it| DeadCounts {
                    by_subscriber: it.into_iter().collect(),
                    is_partial: false,
                }),
                cached.taken,
            ))
        };
        self.status(dead_letters).await
    }

    async fn status(
        &self,
        dead_letters: impl Future<Output = Option<(Result<DeadCounts, Error>, Instant)>>,
    ) -> Status {
        let host = self.host.clone();
        let (backlogs, dead) =
            tokio::join!(self.backlogs.get((), async move { host.backlogs().await }), dead_letters);
        let ages = [backlogs.as_ref().map(|it| it.taken), dead.as_ref().map(|(_, taken)| *taken)];
        let backlogs = backlogs.as_ref().map(|cached| cached.result.as_ref()).transpose();
        let dead = dead.map(|(counts, _)| counts).transpose();
        let store_error = backlogs.err().or(dead.as_ref().err()).map(ToString::to_string);
        let (backlogs, DeadCounts { by_subscriber: dead, is_partial }) =
            (backlogs.ok().flatten(), dead.ok().flatten().unwrap_or_default());

        let stats = self.host.stats();
        let mut rows = StatusRows::default();
        stats.queues.iter().for_each(|stats| rows.add_local("queue", stats));
        stats.subscribers.iter().for_each(|stats| rows.add_local("subscriber", stats));
        for (name, schedule, next) in self.host.schedules() {
            rows.named(&name).set_schedule(schedule.to_string(), Some(next));
        }
        backlogs.into_iter().flatten().for_each(|backlog| rows.add_stored(backlog));
        for (subscriber, count) in &dead {
            if let Some(row) = subscriber.as_ref().and_then(|name| rows.0.get_mut(name)) {
                row.dead_letters += count;
            }
        }

        let Health { problems, warnings, .. } = self.host.health();
        let oldest = ages.into_iter().flatten().min();
        Status {
            now: timestamp(SystemTime::now()),
            ready: problems.is_empty(),
            problems,
            warnings,
            store_error,
            age_seconds: oldest.map_or(0.0, |taken| taken.elapsed().as_secs_f64()),
            dead_letters: dead.iter().map(|(_, count)| count).sum(),
            dead_letters_partial: is_partial,
            unheard_events: stats.unheard_events,
            evicted_dead_letters: stats.evicted_dead_letters,
            rows: rows.0.into_values().collect(),
        }
    }
}

#[derive(Default)]
struct StatusRows(BTreeMap<String, StatusRow>);

impl StatusRows {
    fn named(&mut self, name: &str) -> &mut StatusRow {
        let new =
            || StatusRow { name: name.to_owned(), kind: "subscriber", ..StatusRow::default() };
        self.0.entry(name.to_owned()).or_insert_with(new)
    }

    fn add_local(&mut self, kind: &'static str, stats: &Stats) {
        let seconds = |timing: Timing| Seconds {
            samples: timing.samples,
            total_seconds: timing.total.as_secs_f64(),
            max_seconds: timing.max.as_secs_f64(),
        };
        let row = self.named(&stats.name);
        row.kind = kind;
        row.paused = stats.paused;
        row.local = Some(Local {
            capacity: stats.capacity,
            concurrency: stats.concurrency,
            waiting: stats.waiting,
            deferred: stats.deferred,
            running: stats.running,
            counts: stats.counts,
            retries: stats.retries,
            waiting_time: seconds(stats.waiting_time),
            running_time: seconds(stats.running_time),
        });
    }

    /// A name that has moved to another event is in the store twice.
    fn add_stored(&mut self, backlog: &Backlog) {
        let row = self.named(&backlog.subscriber);
        row.paused |= backlog.paused;
        if let Some(rule) = backlog.schedule.as_ref().filter(|_| row.schedule.is_none()) {
            row.set_schedule(rule.clone(), backlog.next_tick);
        }
        let stored = row.shared.get_or_insert(Stored { retired: true, ..Stored::default() });
        stored.events.push(backlog.event.clone());
        stored.waiting += backlog.waiting;
        stored.deferred += backlog.deferred;
        stored.claimed += backlog.claimed;
        stored.processes = stored.processes.max(backlog.processes);
        stored.retired &= backlog.retired;
    }
}

impl StatusRow {
    fn set_schedule(&mut self, rule: String, next: Option<SystemTime>) {
        self.kind = "schedule";
        self.schedule = Some(rule);
        self.next_run = next.map(timestamp);
    }
}
