//! Retries and their backoff.

use std::sync::Arc;
use std::time::Duration;

use sidework::{Context, Job, JobError, JobResult, Retry, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

fn steady(attempts: u32, wait: Duration) -> Retry {
    Retry::attempts(attempts).backoff(wait, wait)
}

/// When each attempt started. `result` is given the number of the attempt.
async fn attempts(retry: Retry, result: fn(usize) -> JobResult) -> Vec<Duration> {
    let (host, starts, began) = (start(Settings::new()).await, Seen::new(), Instant::now());
    let seen = starts.clone();
    let job = Job::retrying(retry, move |_| {
        seen.push(began.elapsed());
        std::future::ready(result(seen.count()))
    });
    let (job, handle) = job.with_handle();
    host.queue().submit(job).await.unwrap();
    let _ = handle.await;
    assert_eq!(host.queue().stats().retries as usize, starts.count() - 1);
    let jobs = host.shutdown().await.jobs;
    assert_eq!((jobs.accepted, ended(jobs)), (1, 1));
    starts.all()
}

#[apply(paused_test)]
async fn waits_double_up_to_the_longest() {
    let starts = attempts(Retry::attempts(7).backoff(secs(1), secs(10)), |_| fail("no")).await;
    assert_eq!(starts.len(), 7);
    for (pair, nominal) in starts.windows(2).zip([1000, 2000, 4000, 8000, 10_000, 10_000]) {
        let allowed = ms(nominal * 3 / 4).max(secs(1))..=ms(nominal * 5 / 4).min(secs(10)) + ms(1);
        assert!(allowed.contains(&(pair[1] - pair[0])), "{starts:?}");
    }
}

#[apply(paused_test)]
async fn errors_and_panics_are_retried_until_a_success() {
    let result = |attempt| match attempt {
        1 => fail("no"),
        2 => quiet_panic(),
        _ => Ok(()),
    };
    assert_eq!(attempts(steady(9, secs(1)), result).await, [0, 1, 2].map(secs));
}

#[apply(paused_test)]
async fn work_can_refuse_a_retry_or_choose_its_time() {
    assert_eq!(attempts(Retry::attempts(9), |_| Err(JobError::permanent("no"))).await.len(), 1);
    let later = |_| Err(JobError::retry_after(secs(90), "busy"));
    assert_eq!(attempts(steady(3, secs(1)), later).await, [0, 90, 180].map(secs));
}

#[apply(sync_test)]
fn backoff_stays_within_its_bounds_and_has_jitter() {
    let years = secs(5 * 365 * 86_400);
    for (first, longest) in
        [(ms(1), secs(60)), (secs(0), secs(1)), (years, years * 9), (secs(1), Duration::MAX)]
    {
        for attempt in [0, 1, 2, 31, 32, 63, 64, 65, 1024, u32::MAX] {
            let delay = Retry::attempts(u32::MAX).backoff(first, longest).delay_after(attempt);
            assert!((first..=longest).contains(&delay), "{delay:?} after attempt {attempt}");
        }
    }
    for attempt in [1, 5, 64] {
        let delay = || Retry::attempts(99).delay_after(attempt);
        assert!((0..20).any(|_| delay() != delay()), "no jitter after attempt {attempt}");
    }
}

#[apply(paused_test)]
async fn a_queue_retries_only_repeatable_jobs() {
    let host = start(Settings::new().retry(steady(3, secs(1)))).await;
    host.queue().enqueue(|_| async { fail("once") }).await.unwrap();
    host.queue().submit(Job::repeatable(|_| async { fail("thrice") })).await.unwrap();
    sleep(secs(60)).await;
    assert_eq!(host.queue().stats().retries, 2);
    assert_counts!(host.shutdown().await.jobs, failed: 2);
}

#[apply(paused_test)]
async fn a_pending_retry_holds_no_worker_or_room_and_past_max_deferred_is_final() {
    let (logs, host) = (Logs::text(), start(Settings::new().capacity(1).max_deferred(3)).await);
    let began = Instant::now();
    for _ in 0..5 {
        let job = Job::retrying(steady(2, secs(60)), |_| async { fail("no") });
        host.queue().submit(job).await.unwrap();
    }
    settle().await;
    let stats = host.queue().stats();
    assert_eq!((stats.waiting, stats.running, stats.deferred, stats.counts.failed), (0, 0, 3, 2));
    assert_eq!(began.elapsed(), ms(1));
    assert_eq!(logs.lines(&["ERROR", "max_deferred"]).len(), 2);
}

#[apply(paused_test)]
async fn only_the_subscriber_that_failed_is_retried_and_gets_one_record() {
    let (logs, tries, healthy) = (Logs::text(), Seen::new(), Seen::new());
    let seen = tries.clone();
    let flaky = move |_: Arc<Number>, cx: Context| {
        seen.push((cx.attempt(), cx.event_id()));
        async { fail("smtp") }
    };
    let host = builder().subscribe_with("flaky", Settings::new().retry(Retry::attempts(3)), flaky);
    let host = host.subscribe("healthy", healthy.numbers()).start().await.unwrap();
    let id = host.bus().publish(Number(1)).await.unwrap();
    sleep(secs(60)).await;
    assert_eq!((tries.all(), healthy.count()), (vec![(1, id), (2, id), (3, id)], 1));
    logs.one(&["sidework::failure", "\"attempts\":3"]);
    logs.one(&["ERROR"]);
}

#[apply(paused_test)]
async fn shutdown_does_not_wait_for_a_retry_and_accounts_for_it() {
    let logs = Logs::text();
    let never = || async { Err(JobError::retry_after(Duration::MAX, "busy")) };
    let settings = Settings::new().retry(steady(2, secs(1)));
    let host = builder().subscribe_with("mail", settings, move |_: Arc<Number>, _| never());
    let host = host.start().await.unwrap();
    let job = Job::retrying(steady(2, secs(1)), |_| async { fail("no") });
    host.queue().submit(job.name("sync")).await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    let began = Instant::now();
    let report = host.shutdown().await;
    assert_eq!(began.elapsed(), secs(0));
    assert_counts!(report.jobs, failed: 1);
    assert_counts!(report.deliveries, failed: 1);
    assert_mentions(&report.undone[0], &["busy", "\"attempts\":1"]);
    logs.one(&["WARN", "undone", "sync"]);
}

#[apply(async_test)]
async fn a_job_with_impossible_retries_is_handed_back() {
    let host = start(Settings::new()).await;
    let error = host.queue().submit(Job::retrying(Retry::attempts(0), |_| async {})).await;
    assert_mentions(error.unwrap_err(), &["attempts"]);
    assert_counts!(host.shutdown().await.jobs);
}
