//! Statistics, health and the warning about slow work.

use std::future::pending;
use std::sync::Arc;

use sidework::{Context, ErrorKind, Job, Settings};
use tokio::time::sleep;

use crate::support::*;

#[apply(paused_test)]
async fn stats_tell_depth_outcomes_and_times_for_each_line() {
    let slow = |_: Arc<Number>, _| sleep(secs(2));
    let host = builder().subscribe_with("slow", Settings::new().concurrency(1), slow);
    let host = host.start().await.unwrap();
    for n in 0..3 {
        host.queue().enqueue(|_| sleep(secs(2))).await.unwrap();
        host.bus().publish(Number(n)).await.unwrap();
    }
    sleep(secs(3)).await;
    for name in ["default", "slow"] {
        let stats = host.stats().get(name).unwrap().clone();
        assert_eq!((stats.waiting, stats.running, stats.deferred), (1, 1, 0));
        assert_eq!((stats.counts.accepted, stats.counts.succeeded), (3, 1));
    }
    sleep(secs(4)).await;
    for name in ["default", "slow"] {
        let stats = host.stats().get(name).unwrap().clone();
        assert_eq!((stats.waiting_time.mean(), stats.waiting_time.max), (secs(2), secs(4)));
        assert_eq!((stats.running_time.samples, stats.running_time.total), (3, secs(6)));
    }
}

#[apply(paused_test)]
async fn a_host_is_ready_between_its_start_and_its_shutdown() {
    let host = builder().provide_with(|handle| assert!(!handle.health().is_ready()));
    let host = host.start().await.unwrap();
    assert!(host.health().is_ready());
    host.request_shutdown();
    assert_mentions(host.health().problems.concat(), &["shutting down"]);
}

#[apply(paused_test)]
async fn slow_work_is_named_once_even_after_a_burst_of_quick_jobs() {
    for quick_jobs in [0, 500] {
        let logs = Logs::text();
        let host = start(Settings::new().capacity(1000).slow_after(secs(30))).await;
        (0..quick_jobs).for_each(|_| host.queue().try_enqueue(|_| async {}).unwrap());
        host.queue().submit(Job::new(|_| pending::<()>()).name("export")).await.unwrap();
        sleep(secs(29)).await;
        assert!(logs.lines(&["WARN"]).is_empty());
        sleep(secs(3)).await;
        logs.one(&["WARN", "export"]);
        sleep(secs(600)).await;
        logs.one(&["WARN"]);
    }
}

#[apply(paused_test)]
async fn running_work_can_be_listed_and_cancelled() {
    let handler = async |_: Arc<Number>, cx: Context| cx.token().cancelled().await;
    let host = builder().subscribe("export", handler).start().await.unwrap();
    let id = host.bus().publish(Number(1)).await.unwrap();
    sleep(secs(5)).await;
    let work = host.running("export").unwrap().remove(0);
    assert_eq!((work.attempt, work.running_for), (1, secs(5)));
    assert!(host.cancel("export", work.id).unwrap());
    settle().await;
    assert!(!host.cancel("export", work.id).unwrap());
    assert_eq!(host.bus().dead_letters(9).await.unwrap()[0].id, id);
    assert_eq!(host.running("exprot").unwrap_err().kind(), ErrorKind::NotFound);
    assert_counts!(host.shutdown().await.deliveries, cancelled: 1);
}
