//! The error of a refused job.

use std::fmt;

use parking_lot::Mutex;

use super::Job;
use crate::error::Error;

/// A job that was not accepted, and the reason.
pub struct EnqueueError(Box<Refused>);

struct Refused {
    reason: Error,
    /// Never locked: it makes the error `Sync` although the job is only `Send`.
    job: Mutex<Job>,
}

impl EnqueueError {
    pub(super) fn new(reason: Error, job: Job) -> Self {
        Self(Box::new(Refused { reason, job: Mutex::new(job) }))
    }

    /// A refusal for lack of room, for other implementations of
    /// [`BackgroundTaskQueue`](crate::BackgroundTaskQueue).
    pub fn full(job: Job) -> Self {
        Self::new(Error::new(crate::ErrorKind::Full, "the queue is full"), job)
    }

    /// A refusal because of shutdown, for other implementations of
    /// [`BackgroundTaskQueue`](crate::BackgroundTaskQueue).
    pub fn closed(job: Job) -> Self {
        Self::new(Error::new(crate::ErrorKind::Closed, "the queue is closed"), job)
    }

    /// Whether there was no room, or none came in time.
    pub fn is_full(&self) -> bool {
        self.0.reason.is_full()
    }

    /// Whether the host is shutting down, or has shut down.
    pub fn is_closed(&self) -> bool {
        self.0.reason.is_closed()
    }

    /// Whether a job with the same [unique key](Job::unique) is waiting.
    pub fn is_duplicate(&self) -> bool {
        self.0.reason.is_duplicate()
    }

    /// The job, which has not run and can be submitted again.
    pub fn into_job(self) -> Job {
        self.0.job.into_inner()
    }
}

impl fmt::Display for EnqueueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.reason, f)
    }
}

impl fmt::Debug for EnqueueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0.reason, f)
    }
}

impl std::error::Error for EnqueueError {}

impl From<EnqueueError> for Error {
    fn from(error: EnqueueError) -> Self {
        error.0.reason
    }
}
