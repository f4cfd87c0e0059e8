//! Publishing to the broker inside a transaction.

use std::sync::Arc;

use sidework::{Config, Publication, Settings};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;

use crate::faults::is_ready;
use crate::support::rabbitmq::Site;
use crate::support::{Number, Proxy, Seen, assert_mentions, dead_letters, ms, secs, sorted};

struct Database(TempDir);

impl Database {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn set(&self, config: &mut Config) {
        config.store.url = Some(format!("sqlite://{}/app.db", self.0.path().display()));
    }

    async fn connect(&self) -> SqliteConnection {
        let options = SqliteConnectOptions::new().filename(self.0.path().join("app.db"));
        SqliteConnection::connect_with(&options).await.unwrap()
    }
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn only_an_event_committed_in_sqlite_reaches_the_broker() {
    let database = Database::new();
    commit_and_roll_back(|config| database.set(config), database.connect()).await;
}

#[cfg(all(unix, feature = "postgres"))]
#[apply(async_test)]
#[ignore = "needs RabbitMQ and PostgreSQL"]
async fn only_an_event_committed_in_postgres_reaches_the_broker() {
    let database = crate::support::Backend::new(crate::support::Kind::Postgres);
    let store = &database.config.store;
    let connect = async { sqlx::PgConnection::connect(store.url.as_ref().unwrap()).await.unwrap() };
    commit_and_roll_back(|config| config.store = store.clone(), connect).await;
}

async fn commit_and_roll_back<C: Connection>(
    set: impl Fn(&mut Config),
    connect: impl Future<Output = C>,
) where
    for<'a> sqlx::Transaction<'a, C::Database>: sidework::Connection,
{
    let (site, seen) = (Site::new(), Seen::new());
    let report = seen.handler(|number: Arc<Number>, cx| (number.0, cx.event_id()));
    let crm = site.host("crm").subscribe_with("mail", Settings::new().topics(["eu"]), report);
    let crm = crm.start().await.unwrap();
    let shop = site.host_with("shop", set).start().await.unwrap();
    let (mut connection, bus) = (connect.await, shop.bus());
    let event = |number| Publication::new(Number(number)).topic("eu");

    let mut transaction = connection.begin().await.unwrap();
    bus.publish_in(&mut transaction, event(1)).await.unwrap();
    transaction.rollback().await.unwrap();
    let mut transaction = connection.begin().await.unwrap();
    let id = bus.publish_in(&mut transaction, event(2)).await.unwrap();
    let refused = bus.publish_in(&mut transaction, event(3).delay(secs(1))).await;
    assert_mentions(refused.unwrap_err(), &["`delay`"]);
    let unheard = bus.publish_in(&mut transaction, Number(4)).await.unwrap();
    transaction.commit().await.unwrap();

    seen.wait_for(1).await;
    assert_eq!(dead_letters(&shop, 1).await[0].id, unheard);
    shop.shutdown().await;
    crm.shutdown().await;
    assert_eq!(seen.all(), [(2, id)]);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn committed_events_outlast_an_outage_and_a_restart() {
    for restarts in [false, true] {
        let (site, database, seen) = (Site::new(), Database::new(), Seen::new());
        let crm = site.host("crm").subscribe("mail", seen.numbers()).start().await.unwrap();
        let proxy = Proxy::start(site.address()).await;
        let start = || {
            let builder = site.behind(&proxy, |config| {
                database.set(config);
                config.rabbitmq.timeout = ms(1500);
                config.shutdown.drain_timeout = ms(0);
            });
            builder.start()
        };
        let mut shop = start().await.unwrap();
        proxy.cut();
        is_ready(&shop, false).await;
        let mut connection = database.connect().await;
        let mut transaction = connection.begin().await.unwrap();
        for number in 0..300 {
            shop.bus().publish_in(&mut transaction, Number(number)).await.unwrap();
        }
        transaction.commit().await.unwrap();
        let relay = format!("sidework.outbox.{}", site.service("shop"));
        eventually!(shop.stats().get(&relay).unwrap().retries > 0);

        if restarts {
            shop.shutdown().await;
            proxy.mend();
            shop = start().await.unwrap();
        }
        proxy.mend();
        eventually!({
            let mut numbers = sorted(seen.all());
            numbers.dedup();
            numbers == Vec::from_iter(0..300)
        });
        assert_eq!(shop.bus().dead_letters(1).await.unwrap(), []);
        shop.shutdown().await;
        crm.shutdown().await;
    }
}

/// Rows outlive a release, so this may only ever gain members.
#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn the_stored_envelope_keeps_its_form() {
    let (site, database) = (Site::new(), Database::new());
    let shop = site.host_with("shop", |config| database.set(config)).start().await.unwrap();
    let mut connection = database.connect().await;
    let mut transaction = connection.begin().await.unwrap();
    let event = Publication::new(Number(7)).topic("eu");
    shop.bus().publish_in(&mut transaction, event).await.unwrap();
    let stored = sqlx::query_scalar("SELECT payload FROM sidework_deliveries");
    let stored: String = stored.fetch_one(&mut *transaction).await.unwrap();
    assert_eq!(stored, r#"{"event":"number","topic":"eu","keep_unheard":true,"payload":7}"#);
    transaction.rollback().await.unwrap();
    shop.shutdown().await;
}
