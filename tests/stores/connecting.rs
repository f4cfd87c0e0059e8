//! What a URL leads to, and a server that is late.

use sidework::{Builder, ErrorKind};
use sqlx::{ConnectOptions, PgPool};

use crate::support::sql::{PostgresProxy, Role, Worker};
use crate::support::{Backend, Number, Seen, assert_mentions, configured, ms, secs};

suite! {
    sql: [white_space_around_a_url_is_ignored],
    file: [a_file_whose_name_ends_in_a_line_break_is_not_passed_over],
    server: [
        a_search_path_that_leads_to_another_store_is_refused,
        a_schema_parameter_must_name_the_schema_in_use,
        an_ignored_parameter_is_logged_without_its_value,
        the_start_waits_for_a_late_server_and_then_names_it,
        the_view_sends_no_notification,
    ],
}

pub(crate) fn at(url: impl ToString) -> Builder {
    configured(|config| config.store.url = Some(url.to_string()))
}

async fn white_space_around_a_url_is_ignored(store: &Backend) {
    let seen = Seen::new();
    let _host = store.builder().subscribe("a", seen.numbers()).start().await.unwrap();
    let spaced = at(format!(" {}\r\n", store.url())).start().await.unwrap();
    spaced.bus().publish(Number(1)).await.unwrap();
    seen.wait_for(1).await;
}

async fn a_file_whose_name_ends_in_a_line_break_is_not_passed_over(store: &Backend) {
    std::fs::write(store.folder.path().join("store.db\n"), "").unwrap();
    let error = at(format!("{}\n", store.url())).start().await.unwrap_err();
    assert_mentions(error, &["white space", "rename"]);
}

async fn a_search_path_that_leads_to_another_store_is_refused(store: &Backend) {
    let (public, staging) = (Seen::new(), Seen::new());
    let _first = store.builder().subscribe("a", public.numbers()).start().await.unwrap();
    store.sql().await.run("CREATE SCHEMA staging").await;
    let with_path = |path| at(format!("{}&options=-csearch_path%3D{path}", store.url()));
    let error = with_path("staging,public").start().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_mentions(error, &["\"staging\"", "\"public\"", "search_path%3DNAME"]);
    assert_mentions(with_path("absent").start().await.unwrap_err(), &["no schema"]);

    with_path("staging").start().await.unwrap().shutdown().await;
    let second =
        with_path("staging,public").subscribe("a", staging.numbers()).start().await.unwrap();
    // This connection's own search_path leads to the other store.
    let mut db = store.postgres().connect().await.unwrap();
    second.bus().publish_in(&mut db, Number(1)).await.unwrap();
    second
        .bus()
        .publish_in(&mut db, sidework::Publication::new(Number(2)).unique("u"))
        .await
        .unwrap();
    staging.wait_for(2).await;
    assert_eq!((public.count(), store.rows("public.sidework_deliveries").await), (0, 0));
}

async fn a_schema_parameter_must_name_the_schema_in_use(store: &Backend) {
    let error = at(format!("{}&schema=jobs", store.url())).start().await.unwrap_err();
    assert_mentions(error, &["`schema`", "\"jobs\"", "\"public\""]);
    assert_eq!(store.rows("pg_tables WHERE tablename LIKE 'sidework%'").await, 0);
    at(format!("{}&schema=public", store.url())).start().await.unwrap().shutdown().await;
}

async fn an_ignored_parameter_is_logged_without_its_value(store: &Backend) {
    let url = format!("{}&sslpassword=hunter2&connect_timeout=4242", store.url());
    let log = Worker::start(Role { url, ..store.role("worker") }).await.stop();
    assert_mentions(&log, &["\"sslpassword\" is ignored", "\"connect_timeout\" is ignored"]);
    assert!(!log.contains("hunter2") && !log.contains("=4242"), "{log}");
}

async fn the_start_waits_for_a_late_server_and_then_names_it(store: &Backend) {
    let proxy = PostgresProxy::start(store).await;
    proxy.cut();
    let error = proxy.builder(|config| config.store.timeout = ms(700)).start().await.unwrap_err();
    assert_mentions(error, &[&format!("PostgreSQL at 127.0.0.1:{}", proxy.port)]);

    let tries = proxy.accepted();
    let come_up = async {
        eventually!(proxy.accepted() > tries + 2);
        proxy.mend();
    };
    let by_url = proxy.builder(|config| config.store.timeout = secs(30)).start();
    let by_pool =
        configured(|_| ()).postgres_pool(PgPool::connect_lazy(&proxy.url).unwrap()).start();
    let (by_url, by_pool, ()) = tokio::join!(by_url, by_pool, come_up);
    assert!(by_url.unwrap().health().is_ready() && by_pool.unwrap().health().is_ready());
}

async fn the_view_sends_no_notification(store: &Backend) {
    store.web().await.shutdown().await;
    let mut listener = sqlx::postgres::PgListener::connect(store.url()).await.unwrap();
    listener.listen("sidework").await.unwrap();
    let mut sql = store.sql().await;
    sql.run("INSERT INTO sidework_events (event, payload) VALUES ('task', '1')").await;
    sql.run("NOTIFY sidework, 'the only one'").await;
    assert_eq!(listener.recv().await.unwrap().payload(), "the only one");
}
