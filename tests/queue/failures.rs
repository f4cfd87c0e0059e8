//! Errors and panics are logged, counted once, and cost no worker.

use std::fmt;
use std::future::{Ready, pending};

use sidework::{Job, JobError, Retry, Settings};

use crate::support::*;

/// Panics when it is dropped.
#[derive(Debug)]
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("boom");
    }
}

impl fmt::Display for Bomb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a bomb")
    }
}

impl std::error::Error for Bomb {}

#[apply(async_test)]
async fn an_error_is_logged_with_its_causes_and_the_place_of_its_job() {
    let (logs, host) = (Logs::text(), start(Settings::new()).await);
    let error = anyhow::anyhow!("refused").context("smtp").context("no mail");
    let (queue, place) = (host.queue(), format!("{}:{}", file!(), line!() + 1));
    queue.enqueue(|_| async { Err(error.into()) }).await.unwrap();
    queue.submit(Job::new(|_| async { fail("too big") }).name("resize")).await.unwrap();
    assert_counts!(host.shutdown().await.jobs, failed: 2);
    logs.one(&["ERROR", "no mail: smtp: refused", &place]);
    logs.one(&["ERROR", "too big", "resize"]);
}

#[apply(async_test)]
async fn a_panic_anywhere_is_counted_once_and_the_worker_goes_on() {
    let (held, captured) = (Bomb, Bomb);
    let jobs = [
        ("closure", Job::new(|_| -> Ready<()> { panic!("boom") })),
        (
            "after an await",
            Job::new(|_| async {
                tokio::task::yield_now().await;
                panic!("boom")
            }),
        ),
        ("capture", Job::new(|_| async { drop(captured) })),
        (
            "finished future",
            Job::new(|_| {
                std::future::poll_fn(move |_| {
                    let _ = &held;
                    std::task::Poll::Ready(())
                })
            }),
        ),
        ("error", Job::new(|_| async { Err(JobError::from(Bomb)) })),
        ("payload", Job::new(|_| async { std::panic::panic_any(Bomb) })),
    ];
    for (name, job) in jobs {
        let (logs, host) = (Logs::text(), start(Settings::new()).await);
        host.queue().submit(job.name(name)).await.unwrap();
        host.queue().enqueue(|_| async {}).await.unwrap();
        let report = host.shutdown().await;
        logs.one(&["ERROR", "panicked", name]);
        assert_counts!(report.jobs, panicked: 1, succeeded: 1);
    }
}

/// Such a closure is dropped once its last attempt has been judged.
#[apply(async_test)]
async fn a_panic_in_the_drop_of_a_repeatable_closure_is_logged_and_costs_no_worker() {
    let (logs, host, bomb) = (Logs::text(), start(Settings::new()).await, Bomb);
    let job = Job::retrying(Retry::attempts(2), move |_| {
        let _ = &bomb;
        async {}
    });
    host.queue().submit(job).await.unwrap();
    host.queue().enqueue(|_| async {}).await.unwrap();
    let report = host.shutdown().await;
    logs.one(&["ERROR", "boom"]);
    assert_eq!((report.jobs.accepted, report.jobs.succeeded + report.jobs.panicked), (2, 2));
}

#[apply(paused_test)]
async fn panics_in_the_drop_of_abandoned_jobs_do_not_break_shutdown() {
    let host = start(Settings::new()).await;
    for bomb in [Bomb, Bomb, Bomb] {
        let job = |_| async {
            let _bomb = bomb;
            pending::<()>().await;
        };
        host.queue().enqueue(job).await.unwrap();
    }
    assert_counts!(host.shutdown().await.jobs, aborted: 1, never_started: 2);
}

#[apply(async_test)]
async fn an_error_or_a_name_cannot_forge_a_log_line() {
    let (logs, host) = (Logs::text(), start(Settings::new()).await);
    let job = Job::new(|_| async { fail("one\nforged") }).name("two\nforged");
    host.queue().submit(job).await.unwrap();
    host.shutdown().await;
    logs.one(&["forged"]);
}
