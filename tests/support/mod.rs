//! What the test binaries share.

#![allow(dead_code, unused_imports, unused_macros, reason = "each binary uses a part of this")]

mod child;
mod logs;
mod probes;
mod proxy;

use std::cell::OnceCell;
use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidework::{Builder, Config, Counts, Event, Host, JobResult, Settings};

pub(crate) use child::{Child, block_on};
pub(crate) use logs::Logs;
pub(crate) use probes::{Blocker, Gate, Peak, Seen};
pub(crate) use proxy::{Chunk, Proxy, Treatment};

/// How long a test may take in real time before it counts as hung.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Number(pub(crate) u32);

impl Event for Number {
    const NAME: &'static str = "number";
}

/// A builder that ignores the environment. It also sets up logging and the watchdog.
pub(crate) fn builder() -> Builder {
    configured(|_| ())
}

pub(crate) fn configured(change: impl FnOnce(&mut Config)) -> Builder {
    logs::install();
    watch_for_hang();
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

/// Waits for a state that sends no signal.
pub(crate) async fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        tokio::time::sleep(ms(1)).await;
    }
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

/// Ends the process if this test's thread outlives [`PATIENCE`]. A tokio timeout would not do: the
/// clock may be paused, or the runtime stuck.
fn watch_for_hang() {
    thread_local!(static ALIVE: OnceCell<mpsc::Sender<()>> = const { OnceCell::new() });
    ALIVE.with(|alive| {
        alive.get_or_init(|| {
            let (sender, receiver) = mpsc::channel();
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            std::thread::spawn(move || {
                if receiver.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                    let _ = writeln!(std::io::stderr(), "test {test} hangs");
                    std::process::exit(101);
                }
            });
            sender
        });
    });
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
pub(crate) use assert_counts;

/// Runs each named async function as a test on both runtime flavours, in real time.
macro_rules! on_both_flavours {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn current_thread() {
                super::$test().await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 3)]
            async fn multi_thread() {
                super::$test().await;
            }
        }
    )+};
}
pub(crate) use on_both_flavours;
