//! Keeping the application's panics away from workers.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Failure;

/// Runs the application's code, and turns a panic into a failure.
#[inline]
pub(crate) fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(code)).map_err(describe)
}

/// Drops something of the application's when no outcome is left for a panic to change.
#[inline]
pub(crate) fn discard<T>(value: T) {
    if let Err(failure) = catch(|| drop(value)) {
        tracing::error!(target: "sidework", error = failure.message(), "a destructor panicked");
    }
}

#[cold]
fn describe(payload: Box<dyn Any + Send>) -> Failure {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    let failure = Failure::panic(text.unwrap_or("(the payload is not a string)"));
    // The payload's own destructor may panic, and so may that of the next payload, without end.
    if let Err(next) = catch_unwind(AssertUnwindSafe(|| drop(payload)))
        && !next.is::<String>()
    {
        std::mem::forget(next);
    }
    failure
}
