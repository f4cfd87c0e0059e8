//! Memory and CPU, read from `/proc` in a process that does nothing else.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use sidework::{Host, Job, Settings};

use crate::support::*;

fn field(status: &Path, name: &str) -> u64 {
    let status = fs::read_to_string(status).unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn resident_kb() -> u64 {
    field(Path::new("/proc/self/status"), "RssAnon:")
}

fn wake_ups() -> u64 {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    threads.map(|thread| field(&thread.unwrap().path().join("status"), "voluntary_ctxt")).sum()
}

/// Every other job fails, and all have keys and handles of their own.
fn assert_memory_levels_off(jobs: u32) {
    let role = async {
        let host = Host::builder().queue("default", Settings::new().concurrency(4));
        let host = host.start().await.unwrap();
        let mut warm = 0;
        for n in 0..jobs {
            let job =
                Job::new(move |_| async move { if n % 2 == 0 { Ok(()) } else { fail("odd") } });
            let job = match n % 3 {
                0 => job,
                _ => job.key(n.to_string()).unique(n.to_string()).with_handle().0,
            };
            host.queue().submit(job).await.unwrap();
            if n == 10_000 {
                warm = resident_kb();
            }
        }
        let grown = resident_kb().saturating_sub(warm);
        assert!(grown < 1024, "grew by {grown} kB");
    };
    Child::spawn(|| paused_runtime().block_on(role)).succeeds();
}

#[apply(sync_test)]
fn memory_levels_off() {
    assert_memory_levels_off(120_000);
}

#[apply(long_test)]
#[ignore = "runs millions of jobs"]
fn memory_levels_off_over_millions_of_jobs() {
    assert_memory_levels_off(2_000_000);
}

#[apply(sync_test)]
fn a_thousand_idle_subscribers_take_little_memory_and_wake_no_thread() {
    let role = async {
        let before = resident_kb();
        let host = (0..1000).fold(Host::builder(), |host, n| {
            host.subscribe(format!("idle-{n}"), |_: Arc<Number>, _| async {})
        });
        let host = host.start().await.unwrap();
        host.bus().publish(Number(1)).await.unwrap();
        eventually!(host.stats().subscribers.iter().all(|stats| stats.counts.succeeded == 1));
        let grown = resident_kb() - before;
        assert!(grown < 20_000, "grew by {grown} kB");

        let is_still = || {
            let before = wake_ups();
            std::thread::sleep(ms(250));
            // This thread's own sleep is one.
            wake_ups() - before <= 1
        };
        assert!((0..20).any(|_| is_still()), "some thread keeps waking up");
    };
    Child::spawn(|| block_on(role)).succeeds();
}
