//! Awaiting and cancelling single jobs, and blocking jobs.

use std::future::pending;

use sidework::{Job, JobFailure, JobHandle, Priority, Queue, Retry, Settings};

use crate::support::*;

fn submit<T: Send + 'static>(queue: &Queue, job: Job<T>) -> JobHandle<T> {
    let (job, handle) = job.with_handle();
    queue.try_submit(job).unwrap();
    handle
}

#[apply(paused_test)]
async fn a_handle_tells_how_its_job_ended() {
    let host = start(Settings::new()).await;
    let queue = host.queue();
    assert_eq!(submit(&queue, Job::new(|_| async { Ok(vec![1, 2]) })).await, Ok(vec![1, 2]));
    let failed = submit(&queue, Job::new(|_| async { fail("no") }));
    assert_eq!(failed.await, Err(JobFailure::Failed("no".into())));
    let panicked = submit(&queue, Job::new(|_| async { panic!("boom") })).await;
    assert!(matches!(panicked, Err(JobFailure::Panicked(text)) if text.contains("boom")));
    drop(submit(&queue, Job::new(|_| async {})));
    let [aborted, waiting] = [(); 2].map(|()| submit(&queue, Job::new(|_| pending::<()>())));
    let jobs = host.shutdown().await.jobs;
    assert_counts!(jobs, succeeded: 2, failed: 1, panicked: 1, aborted: 1, never_started: 1);
    assert_eq!(aborted.await, Err(JobFailure::Aborted));
    assert_eq!(waiting.await, Err(JobFailure::NeverStarted));
    let (_, never_submitted) = Job::new(|_| async {}).with_handle();
    assert_eq!(never_submitted.await, Err(JobFailure::NeverStarted));
}

#[apply(paused_test)]
async fn cancelling_a_waiting_job_frees_its_room_and_its_keys() {
    let controls: [fn(Job) -> Job; 5] = [
        |job| job,
        |job| job.key("free"),
        |job| job.key("held"),
        |job| job.priority(Priority::Low).unique("one"),
        |job| job.delay(secs(1)).key("free").unique("one"),
    ];
    for control in controls {
        let host = start(Settings::new().capacity(1).max_deferred(1)).await;
        let (queue, gate, seen) = (host.queue(), Gate::default(), Seen::new());
        queue.try_submit(gate.job().key("held")).unwrap();
        settle().await;
        let handle = submit(&queue, control(seen.job("cancelled")));
        handle.cancel();
        handle.cancel();
        assert_eq!(handle.await, Err(JobFailure::Cancelled));
        queue.try_submit(control(seen.job("next"))).unwrap();
        gate.open();
        assert_eq!(seen.wait_for(1).await, ["next"]);
        assert_counts!(host.shutdown().await.jobs, succeeded: 2, cancelled: 1);
    }
}

#[apply(paused_test)]
async fn a_cancelled_job_is_not_retried_and_passes_its_key_on() {
    let host = start(Settings::new()).await;
    let running = Job::retrying(Retry::attempts(9), |token| async move {
        token.cancelled().await;
        fail("stopped")
    });
    let awaits_retry = Job::retrying(Retry::attempts(9), |_| async { fail("no") });
    for job in [running, awaits_retry] {
        let handle = submit(&host.queue(), job.key("a"));
        let next = submit(&host.queue(), Job::new(|_| async {}).key("a"));
        settle().await;
        handle.cancel();
        assert_eq!((handle.await, next.await), (Err(JobFailure::Cancelled), Ok(())));
    }
    assert_counts!(host.shutdown().await.jobs, cancelled: 2, succeeded: 2);
}

#[apply(paused_test)]
async fn a_cancel_before_the_submit_holds_and_one_after_the_end_does_nothing() {
    let (host, seen) = (start(Settings::new()).await, Seen::new());
    let (job, early) = seen.job("early").with_handle();
    early.cancel();
    host.queue().submit(job).await.unwrap();
    let late = submit(&host.queue(), seen.job("late"));
    host.queue().enqueue(|_| tokio::time::sleep(secs(1))).await.unwrap();
    settle().await;
    late.cancel();
    assert_eq!((early.await, late.await), (Err(JobFailure::Cancelled), Ok(())));
    assert_counts!(host.shutdown().await.jobs, cancelled: 1, succeeded: 2);
    assert_eq!(seen.all(), ["late"]);
}

on_both_flavours!(
    a_cancel_is_never_missed_between_attempts,
    blocking_jobs_share_the_limits_and_the_accounting,
    a_blocking_job_that_timed_out_keeps_its_worker,
);

async fn a_cancel_is_never_missed_between_attempts() {
    let host = start(Settings::new().concurrency(2)).await;
    let for_ever = Retry::attempts(u32::MAX).backoff(secs(0), secs(0));
    for round in 0..100 {
        let job = Job::retrying(for_ever, |_| async {
            tokio::task::yield_now().await;
            fail("no")
        });
        let handle = submit(&host.queue(), job.key("a"));
        for _ in 0..round % 10 {
            tokio::task::yield_now().await;
        }
        handle.cancel();
        assert_eq!(handle.await, Err(JobFailure::Cancelled));
    }
    assert_counts!(host.shutdown().await.jobs, cancelled: 100);
}

async fn blocking_jobs_share_the_limits_and_the_accounting() {
    let host = start(Settings::new().concurrency(5)).await;
    let (queue, blocker) = (host.queue(), Blocker::new());
    for block in [(); 7].map(|()| blocker.block()) {
        queue.try_submit(Job::blocking(|_| block())).unwrap();
    }
    blocker.has_blocked(5).await;
    assert_eq!((queue.stats().running, queue.stats().waiting), (5, 2));
    drop(blocker);
    assert_eq!(submit(&queue, Job::blocking(|_| Ok(42))).await, Ok(42));
    queue.try_submit(Job::blocking(|_| fail("no"))).unwrap();
    queue.try_submit(Job::blocking(|_| panic!("boom"))).unwrap();
    assert_counts!(host.shutdown().await.jobs, succeeded: 8, failed: 1, panicked: 1);
}

async fn a_blocking_job_that_timed_out_keeps_its_worker() {
    let host = start(Settings::new().timeout_grace(secs(0))).await;
    let (queue, blocker, tokens) = (host.queue(), Blocker::new(), Seen::new());
    let (block, seen) = (blocker.block(), tokens.clone());
    let job = Job::blocking(move |token| {
        seen.push(token);
        block();
    });
    let handle = submit(&queue, job.timeout(ms(1)));
    queue.try_enqueue(|_| async {}).unwrap();
    tokens.wait_for(1).await[0].cancelled().await;
    // This timer is due later than the end of the grace period, and so fires after it.
    tokio::time::sleep(ms(5)).await;
    assert_eq!((queue.stats().running, queue.stats().waiting), (1, 1));
    drop(blocker);
    assert_eq!(handle.await, Err(JobFailure::Failed("timed out after 1ms".into())));
}
