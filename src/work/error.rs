//! What work returns.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::time::Duration;

type BoxError = Box<dyn Error + Send + Sync>;

/// A job's result with its type erased. Boxing `()` allocates nothing.
pub(crate) type Value = Box<dyn Any + Send>;

/// What a job, handler or service returns.
pub type JobResult<T = ()> = Result<T, JobError>;

/// Why work failed. `?` converts any error, `anyhow::Error` or string into one.
pub struct JobError {
    cause: BoxError,
    pub(super) advice: RetryAdvice,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum RetryAdvice {
    Backoff,
    After(Duration),
    Never,
}

impl JobError {
    /// A failure that no retry can cure: the attempts that are left are not used.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), advice: RetryAdvice::Never }
    }

    /// A failure to retry after `delay` in place of the usual backoff, if an attempt is left.
    pub fn retry_after(delay: Duration, cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), advice: RetryAdvice::After(delay) }
    }
}

impl<E: Into<BoxError>> From<E> for JobError {
    fn from(cause: E) -> Self {
        Self { cause: cause.into(), advice: RetryAdvice::Backoff }
    }
}

/// The error and its causes, joined by colons.
impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // An error can name itself as its own source.
        const MOST_CAUSES: usize = 64;
        write!(f, "{}", self.cause)?;
        // The message of this crate's own error has its causes in it.
        fn source<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
            error.source().filter(|_| !error.is::<crate::Error>())
        }
        std::iter::successors(source(&*self.cause), |&cause| source(cause))
            .take(MOST_CAUSES)
            .try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl fmt::Debug for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What the future of a job, handler or service may give: `()` or a [`JobResult`].
///
/// Allowing nothing else is what lets `work().await?; Ok(())` compile with no annotation.
#[diagnostic::on_unimplemented(
    message = "background work must return `()` or `JobResult`, not `{Self}`",
    note = "to pass on another error type, end with `work().await?; Ok(())`"
)]
pub trait JobOutput: sealed::Sealed + Send + 'static {
    /// The value of a success.
    type Value: Send + 'static;

    #[doc(hidden)]
    fn into_result(self) -> JobResult<Self::Value>;
}

impl JobOutput for () {
    type Value = ();

    fn into_result(self) -> JobResult {
        Ok(())
    }
}

impl<T: Send + 'static> JobOutput for JobResult<T> {
    type Value = T;

    fn into_result(self) -> Self {
        self
    }
}

#[doc(hidden)]
impl JobOutput for sealed::Never {
    type Value = ();

    fn into_result(self) -> JobResult {
        self
    }
}

#[expect(unnameable_types, reason = "nothing outside may implement `JobOutput`")]
mod sealed {
    pub trait Sealed {}
    impl Sealed for () {}
    impl<T> Sealed for super::JobResult<T> {}
    impl Sealed for Never {}

    /// `!`, the output of a body that never returns. Stable Rust spells it only as a return type.
    pub(super) type Never = <fn() -> ! as Function>::Output;

    pub trait Function {
        type Output;
    }

    impl<T> Function for fn() -> T {
        type Output = T;
    }
}
