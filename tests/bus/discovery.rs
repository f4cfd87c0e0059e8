//! Subscriber types, their dependencies, and finding them.

use std::path::Path;
use std::process::Command;

use sidework::{Builder, ErrorKind};

use crate::support::*;

mod billing {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use sidework::{Context, Dependencies, Error, JobResult, Queue, Settings, Subscriber};

    use crate::support::{Number, Seen};

    /// Reports how many deliveries its instance has had, through a job.
    pub(super) struct Invoice {
        handled: AtomicU32,
        queue: Queue,
        seen: Seen<u32>,
    }

    impl Subscriber for Invoice {
        type Event = Number;
        const NAME: &'static str = "invoice";

        fn build(dependencies: &Dependencies) -> Result<Self, Error> {
            Ok(Self { handled: 0.into(), seen: dependencies.get()?, queue: dependencies.get()? })
        }

        async fn handle(&self, _: Arc<Number>, _: Context) -> JobResult {
            let handled = self.handled.fetch_add(1, Ordering::Relaxed) + 1;
            Ok(self.queue.submit(self.seen.job(handled)).await?)
        }

        fn settings() -> Settings {
            Settings::new().concurrency(1)
        }
    }

    sidework::register!(Invoice);
}

fn provided(seen: &Seen<u32>) -> Builder {
    builder().provide(seen.clone()).provide_with(|handle| handle.queue())
}

#[apply(async_test)]
async fn a_discovered_type_gets_its_dependencies_and_a_fresh_instance_each_time() {
    let seen = Seen::new();
    let host = provided(&seen).discover("bus").discover("bus::discovery::billing");
    let host = host.start().await.unwrap();
    assert_eq!(host.stats().get("invoice").unwrap().concurrency, 1);
    host.bus().publish_all((0..3).map(Number)).await.unwrap();
    host.shutdown().await;
    assert_eq!(seen.all(), [1, 1, 1]);
}

#[apply(async_test)]
async fn a_registered_type_is_used_only_if_it_is_asked_for() {
    assert!(builder().start().await.unwrap().stats().subscribers.is_empty());
}

#[apply(async_test)]
async fn mistakes_fail_at_start() {
    let seen = Seen::new();
    for (host, cause) in [
        (builder().provide(seen.clone()).discover("bus"), &["invoice", "Queue"][..]),
        (provided(&seen).discover("bus").subscribe("invoice", seen.numbers()), &["two", "invoice"]),
        (provided(&seen).discover("bus").subscriber::<billing::Invoice>(), &["two", "invoice"]),
        (provided(&seen).discover("bus::discovery::bill"), &["bus::discovery::bill", "register!"]),
        (provided(&seen).discover(""), &["found no subscriber"]),
        (provided(&seen).provide(seen.clone()), &["Seen", "twice"]),
    ] {
        let error = host.start().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setup);
        assert_mentions(error, cause);
    }
}

#[apply(long_test)]
#[ignore = "builds a workspace in release mode"]
fn discovery_in_release_build() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let workspace = root.join("tests/workspace");
    std::fs::copy(root.join("Cargo.lock"), workspace.join("Cargo.lock")).unwrap();
    let output = Command::new(env!("CARGO"))
        .args(["run", "--release", "--package", "app", "--target-dir"])
        .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("workspace"))
        .current_dir(workspace)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "welcome, a@example.com");
}
