//! The stored format: its version, its fixture, and the view for other languages.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use sidework::{ErrorKind, Filter, Schedule, Settings};

use crate::support::{
    Backend, Kind, Number, Seen, assert_mentions, backlog, configured, dead_letters, ms, retrying,
    secs, sorted,
};

suite! {
    sql: [
        the_fixture_of_format_1_opens_and_drains,
        a_new_store_has_the_schema_of_a_migrated_one,
        a_newer_format_is_refused_and_untouched,
        a_newer_format_that_only_adds_is_used,
        a_process_of_format_1_claims_nothing_more,
        migration_can_be_done_ahead_of_time_beside_the_application,
        one_statement_publishes,
        the_view_refuses_what_could_not_be_delivered,
    ],
    file: [a_url_names_a_file],
}

async fn load_fixture(store: &Backend) {
    let dump = match store.kind {
        Kind::Postgres => include_str!("fixtures/postgres-1.sql"),
        _ => include_str!("fixtures/sqlite-1.sql"),
    };
    store.sql().await.run(dump).await;
}

async fn schema(store: &Backend) -> Vec<String> {
    let query = match store.kind {
        Kind::Postgres => {
            "SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable,
                              column_default, collation_name, is_identity)
             FROM information_schema.columns WHERE table_schema = 'public'
             UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
             UNION ALL SELECT prosrc FROM pg_proc WHERE proname LIKE 'sidework%'"
        }
        _ => "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL",
    };
    sorted(store.sql().await.texts(query).await)
}

async fn the_fixture_of_format_1_opens_and_drains(store: &Backend) {
    load_fixture(store).await;
    let (mail, audit, ticks) = (Seen::new(), Seen::new(), Seen::new());
    let report = mail.handler(|number: Arc<Number>, cx| (number.0, cx.attempt()));
    let ticked = ticks.clone();
    let host = store
        .builder()
        .subscribe_with("mail", retrying(3, ms(1)), report)
        .subscribe("audit", audit.numbers())
        .schedule("cleanup", Schedule::every(secs(3600)), move |cx| {
            ticked.push(cx.published_at());
            async {}
        });
    let host = host.start().await.unwrap();

    let ran = mail.wait_for(10).await;
    let expected = (1..=10).map(|number| (number, if number == 5 { 2 } else { 1 }));
    assert_eq!(sorted(ran.clone()), Vec::from_iter(expected));
    let keyed = ran.iter().map(|run| run.0).filter(|number| (5..=7).contains(number));
    assert_eq!(Vec::from_iter(keyed), [5, 6, 7]);
    assert_eq!(ticks.wait_for(1).await, [UNIX_EPOCH + secs(1_700_003_600)]);
    assert_eq!(backlog(&host, "mail").await.deferred, 1);
    let paused = backlog(&host, "audit").await;
    assert_eq!((paused.paused, paused.waiting), (true, 1));
    host.resume("audit").await.unwrap();
    assert_eq!(audit.wait_for(1).await, [1]);

    assert_eq!(
        dead_letters(&host, 2).await[1].to_string(),
        r#"{"v":1,"id":"018bcfe5-6800-7000-8000-000000000012","event":"number","subscriber":"mail","published_at":"2023-11-14T22:13:20Z","attempts":3,"error":"smtp 4 timed out","key":"k","payload":12}"#
    );
    let replayed = host.bus().replay(&Filter::all()).await.unwrap();
    assert_eq!((replayed.replayed, replayed.skipped), (1, 1));
    assert_eq!(mail.wait_for(11).await[10], (12, 1));
    host.shutdown().await;
    assert_eq!(store.rows("sidework_deliveries").await, 1);
}

/// If this fails, the change belongs in a migration, and not in the script of a released format.
async fn a_new_store_has_the_schema_of_a_migrated_one(store: &Backend) {
    store.client().await.shutdown().await;
    let new = schema(store).await;
    if store.kind == Kind::Postgres {
        store.sql().await.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
    } else {
        let mut sql = store.sql().await;
        let drops = "SELECT 'DROP ' || type || ' ' || name FROM sqlite_master \
            WHERE type IN ('table', 'view') AND name LIKE 'sidework%'";
        let drops = sql.texts(drops).await.join(";");
        sql.run(&drops).await;
    }
    load_fixture(store).await;
    store.client().await.shutdown().await;
    assert_eq!(schema(store).await, new);
}

async fn a_newer_format_is_refused_and_untouched(store: &Backend) {
    let mut sql = store.sql().await;
    sql.run(
        "CREATE TABLE sidework_schema (version integer); INSERT INTO sidework_schema VALUES (7)",
    )
    .await;
    let file = store.folder.path().join("store.db");
    let before = (schema(store).await, std::fs::read(&file).ok());
    let error = store.builder().subscribe("a", Seen::new().numbers()).start().await.unwrap_err();
    assert_mentions(error, &["format 7", "newer release", "format 2"]);
    assert!((schema(store).await, std::fs::read(&file).ok()) == before);
}

async fn a_newer_format_that_only_adds_is_used(store: &Backend) {
    store.client().await.shutdown().await;
    let add = "ALTER TABLE sidework_deliveries ADD colour text; INSERT INTO sidework_schema VALUES (3, 2)";
    store.sql().await.run(add).await;
    let seen = Seen::new();
    let host = store.builder().subscribe("a", seen.numbers()).start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    seen.wait_for(1).await;
}

/// Such a process claims only for a subscriber whose `paused` is 0, and resumes by setting that.
async fn a_process_of_format_1_claims_nothing_more(store: &Backend) {
    load_fixture(store).await;
    let open_to_claims = "sidework_subscribers WHERE paused = 0";
    assert!(store.rows(open_to_claims).await > 0);
    store.web().await.shutdown().await;
    assert_eq!(store.rows(open_to_claims).await, 0);
    store.sql().await.try_run("UPDATE sidework_subscribers SET paused = 0").await.unwrap_err();
}

async fn migration_can_be_done_ahead_of_time_beside_the_application(store: &Backend) {
    let mut sql = store.sql().await;
    sql.run(
        "CREATE TABLE _sqlx_migrations (version bigint); INSERT INTO _sqlx_migrations VALUES (9)",
    )
    .await;
    let before = schema(store).await;
    let strict = || store.configured(|config| config.store.migrate = false);
    assert_mentions(strict().start().await.unwrap_err(), &["no sidework tables", "store.migrate"]);
    assert_eq!(schema(store).await, before);

    store.client().await.shutdown().await;
    let seen = Seen::new();
    let host = strict().subscribe("a", seen.numbers()).start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    seen.wait_for(1).await;
    assert_eq!(store.rows("_sqlx_migrations").await, 1);
}

async fn one_statement_publishes(store: &Backend) {
    let (one, other) = (Seen::new(), Seen::new());
    let report =
        |number: Arc<Number>, cx: sidework::Context| (number.0, cx.event_id(), cx.published_at());
    let host = store
        .builder()
        .subscribe_with("one", Settings::new().concurrency(1), one.handler(report))
        .subscribe("other", other.handler(report));
    let host = host.start().await.unwrap();
    let mut sql = store.sql().await;
    sql.run("BEGIN; INSERT INTO sidework_events (event, payload) VALUES ('number', '9'); ROLLBACK")
        .await;
    sql.run(
        "INSERT INTO sidework_events (event, payload, key)
         VALUES ('number', '1', 'k'), ('number', ' 2 ', 'k'), ('number', '3', NULL), ('rumour', '{}', NULL)",
    )
    .await;
    store.drained().await;
    let ran = sorted(one.all());
    assert_eq!(ran, sorted(other.all()));
    assert_eq!(Vec::from_iter(ran.iter().map(|run| run.0)), [1, 2, 3]);
    assert!(ran[0].1 != ran[1].1 && ran[1].1 != ran[2].1);
    assert!((SystemTime::now() - secs(60)..SystemTime::now() + secs(1)).contains(&ran[0].2));
    assert!(other.all().iter().map(|run| run.0).filter(|&number| number < 3).is_sorted());
    let letter = dead_letters(&host, 1).await.remove(0);
    assert_eq!((&*letter.event, letter.subscriber), ("rumour", None));
}

async fn the_view_refuses_what_could_not_be_delivered(store: &Backend) {
    let web = store.web().await;
    let long = format!("'task', '1', '{}'", "k".repeat(1025));
    let mut rows = vec!["NULL, '1', NULL", "'task', NULL, NULL", "'task', '{', NULL", &long];
    if store.kind == Kind::Sqlite {
        rows.extend(["'task', '1', x'ff'", "'task', '1', 'a' || char(0)"]);
    }
    for row in rows {
        let insert = format!("INSERT INTO sidework_events (event, payload, key) VALUES ({row})");
        let error = store.sql().await.try_run(&insert).await.unwrap_err().to_string();
        assert!(error.contains("sidework: ") || error.contains("type json"), "{error}");
    }
    assert_eq!(backlog(&web, "work").await.waiting, 0);
}

async fn a_url_names_a_file(store: &Backend) {
    let start = |url: String| configured(|config| config.store.url = Some(url)).start();
    for url in ["sqlite::memory:", "sqlite://:memory:", "sqlite://", "sqlite://a?mode=memory"] {
        let error = start(url.to_owned()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_mentions(error, &["store.url", "needs a file"]);
    }
    let folder = store.folder.path().display();
    for url in [format!("sqlite://{folder}/missing/a.db"), "sqlite://no:such/a.db".to_owned()] {
        assert_mentions(start(url).await.unwrap_err(), &["unable to open"]);
    }
    let text = "This file is no database. ".repeat(100);
    std::fs::write(store.folder.path().join("text"), &text).unwrap();
    assert_mentions(
        start(format!("sqlite://{folder}/text")).await.unwrap_err(),
        &["not a database"],
    );
    assert_eq!(std::fs::read_to_string(store.folder.path().join("text")).unwrap(), text);

    start(format!("sqlite://{folder}/a b: é.db")).await.unwrap().shutdown().await;
    assert!(store.folder.path().join("a b: é.db").exists());
}
