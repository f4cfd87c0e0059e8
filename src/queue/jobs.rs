//! Jobs as the work of an executor.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use tracing::{Id, Span, error, error_span, info};

use crate::config::Retry;
use crate::engine::{AttemptInfo, Entry, Executor, Source};
use crate::work::{BoxTask, JobResult, Outcome, must_log};

pub(crate) struct Jobs;

pub(crate) struct QueuedJob {
    /// `None` while a worker has it.
    pub(super) task: Option<BoxTask>,
    pub(super) place: &'static Location<'static>,
}

/// A job's name, or else the place that made it.
pub(crate) struct Label {
    name: Option<Arc<str>>,
    place: &'static Location<'static>,
}

impl Label {
    #[inline]
    fn of(entry: &Entry<QueuedJob>) -> Self {
        let name = entry.controls.as_ref().and_then(|controls| controls.name.clone());
        Self { name, place: entry.item.place }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            // Escaped, so that a name cannot start a log line of its own.
            Some(name) => write!(f, "{}", name.escape_debug()),
            None => write!(f, "{}:{}", self.place.file(), self.place.line()),
        }
    }
}

impl Source for Jobs {
    type Item = QueuedJob;
    type Launch = (Option<BoxTask>, Label);
    type Worker = ();

    const NOUN: &'static str = "queue";
    const ITEM_NOUN: &'static str = "job";
    const HAS_EAGER_TOKEN: bool = true;
    const CAN_RERUN: bool = false;

    fn worker(_: &Arc<Executor<Self>>, _: usize) -> Option<()> {
        Some(())
    }

    #[inline]
    fn prepare(entry: &mut Entry<QueuedJob>) -> Self::Launch {
        (entry.item.task.take(), Label::of(entry))
    }

    /// An ERROR-level span, so that any log line that a filter lets through names its job.
    fn span(executor: &Executor<Self>, (_, label): &Self::Launch, parent: Option<Id>) -> Span {
        error_span!(target: "sidework", parent: parent, "job", queue = &*executor.name, job = %label)
    }

    #[inline]
    fn launch(
        (): &(),
        launch: &mut Option<Self::Launch>,
        info: &mut AttemptInfo,
        task: &mut Option<BoxTask>,
    ) -> JobResult {
        *task = launch.as_mut().and_then(|(job, _)| job.take());
        if let Some((task, token)) = task.as_mut().zip(info.token.take()) {
            task.as_mut().start(token);
        }
        Ok(())
    }

    fn retry<'a>(executor: &'a Executor<Self>, entry: &'a Entry<QueuedJob>) -> Option<&'a Retry> {
        let controls = entry.controls.as_ref().filter(|controls| controls.repeatable)?;
        Some(controls.retry.as_ref().unwrap_or(&executor.policy.retry))
    }

    fn restore(item: &mut QueuedJob, task: Option<BoxTask>) {
        item.task = task;
    }

    fn describe(entry: &Entry<QueuedJob>) -> String {
        Label::of(entry).to_string()
    }

    fn settle(executor: &Executor<Self>, entry: &Entry<QueuedJob>, outcome: &Outcome) {
        let (job, attempt) = (Label::of(entry), entry.attempts);
        match outcome {
            Outcome::Failed(failure) => {
                let verb = if failure.panicked() { "panicked" } else { "failed" };
                error!(target: "sidework", %job, attempt, error = failure.message(), "job {verb}");
            }
            Outcome::Cancelled(reason) => {
                info!(target: "sidework", %job, "job {}", reason.describe())
            }
            Outcome::NeverRetried(failure) => {
                let (queue, error) = (&executor.name, failure.message());
                must_log!(
                    WARN,
                    "sidework",
                    "job {job} on queue {queue:?} gets no retry after shutdown: {error:?}"
                );
            }
            // The executor logs what there is to say of these.
            Outcome::Succeeded
            | Outcome::Retry(..)
            | Outcome::Aborted
            | Outcome::NeverStarted
            | Outcome::Stalled => {}
        }
    }
}
