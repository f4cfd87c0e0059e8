//! The steps of shutdown, and its report.

use std::future::pending;
use std::sync::Arc;

use sidework::{Context, Job, Publication, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[apply(paused_test)]
async fn shutdown_returns_as_soon_as_the_work_has_drained() {
    let (host, began) = (start(Settings::new()).await, Instant::now());
    for _ in 0..3 {
        host.queue().enqueue(|_| sleep(secs(1))).await.unwrap();
    }
    assert_counts!(host.shutdown().await.jobs, succeeded: 3);
    assert_eq!(began.elapsed(), secs(3));
}

#[apply(paused_test)]
async fn intake_stays_open_until_the_services_have_returned() {
    let host = builder().subscribe("audit", Seen::new().numbers()).service("web", async |cx| {
        cx.token().cancelled().await;
        sleep(secs(1)).await;
        cx.queue().enqueue(|_| async {}).await?;
        cx.bus().publish(Number(1)).await?;
        Ok(())
    });
    let report = host.start().await.unwrap().shutdown().await;
    assert!(report.service_error.is_none());
    assert_counts!(report.jobs, succeeded: 1);
    assert_counts!(report.deliveries, succeeded: 1);
}

#[apply(paused_test)]
async fn closing_hands_waiting_producers_their_jobs_and_still_admits_follow_ups() {
    let host = start(Settings::new().capacity(1)).await;
    let (queue, gate, seen) = (host.queue(), Gate::default(), Seen::new());
    let (own, opened, follow_up) = (queue.clone(), gate.wait(), seen.job("follow-up"));
    let parent = |_| async move {
        opened.await;
        Ok(own.submit(follow_up).await?)
    };
    queue.enqueue(parent).await.unwrap();
    queue.submit(seen.job("waiting")).await.unwrap();
    let mut producer = Box::pin(queue.submit(seen.job("refused")));
    assert!(is_pending(&mut producer).await);

    host.request_shutdown();
    let error = producer.await.unwrap_err();
    assert!(error.is_closed() && !error.is_full());
    assert!(queue.try_enqueue(|_| async {}).unwrap_err().is_closed());
    assert!(host.bus().publish(Number(1)).await.unwrap_err().is_closed());
    gate.open();
    assert_counts!(host.shutdown().await.jobs, succeeded: 3);

    let next = start(Settings::new()).await;
    next.queue().submit(error.into_job()).await.unwrap();
    assert_eq!(seen.wait_for(3).await, ["waiting", "follow-up", "refused"]);
}

#[apply(paused_test)]
async fn work_that_hops_between_lines_is_drained_to_its_end() {
    let hop = async |number: Arc<Number>, cx: Context| {
        let (bus, left) = (cx.bus(), number.0);
        let job = move |_| async move {
            sleep(ms(10)).await;
            if left > 0 {
                bus.publish(Number(left - 1)).await?;
            }
            Ok(())
        };
        sleep(ms(10)).await;
        Ok(cx.queue().enqueue(job).await?)
    };
    let host = builder().subscribe("hop", hop).start().await.unwrap();
    host.bus().publish(Number(19)).await.unwrap();
    let report = host.shutdown().await;
    assert_counts!(report.jobs, succeeded: 20);
    assert_counts!(report.deliveries, succeeded: 20);
}

#[apply(paused_test)]
async fn work_that_returns_after_its_token_fired_is_cancelled_whatever_it_returns() {
    let (logs, host) = (Logs::text(), start(Settings::new().concurrency(2)).await);
    for (name, result) in [("fine", Ok(())), ("broken", fail("no")), ("behind", Ok(()))] {
        let job = Job::new(|token| async move {
            token.cancelled().await;
            result
        });
        host.queue().submit(job.name(name)).await.unwrap();
    }
    let began = Instant::now();
    assert_counts!(host.shutdown().await.jobs, cancelled: 2, never_started: 1);
    assert_eq!(began.elapsed(), secs(7));
    logs.one(&["INFO", "cancelled", "fine"]);
    logs.one(&["INFO", "cancelled", "broken"]);
    logs.one(&["WARN", "1 never started", "behind"]);
    assert!(logs.lines(&["ERROR"]).is_empty());
}

#[apply(paused_test)]
async fn the_timeouts_hold_in_total_and_the_log_names_who_ignored_them() {
    let (logs, captured) = (Logs::text(), Arc::new(()));
    let host = configured(|config| config.queue.workers = 2)
        .queue("other", Settings::new())
        .service("deaf-web", |_| pending::<()>())
        .service("deaf-poller", |_| pending::<()>())
        .subscribe("deaf-subscriber", |_: Arc<Number>, _| pending::<()>());
    let host = host.start().await.unwrap();
    for (queue, name) in [("default", "deaf-a"), ("default", "deaf-b"), ("other", "deaf-c")] {
        let held = Arc::clone(&captured);
        let job = Job::new(|_| async {
            let _held = held;
            pending::<()>().await;
        });
        host.named_queue(queue).unwrap().submit(job.name(name)).await.unwrap();
    }
    host.bus().publish(Number(1)).await.unwrap();
    let began = Instant::now();
    let report = host.shutdown().await;
    assert_eq!(began.elapsed(), secs(9));
    assert_eq!(Arc::strong_count(&captured), 1, "aborted jobs have been dropped");
    assert_counts!(report.jobs, aborted: 3);
    assert_counts!(report.deliveries, aborted: 1);
    assert_eq!(report.aborted_services, ["deaf-poller", "deaf-web"]);
    for name in ["deaf-a", "deaf-b", "deaf-c", "deaf-web", "deaf-poller", "deaf-subscriber"] {
        logs.one(&["WARN", name]);
    }
}

#[apply(paused_test)]
async fn a_drain_timeout_of_zero_cancels_at_once() {
    let host = configured(|config| config.shutdown.drain_timeout = secs(0)).start().await.unwrap();
    host.queue().enqueue(|token| token.cancelled_owned()).await.unwrap();
    host.queue().enqueue(|_| async {}).await.unwrap();
    settle().await;
    let began = Instant::now();
    assert_counts!(host.shutdown().await.jobs, cancelled: 1, never_started: 1);
    assert_eq!(began.elapsed(), secs(0));
}

#[apply(paused_test)]
async fn the_report_and_the_log_hold_a_record_of_each_delivery_left_undone() {
    let logs = Logs::text();
    let handler = async |number: Arc<Number>, cx: Context| match number.0 {
        0 => fail("an ordinary failure"),
        1 => pending().await,
        _ => {
            cx.token().cancelled().await;
            Ok(())
        }
    };
    let host = builder().subscribe_with("slow", Settings::new().concurrency(2), handler);
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..4).map(Number)).await.unwrap();
    host.bus().publish(Publication::new(Number(4)).delay(secs(3600))).await.unwrap();
    let report = host.shutdown().await;
    assert_counts!(report.deliveries, failed: 1, aborted: 1, cancelled: 1, never_started: 2);
    assert_eq!(logs.records().len(), 5);

    let seen = Seen::new();
    let next = builder().subscribe("slow", seen.numbers()).start().await.unwrap();
    for record in &report.undone {
        logs.one(&[&record.to_string()]);
        next.bus().publish_json(&record.to_string()).await.unwrap();
    }
    tokio::time::sleep(secs(3500)).await;
    assert_eq!(seen.count(), 3, "the delayed one keeps its time");
    seen.wait_for(4).await;
    let mut replayed = seen.all();
    replayed.sort_unstable();
    assert_eq!(replayed, [1, 2, 3, 4]);
}

#[apply(sync_test)]
fn dropping_the_host_or_its_runtime_warns_and_records() {
    for host_goes_first in [true, false] {
        let (logs, runtime) = (Logs::text(), paused_runtime());
        let host = runtime.block_on(async {
            let hangs = |_: Arc<Number>, _| pending::<()>();
            let host = builder().subscribe_with("hangs", Settings::new().concurrency(1), hangs);
            let host = host.start().await.unwrap();
            for n in 0..4 {
                host.queue().enqueue(|_| pending::<()>()).await.unwrap();
                host.bus().publish(Number(n)).await.unwrap();
            }
            settle().await;
            host
        });
        let queue = host.queue();
        let _other = if host_goes_first {
            drop(host);
            (None, Some(runtime))
        } else {
            drop(runtime);
            (Some(host), None)
        };
        logs.one(&["WARN", "default", "3 never started"]);
        logs.one(&["WARN", "default", "1 aborted"]);
        assert_eq!(logs.records().len(), 4);
        assert!(queue.try_enqueue(|_| async {}).unwrap_err().is_closed());
    }
}

#[apply(paused_test)]
async fn shutdown_frees_a_handler_that_holds_the_host() {
    let captured = Arc::new(());
    let (held, handles) = (Arc::clone(&captured), Seen::new());
    let handler = handles.handler(move |_: Arc<Number>, cx| (Arc::clone(&held), cx.bus()));
    drop(handles);
    let host = builder().subscribe("cycle", handler).start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1);
    assert_eq!(Arc::strong_count(&captured), 1);
}

/// Halting wakes each timer task, which halts again as it ends, and must find nothing left to take.
#[apply(threaded_test)]
async fn a_dropped_host_has_recorded_all_its_work_in_order_when_the_drop_returns() {
    for _ in 0..20 {
        let host = builder().subscribe("a", |_: Arc<Number>, _| std::future::pending::<()>());
        let host = host.start().await.unwrap();
        let (bus, keyed) = (host.bus(), |n| sidework::Publication::new(Number(n)).key("k"));
        bus.publish_all((0..100).map(keyed)).await.unwrap();
        eventually!(host.stats().get("a").unwrap().running == 1);
        drop(host);
        let payloads =
            bus.dead_letters(200).await.unwrap().into_iter().map(|it| it.payload.unwrap());
        assert!(payloads.rev().eq((0..100).map(|n| n.to_string())));
    }
}
