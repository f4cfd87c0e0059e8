//! PostgreSQL as it is run in earnest: behind TLS or PgBouncer, large, crashing, or out of room.

use std::sync::Arc;

use sidework::{ErrorKind, Publication, Settings};
use sqlx::postgres::PgPoolOptions;

use crate::connecting::at;
use crate::support::sql::{Act, OTHER_CLIENTS, Role, SHORT_LEASE, Server, Task, Worker};
use crate::support::{
    Backend, Gate, Number, Seen, assert_mentions, backlog, configured, dead_letters, ms, secs,
    sorted,
};

suite! {
    server: [
        tls_verifies_the_server,
        a_crash_or_a_full_disk_of_the_server_loses_nothing,
        pgbouncer_works_in_transaction_mode,
        the_hooks_of_a_pool_can_choose_the_schema,
        an_idle_host_with_100_subscribers_keeps_few_connections,
        claims_stay_small_in_large_tables_with_stale_statistics,
    ],
}

async fn tls_verifies_the_server(_: &Backend) {
    let mut server = Server::cluster();
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 \
        -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    for name in ["data/server", "other"] {
        server.run("openssl", &format!("{request} -keyout {name}.key -out {name}.crt"));
    }
    let folder = server.folder.path().to_owned();
    std::fs::write(folder.join("data/pg_hba.conf"), "hostssl all all 127.0.0.1/32 trust").unwrap();
    server.start("--ssl=on", "unlimited").await;

    let url = |root: &str| {
        format!("{}?sslmode=verify-full&sslrootcert={}", server.url, folder.join(root).display())
    };
    let seen = Seen::new();
    let host = at(url("data/server.crt")).subscribe("a", seen.numbers()).start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    assert_eq!(seen.wait_for(1).await, [1]);
    assert_mentions(at(url("other.crt")).start().await.unwrap_err(), &["certificate"]);
    let plain = at(format!("{}?sslmode=disable", server.url));
    assert_mentions(plain.start().await.unwrap_err(), &["no encryption"]);
}

async fn a_crash_or_a_full_disk_of_the_server_loses_nothing(_: &Backend) {
    let mut server = Server::cluster();
    // Left to these settings, the crash would take back the last commit.
    server.start("--synchronous_commit=off --wal_writer_delay=10s", "3000000").await;
    let seen = Seen::new();
    let host = at(&server.url).subscribe("a", seen.handler(|task: Arc<Task>, _| task.0));
    let host = host.start().await.unwrap();
    host.pause("a").await.unwrap();
    let mut stored = 0;
    let error = loop {
        match host.bus().publish(Task(stored, Act::Carry("x".repeat(50_000)))).await {
            Ok(_) => stored += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Store);
    assert_mentions(error, &["PostgreSQL", "could not extend file"]);
    host.bus().publish(Task(stored, Act::Pass)).await.unwrap();

    server.crash();
    server.start("", "unlimited").await;
    host.resume("a").await.unwrap();
    assert_eq!(sorted(seen.wait_for(stored as usize + 1).await), Vec::from_iter(0..=stored));
}

async fn pgbouncer_works_in_transaction_mode(store: &Backend) {
    let pooler = Server::pgbouncer(store).await;
    let role = |name| Role { url: pooler.url.clone(), attempts: 2, ..store.role(name) };
    let doomed = Worker::start(Role { lease: SHORT_LEASE, ..role("doomed") }).await;
    let web = at(&pooler.url).start().await.unwrap();
    web.bus().publish(Task(100, Act::Hold)).await.unwrap();
    store.noted("start", 1).await;
    drop(doomed);

    let workers = [role("a"), Role { ticks: Some(ms(100)), ..role("b") }].map(Worker::spawn);
    workers.iter().for_each(Worker::open_gate);
    let seen = Seen::new();
    let listening = configured(|config| {
        config.store.url = Some(pooler.url.clone());
        config.store.listen_url.clone_from(&store.config.store.url);
    });
    let _listening = listening.subscribe("direct", seen.numbers()).start().await.unwrap();
    web.bus().publish(Number(1)).await.unwrap();
    for number in 0..40 {
        let task = Publication::new(Task(number, Act::FailFirst)).unique(number.to_string());
        web.bus().publish(task.key((number % 8).to_string())).await.unwrap();
    }
    store.noted("done", 41).await;
    store.noted("tick", 1).await;
    seen.wait_for(1).await;
    for log in workers.map(Worker::stop) {
        assert!(!log.contains("cannot ") && !log.contains("ERROR"), "{log}");
    }
    assert_eq!(sorted(store.numbers("done")), Vec::from_iter((0..40).chain([100])));
    dead_letters(&web, 0).await;
    let listeners = "SELECT count(*) FROM pg_stat_activity \
        WHERE datname = current_database() AND query LIKE 'LISTEN%'";
    assert!(store.sql().await.number(listeners).await >= 1);
}

async fn the_hooks_of_a_pool_can_choose_the_schema(store: &Backend) {
    let mut sql = store.sql().await;
    sql.run("CREATE SCHEMA jobs").await;
    let pool = PgPoolOptions::new().after_connect(|connection, _| {
        Box::pin(async {
            sqlx::raw_sql("SET search_path = jobs").execute(connection).await.map(drop)
        })
    });
    let seen = Seen::new();
    let host = configured(|_| ()).postgres_pool(pool.connect_lazy_with(store.postgres()));
    let _host = host.subscribe("a", seen.numbers()).start().await.unwrap();
    sql.run("INSERT INTO jobs.sidework_events (event, payload) VALUES ('number', '1')").await;
    assert_eq!(seen.wait_for(1).await, [1]);
    assert_eq!(store.rows("pg_tables WHERE schemaname = 'public'").await, 0);
}

async fn an_idle_host_with_100_subscribers_keeps_few_connections(store: &Backend) {
    let seen = Seen::new();
    let builder =
        (0..100).fold(store.builder(), |it, n| it.subscribe(n.to_string(), seen.numbers()));
    let host = builder.start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    store.drained().await;
    let mut sql = store.sql().await;
    let others = &format!("SELECT count(*) FROM {OTHER_CLIENTS}");
    eventually!(sql.number(others).await <= 3);
    assert_eq!(host.shutdown().await.deliveries.succeeded, 100);
    eventually!(sql.number(others).await == 0);
}

/// It counts the rows that PostgreSQL reads, which no load on the machine changes.
async fn claims_stay_small_in_large_tables_with_stale_statistics(store: &Backend) {
    const LARGE: i64 = 200_000;
    store.web().await.shutdown().await;
    let (mut sql, mut old) = (store.sql().await, store.sql().await);
    sql.run("ALTER TABLE sidework_deliveries SET (autovacuum_enabled = off); ANALYZE").await;
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()").await;
    sql.run(&format!(
        "INSERT INTO sidework_deliveries (subscriber, lane, priority, published_at, event_id, payload, due_at)
             SELECT 1, 6, 1, 0, gen_random_uuid(), '0', 4e15 FROM generate_series(1, {LARGE});
         INSERT INTO sidework_dead_letters
             (failed_at, published_at, attempts, event_id, priority, event, error_group, error, payload)
             SELECT n, 0, 1, lpad(n::text, 32, '0')::uuid, 1, 'task', 'no', 'no', '0' FROM generate_series(1, {LARGE}) n"
    ))
    .await;

    let (seen, gate) = (Seen::new(), Gate::default());
    let (report, held) = (seen.clone(), gate.clone());
    let handler = move |task: Arc<Task>, _| {
        report.push(task.0);
        held.wait()
    };
    let host = store.builder().subscribe_with("work", Settings::new().concurrency(4), handler);
    let host = host.start().await.unwrap();
    let tasks = (0..900).map(|number| {
        let task = Publication::new(Task(number, Act::Pass));
        match number % 3 {
            0 => task.key((number % 100).to_string()),
            1 => task.delay(ms(1)),
            _ => task,
        }
    });
    host.bus().publish_all(tasks).await.unwrap();
    seen.wait_for(4).await;
    let claimed = "SELECT count(*) FROM sidework_deliveries WHERE subscriber = 1 AND lane = 7";
    sql.run("SET enable_seqscan = off").await;
    assert_eq!(sql.number(claimed).await, 4);
    gate.open();
    tokio::time::timeout(secs(30), seen.wait_for(900)).await.unwrap();
    host.shutdown().await;

    drop((old, sql));
    let read = "SELECT ((SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE relname ~ '_de') \
        + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname ~ '_de'))::bigint";
    let read = store.statistic(read).await;
    assert!((900..LARGE).contains(&read), "{read} rows were read");
    assert_eq!(backlog(&store.client().await.handle(), "work").await.deferred, LARGE as u64);
}
