//! Work that has finished is not run again, and work that can still succeed is not given up.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidework::{Context, Event, Settings};

use crate::support::sql::{Act, PostgresProxy, Role, SHORT_LEASE, Task, Worker};
use crate::support::{
    Backend, Gate, Number, Seen, backlog, dead_letters, is_pending, ms, quiet_panic, retrying,
    secs, sorted,
};

suite! {
    sql: [
        handlers_that_block_every_thread_keep_the_lease,
        a_payload_that_does_not_fit_is_retried_for_a_build_that_can_read_it,
        a_panic_on_the_cancelled_token_costs_no_attempt,
    ],
    file: [a_long_write_transaction_costs_no_process_its_lease],
    server: [
        after_a_lapsed_lease_the_result_of_a_handler_with_no_token_stands,
        a_dropped_publish_reaches_local_and_stored_subscribers_or_neither,
    ],
}

async fn handlers_that_block_every_thread_keep_the_lease(store: &Backend) {
    let role = |name| Role { lease: secs(1), ..store.role(name) };
    let workers = [Worker::start(role("a")).await, Worker::start(role("b")).await];
    let tasks = (0..12).map(|number| Task(number, Act::Block(ms(1500))));
    store.client().await.bus().publish_all(tasks).await.unwrap();
    store.drained().await;
    for log in workers.map(Worker::stop) {
        assert!(!log.contains("lost its lease"), "{log}");
    }
    assert_eq!(sorted(store.numbers("start")), Vec::from_iter(0..12));
}

async fn a_payload_that_does_not_fit_is_retried_for_a_build_that_can_read_it(store: &Backend) {
    #[derive(Serialize, Deserialize)]
    enum OldAct {
        Hold,
    }
    #[derive(Serialize, Deserialize)]
    struct OldTask(u64, OldAct);
    impl Event for OldTask {
        const NAME: &'static str = Task::NAME;
    }
    let settings = retrying(u32::MAX, ms(20));
    let old = store.builder().subscribe_with("work", settings, async |_: Arc<OldTask>, _| ());
    let old = old.start().await.unwrap();
    let tasks = (0..20).map(|number| Task(number, Act::Pass));
    store.client().await.bus().publish_all(tasks).await.unwrap();
    eventually!(old.stats().get("work").unwrap().retries >= 20);
    let _new = Worker::start(store.role("new")).await;
    store.drained().await;
    assert_eq!(sorted(store.numbers("done")), Vec::from_iter(0..20));
    dead_letters(&old, 0).await;
}

async fn a_panic_on_the_cancelled_token_costs_no_attempt(store: &Backend) {
    let seen = Seen::new();
    let report = seen.clone();
    let panics = move |_: Arc<Number>, cx: Context| {
        report.push(cx.attempt());
        async move {
            cx.token().cancelled().await;
            quiet_panic()
        }
    };
    for round in 1..=2 {
        let host = store.configured(|config| config.shutdown.drain_timeout = ms(0));
        let host =
            host.subscribe_with("a", retrying(5, ms(1)), panics.clone()).start().await.unwrap();
        if round == 1 {
            host.bus().publish(Number(0)).await.unwrap();
        }
        assert_eq!(seen.wait_for(round).await, vec![1; round]);
        assert_counts!(host.shutdown().await.deliveries, cancelled: 1);
    }
    assert_eq!(store.rows("sidework_dead_letters").await, 0);
}

async fn a_long_write_transaction_costs_no_process_its_lease(store: &Backend) {
    let role = |name| Role { lease: secs(1), concurrency: 1, ..store.role(name) };
    let workers = [Worker::start(role("a")).await, Worker::start(role("b")).await];
    store.client().await.bus().publish_all([Task(0, Act::Hold), Task(1, Act::Hold)]).await.unwrap();
    store.noted("start", 2).await;
    let mut sql = store.sql().await;
    sql.run("BEGIN IMMEDIATE").await;
    let newcomer = Worker::spawn(role("c"));
    tokio::time::sleep(secs(3)).await;
    sql.run("COMMIT").await;
    store.noted("ready", 3).await;
    let living =
        "SELECT count(*) FROM sidework_workers WHERE expires_at > unixepoch('subsec') * 1e6";
    eventually!(sql.number(living).await == 3);
    workers.iter().chain([&newcomer]).for_each(Worker::open_gate);
    store.drained().await;
    assert_eq!((store.notes("start").len(), store.notes("cancelled").len()), (2, 0));
}

async fn after_a_lapsed_lease_the_result_of_a_handler_with_no_token_stands(store: &Backend) {
    let (proxy, seen, gate) = (PostgresProxy::start(store).await, Seen::new(), Gate::default());
    let (deaf, held, listens) = (seen.clone(), gate.clone(), seen.clone());
    let host = proxy.builder(|config| config.store.lease = SHORT_LEASE);
    let host = host.subscribe("deaf", move |_: Arc<Number>, _| {
        deaf.push("deaf");
        held.wait()
    });
    let host = host.subscribe("listens", move |_: Arc<Number>, cx: Context| {
        let seen = listens.clone();
        async move {
            if !seen.all().contains(&"cancelled") {
                seen.push("listens");
                cx.token().cancelled().await;
                seen.push("cancelled");
            }
        }
    });
    let host = host.start().await.unwrap();
    host.bus().publish(Number(0)).await.unwrap();
    seen.wait_for(2).await;
    proxy.freeze();
    seen.wait_for(3).await;
    gate.open();
    proxy.mend();
    store.drained().await;
    assert_eq!(sorted(seen.all()), ["cancelled", "deaf", "listens"]);
}

async fn a_dropped_publish_reaches_local_and_stored_subscribers_or_neither(store: &Backend) {
    let (proxy, local, stored) = (PostgresProxy::start(store).await, Seen::new(), Seen::new());
    let host = proxy.builder(|config| config.store.timeout = secs(1));
    let host = host.subscribe_with("local", Settings::new().local(true), local.numbers());
    let host = host.subscribe("stored", stored.numbers()).start().await.unwrap();
    let bus = host.bus();
    let drop_half_way = async |number| {
        assert!(is_pending(&mut Box::pin(bus.publish(Number(number)))).await);
    };
    proxy.cut();
    drop_half_way(1).await;
    // This shares its commit or follows it, so the dropped call has failed too by then.
    bus.publish(Number(1)).await.unwrap_err();
    proxy.mend();
    eventually!(host.backlogs().await.is_ok());
    drop_half_way(2).await;
    assert_eq!((local.wait_for(1).await, stored.wait_for(1).await), (vec![2], vec![2]));
    assert_eq!(backlog(&host, "stored").await.waiting, 0);
}
