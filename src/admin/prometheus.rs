//! The status in Prometheus's text format, under the names that the feature `metrics` uses.

use std::fmt::{Display, Write};

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::api::AdminState;
use super::status::{Local, Seconds, Status, StatusRow, Stored};

/// A metric's name, its help text, and its value.
type Metric<T, V> = (&'static str, &'static str, fn(&T) -> V);

const LOCAL: [Metric<Local, usize>; 3] = [
    ("waiting", "Work that waits in this process.", |row| row.waiting),
    ("deferred", "Work in this process that is not yet due.", |row| row.deferred),
    ("running", "Work that runs in this process.", |row| row.running),
];

const STORED: [Metric<Stored, u64>; 4] = [
    ("store_waiting", "Deliveries that wait in the store.", |row| row.waiting),
    ("store_deferred", "Stored deliveries that are not yet due.", |it| it.deferred),
    ("store_claimed", "Stored deliveries that a process holds.", |row| row.claimed),
    ("store_processes", "Living processes that run the subscriber.", |row| row.processes),
];

pub(super) async fn get(State(admin): AdminState) -> impl IntoResponse {
    let status = admin.brief_status().await;
    let mut text = Text::default();
    text.host(&status);
    text.local(&status.rows);
    text.stored(&status);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text.written)
}

#[derive(Default)]
struct Text {
    written: String,
    metric: &'static str,
}

impl Text {
    fn host(&mut self, status: &Status) {
        self.begin("ready", "gauge", "Whether this process should be sent work.");
        self.sample("", u8::from(status.ready));
        self.begin("unheard_events_total", "counter", "Events published with no subscriber.");
        self.sample("", status.unheard_events);
        self.begin("evicted_dead_letters_total", "counter", "Dead letters pushed out of memory.");
        self.sample("", status.evicted_dead_letters);
        self.begin("paused", "gauge", "Whether the queue or subscriber is paused.");
        for row in &status.rows {
            self.sample(&labels(row, ""), u8::from(row.paused));
        }
    }

    fn local(&mut self, rows: &[StatusRow]) {
        let locals = || rows.iter().filter_map(|row| Some((row, row.local.as_ref()?)));
        for (name, help, value) in LOCAL {
            self.begin(name, "gauge", help);
            locals().for_each(|(row, local)| self.sample(&labels(row, ""), value(local)));
        }
        self.begin("retries_total", "counter", "Failed attempts that were given a retry.");
        locals().for_each(|(row, local)| self.sample(&labels(row, ""), local.retries));
        self.begin("outcomes_total", "counter", "Work that has ended in this process.");
        for (row, Local { counts, .. }) in locals() {
            for (outcome, count) in [
                ("succeeded", counts.succeeded),
                ("failed", counts.failed),
                ("panicked", counts.panicked),
                ("cancelled", counts.cancelled),
                ("aborted", counts.aborted),
                ("never_started", counts.never_started),
            ] {
                self.sample(&labels(row, &format!(",outcome=\"{outcome}\"")), count);
            }
        }
        self.begin("waiting_seconds", "summary", "From being accepted or due to starting.");
        locals().for_each(|(row, local)| self.summary(row, &local.waiting_time));
        self.begin("running_seconds", "summary", "From starting to ending, for each attempt.");
        locals().for_each(|(row, local)| self.summary(row, &local.running_time));
    }

    fn stored(&mut self, status: &Status) {
        self.begin("store_up", "gauge", "Whether backlogs and dead letters could be counted.");
        self.sample("", u8::from(status.store_error.is_none()));
        // In an outage the gauges are left out: zeros would clear alerts that should stay.
        if status.store_error.is_some() {
            return;
        }
        for (name, help, value) in STORED {
            self.begin(name, "gauge", help);
            for row in &status.rows {
                row.shared.iter().for_each(|it| self.sample(&labels(row, ""), value(it)));
            }
        }
        self.begin("dead_letters", "gauge", "Dead letters. Unlabelled: of no listed subscriber.");
        let mut others = status.dead_letters;
        for row in status.rows.iter().filter(|row| row.kind != "queue") {
            self.sample(&labels(row, ""), row.dead_letters);
            others -= row.dead_letters;
        }
        self.sample("", others);
    }

    fn begin(&mut self, metric: &'static str, kind: &str, help: &str) {
        self.metric = metric;
        let _ = writeln!(self.written, "# HELP sidework_{metric} {help}");
        let _ = writeln!(self.written, "# TYPE sidework_{metric} {kind}");
    }

    fn sample(&mut self, suffix: &str, value: impl Display) {
        let _ = writeln!(self.written, "sidework_{}{suffix} {value}", self.metric);
    }

    fn summary(&mut self, row: &StatusRow, seconds: &Seconds) {
        self.sample(&format!("_sum{}", labels(row, "")), seconds.total_seconds);
        self.sample(&format!("_count{}", labels(row, "")), seconds.samples);
    }
}

fn labels(row: &StatusRow, more: &str) -> String {
    let kind = if row.kind == "queue" { "queue" } else { "subscriber" };
    let name = row.name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("{{kind=\"{kind}\",name=\"{name}\"{more}}}")
}
