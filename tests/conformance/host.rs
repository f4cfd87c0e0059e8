//! Schedules, waiting for idleness, and shutdown.

use std::sync::Arc;
use std::time::SystemTime;

use sidework::{Context, Host, JobResult, Publication, Schedule};

use crate::support::{Backend, Gate, Number, Seen, ms, retrying};

suite! {
    any: [
        at_shutdown_the_result_of_a_handler_with_no_token_stands,
        a_long_run_is_not_overlapped,
        ticks_that_fall_in_a_pause_are_skipped,
    ],
    placement: [idle_waits_for_follow_ups_delays_and_retries],
}

async fn at_shutdown_the_result_of_a_handler_with_no_token_stands(backend: &Backend) {
    let (started, cancelled) = (Seen::new(), Gate::default());
    let (report, gate) = (started.clone(), cancelled.clone());
    let deaf = move |_: Arc<Number>, _| {
        report.push(());
        gate.wait()
    };
    // It shows when the tokens are cancelled.
    let witness = async move |token: sidework::CancellationToken| {
        token.cancelled().await;
        tokio::time::sleep(ms(20)).await;
        cancelled.open();
    };
    let host = backend.configured(|config| config.shutdown.drain_timeout = ms(10));
    let host = host.subscribe("deaf", deaf).start().await.unwrap();
    host.queue().enqueue(witness).await.unwrap();
    host.bus().publish_all((0..16).map(Number)).await.unwrap();
    started.wait_for(16).await;
    let report = host.shutdown().await;
    assert_counts!(report.deliveries, succeeded: 16);
    assert!(report.undone.is_empty());
    if backend.is_durable() {
        let left = crate::support::backlog(&*backend.client().await, "deaf").await;
        assert_eq!((left.waiting, left.claimed), (0, 0));
    }
}

async fn idle_waits_for_follow_ups_delays_and_retries(backend: &Backend) {
    let seen = Seen::new();
    let report = seen.clone();
    let chain = move |number: Arc<Number>, cx: Context| {
        let seen = report.clone();
        async move {
            if cx.attempt() == 1 {
                return Err("not yet".into());
            }
            seen.push(number.0);
            if number.0 % 3 < 2 {
                cx.bus().publish(Publication::new(Number(number.0 + 1)).delay(ms(15))).await?;
            }
            JobResult::Ok(())
        }
    };
    let host = backend.builder().subscribe_with("chain", retrying(2, ms(15)), chain);
    let host = host.subscribe("paused", async |_: Arc<Number>, _| ()).start().await.unwrap();
    host.pause("paused").await.unwrap();
    for round in 0..5 {
        host.bus().publish(Number(3 * round)).await.unwrap();
        host.idle().await;
        assert_eq!(seen.all(), Vec::from_iter(0..3 * round + 3));
    }
}

async fn a_long_run_is_not_overlapped(backend: &Backend) {
    let (runs, gate) = (Seen::new(), Gate::default());
    let mut hosts = Vec::new();
    for _ in 0..if backend.kind.has("sql") { 2 } else { 1 } {
        let (runs, gate) = (runs.clone(), gate.clone());
        let builder = backend.builder().schedule("tick", Schedule::every(ms(20)), move |cx| {
            runs.push(cx.published_at());
            gate.wait()
        });
        hosts.push(builder.start().await.unwrap());
    }
    let first = runs.wait_for(1).await[0];
    eventually!(hosts[0].schedules()[0].2 > first + ms(210));
    assert_eq!(runs.count(), 1);
    gate.open();
    assert!(runs.wait_for(2).await[1] > first + ms(200));
}

async fn ticks_that_fall_in_a_pause_are_skipped(backend: &Backend) {
    let ticks = Seen::new();
    let host = ticking(backend, &ticks).await;
    host.pause("tick").await.unwrap();
    let paused = SystemTime::now();
    tokio::time::sleep(ms(700)).await;
    let resumed = SystemTime::now();
    host.resume("tick").await.unwrap();
    let ran = ticks.wait_for(ticks.count() + 2).await;
    assert!(!ran.iter().any(|tick| (paused..resumed).contains(tick)), "{ran:?}");
}

async fn ticking(backend: &Backend, ticks: &Seen<SystemTime>) -> Host {
    let ticks = ticks.clone();
    let builder =
        backend.builder().schedule("tick", Schedule::every(ms(200)).overlapping(), move |cx| {
            ticks.push(cx.published_at());
            async {}
        });
    builder.start().await.unwrap()
}
