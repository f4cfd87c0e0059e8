//! What the tasks of a store or broker keep failing at.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Health;
use crate::error::Error;

/// A task keeps failing once it has failed this often in a row, or twice over this long.
const FAILURES_TO_REPORT: u32 = 3;
const SPAN_TO_REPORT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    /// It concerns one delivery or caller, or only costs time.
    Warning,
    Problem,
}

/// Each task goes by words that complete "cannot …".
pub(crate) struct TaskHealth {
    /// A task that has not failed for this long has stopped trying. Without this, a process that is
    /// sent no work because it could not publish would never be ready again.
    memory: Duration,
    failing: Mutex<BTreeMap<String, Failures>>,
    dead: Mutex<Vec<&'static str>>,
}

struct Failures {
    severity: Severity,
    error: String,
    count: u32,
    first: Instant,
    last: Instant,
}

impl TaskHealth {
    /// `timeout` is the longest that one try can take.
    pub(crate) fn new(timeout: Duration) -> Self {
        let memory = timeout + Duration::from_secs(5);
        Self { memory, failing: Mutex::default(), dead: Mutex::default() }
    }

    /// Logs the first of a run of failures.
    pub(crate) fn failed(&self, task: &str, severity: Severity, error: &Error) {
        let (now, error) = (Instant::now(), error.to_string());
        let mut failing = self.failing.lock();
        let before = failing.get(task).filter(|failures| now - failures.last < self.memory);
        let (count, first) = before.map_or((0, now), |before| (before.count, before.first));
        let failures = Failures {
            severity,
            error: error.clone(),
            count: count.saturating_add(1),
            first,
            last: now,
        };
        failing.insert(task.to_owned(), failures);
        drop(failing);
        if count == 0 {
            tracing::warn!(target: "sidework", error, "cannot {task}");
        }
    }

    pub(crate) fn succeeded(&self, task: &str) {
        self.failing.lock().remove(task);
    }

    /// For the end of an outage, which explains every failure so far.
    pub(crate) fn forget_failures(&self) {
        self.failing.lock().clear();
    }

    /// Runs a task, and reports it for good if it panics.
    pub(crate) async fn watch<T>(
        self: Arc<Self>,
        task: &'static str,
        run: impl Future<Output = T>,
    ) -> T {
        struct Watch(Arc<TaskHealth>, &'static str);
        impl Drop for Watch {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.dead.lock().push(self.1);
                }
            }
        }
        let _watch = Watch(self, task);
        run.await
    }

    /// `owner` names the store or broker.
    pub(crate) fn report(&self, owner: &str, health: &mut Health) {
        for task in self.dead.lock().iter() {
            health.problems.push(format!("{owner} cannot {task}: its task has panicked"));
        }
        for (task, Failures { severity, error, count, first, last }) in self.failing.lock().iter() {
            let keeps_failing = *count >= FAILURES_TO_REPORT || *last - *first >= SPAN_TO_REPORT;
            if keeps_failing && last.elapsed() < self.memory {
                let list = match severity {
                    Severity::Warning => &mut health.warnings,
                    Severity::Problem => &mut health.problems,
                };
                list.push(format!("{owner} cannot {task}: {error}"));
            }
        }
    }
}
