//! Awaiting or cancelling one job.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::jobs::Jobs;
use super::line::{Line, Placement, Whereabouts};
use crate::error::{Error, ErrorKind};
use crate::work::{Outcome, Value, discard};

type Reply = Result<Value, JobFailure>;

/// Awaits the result of one job, or cancels it. Made by [`Job::with_handle`](crate::Job::with_handle).
///
/// Dropping the handle leaves the job alone. Awaiting `&mut handle` is cancel safe.
pub struct JobHandle<T = ()> {
    link: Arc<Link>,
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

/// The job's end of a handle.
pub(crate) struct Watch {
    link: Arc<Link>,
    reply: oneshot::Sender<Reply>,
}

#[derive(Default)]
struct Link {
    cancelled: AtomicBool,
    /// Set before the push. So a cancel either finds the line, or is seen by the push.
    place: Mutex<(Weak<Line<Jobs>>, Whereabouts)>,
}

impl Link {
    /// Unique while either end lives.
    fn id(self: &Arc<Self>) -> u64 {
        Arc::as_ptr(self).addr() as u64
    }
}

impl Watch {
    pub(super) fn new<T>() -> (Self, JobHandle<T>) {
        let (sender, receiver) = oneshot::channel();
        let link = Arc::<Link>::default();
        let handle = JobHandle { link: Arc::clone(&link), reply: receiver, value: PhantomData };
        (Self { link, reply: sender }, handle)
    }

    pub(super) fn id(&self) -> u64 {
        self.link.id()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.link.cancelled.load(Ordering::SeqCst)
    }

    pub(super) fn bind(&self, line: &Arc<Line<Jobs>>, placement: &Placement) {
        let whereabouts = Whereabouts { key: placement.key.clone(), priority: placement.priority };
        *self.link.place.lock() = (Arc::downgrade(line), whereabouts);
    }

    pub(super) fn reply(self, outcome: &Outcome, value: Option<Value>) {
        let reply = value.ok_or_else(|| match outcome {
            Outcome::Failed(failure)
            | Outcome::Retry(failure, _)
            | Outcome::NeverRetried(failure) => {
                let message = failure.message().to_owned();
                if failure.panicked() {
                    JobFailure::Panicked(message)
                } else {
                    JobFailure::Failed(message)
                }
            }
            Outcome::Cancelled(_) => JobFailure::Cancelled,
            Outcome::Aborted => JobFailure::Aborted,
            _ => JobFailure::NeverStarted,
        });
        discard(self.reply.send(reply));
    }
}

impl<T> JobHandle<T> {
    /// Takes the job out of its queue if it waits, or cancels its token if it runs.
    ///
    /// Either way it counts as cancelled, and is not retried. A job that has ended is unaffected.
    pub fn cancel(&self) {
        self.link.cancelled.store(true, Ordering::SeqCst);
        let (line, whereabouts) = self.link.place.lock().clone();
        if let Some(line) = line.upgrade() {
            line.cancel_watched(self.link.id(), &whereabouts);
        }
    }
}

impl<T: 'static> Future for JobHandle<T> {
    type Output = Result<T, JobFailure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.reply).poll(cx).map(|reply| {
            let value = reply.unwrap_or(Err(JobFailure::NeverStarted))?;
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
        Self::new(ErrorKind::Job, failure.to_string())
    }
}
