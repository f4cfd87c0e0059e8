//! The figures of queues and subscribers, sent to the `metrics` facade.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

use crate::engine::{Figures, Meter};

struct Facade {
    waiting: Gauge,
    deferred: Gauge,
    running: Gauge,
    outcomes: [Counter; 6],
    retries: Counter,
    waited: Histogram,
    ran: Histogram,
}

pub(crate) fn new_meter(kind: &'static str, name: &str) -> Option<Box<dyn Meter>> {
    let labels = [("kind", kind.to_owned()), ("name", name.to_owned())];
    let outcomes = outcomes(&Figures::default()).map(|(outcome, _)| {
        let labels = [labels[0].clone(), labels[1].clone(), ("outcome", outcome.to_owned())];
        counter!("sidework_outcomes_total", &labels)
    });
    Some(Box::new(Facade {
        waiting: gauge!("sidework_waiting", &labels),
        deferred: gauge!("sidework_deferred", &labels),
        running: gauge!("sidework_running", &labels),
        outcomes,
        retries: counter!("sidework_retries_total", &labels),
        waited: histogram!("sidework_waiting_seconds", &labels),
        ran: histogram!("sidework_running_seconds", &labels),
    }))
}

fn outcomes(Figures { counts, .. }: &Figures) -> [(&'static str, u64); 6] {
    [
        ("succeeded", counts.succeeded),
        ("failed", counts.failed),
        ("panicked", counts.panicked),
        ("cancelled", counts.cancelled),
        ("aborted", counts.aborted),
        ("never_started", counts.never_started),
    ]
}

impl Meter for Facade {
    fn changed(&self, before: &Figures, after: &Figures) {
        let gauges = [
            (&self.waiting, after.waiting - before.waiting),
            (&self.deferred, after.deferred - before.deferred),
            (&self.running, after.running - before.running),
        ];
        for (gauge, change) in gauges.into_iter().filter(|(_, change)| *change != 0) {
            gauge.increment(change as f64);
        }
        let ended = outcomes(after).into_iter().zip(outcomes(before)).map(|(a, b)| a.1 - b.1);
        let retried = (&self.retries, after.retries - before.retries);
        for (counter, change) in self.outcomes.iter().zip(ended).chain([retried]) {
            if change > 0 {
                counter.increment(change);
            }
        }
    }

    fn sent(&self, items: i32) {
        self.waiting.increment(items);
    }

    fn waited(&self, time: Duration) {
        self.waited.record(time);
    }

    fn ran(&self, time: Duration) {
        self.ran.record(time);
    }
}
