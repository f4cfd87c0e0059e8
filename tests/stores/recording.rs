//! Recording results in bulk, slowly, and against the database's will.

use std::sync::Arc;

use sidework::{Filter, JobResult, Publication, Settings};

use crate::support::sql::{Act, PostgresProxy, Task};
use crate::support::{
    Backend, Gate, Number, Seen, assert_mentions, backlog, dead_letters, fail, ms, retrying, secs,
    sorted,
};

suite! {
    sql: [
        large_payloads_fail_are_listed_replayed_and_retired_in_parts,
        a_refused_result_holds_up_no_other_and_is_a_warning,
        a_refused_claim_holds_up_no_other_subscriber,
        a_refused_event_fails_no_other_publisher,
        events_that_share_a_commit_keep_their_own_times,
    ],
    server: [
        results_that_outlast_the_timeout_are_recorded_in_smaller_batches,
        claims_that_outlast_the_timeout_shrink,
        distinct_failures_and_delays_take_few_round_trips,
        unique_and_unheard_events_take_few_round_trips,
        shutdown_uses_the_time_that_is_left_to_record,
        a_locked_row_holds_up_no_other_result,
    ],
}

async fn not_found(number: Arc<Number>, _: sidework::Context) -> JobResult {
    fail(&format!("order {} not found", number.0))
}

async fn large_payloads_fail_are_listed_replayed_and_retired_in_parts(store: &Backend) {
    // More than any one statement carries.
    const COUNT: usize = 20;
    let host = store.builder().subscribe("work", async |_: Arc<Task>, _| fail("too heavy"));
    let host = host.start().await.unwrap();
    let tasks = (0..COUNT as u64).map(|number| Task(number, Act::Carry("x".repeat(1 << 20))));
    host.bus().publish_all(tasks).await.unwrap();
    store.drained().await;
    let all = dead_letters(&host, COUNT).await;
    assert!(all.is_sorted_by(|newer, older| newer.cursor > older.cursor));
    let page = host.bus().find_dead_letters(&Filter::all().page_bytes(5 << 19), 99).await.unwrap();
    assert!(page == all[..3]);

    host.pause("work").await.unwrap();
    assert_eq!(host.bus().replay(&Filter::all()).await.unwrap().replayed, COUNT as u64);
    assert_eq!(host.retire("work").await.unwrap(), COUNT as u64);
}

async fn a_refused_result_holds_up_no_other_and_is_a_warning(store: &Backend) {
    let seen = Seen::new();
    let host = store.builder().subscribe("fails", not_found).subscribe("works", seen.numbers());
    let host = host.start().await.unwrap();
    store.refuse("INSERT", "sidework_dead_letters", "NEW.payload = '13'").await;
    let events = (0..300).map(|number| Publication::new(Number(number)).key(number.to_string()));
    host.bus().publish_all(events).await.unwrap();
    dead_letters(&host, 299).await;
    eventually!(store.rows("sidework_deliveries").await == 1);
    eventually!(!host.health().warnings.is_empty());
    assert_mentions(
        host.health().warnings.concat(),
        &["1 of the results", "fails", "not this one"],
    );
    assert_eq!((host.health().problems, seen.count()), (vec![], 300));

    store.stop_refusing().await;
    dead_letters(&host, 300).await;
    eventually!(host.health().warnings.is_empty());
    assert_counts!(host.shutdown().await.deliveries, succeeded: 300, failed: 300);
}

async fn a_refused_claim_holds_up_no_other_subscriber(store: &Backend) {
    let (first, second) = (Seen::new(), Seen::new());
    let host = store.builder().subscribe("a", first.numbers()).subscribe("b", second.numbers());
    let host = host.start().await.unwrap();
    let id = store
        .sql()
        .await
        .number("SELECT CAST(id AS bigint) FROM sidework_subscribers WHERE name = 'a'")
        .await;
    store.refuse("UPDATE", "sidework_deliveries", &format!("NEW.subscriber = {id}")).await;
    host.bus().publish_all((0..50).map(Number)).await.unwrap();
    host.bus().publish(Publication::new(Number(50)).key("k")).await.unwrap();
    second.wait_for(51).await;
    eventually!(host.health().warnings.concat().contains("subscriber \"a\""));
    assert!(host.health().is_ready());
    store.stop_refusing().await;
    assert_eq!(sorted(first.wait_for(51).await), Vec::from_iter(0..=50));
}

async fn a_refused_event_fails_no_other_publisher(store: &Backend) {
    let web = store.web().await;
    store.refuse("INSERT", "sidework_deliveries", "NEW.payload LIKE '[13,%'").await;
    let bus = web.bus();
    let calls = (0..40).map(|number| bus.publish(Task(number, Act::Pass)));
    let results = futures_util::future::join_all(calls).await;
    assert_eq!(Vec::from_iter((0..40).filter(|&at| results[at].is_err())), [13]);
    assert_eq!(backlog(&web, "work").await.waiting, 39);
}

async fn events_that_share_a_commit_keep_their_own_times(store: &Backend) {
    let seen = Seen::new();
    let report = seen.handler(|number: Arc<Number>, cx| (number.0, cx.published_at()));
    let host = store.builder().subscribe("a", report).start().await.unwrap();
    let bus = host.bus();
    // Each call takes its time at its first poll, and no thread is free to commit in between.
    let calls = (0..20).map(|number| {
        let bus = &bus;
        async move {
            let before = std::time::SystemTime::now();
            while before.elapsed().unwrap().as_micros() < 2 {}
            bus.publish(Number(number)).await.unwrap();
        }
    });
    futures_util::future::join_all(calls).await;
    let times = sorted(seen.wait_for(20).await);
    assert!(times.is_sorted_by(|one, next| one.1 < next.1), "{times:?}");
}

async fn results_that_outlast_the_timeout_are_recorded_in_smaller_batches(store: &Backend) {
    let (seen, gate) = (Seen::new(), Gate::default());
    let (started, held) = (Seen::new(), gate.clone());
    let report = started.clone();
    let fails = move |_: Arc<Task>, _| {
        report.push(());
        let wait = held.wait();
        async {
            wait.await;
            fail("no")
        }
    };
    let host = store.configured(|config| config.store.timeout = ms(500));
    let host = host.subscribe_with("fails", Settings::new().concurrency(100), fails);
    let host = host.subscribe("works", seen.numbers()).start().await.unwrap();
    let slow = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN PERFORM pg_sleep(0.03); RETURN NEW; END $$;
        CREATE TRIGGER slow BEFORE INSERT ON sidework_dead_letters FOR EACH ROW EXECUTE FUNCTION slow()";
    store.sql().await.run(slow).await;
    host.bus().publish_all((0..100).map(|number| Task(number, Act::Pass))).await.unwrap();
    started.wait_for(100).await;
    gate.open();
    // Each of these starts only once the result of the one before is recorded.
    host.bus().publish_all((0..3).map(|n| Publication::new(Number(n)).key("k"))).await.unwrap();
    seen.wait_for(3).await;
    assert!(store.rows("sidework_dead_letters").await < 100);
    dead_letters(&host, 100).await;
    assert_eq!(started.count(), 100);
}

async fn claims_that_outlast_the_timeout_shrink(store: &Backend) {
    let tasks = (0..12).map(|number| Task(number, Act::Carry("x".repeat(250_000))));
    store.web().await.bus().publish_all(tasks).await.unwrap();
    let (proxy, seen) = (PostgresProxy::start(store).await, Seen::new());
    proxy.throttle(2_000_000);
    let host = proxy.builder(|config| config.store.timeout = secs(1));
    let _host =
        host.subscribe("work", seen.handler(|task: Arc<Task>, _| task.0)).start().await.unwrap();
    store.drained().await;
    assert_eq!(sorted(seen.all()), Vec::from_iter(0..12));
}

async fn distinct_failures_and_delays_take_few_round_trips(store: &Backend) {
    const COUNT: u32 = 3000;
    let proxy = PostgresProxy::start(store).await;
    // Jitter gives every retry a delay of its own.
    let settings = retrying(2, ms(1)).retry(sidework::Retry::attempts(2).backoff(ms(200), secs(1)));
    let host =
        proxy.builder(|_| ()).subscribe_with("a", settings, not_found).start().await.unwrap();
    proxy.throttle(5_000_000);
    let before = proxy.round_trips();
    host.bus().publish_all((0..COUNT).map(Number)).await.unwrap();
    store.drained().await;
    let round_trips = proxy.round_trips() - before;
    assert!(round_trips < COUNT as usize / 2, "{round_trips}");
    for letter in dead_letters(&host, COUNT as usize).await {
        assert_eq!(letter.error, format!("order {} not found", letter.payload.unwrap()));
        assert_eq!(letter.attempts, 2);
    }
}

async fn unique_and_unheard_events_take_few_round_trips(store: &Backend) {
    store.web().await.shutdown().await;
    let proxy = PostgresProxy::start(store).await;
    let host = proxy.builder(|_| ()).start().await.unwrap();
    let before = proxy.round_trips();
    let tasks = (0..1000).map(|n| Publication::new(Task(n, Act::Pass)).unique((n / 2).to_string()));
    assert_eq!(host.bus().publish_all(tasks).await.unwrap().len(), 500);
    assert_eq!(host.bus().publish_all((0..999).map(Number)).await.unwrap().len(), 999);
    assert!(proxy.round_trips() - before < 40, "{}", proxy.round_trips() - before);
    assert_eq!(store.rows("sidework_dead_letters").await, 999);
}

async fn shutdown_uses_the_time_that_is_left_to_record(store: &Backend) {
    let (proxy, seen, gate) = (PostgresProxy::start(store).await, Seen::new(), Gate::default());
    let (report, held) = (seen.clone(), gate.clone());
    let host = proxy.builder(|_| ()).subscribe("a", move |_: Arc<Number>, _| {
        report.push(());
        held.wait()
    });
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..16).map(Number)).await.unwrap();
    seen.wait_for(16).await;
    proxy.freeze();
    gate.open();
    let stall = async {
        tokio::time::sleep(secs(2)).await;
        proxy.mend();
    };
    tokio::join!(host.shutdown(), stall);
    assert_eq!(store.rows("sidework_deliveries").await, 0);
}

async fn a_locked_row_holds_up_no_other_result(store: &Backend) {
    let (seen, gate) = (Seen::new(), Gate::default());
    let (report, held) = (seen.clone(), gate.clone());
    let host = store.builder().subscribe("a", move |_: Arc<Number>, _| {
        report.push(());
        held.wait()
    });
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..4).map(Number)).await.unwrap();
    seen.wait_for(4).await;
    let mut sql = store.sql().await;
    sql.run("BEGIN; SELECT FROM sidework_deliveries WHERE payload = '2' FOR UPDATE").await;
    gate.open();
    eventually!(store.rows("sidework_deliveries").await == 1);
    eventually!(!host.health().warnings.is_empty());
    assert!(host.health().is_ready());
    sql.run("COMMIT").await;
    store.drained().await;
    assert_eq!(seen.count(), 4);
}
