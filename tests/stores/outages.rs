//! A network that fails between a process and PostgreSQL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sidework::{Builder, ErrorKind, Host, Settings};

use crate::support::sql::{Act, PostgresProxy, Role, Task, Worker};
use crate::support::{
    Backend, Gate, Number, Seen, assert_mentions, backlog, dead_letters, fail, ms, secs,
};

suite! {
    server: [
        a_result_is_recorded_after_the_connections_are_cut,
        a_result_is_recorded_after_the_network_falls_silent,
        a_result_that_comes_after_a_takeover_is_ignored,
        a_listener_that_stalls_only_delays_work_and_is_replaced,
        a_claim_whose_answer_is_lost_runs_once,
        a_return_whose_answer_is_lost_frees_nothing_twice,
        shutdown_waits_for_a_silent_database_no_longer_than_its_timeouts,
        a_signal_ends_a_start_that_hangs,
        a_failed_start_names_the_cause_and_no_password,
    ],
}

fn through(store: &Backend, proxy: &PostgresProxy, lease: Duration) -> Builder {
    store.configured(|config| {
        config.store.url = Some(proxy.url.clone());
        config.store.timeout = secs(1);
        config.store.lease = lease;
    })
}

/// Subscriber "a" waits at the gate, and then fails for odd numbers.
async fn gated(builder: Builder, settings: Settings) -> (Host, Seen<u32>, Gate) {
    let (seen, gate) = (Seen::new(), Gate::default());
    let (report, held) = (seen.clone(), gate.clone());
    let builder = builder.subscribe_with("a", settings, move |number: Arc<Number>, _| {
        report.push(number.0);
        let wait = held.wait();
        async move {
            wait.await;
            if number.0 % 2 == 1 { fail("odd") } else { Ok(()) }
        }
    });
    (builder.start().await.unwrap(), seen, gate)
}

async fn a_result_is_recorded_after_the_connections_are_cut(store: &Backend) {
    recovers_from(store, |proxy| proxy.cut()).await;
}

async fn a_result_is_recorded_after_the_network_falls_silent(store: &Backend) {
    recovers_from(store, |proxy| proxy.fall_silent()).await;
}

async fn recovers_from(store: &Backend, fault: fn(&PostgresProxy)) {
    let proxy = PostgresProxy::start(store).await;
    let (host, seen, gate) = gated(through(store, &proxy, secs(2)), Settings::new()).await;
    host.bus().publish_all([0, 1].map(Number)).await.unwrap();
    seen.wait_for(2).await;
    fault(&proxy);
    gate.open();
    let began = Instant::now();
    assert_eq!(host.bus().publish(Number(8)).await.unwrap_err().kind(), ErrorKind::Store);
    assert!(host.bus().publish_all([8, 8].map(Number)).await.is_err());
    assert!(began.elapsed() < secs(8));
    eventually!(!host.health().is_ready());
    assert_mentions(&host.health().problems[0], &["out of reach"]);
    let mut sql = store.sql().await;
    let living =
        "SELECT count(*) FROM sidework_workers WHERE expires_at > extract(epoch FROM now()) * 1e6";
    eventually!(sql.number(living).await == 0);

    proxy.mend();
    eventually!(host.health().is_ready());
    store.drained().await;
    dead_letters(&host, 1).await;
    host.bus().publish(Number(2)).await.unwrap();
    assert_eq!(seen.wait_for(3).await[2], 2);
    assert_counts!(host.shutdown().await.deliveries, succeeded: 2, failed: 1);
}

async fn a_result_that_comes_after_a_takeover_is_ignored(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    let (first, seen, gate) = gated(through(store, &proxy, secs(2)), Settings::new()).await;
    first.bus().publish_all([0, 1].map(Number)).await.unwrap();
    seen.wait_for(2).await;
    proxy.cut();
    gate.open();
    let (second, seen, _gate) = gated(store.builder(), Settings::new()).await;
    seen.wait_for(2).await;
    proxy.mend();
    eventually!(backlog(&second, "a").await.processes == 2);
    assert_counts!(first.shutdown().await.deliveries, succeeded: 1, failed: 1);
    assert_eq!(backlog(&second, "a").await.claimed, 2);
    dead_letters(&second, 0).await;
}

async fn a_listener_that_stalls_only_delays_work_and_is_replaced(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    let (_host, seen, _gate) = gated(through(store, &proxy, secs(10)), Settings::new()).await;
    eventually!(proxy.listeners() == 1);
    proxy.stall_listeners();
    let web = store.client().await;
    for count in 1..=2 {
        web.bus().publish(Number(0)).await.unwrap();
        tokio::time::timeout(secs(8), seen.wait_for(count)).await.unwrap();
    }
    eventually!(proxy.listeners() == 2);
}

async fn a_claim_whose_answer_is_lost_runs_once(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    let (_host, seen, gate) = gated(through(store, &proxy, secs(3600)), Settings::new()).await;
    gate.open();
    proxy.lose_commit_after("UPDATE 3");
    store.client().await.bus().publish_all([0, 2, 4].map(Number)).await.unwrap();
    store.drained().await;
    assert!(proxy.has_lost());
    assert_eq!(seen.count(), 3);
}

async fn a_return_whose_answer_is_lost_frees_nothing_twice(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    let settings = Settings::new().rate_limit(1, ms(1500));
    let builder = through(store, &proxy, secs(3600));
    let builder = builder.subscribe("b", |_: Arc<Task>, _| async { fail("no") });
    let (host, seen, gate) = gated(builder, settings).await;
    host.bus().publish_all([0, 2, 4].map(Number)).await.unwrap();
    seen.wait_for(1).await;
    // The pause gives back those that wait, and they are claimed again before that is known.
    proxy.lose_commit_after("UPDATE 2");
    host.pause("a").await.unwrap();
    eventually!(proxy.has_lost());
    host.resume("a").await.unwrap();
    seen.wait_for(3).await;
    // Its result is recorded with the second try of the return, or later.
    let other = store.client().await;
    other.bus().publish(Task(0, Act::Pass)).await.unwrap();
    dead_letters(&other, 1).await;
    let claims = "SELECT count(*) FROM sidework_deliveries WHERE lane = 7";
    assert_eq!(store.sql().await.number(claims).await, 3);
    gate.open();
    store.drained().await;
    assert_counts!(host.shutdown().await.deliveries, succeeded: 3, failed: 1, never_started: 2);
}

async fn shutdown_waits_for_a_silent_database_no_longer_than_its_timeouts(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    let builder = store.configured(|config| {
        config.store.url = Some(proxy.url.clone());
        config.store.timeout = secs(3600);
        config.shutdown.drain_timeout = secs(1);
        config.shutdown.cancel_timeout = secs(1);
    });
    let (host, seen, gate) = gated(builder, Settings::new()).await;
    host.bus().publish(Number(0)).await.unwrap();
    seen.wait_for(1).await;
    proxy.fall_silent();
    gate.open();
    tokio::time::timeout(secs(5), host.shutdown()).await.unwrap();
    assert_eq!(store.rows("sidework_deliveries").await, 1);
}

async fn a_signal_ends_a_start_that_hangs(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    proxy.fall_silent();
    let worker = Worker::spawn(Role { url: proxy.url.clone(), ..store.role("late") });
    eventually!(proxy.accepted() > 0);
    // If it waited for the store's timeout, the start would fail, and the status would not be 0.
    assert!(!worker.stop().contains("is ready"));
}

async fn a_failed_start_names_the_cause_and_no_password(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    let address = proxy.url.split_once('@').unwrap().1;
    let start = async |url: String, cause: &str| {
        let builder = store.configured(|config| {
            config.store.url = Some(url);
            config.store.timeout = secs(1);
        });
        let error = format!("{builder:?}") + &format!("{:?}", builder.start().await.unwrap_err());
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    };
    start(format!("postgres://no_such_role:hunter2@{address}"), "no_such_role").await;
    start(format!("postgres://me:hunter2/x@{address}"), "store.url").await;
    proxy.fall_silent();
    start(format!("postgres://me:hunter2@{address}"), "store.timeout").await;
}
