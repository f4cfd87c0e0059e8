//! Jobs, and the queue that runs them.

mod error;
mod handle;
mod job;
mod jobs;
pub(crate) mod line;
mod runtime;
mod traits;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::config::Policy;
use crate::error::Error;
use crate::work::{JobOutput, Origin};
pub use error::EnqueueError;
pub use handle::{JobFailure, JobHandle};
pub use job::Job;
use jobs::{Jobs, QueuedJob};
use line::{Control, Entry, Line, Pool, Refusal, Stats, Ticket};
pub(crate) use runtime::Runtime;
pub use traits::{BackgroundTaskQueue, Enqueue};

/// A bounded line of jobs with its own workers. Clones are cheap, and share the line.
///
/// A job that is accepted runs, or is counted in the shutdown report and logged. With one worker,
/// jobs run one at a time in the order accepted. With more, they run on all cores, and none waits
/// while a worker is free.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), sidework::Error> {
/// let host = sidework::Host::builder().start().await?;
/// host.queue().enqueue(|_token| async { println!("in the background") }).await?;
/// assert_eq!(host.shutdown().await.jobs.succeeded, 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Queue {
    pub(crate) line: Arc<Line<Jobs>>,
}

impl Queue {
    pub(crate) const DEFAULT_NAME: &str = "default";

    pub(crate) fn new(name: &str, policy: Policy, runtime: &Arc<Runtime>) -> Self {
        Self { line: Line::new(name, policy, Jobs, runtime) }
    }

    /// Accepts a job, waiting while the queue is full.
    ///
    /// The closure gets a token of its own, which is cancelled when the job should stop. Its future
    /// gives `()` or a [`JobResult`](crate::JobResult). An error or a panic is logged and counted.
    ///
    /// On a job's or handler's own task this does not wait, since that could be a deadlock: the job
    /// is admitted over capacity, up to 100,000 items. Past that it waits, and fails once the queue
    /// has not moved for 10 s.
    ///
    /// # Errors
    ///
    /// If the host is shutting down. The error holds the job.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it completes, the job is not run and not counted.
    #[track_caller]
    #[inline]
    pub fn enqueue<F, Fut>(&self, job: F) -> impl Future<Output = Result<(), EnqueueError>> + Send
    where
        F: FnOnce(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.submit(Job::new(job))
    }

    /// Accepts a job if there is room now. It never waits, and works outside async code too.
    ///
    /// # Errors
    ///
    /// If the queue is full or the host is shutting down. The error holds the job.
    #[track_caller]
    #[inline]
    pub fn try_enqueue<F, Fut>(&self, job: F) -> Result<(), EnqueueError>
    where
        F: FnOnce(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.try_submit(Job::new(job))
    }

    /// As [`enqueue`](Self::enqueue), for a [`Job`] with controls.
    ///
    /// # Errors
    ///
    /// Also if the job is a duplicate, or its retries are impossible.
    #[inline]
    pub async fn submit(&self, job: Job) -> Result<(), EnqueueError> {
        // A producer that never finds the queue full must still let its thread run other tasks.
        tokio::task::coop::consume_budget().await;
        if job.controls.is_none()
            && let Ok(ticket) = self.line.reserve_now(Pool::Capacity)
        {
            return self.push(ticket, job);
        }
        match self.reserve(&job).await {
            Ok(ticket) => self.push(ticket, job),
            Err(reason) => Err(EnqueueError::new(reason, job)),
        }
    }

    /// As [`submit`](Self::submit), but waits for room no longer than `limit`.
    ///
    /// # Errors
    ///
    /// Past the limit, an error that [is full](EnqueueError::is_full) and holds the job.
    pub async fn submit_within(&self, limit: Duration, job: Job) -> Result<(), EnqueueError> {
        tokio::task::coop::consume_budget().await;
        let reserved = tokio::time::timeout(limit, self.reserve(&job)).await;
        match reserved.unwrap_or_else(|_| Err(self.line.refusal_error(Refusal::Full))) {
            Ok(ticket) => self.push(ticket, job),
            Err(reason) => Err(EnqueueError::new(reason, job)),
        }
    }

    /// As [`try_enqueue`](Self::try_enqueue), for a [`Job`] with controls.
    ///
    /// # Errors
    ///
    /// Also if the job is a duplicate, or its retries are impossible.
    #[inline]
    pub fn try_submit(&self, job: Job) -> Result<(), EnqueueError> {
        let reserved = self.check(&job).and_then(|pool| {
            self.line.try_reserve(pool, None).map_err(|refusal| self.line.refusal_error(refusal))
        });
        match reserved {
            Ok(ticket) => self.push(ticket, job),
            Err(reason) => Err(EnqueueError::new(reason, job)),
        }
    }

    /// Starts no more jobs until [`resume`](Self::resume). Running jobs go on, and new ones are
    /// accepted. Shutdown does not wait for paused jobs: it counts them as never started.
    pub fn pause(&self) {
        self.line.set_paused(true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.line.set_paused(false);
    }

    /// The queue's depth, outcomes and timings.
    pub fn stats(&self) -> Stats {
        self.line.stats()
    }

    /// Finds the limit that the job counts against, and refuses early what no wait would cure.
    #[inline]
    fn check(&self, job: &Job) -> Result<Pool, Error> {
        let Some(controls) = &job.controls else { return Ok(Pool::Capacity) };
        controls.retry.as_ref().map_or(Ok(()), |retry| retry.validate())?;
        if controls.placement.unique.as_ref().is_some_and(|key| self.line.holds_unique(key)) {
            return Err(self.line.refusal_error(Refusal::Duplicate));
        }
        Ok(controls.placement.pool())
    }

    /// The future does not borrow the job, which is not `Sync`.
    #[inline]
    fn reserve<'a>(
        &'a self,
        job: &Job,
    ) -> impl Future<Output = Result<Ticket<'a, Jobs>, Error>> + use<'a> {
        let pool = self.check(job);
        async move {
            let pool = pool?;
            match self.line.reserve_now(pool) {
                Err(Refusal::Full) => self.line.wait_for_room(pool, None).await,
                ticket => ticket,
            }
            .map_err(|refusal| self.line.refusal_error(refusal))
        }
    }

    #[inline(always)]
    fn push(&self, ticket: Ticket<'_, Jobs>, job: Job) -> Result<(), EnqueueError> {
        let Job { task, place, controls, .. } = job;
        if let Some(controls) = &controls
            && let Some(watch) = &controls.watch
        {
            watch.bind(&self.line, &controls.placement);
        }
        let entry = Entry::new(QueuedJob { task: Some(task), place }, controls, Origin::capture());
        ticket.push(entry).map_err(|refused| {
            let (refusal, entry, _ticket) = *refused;
            let task = entry.item.task.expect("a refused job has not started");
            let job = Job::from_parts(task, place, entry.controls);
            EnqueueError::new(self.line.refusal_error(refusal), job)
        })
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("name", &self.line.name).finish_non_exhaustive()
    }
}
