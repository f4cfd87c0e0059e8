//! The application's own transactions, and calls that are dropped.

use std::time::Duration;

use sidework::{ErrorKind, Filter, Publication, Settings};
use sqlx::Connection;

use crate::support::sql::Sql;
use crate::support::{
    Backend, Kind, Number, Seen, assert_mentions, builder, dead_letters, ms, sorted,
};

suite! {
    sql: [
        an_event_shares_the_fate_of_its_transaction,
        a_transaction_needs_a_store_and_no_local_subscriber,
        a_dropped_call_leaves_no_transaction_open,
        unheard_events_are_kept_all_or_none,
    ],
    file: [a_writer_that_holds_the_file_fails_publish_in_bounded_time],
    server: [an_open_transaction_holds_up_nothing_and_is_not_overlooked],
}

async fn an_event_shares_the_fate_of_its_transaction(store: &Backend) {
    let seen = Seen::new();
    let host = store.builder().subscribe("a", seen.numbers()).start().await.unwrap();
    let mut sql = store.sql().await;
    sql.run("CREATE TABLE orders (id integer)").await;
    for number in 0..4 {
        either!(&mut sql, |db| {
            let mut transaction = db.begin().await.unwrap();
            sqlx::raw_sql("INSERT INTO orders VALUES (1)")
                .execute(&mut *transaction)
                .await
                .unwrap();
            let event = || Publication::new(Number(number)).unique(number.to_string());
            host.bus().publish_in(&mut transaction, event()).await.unwrap();
            // A duplicate must not spoil the transaction.
            assert!(
                host.bus().publish_in(&mut transaction, event()).await.unwrap_err().is_duplicate()
            );
            match number % 2 {
                0 => transaction.rollback().await.unwrap(),
                _ => transaction.commit().await.unwrap(),
            }
        });
    }
    store.drained().await;
    assert_eq!((sorted(seen.all()), store.rows("orders").await), (vec![1, 3], 2));
}

async fn a_transaction_needs_a_store_and_no_local_subscriber(store: &Backend) {
    let local =
        store.builder().subscribe_with("a", Settings::new().local(true), Seen::new().numbers());
    for (builder, cause) in [(local, "is local"), (builder(), "store")] {
        let bus = builder.start().await.unwrap();
        let published =
            either!(&mut store.sql().await, |db| bus.bus().publish_in(db, Number(1)).await);
        let error = published.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setup);
        assert_mentions(error, &[cause]);
    }
}

async fn a_dropped_call_leaves_no_transaction_open(store: &Backend) {
    let builder = store.configured(|config| config.store.consume = false);
    let host = builder.subscribe("a", Seen::new().numbers()).start().await.unwrap();
    let (bus, mut rng, mut dropped) = (host.bus(), fastrand::Rng::with_seed(1), 0);
    for round in 0..120 {
        let call = async {
            let event = |n| Publication::new(Number(round)).unique(format!("{round}.{n}"));
            match round % 4 {
                0 => bus.publish_json(r#"{"event":"number","payload":9999}"#).await.map(drop),
                1 => bus.replay(&Filter::all()).await.map(drop),
                _ => bus.publish_all((0..3).map(event)).await.map(drop),
            }
        };
        // Each poll but the last ends in a wait for the database.
        let (mut call, mut polls) = (Box::pin(call), rng.u32(1..12));
        let cut_short = std::future::poll_fn(|cx| {
            polls -= 1;
            match call.as_mut().poll(cx) {
                std::task::Poll::Pending if polls == 0 => None.into(),
                poll => poll.map(Some),
            }
        });
        dropped += cut_short.await.transpose().unwrap().map_or(1, |()| 0);
    }
    assert!(dropped > 10, "{dropped}");
    let mut sql = store.sql().await;
    if store.kind == Kind::Postgres {
        let open = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() \
            AND backend_type = 'client backend' AND xact_start IS NOT NULL AND pid <> pg_backend_pid()";
        eventually!(sql.number(open).await == 0);
    } else {
        sql.run("BEGIN IMMEDIATE; COMMIT").await;
    }
    let partial = "SELECT payload FROM sidework_deliveries WHERE payload <> '9999' \
        GROUP BY payload HAVING count(*) <> 3";
    assert_eq!(sql.texts(partial).await, [""; 0]);
    let before = store.rows("sidework_deliveries").await;
    bus.publish(Number(0)).await.unwrap();
    assert_eq!(store.rows("sidework_deliveries").await, before + 1);
}

async fn unheard_events_are_kept_all_or_none(store: &Backend) {
    let host = store.client().await;
    let refuse_repeats = "CREATE UNIQUE INDEX once ON sidework_dead_letters (payload)";
    store.sql().await.run(refuse_repeats).await;
    let error = host.bus().publish_all([1, 2, 2].map(Number)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    dead_letters(&host, 0).await;
}

async fn a_writer_that_holds_the_file_fails_publish_in_bounded_time(store: &Backend) {
    let host = store.configured(|config| config.store.timeout = Duration::from_secs(1));
    let host = host.start().await.unwrap();
    let mut sql = store.sql().await;
    sql.run("BEGIN IMMEDIATE").await;
    let error = host.bus().publish_all([1, 2].map(Number)).await.unwrap_err();
    assert_mentions(error, &["SQLite", "store.timeout"]);
    sql.run("COMMIT").await;
    host.bus().publish(Number(3)).await.unwrap();
}

async fn an_open_transaction_holds_up_nothing_and_is_not_overlooked(store: &Backend) {
    let seen = Seen::new();
    let host = store.configured(|config| config.store.lease = ms(2000));
    let host = host.subscribe("a", seen.numbers()).start().await.unwrap();
    let Sql::Postgres(mut db) = store.sql().await else { unreachable!() };
    let mut transaction = db.begin().await.unwrap();
    host.bus().publish_in(&mut transaction, Number(0)).await.unwrap();
    // Later ids go first, for long enough that the consumer no longer looks back at its id.
    let began = std::time::Instant::now();
    while began.elapsed() < ms(1600) {
        let count = seen.count();
        host.bus().publish(Number(1)).await.unwrap();
        seen.wait_for(count + 1).await;
    }
    assert!(!seen.all().contains(&0));
    transaction.commit().await.unwrap();
    eventually!(seen.all().contains(&0));
}
