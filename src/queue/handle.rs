//! Awaiting or cancelling one job.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

use crate::engine::{Canceller, Completion, Reply};
use crate::error::{Error, ErrorKind};
use crate::work::Outcome;

/// Awaits the result of one job, or cancels it. Made by
/// [`Job::with_handle`](crate::Job::with_handle).
///
/// Dropping the handle leaves the job alone. Awaiting `&mut handle` is cancel safe.
pub struct JobHandle<T = ()> {
    canceller: Arc<Canceller>,
    reply: oneshot::Receiver<Reply>,
    value: PhantomData<fn() -> T>,
}

/// Why a job gave no result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobFailure {
    /// Its last attempt returned this error, or timed out.
    Failed(String),
    /// Its last attempt panicked.
    Panicked(String),
    /// It was cancelled, by request or by shutdown.
    Cancelled,
    /// It still ran when shutdown could wait no longer.
    Aborted,
    /// It still waited at shutdown, or was dropped without being accepted.
    NeverStarted,
}

impl JobFailure {
    fn of(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Failed(failure) | Outcome::NeverRetried(failure) => {
                let message = failure.message().to_owned();
                if failure.panicked() { Self::Panicked(message) } else { Self::Failed(message) }
            }
            Outcome::Cancelled(_) => Self::Cancelled,
            Outcome::Aborted => Self::Aborted,
            _ => Self::NeverStarted,
        }
    }
}

impl<T> JobHandle<T> {
    pub(super) fn new() -> (Completion, Self) {
        let (completion, canceller, reply) = Completion::new();
        (completion, Self { canceller, reply, value: PhantomData })
    }

    /// Takes the job out of its queue if it waits, or cancels its token if it runs.
    ///
    /// Either way it counts as cancelled, and is not retried. A job that has ended is unaffected.
    pub fn cancel(&self) {
        self.canceller.cancel();
    }
}

impl<T: 'static> Future for JobHandle<T> {
    type Output = Result<T, JobFailure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.reply).poll(cx).map(|reply| {
            let value = reply.unwrap_or(Err(Outcome::NeverStarted)).map_err(JobFailure::of)?;
            Ok(*value.downcast().expect("a `Job<T>` gives a `T`"))
        })
    }
}

impl<T> fmt::Debug for JobHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobHandle").finish_non_exhaustive()
    }
}

impl fmt::Display for JobFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(error) => write!(f, "the job failed: {error}"),
            Self::Panicked(panic) => write!(f, "the job {panic}"),
            Self::Cancelled => f.write_str("the job was cancelled"),
            Self::Aborted => f.write_str("the job was aborted at shutdown"),
            Self::NeverStarted => f.write_str("the job never started"),
        }
    }
}

impl std::error::Error for JobFailure {}

impl From<JobFailure> for Error {
    fn from(failure: JobFailure) -> Self {
        Self::new(ErrorKind::Job, failure.to_string()).caused_by(failure)
    }
}
