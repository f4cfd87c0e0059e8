//! Jobs, and the queue that runs them.

mod error;
mod handle;
mod job;
mod jobs;
mod traits;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::config::Policy;
use crate::engine::{AnyExecutor, Entry, Executor, Limit, Permit, Refusal, Runtime, Stats};
use crate::error::Error;
use crate::work::{JobOutput, Origin};
pub use error::EnqueueError;
pub use handle::{JobFailure, JobHandle};
pub use job::Job;
use jobs::{Jobs, QueuedJob};
pub use traits::{BackgroundTaskQueue, Enqueue};

/// A bounded queue of jobs with its own workers. Clones are cheap, and share the queue.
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
    pub(crate) executor: Arc<Executor<Jobs>>,
}

impl Queue {
    pub(crate) const DEFAULT_NAME: &str = "default";

    pub(crate) fn new(name: &str, policy: Policy, runtime: &Arc<Runtime>) -> Self {
        Self { executor: Executor::new(name, policy, Jobs, runtime) }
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
            && let Ok(permit) = self.executor.reserve_now(Limit::Capacity)
        {
            return self.push(permit, job);
        }
        match self.reserve(&job).await {
            Ok(permit) => self.push(permit, job),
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
        match reserved.unwrap_or_else(|_| Err(self.executor.refusal_error(Refusal::Full))) {
            Ok(permit) => self.push(permit, job),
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
        let reserved = self.check(&job).and_then(|limit| {
            self.executor
                .try_reserve(limit, None)
                .map_err(|refusal| self.executor.refusal_error(refusal))
        });
        match reserved {
            Ok(permit) => self.push(permit, job),
            Err(reason) => Err(EnqueueError::new(reason, job)),
        }
    }

    /// Starts no more jobs until [`resume`](Self::resume). Running jobs go on, and new ones are
    /// accepted. Shutdown does not wait for paused jobs: it counts them as never started.
    pub fn pause(&self) {
        self.executor.set_paused(true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.executor.set_paused(false);
    }

    /// The queue's depth, outcomes and timings.
    pub fn stats(&self) -> Stats {
        self.executor.stats()
    }

    /// Finds the limit that the job counts against, and refuses early what no wait would cure.
    #[inline]
    fn check(&self, job: &Job) -> Result<Limit, Error> {
        let Some(controls) = &job.controls else { return Ok(Limit::Capacity) };
        controls.retry.as_ref().map_or(Ok(()), |retry| retry.validate())?;
        if controls.placement.unique.as_ref().is_some_and(|key| self.executor.holds_unique(key)) {
            return Err(self.executor.refusal_error(Refusal::Duplicate));
        }
        Ok(Limit::of(&controls.placement))
    }

    /// The future does not borrow the job, which is not `Sync`.
    #[inline]
    fn reserve<'a>(
        &'a self,
        job: &Job,
    ) -> impl Future<Output = Result<Permit<'a, Jobs>, Error>> + use<'a> {
        let limit = self.check(job);
        async move {
            let limit = limit?;
            match self.executor.reserve_now(limit) {
                Err(Refusal::Full) => self.executor.wait_for_permit(limit, None).await,
                permit => permit,
            }
            .map_err(|refusal| self.executor.refusal_error(refusal))
        }
    }

    #[inline(always)]
    fn push(&self, permit: Permit<'_, Jobs>, job: Job) -> Result<(), EnqueueError> {
        let Job { task, place, controls, .. } = job;
        let entry = Entry::new(QueuedJob { task: Some(task), place }, controls, Origin::capture());
        permit.push(entry).map_err(|refused| {
            let (refusal, entry, _permit) = *refused;
            let task = entry.item.task.expect("a refused job has not started");
            let job = Job::from_parts(task, place, entry.controls);
            EnqueueError::new(self.executor.refusal_error(refusal), job)
        })
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("name", &self.executor.name).finish_non_exhaustive()
    }
}
