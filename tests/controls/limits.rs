//! Named queues, rate limits and pausing.

use std::sync::Arc;

use sidework::{ErrorKind, Job, Retry, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[apply(paused_test)]
async fn a_named_queue_has_its_own_capacity_and_workers() {
    let host = builder().queue("images", Settings::new().capacity(1).concurrency(2));
    let (host, gate, seen) = (host.start().await.unwrap(), Gate::default(), Seen::new());
    let images = host.named_queue("images").unwrap();
    for _ in 0..3 {
        images.submit(gate.job()).await.unwrap();
    }
    assert_mentions(images.try_submit(gate.job()).unwrap_err(), &["images", "full"]);
    host.queue().try_submit(seen.job(())).unwrap();
    seen.wait_for(1).await;
    assert_mentions(host.named_queue("imgaes").unwrap_err(), &["imgaes", "images"]);
    gate.open();
    assert_counts!(host.shutdown().await.jobs, succeeded: 4);
}

#[apply(paused_test)]
async fn a_rate_limit_holds_for_every_span_and_saves_up_no_burst() {
    let (starts, began) = (Seen::new(), Instant::now());
    let handler = starts.handler(move |_: Arc<Number>, _| began.elapsed());
    let host = builder().subscribe_with("api", Settings::new().rate_limit(3, secs(10)), handler);
    let host = host.start().await.unwrap();
    sleep(secs(100)).await;
    host.bus().publish(Number(0)).await.unwrap();
    sleep(secs(9)).await;
    host.bus().publish_all((0..6).map(Number)).await.unwrap();
    assert_eq!(starts.wait_for(7).await, [100, 109, 109, 110, 119, 119, 120].map(secs));
}

#[apply(paused_test)]
async fn a_rate_limit_counts_retries_and_holds_during_the_drain() {
    let host = start(Settings::new().rate_limit(1, secs(2))).await;
    let queue = host.queue();
    let retry = Retry::attempts(99).backoff(secs(0), secs(0));
    queue.submit(Job::retrying(retry, |_| async { fail("no") })).await.unwrap();
    assert_counts!(host.shutdown().await.jobs, failed: 1);
    assert_eq!(queue.stats().retries, 4);
}

#[apply(paused_test)]
async fn a_pause_lets_running_work_end_and_holds_the_rest() {
    let (host, seen) = (start(Settings::new()).await, Seen::new());
    host.queue().enqueue(|_| sleep(secs(1))).await.unwrap();
    settle().await;
    host.pause("default").await.unwrap();
    host.queue().submit(seen.job(1)).await.unwrap();
    host.queue().submit(seen.job(2).delay(secs(5))).await.unwrap();
    sleep(secs(60)).await;
    let stats = host.queue().stats();
    assert_eq!((stats.paused, stats.counts.succeeded, seen.count()), (true, 1, 0));
    host.resume("default").await.unwrap();
    assert_eq!(seen.wait_for(2).await, [1, 2]);
    assert_eq!(host.pause("nobody").await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[apply(paused_test)]
async fn shutdown_accounts_for_paused_work_without_waiting() {
    let host = builder().subscribe("mail", Seen::new().numbers()).start().await.unwrap();
    host.queue().pause();
    host.pause("mail").await.unwrap();
    host.queue().enqueue(|_| async {}).await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    let began = Instant::now();
    let report = host.shutdown().await;
    assert_eq!((began.elapsed(), report.undone.len()), (secs(0), 1));
    assert_counts!(report.jobs, never_started: 1);
    assert_counts!(report.deliveries, never_started: 1);
}
