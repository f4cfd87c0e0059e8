//! Running the background tasks of a store or broker, and reporting their health.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::failing::FailingTasks;
use crate::health::Health;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Severity {
    /// It concerns one delivery or caller, or only costs time.
    Warning,
    Problem,
}

/// Each task is named by words that complete "cannot …".
pub(super) struct Monitor {
    /// "the store" or "the broker".
    owner: &'static str,
    timeout: Duration,
    failing: Mutex<FailingTasks>,
    panicked: Mutex<Vec<&'static str>>,
    /// Ends every task.
    pub(super) closed: CancellationToken,
}

impl Monitor {
    pub(super) fn new(owner: &'static str, timeout: Duration) -> Arc<Self> {
        let (failing, (panicked, closed)) = (FailingTasks::new(timeout).into(), Default::default());
        Arc::new(Self { owner, timeout, failing, panicked, closed })
    }

    /// Runs a task until the backend closes, and reports it for good if it panics.
    pub(super) fn supervise<Task: Future>(
        self: &Arc<Self>,
        name: &'static str,
        task: Task,
    ) -> impl Future<Output = ()> + use<Task> {
        struct ReportPanic(Arc<Monitor>, &'static str);
        impl Drop for ReportPanic {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.panicked.lock().push(self.1);
                }
            }
        }
        let monitor = Arc::clone(self);
        async move {
            let guard = ReportPanic(monitor, name);
            guard.0.closed.run_until_cancelled(task).await;
        }
    }

    /// Logs the first of a streak of failures.
    pub(super) fn failed(&self, task: &str, severity: Severity, error: impl ToString) {
        let error = error.to_string();
        if self.failing.lock().failed(task, error.clone(), severity == Severity::Problem) {
            tracing::warn!(target: "sidework", error, "cannot {task}");
        }
    }

    pub(super) fn succeeded(&self, task: &str) {
        self.failing.lock().succeeded(task);
    }

    /// The outage explains every failure so far.
    pub(super) fn outage_ended(&self) {
        *self.failing.lock() = FailingTasks::new(self.timeout);
        tracing::info!(target: "sidework", "{} is back", self.owner);
    }

    pub(super) fn report(&self, health: &mut Health) {
        for task in self.panicked.lock().iter() {
            health.problems.push(format!("{} cannot {task}: its task has panicked", self.owner));
        }
        self.failing.lock().report(self.owner, health);
    }
}
