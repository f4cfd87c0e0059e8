//! Waiting for a state, and failing a test that hangs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// How long a test may take in real time before it counts as hung.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Polls a state that sends no signal. It may be given a message, as `assert!` is.
macro_rules! eventually {
    ($holds:expr $(,)?) => {
        eventually!($holds, "{}", stringify!($holds))
    };
    ($holds:expr, $($message:tt)+) => {{
        let (began, mut pause) = (std::time::Instant::now(), $crate::support::ms(1));
        while !$holds {
            let is_late = began.elapsed() > $crate::support::PATIENCE * 3 / 4;
            assert!(!is_late, "never true: {}", format_args!($($message)+));
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min($crate::support::ms(8));
        }
    }};
}

/// Runs a test on a thread of its own, and panics if that outlives `limit`. So a hang fails its own
/// test, and the others go on. A tokio timeout would not do: the clock may be paused, or the runtime
/// stuck.
pub(crate) fn with_deadline(limit: Duration, test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    // A child process finds its test by the thread's name.
    let name = thread::current().name().unwrap_or_default().to_owned();
    let run = move || {
        let _alive = alive;
        test();
    };
    let running = thread::Builder::new().name(name).spawn(run).unwrap();
    assert!(ended.recv_timeout(limit) != Err(RecvTimeoutError::Timeout), "the test hangs");
    running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

// For `#[apply(..)]`: the forms of `#[test]` and `#[tokio::test]` that have a deadline.

macro_rules! sync_test {
    ($($test:tt)+) => { test_on!(1, $($test)+); };
}

/// For a test that builds a program, or starts a broker.
macro_rules! long_test {
    ($($test:tt)+) => { test_on!(15, $($test)+); };
}

macro_rules! async_test {
    ($($test:tt)+) => { test_on!(new_current_thread(), $($test)+); };
}

macro_rules! paused_test {
    ($($test:tt)+) => { test_on!(new_current_thread().start_paused(true), $($test)+); };
}

/// With threads to spare on any machine.
macro_rules! threaded_test {
    ($($test:tt)+) => { test_on!(new_multi_thread().worker_threads(4), $($test)+); };
}

macro_rules! two_thread_test {
    ($($test:tt)+) => { test_on!(new_multi_thread().worker_threads(2), $($test)+); };
}

macro_rules! test_on {
    ($factor:literal, $(#[$attribute:meta])* fn $name:ident() $body:block) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $crate::support::with_deadline($crate::support::PATIENCE * $factor, || $body);
        }
    };
    ($new:ident()$(.$option:ident($value:expr))?, async fn $name:ident() -> $result:ty $body:block) => {
        test_on!($new()$(.$option($value))?, async fn $name() {
            let result: $result = async $body.await;
            result.unwrap();
        });
    };
    ($new:ident()$(.$option:ident($value:expr))?, $(#[$attribute:meta])* async fn $name:ident() $body:block) => {
        test_on!(1, $(#[$attribute])* fn $name() {
            let runtime = tokio::runtime::Builder::$new()$(.$option($value))?.enable_all().build();
            runtime.unwrap().block_on(async $body)
        });
    };
}
