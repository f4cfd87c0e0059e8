//! Services: their ends, failures and restarts.

use sidework::{ErrorKind, Retry};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[apply(paused_test)]
async fn a_service_that_returns_just_ends() {
    let host =
        builder().service("once", async |cx| cx.token().cancel()).service("web", async |cx| {
            cx.token().cancelled().await;
            Ok(cx.queue().enqueue(|_| async {}).await?)
        });
    let host = host.start().await.unwrap();
    sleep(secs(60)).await;
    assert!(host.health().is_ready());
    assert_eq!(host.queue().stats().counts.accepted, 0, "the other service was stopped");
    let report = host.shutdown().await;
    assert!(report.service_error.is_none() && report.aborted_services.is_empty());
}

#[apply(paused_test)]
async fn a_service_that_panics_starts_a_shutdown_that_drains() {
    let host = builder().service("poller", async |cx| {
        cx.queue().enqueue(|_| sleep(secs(1))).await.unwrap();
        panic!("boom")
    });
    let host = host.start().await.unwrap();
    host.shutdown_requested().await;
    let report = host.shutdown().await;
    assert_counts!(report.jobs, succeeded: 1);
    let error = report.service_error.unwrap();
    assert_eq!(error.kind(), ErrorKind::Service);
    assert_mentions(error, &["poller", "boom"]);
}

#[apply(paused_test)]
async fn a_service_restarts_with_backoff_up_to_its_limit() {
    let (starts, began) = (Seen::new(), Instant::now());
    let seen = starts.clone();
    let retry = Retry::attempts(3).backoff(secs(2), secs(2));
    let host = builder().restarting_service("flaky", retry, move |_| {
        seen.push(began.elapsed());
        async { fail("no route") }
    });
    let host = host.start().await.unwrap();
    settle().await;
    assert_mentions(host.health().problems.concat(), &["flaky", "restart"]);
    host.shutdown_requested().await;
    assert_eq!(starts.all(), [secs(0), secs(2), secs(4)]);
    assert_mentions(host.shutdown().await.service_error.unwrap(), &["flaky", "no route"]);
}

#[apply(paused_test)]
async fn shutdown_does_not_wait_for_a_restart() {
    let host = builder().restarting_service("flaky", Retry::attempts(9), |_| async { fail("no") });
    let host = host.start().await.unwrap();
    settle().await;
    let began = Instant::now();
    assert!(host.shutdown().await.aborted_services.is_empty());
    assert_eq!(began.elapsed(), secs(0));
}

// `run` takes over the signals of its process, so these have one of their own.

#[apply(sync_test)]
fn run_names_a_service_whose_port_is_in_use() {
    let role = async {
        let taken = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = taken.local_addr().unwrap();
        let host = builder().service("web", async move |_| {
            tokio::net::TcpListener::bind(address).await?;
            Ok(())
        });
        let error = host.run().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Service);
        assert_mentions(error, &["\"web\"", "os error"]);
    };
    Child::spawn(|| block_on(role)).succeeds();
}

#[apply(sync_test)]
fn run_returns_the_report_when_a_service_asks_for_shutdown() {
    let role = async {
        let host = builder().service("batch", async |cx| {
            cx.queue().enqueue(|_| async {}).await.unwrap();
            cx.request_shutdown();
        });
        assert_counts!(tokio::spawn(host.run()).await.unwrap().unwrap().jobs, succeeded: 1);
    };
    Child::spawn(|| block_on(role)).succeeds();
}

#[apply(paused_test)]
async fn a_service_that_fails_once_a_week_restarts_for_ever() {
    const WEEK: std::time::Duration = secs(7 * 86_400);
    let starts = Seen::new();
    let started = starts.clone();
    let host = builder().restarting_service("feed", Retry::attempts(3), move |_| {
        started.push(());
        let lasts = if started.count() <= 20 { WEEK } else { secs(1) };
        async move {
            sleep(lasts).await;
            fail("lost the feed")
        }
    });
    let host = host.start().await.unwrap();
    host.shutdown_requested().await;
    assert_eq!(starts.count(), 22, "the last weekly failure is the first of three");
}

#[apply(sync_test)]
fn the_error_of_a_failed_service_carries_the_report() {
    let role = || {
        let host = builder().subscribe("mail", Seen::new().numbers()).service("web", async |cx| {
            cx.handle().pause("mail").await?;
            cx.bus().publish(Number(7)).await?;
            fail("the port is taken")
        });
        let error = block_on(host.run()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Service);
        assert_eq!(error.shutdown_report().unwrap().undone[0].payload.as_deref(), Some("7"));
    };
    Child::spawn(role).succeeds();
}
