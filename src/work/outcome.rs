//! How work ends, and the counting of it.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::catch;
use super::error::{JobError, RetryAdvice};
use crate::config::{LONGEST, Retry};

/// Enough for any real message, and small enough to keep many thousands of them.
const LONGEST_MESSAGE: usize = 16 << 10;

/// One attempt's error or panic, reduced to text so that no code of the application is left in it.
#[derive(Clone, Debug)]
pub(crate) struct Failure(Arc<FailureDetail>);

#[derive(Debug)]
struct FailureDetail {
    message: String,
    panicked: bool,
    advice: RetryAdvice,
}

impl Failure {
    fn new(mut message: String, panicked: bool, advice: RetryAdvice) -> Self {
        if message.len() > LONGEST_MESSAGE {
            message = format!("{}…", &message[..message.floor_char_boundary(LONGEST_MESSAGE)]);
        }
        Self(Arc::new(FailureDetail { message, panicked, advice }))
    }

    /// Formats and drops the error. Either may panic.
    #[cold]
    pub(crate) fn error(error: JobError) -> Self {
        catch(move || Self::new(error.to_string(), false, error.advice))
            .unwrap_or_else(|panic| panic)
    }

    pub(super) fn panic(text: &str) -> Self {
        Self::new(format!("panicked: {text}"), true, RetryAdvice::Backoff)
    }

    pub(super) fn timeout(limit: Duration) -> Self {
        let message = format!("timed out after {}", humantime::format_duration(limit));
        Self::new(message, false, RetryAdvice::Backoff)
    }

    #[must_use]
    pub(crate) fn with_note(self, note: &str) -> Self {
        let FailureDetail { message, panicked, advice } = &*self.0;
        Self::new(format!("{message} ({note})"), *panicked, *advice)
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    pub(crate) fn panicked(&self) -> bool {
        self.0.panicked
    }

    /// How long to wait before the next attempt, if there is to be one.
    pub(crate) fn retry_delay(&self, retry: &Retry, attempt: u32) -> Option<Duration> {
        match self.0.advice {
            _ if attempt >= retry.attempts => None,
            RetryAdvice::Never => None,
            RetryAdvice::After(delay) => Some(delay.min(LONGEST)),
            RetryAdvice::Backoff => Some(retry.delay_after(attempt).min(LONGEST)),
        }
    }
}

/// Why the host cancelled a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interrupt {
    /// The work is still wanted, but cannot go on here. It holds the words for the log.
    Preempted(&'static str),
    Request,
    Timeout(Duration),
}

impl Interrupt {
    pub(crate) const SHUTDOWN: Self = Self::Preempted("cancelled by shutdown");

    pub(crate) fn is_preemption(self) -> bool {
        matches!(self, Self::Preempted(_))
    }

    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::Preempted(words) => words,
            Self::Request | Self::Timeout(_) => "cancelled by request",
        }
    }
}

/// How an item ended, or how its attempt did.
#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Succeeded,
    Failed(Failure),
    Retry(Failure, Duration),
    Cancelled(Interrupt),
    Aborted,
    NeverStarted,
    /// It was not started, because its executor was full and stalled.
    Stalled,
    /// Shutdown came between a failure and its retry.
    NeverRetried(Failure),
}

impl Outcome {
    /// The outcome of a finished attempt. `retry` is `None` for work that cannot be repeated.
    pub(crate) fn of_attempt(
        failure: Option<&Failure>,
        interrupt: Option<Interrupt>,
        retry: Option<&Retry>,
        attempt: u32,
    ) -> Self {
        let failure = match (failure, interrupt) {
            (None, None) => return Self::Succeeded,
            (Some(failure), None) => failure.clone(),
            (Some(panic), Some(Interrupt::Timeout(_))) if panic.panicked() => panic.clone(),
            (Some(panic), Some(_)) if panic.panicked() => return Self::Failed(panic.clone()),
            (_, Some(Interrupt::Timeout(limit))) => Failure::timeout(limit),
            (_, Some(reason)) => return Self::Cancelled(reason),
        };
        match retry.and_then(|retry| failure.retry_delay(retry, attempt)) {
            Some(delay) => Self::Retry(failure, delay),
            None => Self::Failed(failure),
        }
    }

    /// The counter for an item that ends this way.
    pub(crate) fn counter(&self) -> Counter {
        match self {
            Self::Succeeded => Counter::Succeeded,
            Self::Retry(..) => Counter::Retried,
            Self::Failed(failure) | Self::NeverRetried(failure) => {
                if failure.panicked() {
                    Counter::Panicked
                } else {
                    Counter::Failed
                }
            }
            Self::Cancelled(_) => Counter::Cancelled,
            Self::Aborted => Counter::Aborted,
            Self::NeverStarted | Self::Stalled => Counter::NeverStarted,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counter {
    Succeeded,
    Failed,
    Panicked,
    Cancelled,
    Aborted,
    NeverStarted,
    /// Its backend keeps the retry, and whichever process runs that accepts the item again.
    Retried,
}

/// What became of accepted work. Each item counts once, by the way it ended.
///
/// In a shutdown report `accepted` equals the sum of the rest. Before that, the difference is the
/// work that waits or runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Taken on by this process. A delivery that goes back to its store or broker to await a retry
    /// is taken off again, so that it counts once, where it ends.
    pub accepted: u64,
    /// Returned `()` or `Ok`.
    pub succeeded: u64,
    /// Returned an error or timed out, on its last attempt.
    pub failed: u64,
    /// Panicked, on its last attempt.
    pub panicked: u64,
    /// Returned after the host cancelled its token, or was cancelled while it waited.
    pub cancelled: u64,
    /// Still ran when shutdown could wait no longer.
    pub aborted: u64,
    /// Still waited at shutdown, or was turned away by a stalled subscriber.
    pub never_started: u64,
}

impl Counts {
    #[inline]
    pub(crate) fn count(&mut self, counter: Counter) {
        match counter {
            Counter::Succeeded => self.succeeded += 1,
            Counter::Failed => self.failed += 1,
            Counter::Panicked => self.panicked += 1,
            Counter::Cancelled => self.cancelled += 1,
            Counter::Aborted => self.aborted += 1,
            Counter::NeverStarted => self.never_started += 1,
            Counter::Retried => self.accepted -= 1,
        }
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            accepted: sum.accepted + part.accepted,
            succeeded: sum.succeeded + part.succeeded,
            failed: sum.failed + part.failed,
            panicked: sum.panicked + part.panicked,
            cancelled: sum.cancelled + part.cancelled,
            aborted: sum.aborted + part.aborted,
            never_started: sum.never_started + part.never_started,
        })
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { accepted, succeeded, failed, panicked, cancelled, aborted, never_started } =
            self;
        write!(
            f,
            "{accepted} accepted: {succeeded} succeeded, {failed} failed, {panicked} panicked, \
             {cancelled} cancelled, {aborted} aborted, {never_started} never started"
        )
    }
}
