//! Work at an interval.

use std::time::Duration;

use sidework::{ErrorKind, Host, Schedule};
use tokio::time::{Instant, advance, sleep};

use crate::support::*;

/// Starts a schedule named `sync` whose runs take this long, and report the second they start in.
async fn start_with(schedule: Schedule, takes: Duration) -> (Host, Seen<u64>) {
    let (starts, began) = (Seen::new(), Instant::now());
    let seen = starts.clone();
    let host = builder().schedule("sync", schedule, move |_| {
        seen.push(began.elapsed().as_secs());
        sleep(takes)
    });
    (host.start().await.unwrap(), starts)
}

#[apply(paused_test)]
async fn an_interval_does_not_drift() {
    let (_host, starts) = start_with(Schedule::every(secs(10)), secs(3)).await;
    assert_eq!(starts.wait_for(2000).await, Vec::from_iter((1..=2000).map(|n| n * 10)));
}

#[apply(paused_test)]
async fn a_run_that_outlasts_its_period_overlaps_only_on_request() {
    let (_host, starts) = start_with(Schedule::every(secs(10)), secs(25)).await;
    assert_eq!(starts.wait_for(3).await, [10, 40, 70]);
    let (_host, starts) = start_with(Schedule::every(secs(10)).overlapping(), secs(25)).await;
    assert_eq!(starts.wait_for(3).await, [10, 20, 30]);
}

#[apply(paused_test)]
async fn missed_ticks_give_one_run_and_no_burst() {
    let (_host, starts) = start_with(Schedule::every(secs(10)).overlapping(), secs(0)).await;
    starts.wait_for(1).await;
    advance(secs(3605)).await;
    assert_eq!(starts.wait_for(4).await, [10, 3615, 3620, 3630]);
}

#[apply(paused_test)]
async fn shutdown_lets_a_run_end_and_starts_no_other() {
    let (host, starts) = start_with(Schedule::every(secs(1)).overlapping(), secs(5)).await;
    starts.wait_for(1).await;
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1);
}

#[apply(paused_test)]
async fn a_failed_run_leaves_a_record_that_replays_and_the_schedule_goes_on() {
    let host = builder().schedule("sync", Schedule::every(secs(10)), |_| async { fail("no") });
    let host = host.start().await.unwrap();
    sleep(secs(25)).await;
    let record = host.bus().dead_letters(1).await.unwrap().remove(0);
    assert_eq!(record.subscriber.as_deref(), Some("sync"));
    host.bus().publish_json(&record.to_string()).await.unwrap();
    assert_counts!(host.shutdown().await.deliveries, failed: 3);
}

#[apply(async_test)]
async fn an_impossible_interval_is_refused_at_start() {
    for period in [Duration::ZERO, Duration::MAX] {
        let host = builder().schedule("sync", Schedule::every(period), |_| async {});
        let error = host.start().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_mentions(error, &["sync", "interval"]);
    }
}

#[cfg(feature = "testing")]
#[apply(paused_test)]
async fn an_interval_ignores_jumps_of_the_wall_clock() {
    let (began, starts) = (Instant::now(), Seen::new());
    let clock = move || {
        let jump = if began.elapsed() > secs(15) { secs(3600) } else { secs(0) };
        std::time::UNIX_EPOCH + began.elapsed() + jump
    };
    let seen = starts.clone();
    let host = builder().wall_clock(clock).schedule("sync", Schedule::every(secs(10)), move |_| {
        seen.push(began.elapsed());
        async {}
    });
    let _host = host.start().await.unwrap();
    assert_eq!(starts.wait_for(3).await, [10, 20, 30].map(secs));
}
