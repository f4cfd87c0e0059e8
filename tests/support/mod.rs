//! What the test binaries share.

#![allow(dead_code, unused_imports, unused_macros, reason = "each binary uses a part of this")]

#[macro_use]
mod waiting;
#[macro_use]
mod backend;
mod child;
mod logs;
mod probes;
mod proxy;
#[cfg(feature = "rabbitmq")]
pub(crate) mod rabbitmq;
#[cfg(feature = "admin")]
pub(crate) mod shop;
#[cfg(all(unix, feature = "postgres", feature = "sqlite"))]
#[macro_use]
pub(crate) mod sql;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidework::{Builder, Config, Counts, Event, Host, JobResult, Settings};

pub(crate) use backend::{Backend, Kind, backlog, dead_letters, retrying, run_on, sorted};
pub(crate) use child::{Child, block_on};
pub(crate) use logs::Logs;
pub(crate) use probes::{Blocker, Gate, Peak, Seen};
pub(crate) use proxy::{Chunk, Proxy, Treatment};
pub(crate) use waiting::{PATIENCE, with_deadline};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Number(pub(crate) u32);

impl Event for Number {
    const NAME: &'static str = "number";
}

/// A builder that ignores the environment. It also sets up logging.
pub(crate) fn builder() -> Builder {
    configured(|_| ())
}

pub(crate) fn configured(change: impl FnOnce(&mut Config)) -> Builder {
    logs::install();
    let mut config = Config::default();
    change(&mut config);
    Host::builder().config(config)
}

/// A host whose default queue has these settings.
pub(crate) async fn start(settings: Settings) -> Host {
    builder().queue("default", settings).start().await.unwrap()
}

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// On the paused clock, returns once no task can make progress. It moves the clock by 1 ms.
pub(crate) async fn settle() {
    tokio::time::sleep(ms(1)).await;
}

/// Polls a future once, and tells whether it is still pending.
pub(crate) async fn is_pending(future: &mut (impl Future + Unpin)) -> bool {
    let mut future = std::pin::Pin::new(future);
    let poll = std::future::poll_fn(|cx| future.as_mut().poll(cx).is_pending().into());
    tokio::task::unconstrained(poll).await
}

pub(crate) fn fail(message: &str) -> JobResult {
    Err(message.into())
}

/// Unwinds without the panic hook, whose output is slow in bulk.
pub(crate) fn quiet_panic() -> ! {
    std::panic::resume_unwind(Box::new("a quiet panic"))
}

/// How many items have ended, in any way.
pub(crate) fn ended(counts: Counts) -> u64 {
    let Counts { succeeded, failed, panicked, cancelled, aborted, never_started, .. } = counts;
    succeeded + failed + panicked + cancelled + aborted + never_started
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Runs a property for seeds `0..count`, each on a paused clock of its own.
pub(crate) fn for_each_seed(count: u64, property: impl AsyncFn(fastrand::Rng)) {
    struct Blame(u64);
    impl Drop for Blame {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("the property failed with seed {}", self.0);
            }
        }
    }
    for seed in 0..count {
        let _blame = Blame(seed);
        paused_runtime().block_on(property(fastrand::Rng::with_seed(seed)));
    }
}

pub(crate) fn paused_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
}

/// Asserts these outcomes, that there are no others, and that `accepted` is their sum.
macro_rules! assert_counts {
    ($counts:expr $(, $outcome:ident: $count:expr)* $(,)?) => {{
        let mut expected = sidework::Counts::default();
        $(expected.$outcome = $count;)*
        expected.accepted = $crate::support::ended(expected);
        assert_eq!($counts, expected);
    }};
}

/// Runs each named async function as a test on both runtime flavours, in real time.
macro_rules! on_both_flavours {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[apply(async_test)]
            async fn current_thread() {
                super::$test().await;
            }

            #[apply(threaded_test)]
            async fn multi_thread() {
                super::$test().await;
            }
        }
    )+};
}
