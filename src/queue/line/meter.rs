//! A line's figures, sent to the `metrics` facade. Without that feature, this compiles to nothing.

#[cfg(not(feature = "metrics"))]
pub(super) use absent::Meter;
#[cfg(feature = "metrics")]
pub(super) use facade::Meter;

#[cfg(feature = "metrics")]
mod facade {
    use std::time::Duration;

    use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

    use crate::queue::line::{Kind, Pool};
    use crate::work::Tally;

    /// In the order of [`Tally`].
    const OUTCOMES: [&str; 6] =
        ["succeeded", "failed", "panicked", "cancelled", "aborted", "never_started"];

    pub(crate) struct Meter {
        waiting: Gauge,
        deferred: Gauge,
        running: Gauge,
        ended: [Counter; 6],
        retries: Counter,
        waited: Histogram,
        ran: Histogram,
    }

    impl Meter {
        pub(crate) fn new(kind: Kind, name: &str) -> Self {
            let labels = [("kind", kind.noun().to_owned()), ("name", name.to_owned())];
            let ended = OUTCOMES.map(|outcome| {
                let labels =
                    [labels[0].clone(), labels[1].clone(), ("outcome", outcome.to_owned())];
                counter!("sidework_outcomes_total", &labels)
            });
            Self {
                waiting: gauge!("sidework_waiting", &labels),
                deferred: gauge!("sidework_deferred", &labels),
                running: gauge!("sidework_running", &labels),
                ended,
                retries: counter!("sidework_retries_total", &labels),
                waited: histogram!("sidework_waiting_seconds", &labels),
                ran: histogram!("sidework_running_seconds", &labels),
            }
        }

        pub(crate) fn waiting(&self, pool: Option<Pool>, change: i32) {
            let gauge = if pool == Some(Pool::Deferred) { &self.deferred } else { &self.waiting };
            gauge.increment(change);
        }

        pub(crate) fn running(&self, change: i32) {
            self.running.increment(change);
        }

        pub(crate) fn ended(&self, tally: Tally) {
            self.ended[tally as usize].increment(1);
        }

        pub(crate) fn retried(&self) {
            self.retries.increment(1);
        }

        pub(crate) fn waited(&self, time: Duration) {
            self.waited.record(time);
        }

        pub(crate) fn ran(&self, time: Duration) {
            self.ran.record(time);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod absent {
    use std::time::Duration;

    use crate::queue::line::{Kind, Pool};
    use crate::work::Tally;

    pub(crate) struct Meter;

    impl Meter {
        pub(crate) fn new(_: Kind, _: &str) -> Self {
            Self
        }
        pub(crate) fn waiting(&self, _: Option<Pool>, _: i32) {}
        pub(crate) fn running(&self, _: i32) {}
        pub(crate) fn ended(&self, _: Tally) {}
        pub(crate) fn retried(&self) {}
        pub(crate) fn waited(&self, _: Duration) {}
        pub(crate) fn ran(&self, _: Duration) {}
    }
}
