//! One stall, crash or open transaction does not slow what comes after it or runs beside it.

use std::sync::Arc;

use sidework::Publication;

use crate::support::sql::{Act, OTHER_CLIENTS, PostgresProxy, Role, SHORT_LEASE, Task, Worker};
use crate::support::{Backend, Number, Seen, assert_mentions, dead_letters, ms, secs, sorted};

suite! {
    sql: [
        other_work_goes_on_beside_suspects,
        a_crash_is_blamed_on_the_suspect_that_ran,
        suspects_get_their_turns_beside_a_backlog,
    ],
    server: [
        after_a_freeze_delays_and_polls_are_on_time_again,
        a_statement_that_is_given_up_on_is_cancelled_on_the_server,
        idle_processes_commit_a_few_times_for_each_event,
        a_deep_key_reads_no_more_under_an_open_transaction,
    ],
}

/// Makes every stored delivery a suspect, as two crashes do.
async fn make_suspects(store: &Backend, crashes: u32) {
    store
        .sql()
        .await
        .run(&format!("UPDATE sidework_deliveries SET lane = 4, crashes = {crashes}"))
        .await;
}

async fn other_work_goes_on_beside_suspects(store: &Backend) {
    let web = store.web().await;
    web.bus().publish_all((0..4).map(|number| Task(number, Act::Hold))).await.unwrap();
    for kill in 1..=2 {
        let _killed = Worker::start(Role { lease: SHORT_LEASE, ..store.role(kill) }).await;
        store.noted("start", 4 * kill).await;
    }
    let worker = Worker::start(Role { ticks: Some(ms(20)), ..store.role("last") }).await;
    store.noted("start", 9).await;
    let ticks = store.notes("tick").len();
    web.bus().publish_all((10..30).map(|number| Task(number, Act::Pass))).await.unwrap();
    store.noted("done", 20).await;
    store.noted("tick", ticks + 5).await;
    assert_eq!(store.notes("start").len(), 8 + 1 + 20, "one suspect runs at a time");
    worker.open_gate();
    store.noted("done", 24).await;
}

async fn a_crash_is_blamed_on_the_suspect_that_ran(store: &Backend) {
    let web = store.web().await;
    web.bus().publish(Task(0, Act::Hold)).await.unwrap();
    make_suspects(store, 3).await;
    web.bus().publish_all((1..4).map(|number| Task(number, Act::Hold))).await.unwrap();
    for kill in 1..=2 {
        let _killed = Worker::start(Role { lease: SHORT_LEASE, ..store.role(kill) }).await;
        store.noted("start", 4 * kill).await;
    }
    let last = Worker::start(store.role("last")).await;
    assert_mentions(&dead_letters(&web, 1).await[0], &["crashed 5 times", "[0,"]);
    store.noted("start", 11).await;
    assert_eq!(store.rows("sidework_deliveries WHERE crashes = 0").await, 3);
    last.open_gate();
    store.drained().await;
    assert_eq!(sorted(store.numbers("done")), [1, 2, 3]);
}

async fn suspects_get_their_turns_beside_a_backlog(store: &Backend) {
    let (web, seen) = (store.web().await, Seen::new());
    web.bus().publish_all((0..20).map(|number| Task(number, Act::Pass))).await.unwrap();
    make_suspects(store, 2).await;
    web.bus().publish_all((20..50_000).map(|number| Task(number, Act::Pass))).await.unwrap();
    let suspects = seen.clone();
    let handler = move |task: Arc<Task>, _| {
        if task.0 < 20 || task.0 == 40_000 {
            suspects.push(task.0);
        }
        tokio::time::sleep(ms(5))
    };
    let _host = store.builder().subscribe("work", handler).start().await.unwrap();
    assert_eq!(seen.wait_for(20).await[..20], Vec::from_iter(0..20));
}

async fn after_a_freeze_delays_and_polls_are_on_time_again(store: &Backend) {
    let (proxy, seen) = (PostgresProxy::start(store).await, Seen::new());
    let host = proxy.builder(|_| ()).subscribe("a", seen.numbers()).start().await.unwrap();
    proxy.freeze();
    tokio::time::sleep(secs(3)).await;
    proxy.mend();
    // Both wait for a poll. Ten times the freeze would be far past this patience.
    let both = async {
        host.bus().publish(Publication::new(Number(1)).delay(ms(100))).await.unwrap();
        seen.wait_for(1).await;
        let insert = "INSERT INTO sidework_events (event, payload) VALUES ('number', '2')";
        store.sql().await.run(insert).await;
        seen.wait_for(2).await;
    };
    tokio::time::timeout(secs(10), both).await.unwrap();
}

async fn a_statement_that_is_given_up_on_is_cancelled_on_the_server(store: &Backend) {
    store.web().await.shutdown().await;
    let host = store.configured(|config| config.store.timeout = ms(600));
    let host = host.start().await.unwrap();
    let (bus, task) = (host.bus(), || Task(0, Act::Pass));
    let (mut locker, mut sql) = (store.sql().await, store.sql().await);
    locker.run("BEGIN; LOCK TABLE sidework_deliveries").await;
    let waiting = format!("SELECT count(*) FROM {OTHER_CLIENTS} AND wait_event_type = 'Lock'");
    for _ in 0..30 {
        tokio::time::timeout(ms(10), bus.publish_all([task(), task()])).await.unwrap_err();
    }
    assert!(sql.number(&waiting).await <= 10);
    bus.publish(task()).await.unwrap_err();
    host.backlogs().await.unwrap_err();
    eventually!(sql.number(&waiting).await == 0);
    locker.run("COMMIT").await;
    assert_eq!(store.rows("sidework_deliveries").await, 0);
}

async fn idle_processes_commit_a_few_times_for_each_event(store: &Backend) {
    const HOSTS: i64 = 4;
    const EVENTS: i64 = 40;
    let commits = "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()";
    for is_keyed in [false, true] {
        let (before, seen) = (store.statistic(commits).await, Seen::new());
        let mut hosts = Vec::new();
        for _ in 0..HOSTS {
            let builder =
                (0..20).fold(store.builder(), |it, n| it.subscribe(n.to_string(), seen.numbers()));
            hosts.push(builder.start().await.unwrap());
        }
        for count in 1..=EVENTS as usize {
            let event = Publication::new(Number(0));
            hosts[0].bus().publish(if is_keyed { event.key("k") } else { event }).await.unwrap();
            seen.wait_for(20 * count).await;
            tokio::time::sleep(ms(10)).await;
        }
        futures_util::future::join_all(hosts.into_iter().map(sidework::Host::shutdown)).await;
        let each = (store.statistic(commits).await - before) / (HOSTS * EVENTS);
        assert!(each < 10, "{each} commits for each event and process, with keys: {is_keyed}");
    }
}

/// It counts the index entries that PostgreSQL reads, which no load on the machine changes.
async fn a_deep_key_reads_no_more_under_an_open_transaction(store: &Backend) {
    const DEPTH: u32 = 600;
    let seen = Seen::new();
    let host = store.builder().subscribe("a", seen.handler(|number: Arc<Number>, _| number.0));
    let host = host.start().await.unwrap();
    let mut old = store.sql().await;
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()").await;
    host.bus().publish_all((0..DEPTH).map(|n| Publication::new(Number(n)).key("k"))).await.unwrap();
    assert_eq!(seen.wait_for(DEPTH as usize).await, Vec::from_iter(0..DEPTH));
    host.shutdown().await;
    drop(old);
    let read = "SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname LIKE '%_turn'";
    let read = store.statistic(read).await;
    assert!((DEPTH..20 * DEPTH).contains(&(read as u32)), "{read} entries were read");
}
