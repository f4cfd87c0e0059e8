//! A timeout cancels the token, aborts after a grace period, and is a failure.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use sidework::{Context, Job, JobFailure, Retry, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[apply(paused_test)]
async fn work_that_heeds_its_token_fails_at_the_limit_and_other_work_after_the_grace() {
    let host = start(Settings::new().timeout(secs(5)).timeout_grace(secs(1))).await;
    for (job, limit, ends_after) in [
        (Job::new(|token| token.cancelled_owned()), "5s", secs(5)),
        (Job::new(|_| pending::<()>()), "5s", secs(6)),
        (Job::new(|_| pending::<()>()).timeout(secs(30)), "30s", secs(31)),
        (Job::new(|token| token.cancelled_owned()).timeout(secs(1)), "1s", secs(1)),
    ] {
        let ((job, handle), began) = (job.with_handle(), Instant::now());
        host.queue().submit(job).await.unwrap();
        assert_eq!(handle.await, Err(JobFailure::Failed(format!("timed out after {limit}"))));
        assert_eq!(began.elapsed(), ends_after);
    }
    host.queue().enqueue(|_| sleep(secs(1))).await.unwrap();
    assert_counts!(host.shutdown().await.jobs, failed: 4, succeeded: 1);
}

#[apply(paused_test)]
async fn the_limit_counts_from_the_start_of_each_job() {
    let host = start(Settings::new().timeout(secs(5))).await;
    for _ in 0..10 {
        host.queue().enqueue(|_| sleep(secs(4))).await.unwrap();
    }
    host.queue().submit(Job::new(|_| sleep(secs(50))).timeout(Duration::MAX)).await.unwrap();
    sleep(secs(100)).await;
    assert_counts!(host.shutdown().await.jobs, succeeded: 11);
}

#[apply(paused_test)]
async fn a_delivery_that_times_out_is_retried_with_a_fresh_token() {
    let handler = async |_: Arc<Number>, cx: Context| {
        assert!(!cx.token().is_cancelled());
        cx.token().cancelled().await;
    };
    let settings = Settings::new().timeout(secs(1)).retry(Retry::attempts(3));
    let host = builder().subscribe_with("slow", settings, handler).start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    sleep(secs(60)).await;
    let record = host.bus().dead_letters(9).await.unwrap().remove(0);
    assert_eq!((record.attempts, record.error.as_str()), (3, "timed out after 1s"));
    assert_counts!(host.shutdown().await.deliveries, failed: 1);
}

#[apply(paused_test)]
async fn a_task_that_a_handler_spawned_sees_the_timeout_however_late_it_looks() {
    let contexts = Seen::new();
    let seen = contexts.clone();
    let handler = move |_: Arc<Number>, cx: Context| {
        seen.push(cx);
        pending::<()>()
    };
    let host = builder().subscribe_with("slow", Settings::new().timeout(secs(1)), handler);
    let host = host.start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    sleep(secs(60)).await;
    assert!(contexts.all()[0].token().is_cancelled());
}
