//! The figures that reach the `metrics` facade.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;

use metrics::{
    Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use parking_lot::Mutex;
use sidework::{Job, Queue, Retry};
use tokio::time::sleep;

use crate::support::*;

/// The sum of all that was added or recorded.
#[derive(Default)]
struct Sum(Mutex<f64>);

thread_local! {
    /// Asked for its statistics at every record, which takes its lock.
    static WATCHED: RefCell<Option<Queue>> = const { RefCell::new(None) };
}

impl CounterFn for Sum {
    fn increment(&self, value: u64) {
        self.record(value as f64);
    }

    fn absolute(&self, value: u64) {
        self.set(value as f64);
    }
}

impl GaugeFn for Sum {
    fn increment(&self, value: f64) {
        self.record(value);
    }

    fn decrement(&self, value: f64) {
        self.record(-value);
    }

    fn set(&self, value: f64) {
        *self.0.lock() = value;
    }
}

impl HistogramFn for Sum {
    fn record(&self, value: f64) {
        WATCHED.with_borrow(|queue| queue.as_ref().map(Queue::stats));
        *self.0.lock() += value;
    }
}

/// Sums by a metric's name and the values of its labels, joined by spaces.
#[derive(Default)]
struct Sums(Mutex<BTreeMap<String, Arc<Sum>>>);

impl Sums {
    fn register(&self, key: &Key) -> Arc<Sum> {
        let words: Vec<_> =
            [key.name()].into_iter().chain(key.labels().map(|l| l.value())).collect();
        Arc::clone(self.0.lock().entry(words.join(" ")).or_default())
    }

    #[track_caller]
    fn assert(&self, expected: &[(&str, f64)]) {
        for &(key, value) in expected {
            assert_eq!(self.0.lock().get(key).map(|sum| *sum.0.lock()), Some(value), "{key}");
        }
    }
}

impl Recorder for Sums {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.register(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(self.register(key))
    }
}

#[apply(paused_test)]
async fn depth_outcomes_and_times_are_recorded_and_gauges_return_to_zero() {
    let sums = Sums::default();
    let _installed = metrics::set_default_local_recorder(&sums);
    let host = builder().subscribe("mail", |_: Arc<Number>, _| async { fail("smtp") });
    let host = host.start().await.unwrap();
    // A recorder that ran under the queue's lock would now deadlock.
    WATCHED.set(Some(host.queue()));
    let retry = Retry::attempts(2).backoff(secs(3600), secs(3600));
    for job in [
        Job::retrying(retry, |_| async { fail("no") }),
        Job::new(|_| sleep(secs(2))),
        Job::new(|_| pending::<()>()),
        Job::new(|_| async {}),
    ] {
        host.queue().submit(job).await.unwrap();
    }
    host.bus().publish(Number(1)).await.unwrap();
    sleep(secs(3)).await;
    sums.assert(&[
        ("sidework_waiting queue default", 1.0),
        ("sidework_deferred queue default", 1.0),
        ("sidework_running queue default", 1.0),
        ("sidework_retries_total queue default", 1.0),
        ("sidework_waiting_seconds queue default", 2.0),
        ("sidework_running_seconds queue default", 2.0),
        ("sidework_outcomes_total queue default succeeded", 1.0),
        ("sidework_outcomes_total subscriber mail failed", 1.0),
    ]);
    host.shutdown().await;
    sums.assert(&[
        ("sidework_waiting queue default", 0.0),
        ("sidework_deferred queue default", 0.0),
        ("sidework_running queue default", 0.0),
        ("sidework_outcomes_total queue default failed", 1.0),
        ("sidework_outcomes_total queue default aborted", 1.0),
        ("sidework_outcomes_total queue default never_started", 1.0),
    ]);
}
