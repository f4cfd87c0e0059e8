//! Unique events beside the application's open transactions, on PostgreSQL.

use sidework::{Host, Publication};
use sqlx::{ConnectOptions, Connection};

use crate::support::sql::OTHER_CLIENTS;
use crate::support::{Backend, Number, Seen, assert_mentions, backlog, ms, secs};

suite! {
    server: [
        a_duplicate_in_a_transaction_runs_if_the_first_starts_before_the_commit,
        a_duplicate_in_a_transaction_adds_no_run_while_the_first_still_waits,
        a_duplicate_leaves_a_repeatable_read_transaction_usable,
        publishers_that_wait_for_a_key_hold_up_nothing_and_leak_nothing,
        a_serializable_database_fails_no_publisher,
    ],
}

fn unique(number: u32) -> Publication<Number> {
    Publication::new(Number(number)).unique("totals")
}

/// A paused subscriber, for which `unique(1)` waits.
async fn with_one_waiting(store: &Backend) -> (Host, Seen<u32>) {
    let seen = Seen::new();
    let host = store.builder().subscribe("a", seen.numbers()).start().await.unwrap();
    host.pause("a").await.unwrap();
    host.bus().publish(unique(1)).await.unwrap();
    (host, seen)
}

async fn a_duplicate_in_a_transaction_runs_if_the_first_starts_before_the_commit(store: &Backend) {
    let (host, seen) = with_one_waiting(store).await;
    let mut db = store.postgres().connect().await.unwrap();
    let mut transaction = db.begin().await.unwrap();
    let error = host.bus().publish_in(&mut transaction, unique(2)).await.unwrap_err();
    assert!(error.is_duplicate() && error.may_have_been_stored());
    host.resume("a").await.unwrap();
    seen.wait_for(1).await;
    transaction.commit().await.unwrap();
    assert_eq!(seen.wait_for(2).await, [1, 2]);
    assert_eq!(store.rows("sidework_duplicates").await, 0);
}

async fn a_duplicate_in_a_transaction_adds_no_run_while_the_first_still_waits(store: &Backend) {
    let (host, seen) = with_one_waiting(store).await;
    let mut db = store.postgres().connect().await.unwrap();
    let mut transaction = db.begin().await.unwrap();
    assert!(host.bus().publish_in(&mut transaction, unique(2)).await.unwrap_err().is_duplicate());
    transaction.commit().await.unwrap();
    host.resume("a").await.unwrap();
    store.drained().await;
    assert_eq!(seen.all(), [1]);
}

async fn a_duplicate_leaves_a_repeatable_read_transaction_usable(store: &Backend) {
    store.client().await.shutdown().await;
    for level in ["REPEATABLE READ", "SERIALIZABLE"] {
        let mut db = store.postgres().connect().await.unwrap();
        let mut transaction = db.begin().await.unwrap();
        let snapshot = format!("SET TRANSACTION ISOLATION LEVEL {level}; SELECT 1");
        let seen = Seen::new();
        let host = store.builder().subscribe("a", seen.numbers()).start().await.unwrap();
        host.pause("a").await.unwrap();
        sqlx::raw_sql(sqlx::AssertSqlSafe(snapshot)).execute(&mut *transaction).await.unwrap();
        host.bus().publish(unique(1)).await.unwrap();

        let error = host.bus().publish_in(&mut transaction, unique(2)).await.unwrap_err();
        assert!(error.is_duplicate(), "{error}");
        host.bus().publish_in(&mut transaction, Number(3)).await.unwrap();
        transaction.commit().await.unwrap();
        host.resume("a").await.unwrap();
        store.drained().await;
        assert!(seen.all().contains(&1) && seen.all().contains(&3));
        host.shutdown().await;
    }
}

async fn publishers_that_wait_for_a_key_hold_up_nothing_and_leak_nothing(store: &Backend) {
    let host = store.configured(|config| {
        config.store.timeout = secs(3);
        config.store.consume = false;
    });
    let host = host.subscribe("a", Seen::new().numbers()).start().await.unwrap();
    let mut db = store.postgres().connect().await.unwrap();
    let mut transaction = db.begin().await.unwrap();
    host.bus().publish_in(&mut transaction, unique(0)).await.unwrap();
    let waiting: Vec<_> = (0..20)
        .map(|number| {
            let bus = host.bus();
            tokio::spawn(async move { bus.publish(unique(number)).await })
        })
        .collect();

    tokio::time::sleep(ms(100)).await;
    host.bus().publish(Publication::new(Number(0)).unique("other")).await.unwrap();
    host.bus().publish_all([1, 2].map(Number)).await.unwrap();
    assert_eq!(backlog(&host, "a").await.waiting, 3);
    assert!(!waiting.iter().any(|call| call.is_finished()));

    for call in waiting {
        assert_mentions(call.await.unwrap().unwrap_err(), &["store.timeout"]);
    }
    eventually!(store.rows(&format!("{OTHER_CLIENTS} AND wait_event_type = 'Lock'")).await == 0);
    assert!(host.health().is_ready());
    transaction.rollback().await.unwrap();
    assert_eq!(backlog(&host, "a").await.waiting, 3);
}

async fn a_serializable_database_fails_no_publisher(store: &Backend) {
    let name = store.postgres().get_database().unwrap().to_owned();
    let strict = format!("ALTER DATABASE {name} SET default_transaction_isolation = serializable");
    store.sql().await.run(&strict).await;
    let host = store.builder().subscribe("a", Seen::new().numbers()).start().await.unwrap();
    let publisher = async |task: u32| {
        for number in 0..60 {
            let event = Publication::new(Number(number));
            let event = if task < 6 { event.unique((number % 3).to_string()) } else { event };
            let error = host.bus().publish(event).await.err();
            assert!(error.as_ref().is_none_or(|error| error.is_duplicate()), "{error:?}");
        }
    };
    futures_util::future::join_all((0..8).map(publisher)).await;
    store.drained().await;
}
