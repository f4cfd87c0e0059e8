//! The queue as a trait object.

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::{EnqueueError, Job, Queue};
use crate::work::JobOutput;

/// A queue that services can hold as `Arc<dyn BackgroundTaskQueue>`, so that tests can replace it.
///
/// `use sidework::prelude::*` adds [`enqueue`](Enqueue::enqueue) and
/// [`try_enqueue`](Enqueue::try_enqueue) to it. Only the host takes jobs out.
#[async_trait]
pub trait BackgroundTaskQueue: Send + Sync {
    /// Accepts the job, waiting while the queue is full.
    async fn submit(&self, job: Job) -> Result<(), EnqueueError>;

    /// Accepts the job if there is room now.
    fn try_submit(&self, job: Job) -> Result<(), EnqueueError>;
}

/// The closure methods of [`Queue`], for any [`BackgroundTaskQueue`].
pub trait Enqueue: BackgroundTaskQueue {
    /// As [`Queue::enqueue`].
    #[track_caller]
    fn enqueue<F, Fut>(&self, job: F) -> impl Future<Output = Result<(), EnqueueError>> + Send
    where
        F: FnOnce(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.submit(Job::new(job))
    }

    /// As [`Queue::try_enqueue`].
    #[track_caller]
    fn try_enqueue<F, Fut>(&self, job: F) -> Result<(), EnqueueError>
    where
        F: FnOnce(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.try_submit(Job::new(job))
    }
}

impl<Q: BackgroundTaskQueue + ?Sized> Enqueue for Q {}

#[async_trait]
impl BackgroundTaskQueue for Queue {
    async fn submit(&self, job: Job) -> Result<(), EnqueueError> {
        Queue::submit(self, job).await
    }

    fn try_submit(&self, job: Job) -> Result<(), EnqueueError> {
        Queue::try_submit(self, job)
    }
}
