//! A subscriber that fails, panics or hangs affects no other.

use std::future::pending;
use std::sync::Arc;

use sidework::{Context, Filter, Host, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[apply(paused_test)]
async fn the_healthy_subscriber_runs_promptly_in_every_order() {
    let orders = (0..256).map(|n| [0, 2, 4, 6].map(|shift| n >> shift & 3));
    for order in orders.filter(|order| (0..4).all(|kind| order.contains(&kind))) {
        let (logs, seen) = (Logs::text(), Seen::new());
        let host = order.iter().fold(builder(), |host, kind| match kind {
            0 => host.subscribe("errs", |_: Arc<Number>, _| async { fail("smtp") }),
            1 => host.subscribe("panics", |_: Arc<Number>, _| async { quiet_panic() }),
            2 => host.subscribe("hangs", |_: Arc<Number>, _| pending::<()>()),
            _ => host.subscribe("healthy", seen.numbers()),
        });
        let host = host.start().await.unwrap();
        host.bus().publish(Number(7)).await.unwrap();
        settle().await;
        assert_eq!(seen.all(), [7], "{order:?}");
        assert_eq!(host.bus().dead_letters(9).await.unwrap().len(), 2);
        let report = host.shutdown().await;
        assert_counts!(report.deliveries, succeeded: 1, failed: 1, panicked: 1, aborted: 1);
        for name in ["errs", "panics", "hangs"] {
            logs.one(&["sidework::failure", &format!("\"subscriber\":\"{name}\"")]);
        }
    }
}

/// `stuck` runs one delivery and holds two more until the gate opens.
async fn host_with_a_stuck_subscriber(gate: &Gate, healthy: &Seen<u32>) -> Host {
    let (gate, settings) = (gate.clone(), Settings::new().capacity(2).concurrency(1));
    let host = builder()
        .subscribe_with("stuck", settings, move |_: Arc<Number>, _| gate.wait())
        .subscribe("healthy", healthy.numbers());
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..3).map(Number)).await.unwrap();
    host
}

#[apply(paused_test)]
async fn a_stalled_subscriber_gets_records_until_it_moves_again() {
    let (gate, healthy) = (Gate::default(), Seen::new());
    let host = host_with_a_stuck_subscriber(&gate, &healthy).await;
    let (bus, began) = (host.bus(), Instant::now());
    bus.publish_all((3..49).map(Number)).await.unwrap();
    bus.try_publish(Number(49)).await.unwrap();
    assert_eq!(began.elapsed(), secs(60), "one wait of `stall_timeout` in all");
    assert_eq!(healthy.wait_for(50).await, Vec::from_iter(0..50));
    assert_mentions(host.health().problems.concat(), &["stuck", "stalled"]);

    gate.open();
    settle().await;
    assert!(host.health().is_ready());
    assert_eq!(bus.replay(&Filter::all()).await.unwrap().replayed, 47);
    assert_counts!(host.shutdown().await.deliveries, succeeded: 100, never_started: 47);
}

#[apply(paused_test)]
async fn a_line_that_has_long_stood_full_delays_no_publisher() {
    let host = host_with_a_stuck_subscriber(&Gate::default(), &Seen::new()).await;
    sleep(secs(600)).await;
    let began = Instant::now();
    host.bus().publish(Number(3)).await.unwrap();
    assert_eq!(began.elapsed(), secs(0));
}

#[apply(paused_test)]
async fn many_publishers_behind_a_stalled_subscriber_cost_the_healthy_one_nothing() {
    let (healthy, tiny) = (Seen::new(), Settings::new().capacity(1).concurrency(1));
    let host = builder().subscribe_with("healthy", tiny.clone(), healthy.numbers()).subscribe_with(
        "hangs",
        tiny,
        |_: Arc<Number>, _| pending::<()>(),
    );
    let host = host.start().await.unwrap();
    for n in 0..20 {
        let bus = host.bus();
        tokio::spawn(async move { bus.publish(Number(n)).await });
    }
    sleep(secs(61)).await;
    assert_counts!(host.stats().get("healthy").unwrap().counts, succeeded: 20);
}

#[apply(paused_test)]
async fn a_handler_that_returns_early_on_its_token_is_not_taken_for_done() {
    // One asks for its token before it is cancelled, the other only after.
    let watches = async |_: Arc<Number>, cx: Context| cx.token().cancelled().await;
    let looks_late = async |_: Arc<Number>, cx: Context| {
        sleep(secs(8)).await;
        assert!(cx.token().is_cancelled());
    };
    let host = builder().subscribe("watches", watches).subscribe("looks-late", looks_late);
    let host = host.start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    let report = host.shutdown().await;
    assert_counts!(report.deliveries, cancelled: 2);
    assert_eq!(report.undone.len(), 2);
}

#[apply(paused_test)]
async fn each_subscriber_has_a_concurrency_of_its_own() {
    let slow = |_: Arc<Number>, _| sleep(secs(1));
    let host = builder().subscribe("usual", slow);
    let host = host.subscribe_with("narrow", Settings::new().concurrency(3), slow);
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..20).map(Number)).await.unwrap();
    settle().await;
    assert_eq!(["usual", "narrow"].map(|name| host.stats().get(name).unwrap().running), [16, 3]);
}

#[apply(paused_test)]
async fn a_rate_limit_or_a_slow_handler_is_no_stall() {
    let small = || Settings::new().capacity(100);
    let host = builder()
        .subscribe_with("limited", small().rate_limit(10, secs(600)), Seen::new().numbers())
        .subscribe_with("slow", small(), |_: Arc<Number>, _| sleep(secs(12)));
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..500).map(Number)).await.unwrap();
    sleep(secs(300)).await;
    assert!(host.health().is_ready());
    sleep(secs(600 * 11)).await;
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1000);
}
