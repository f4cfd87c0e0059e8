//! Work that runs after a delay, or at a time.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sidework::{Job, Publication, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

fn timed(starts: &Seen<Duration>) -> Job {
    let (starts, began) = (starts.clone(), Instant::now());
    Job::new(move |_| async move { starts.push(began.elapsed()) })
}

#[apply(paused_test)]
async fn jobs_run_when_they_fall_due_even_years_ahead() {
    let (host, starts) = (start(Settings::new()).await, Seen::new());
    let years = 5 * 365 * 86_400;
    for delay in [30, years, 0, 10, 20] {
        host.queue().submit(timed(&starts).delay(secs(delay))).await.unwrap();
    }
    assert_eq!(starts.wait_for(5).await, [0, 10, 20, 30, years].map(secs));
}

#[apply(paused_test)]
async fn a_time_in_the_past_is_now() {
    let (host, starts) = (start(Settings::new()).await, Seen::new());
    host.queue().submit(timed(&starts).at(SystemTime::now() + secs(3600))).await.unwrap();
    host.queue().submit(timed(&starts).at(UNIX_EPOCH)).await.unwrap();
    let starts = starts.wait_for(2).await;
    assert!(starts[0].is_zero() && starts[1].abs_diff(secs(3600)) < PATIENCE, "{starts:?}");
}

#[apply(paused_test)]
async fn a_mass_of_jobs_that_fall_due_together_keeps_its_order() {
    let (host, seen) = (start(Settings::new().capacity(1)).await, Seen::new());
    (0..3000).for_each(|n| host.queue().try_submit(seen.job(n).delay(secs(1))).unwrap());
    assert_eq!(seen.wait_for(3000).await, Vec::from_iter(0..3000));
}

#[apply(paused_test)]
async fn delays_count_against_max_deferred_and_take_no_room_in_the_line() {
    let host = start(Settings::new().capacity(1).max_deferred(2)).await;
    let (queue, began) = (host.queue(), Instant::now());
    let delayed = || Job::new(|_| async {}).delay(secs(30));
    queue.try_submit(delayed()).unwrap();
    queue.try_submit(delayed()).unwrap();
    assert!(queue.try_submit(delayed()).unwrap_err().is_full());
    queue.try_enqueue(|_| async {}).unwrap();
    assert_eq!((queue.stats().waiting, queue.stats().deferred), (1, 2));
    queue.submit(delayed()).await.unwrap();
    assert_eq!(began.elapsed(), secs(30));
}

#[apply(paused_test)]
async fn a_delayed_event_waits_for_room_without_counting_as_a_stall() {
    let (starts, began) = (Seen::new(), Instant::now());
    let handler = starts.handler(move |_: Arc<Number>, _| began.elapsed());
    let host = builder().subscribe_with("later", Settings::new().max_deferred(1), handler);
    let host = host.start().await.unwrap();
    let delayed = || Publication::new(Number(1)).delay(secs(100));
    host.bus().publish(delayed()).await.unwrap();
    assert!(host.bus().try_publish(delayed()).await.unwrap_err().is_full());
    host.bus().publish(delayed()).await.unwrap();
    assert_eq!(starts.wait_for(2).await, [100, 200].map(secs));
}

#[apply(paused_test)]
async fn shutdown_does_not_wait_for_a_delay_and_accounts_for_it() {
    let (logs, host) = (Logs::text(), start(Settings::new()).await);
    for delay in [secs(2), Duration::MAX] {
        host.queue().submit(Job::new(|_| async {}).name("remind").delay(delay)).await.unwrap();
    }
    sleep(secs(1)).await;
    let began = Instant::now();
    assert_counts!(host.shutdown().await.jobs, never_started: 2);
    assert_eq!(began.elapsed(), secs(0));
    logs.one(&["WARN", "2 never started", "remind"]);
}
