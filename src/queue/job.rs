//! A job, and the controls that can be set on it.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::JobHandle;
use crate::config::{LONGEST, Retry};
use crate::engine::Controls;
use crate::work::{self, BoxTask, JobOutput, JobResult, Placement, Scope, placement_methods};

/// A boxed async closure, ready for [`Queue::submit`](crate::Queue::submit).
///
/// A job lives in memory only. Work that must survive the process is an event.
///
/// ```
/// # use std::time::Duration;
/// # use sidework::{Job, Priority, Retry};
/// # async fn sync_account(_: u64) -> std::io::Result<()> { Ok(()) }
/// # async fn example(queue: sidework::Queue) -> Result<(), sidework::Error> {
/// let job = Job::retrying(Retry::attempts(5), |_token| async { Ok(sync_account(7).await?) })
///     .name("sync-account")
///     .key("account-7")
///     .timeout(Duration::from_secs(30));
/// queue.submit(job).await?;
/// # Ok(()) }
/// ```
#[must_use = "a job does nothing until it is submitted"]
pub struct Job<T = ()> {
    pub(super) task: BoxTask,
    pub(super) place: &'static Location<'static>,
    pub(super) controls: Option<Box<Controls>>,
    value: PhantomData<fn() -> T>,
}

impl<T: Send + 'static> Job<T> {
    /// A job that runs once. Its closure gets a token that is cancelled when it should stop.
    #[track_caller]
    #[inline]
    pub fn new<F, Fut>(job: F) -> Self
    where
        F: FnOnce(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = T>> + Send + 'static,
    {
        Self::from_parts(work::once(job), Location::caller(), None)
    }

    /// A job that is retried as its queue's settings say. The closure is called for each attempt.
    #[track_caller]
    pub fn repeatable<F, Fut>(job: F) -> Self
    where
        F: Fn(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = T>> + Send + 'static,
    {
        let mut job = Self::from_parts(work::repeatable(job), Location::caller(), None);
        job.controls().repeatable = true;
        job
    }

    /// A [repeatable](Self::repeatable) job with retries of its own.
    #[track_caller]
    pub fn retrying<F, Fut>(retry: Retry, job: F) -> Self
    where
        F: Fn(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = T>> + Send + 'static,
    {
        let mut job = Self::repeatable(job);
        job.controls().retry = Some(retry);
        job
    }

    /// A job that runs on tokio's blocking pool, and takes up one of its queue's workers meanwhile.
    ///
    /// A thread cannot be aborted. After a timeout it keeps its worker until it returns, and after
    /// shutdown it keeps the runtime from exiting; so check the token in long loops.
    #[track_caller]
    pub fn blocking<F, Output>(job: F) -> Self
    where
        F: FnOnce(CancellationToken) -> Output + Send + 'static,
        Output: JobOutput<Value = T>,
    {
        let mut job = Self::new(|token| run_blocking(move || job(token).into_result()));
        job.controls().blocking = true;
        job
    }

    /// Pairs the job with a handle that awaits its result or cancels it.
    ///
    /// ```
    /// # use sidework::Job;
    /// # async fn example(queue: sidework::Queue) -> Result<(), sidework::Error> {
    /// let (job, sum) = Job::blocking(|_token| Ok((1..=100).sum::<u32>())).with_handle();
    /// queue.submit(job).await?;
    /// assert_eq!(sum.await?, 5050);
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    ///
    /// If the job has a handle already.
    #[track_caller]
    pub fn with_handle(mut self) -> (Job, JobHandle<T>) {
        let (completion, handle) = JobHandle::new();
        assert!(
            self.controls().completion.replace(completion).is_none(),
            "a job can have only one handle"
        );
        (Job::from_parts(self.task, self.place, self.controls), handle)
    }
}

impl<T> Job<T> {
    /// Names the job in logs and statistics, in place of the `file:line` that made it.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.controls().name = Some(name.as_ref().into());
        self
    }

    /// Limits each attempt, in place of the queue's [timeout](crate::Settings::timeout()).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.controls().timeout = Some(timeout.min(LONGEST));
        self
    }

    placement_methods!();

    #[inline]
    pub(super) fn from_parts(
        task: BoxTask,
        place: &'static Location<'static>,
        controls: Option<Box<Controls>>,
    ) -> Self {
        Self { task, place, controls, value: PhantomData }
    }

    fn controls(&mut self) -> &mut Controls {
        self.controls.get_or_insert_default()
    }

    fn placement_mut(&mut self) -> &mut Placement {
        &mut self.controls().placement
    }
}

async fn run_blocking<T: Send + 'static>(
    job: impl FnOnce() -> JobResult<T> + Send + 'static,
) -> JobResult<T> {
    let (span, scope) = (Span::current(), Scope::current());
    let thread = tokio::task::spawn_blocking(move || {
        let _entered = span.enter();
        Scope::run(scope, job)
    });
    match thread.await {
        Ok(result) => result,
        Err(error) => std::panic::resume_unwind(error.try_into_panic()?),
    }
}

impl<T> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.controls.as_ref().and_then(|controls| controls.name.as_deref());
        f.debug_struct("Job")
            .field("name", &name)
            .field("place", self.place)
            .finish_non_exhaustive()
    }
}
