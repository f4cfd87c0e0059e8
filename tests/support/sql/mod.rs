//! What tests do to a SQL backend: their own connections, servers and worker processes.

mod proxy;
mod server;
mod worker;

use std::str::FromStr;
use std::time::Duration;

use sidework::Host;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, PgConnection, SqliteConnection};

use super::{Backend, Kind, block_on, ms, secs};
pub(crate) use proxy::PostgresProxy;
pub(crate) use server::Server;
pub(super) use worker::play_role_if_child;
pub(crate) use worker::{Act, Role, Task, Worker};

/// The shortest lease, for processes that a test kills.
pub(crate) const SHORT_LEASE: Duration = ms(500);

/// The other connections to a test's PostgreSQL database.
pub(crate) const OTHER_CLIENTS: &str = "pg_stat_activity WHERE datname = current_database() \
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()";

/// A PostgreSQL database. Dropping this drops it, and then its roles.
pub(crate) struct Database {
    name: String,
    pub(crate) roles: parking_lot::Mutex<Vec<String>>,
}

impl Database {
    pub(super) fn create() -> Self {
        let name = format!("sidework_test_{}", uuid::Uuid::new_v4().simple());
        administer(format!("CREATE DATABASE {name}"));
        Self { name, roles: Default::default() }
    }

    pub(super) fn url(&self) -> String {
        server_options().database(&self.name).to_url_lossy().to_string()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        administer(format!("DROP DATABASE {} WITH (FORCE)", self.name));
        self.roles.lock().iter().for_each(|role| administer(format!("DROP ROLE {role}")));
    }
}

impl Backend {
    pub(crate) fn url(&self) -> &str {
        self.config.store.url.as_deref().unwrap()
    }

    pub(crate) fn postgres(&self) -> PgConnectOptions {
        self.url().parse().unwrap()
    }

    pub(crate) fn sqlite(&self) -> SqliteConnectOptions {
        let options = SqliteConnectOptions::from_str(self.url()).unwrap();
        options.create_if_missing(true).busy_timeout(secs(30))
    }

    /// A host that makes the workers' subscriber known, and runs nothing.
    pub(crate) async fn web(&self) -> Host {
        let builder = self.configured(|config| config.store.consume = false);
        builder.subscribe("work", |_: std::sync::Arc<Task>, _| async {}).start().await.unwrap()
    }

    /// A connection of the application's own.
    pub(crate) async fn sql(&self) -> Sql {
        match self.kind {
            Kind::Postgres => Sql::Postgres(self.postgres().connect().await.unwrap()),
            _ => Sql::Sqlite(self.sqlite().connect().await.unwrap()),
        }
    }

    pub(crate) async fn rows(&self, table: &str) -> i64 {
        self.sql().await.number(&format!("SELECT count(*) FROM {table}")).await
    }

    /// Makes the database refuse each `action` on a table for which `condition` holds.
    pub(crate) async fn refuse(&self, action: &str, table: &str, condition: &str) {
        let trigger = format!(
            "CREATE TRIGGER refuse BEFORE {action} ON {table} FOR EACH ROW WHEN ({condition})"
        );
        let script = match self.kind {
            Kind::Postgres => format!(
                "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not this one'; END $$;
                 {trigger} EXECUTE FUNCTION refuse()"
            ),
            _ => format!("{trigger} BEGIN SELECT RAISE(ABORT, 'not this one'); END"),
        };
        self.sql().await.run(&script).await;
    }

    pub(crate) async fn stop_refusing(&self) {
        let is_postgres = self.kind == Kind::Postgres;
        self.sql()
            .await
            .run(if is_postgres { "DROP FUNCTION refuse CASCADE" } else { "DROP TRIGGER refuse" })
            .await;
    }

    /// A figure of PostgreSQL's statistics, once every other connection has ended and reported.
    pub(crate) async fn statistic(&self, query: &str) -> i64 {
        let mut sql = self.sql().await;
        eventually!(sql.number(&format!("SELECT count(*) FROM {OTHER_CLIENTS}")).await == 0);
        sql.number(query).await
    }

    /// Waits until no delivery is left in the database.
    pub(crate) async fn drained(&self) {
        let mut sql = self.sql().await;
        eventually!(sql.number("SELECT count(*) FROM sidework_deliveries").await == 0);
    }
}

fn server_options() -> PgConnectOptions {
    let url = std::env::var("SIDEWORK_TEST_POSTGRES_URL");
    url.expect("set SIDEWORK_TEST_POSTGRES_URL to what .ci/postgres prints").parse().unwrap()
}

fn administer(statement: String) {
    let run =
        async { Sql::Postgres(server_options().connect().await.unwrap()).run(&statement).await };
    // On a thread of its own, since the caller may be in a runtime.
    let ran = std::thread::scope(|scope| scope.spawn(|| block_on(run)).join());
    assert!(ran.is_ok() || std::thread::panicking(), "cannot {statement}");
}

pub(crate) enum Sql {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

/// Runs the same code on either connection.
macro_rules! either {
    ($sql:expr, |$connection:ident| $body:expr) => {
        match $sql {
            $crate::support::sql::Sql::Sqlite($connection) => $body,
            $crate::support::sql::Sql::Postgres($connection) => $body,
        }
    };
}

impl Sql {
    pub(crate) async fn try_run(&mut self, script: &str) -> sqlx::Result<()> {
        either!(self, |db| sqlx::raw_sql(AssertSqlSafe(script)).execute(db).await.map(drop))
    }

    pub(crate) async fn run(&mut self, script: &str) {
        self.try_run(script).await.unwrap();
    }

    pub(crate) async fn number(&mut self, query: &str) -> i64 {
        either!(self, |db| sqlx::query_scalar(AssertSqlSafe(query)).fetch_one(db).await.unwrap())
    }

    pub(crate) async fn texts(&mut self, query: &str) -> Vec<String> {
        either!(self, |db| sqlx::query_scalar(AssertSqlSafe(query)).fetch_all(db).await.unwrap())
    }
}
