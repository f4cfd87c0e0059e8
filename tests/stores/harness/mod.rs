//! A fresh store for each test, and the macro that runs a test on each kind.

use std::str::FromStr;
use std::time::Duration;

use sidework::{Backlog, Builder, Config, FailureRecord, Handle, Host, Retry, Settings};
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, PgConnection, SqliteConnection};
use tempfile::TempDir;

use crate::support::{block_on, configured, ms, secs};
pub(crate) use proxy::Proxy;
pub(crate) use server::Server;
pub(crate) use worker::{Act, Role, Task, Worker};

/// The shortest lease, for processes that a test kills.
pub(crate) const SHORT_LEASE: Duration = ms(500);

/// The other connections to a test's PostgreSQL database.
pub(crate) const OTHER_CLIENTS: &str = "pg_stat_activity WHERE datname = current_database() \
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()";

/// Makes `memory::test`, `sqlite::test` and `postgres::test`, by what each test needs of its store.
macro_rules! suite {
    (
        $(any: [$($any:ident),+ $(,)?] $(,)?)?
        $(durable: [$($durable:ident),+ $(,)?] $(,)?)?
        $(file: [$($file:ident),+ $(,)?] $(,)?)?
        $(server: [$($server:ident),+ $(,)?] $(,)?)?
    ) => {
        mod memory {
            $($(suite!(@test Memory $any);)+)?
        }
        mod sqlite {
            $($(suite!(@test Sqlite $any);)+)?
            $($(suite!(@test Sqlite $durable);)+)?
            $($(suite!(@test Sqlite $file);)+)?
        }
        mod postgres {
            $($(suite!(@test Postgres $any #[ignore = "needs PostgreSQL"]);)+)?
            $($(suite!(@test Postgres $durable #[ignore = "needs PostgreSQL"]);)+)?
            $($(suite!(@test Postgres $server #[ignore = "needs PostgreSQL and its tools"]);)+)?
        }
    };
    (@test $kind:ident $test:ident $(#[$ignore:meta])?) => {
        #[test]
        $(#[$ignore])?
        fn $test() {
            $crate::harness::run($crate::harness::Kind::$kind, super::$test);
        }
    };
}

/// Polls a state that sends no signal.
macro_rules! eventually {
    ($holds:expr) => {{
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
        while !$holds {
            assert!(std::time::Instant::now() < deadline, "never true: {}", stringify!($holds));
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }};
}

// After the macro that they use.
mod proxy;
mod server;
mod worker;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Memory,
    Sqlite,
    Postgres,
}

pub(crate) fn run(kind: Kind, test: impl AsyncFnOnce(&Store)) {
    worker::play_role_if_child();
    let store = Store::new(kind);
    block_on(async { tokio::time::timeout(secs(55), test(&store)).await.expect("the test hangs") });
}

/// An empty store, and a folder for the test's files. Dropping it deletes both.
pub(crate) struct Store {
    pub(crate) kind: Kind,
    pub(crate) url: Option<String>,
    pub(crate) folder: TempDir,
    /// PostgreSQL roles to drop after the database.
    pub(crate) roles: parking_lot::Mutex<Vec<String>>,
}

impl Store {
    fn new(kind: Kind) -> Self {
        let folder = TempDir::new().unwrap();
        let url = match kind {
            Kind::Memory => None,
            Kind::Sqlite => Some(format!("sqlite://{}/store.db", folder.path().display())),
            Kind::Postgres => {
                let name = format!("sidework_test_{}", uuid::Uuid::new_v4().simple());
                administer(format!("CREATE DATABASE {name}"));
                Some(server_options().database(&name).to_url_lossy().to_string())
            }
        };
        Self { kind, url, folder, roles: Default::default() }
    }

    pub(crate) fn is_durable(&self) -> bool {
        self.url.is_some()
    }

    pub(crate) fn url(&self) -> &str {
        self.url.as_deref().unwrap()
    }

    pub(crate) fn postgres(&self) -> PgConnectOptions {
        self.url().parse().unwrap()
    }

    pub(crate) fn sqlite(&self) -> SqliteConnectOptions {
        let options = SqliteConnectOptions::from_str(self.url()).unwrap();
        options.create_if_missing(true).busy_timeout(secs(30))
    }

    pub(crate) fn builder(&self) -> Builder {
        self.configured(|_| ())
    }

    pub(crate) fn configured(&self, change: impl FnOnce(&mut Config)) -> Builder {
        configured(|config| {
            config.store.url.clone_from(&self.url);
            change(config);
        })
    }

    /// A host with no subscribers.
    pub(crate) async fn client(&self) -> Host {
        self.builder().start().await.unwrap()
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

impl Drop for Store {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let journal = self.journal();
            eprintln!("the journal ends with {:#?}", &journal[journal.len().saturating_sub(30)..]);
        }
        if self.kind == Kind::Postgres {
            let options = self.postgres();
            administer(format!("DROP DATABASE {} WITH (FORCE)", options.get_database().unwrap()));
            self.roles.lock().iter().for_each(|role| administer(format!("DROP ROLE {role}")));
        }
    }
}

fn server_options() -> PgConnectOptions {
    let url = std::env::var("SIDEWORK_TEST_POSTGRES_URL");
    url.expect("set SIDEWORK_TEST_POSTGRES_URL to what .ci/postgres prints").parse().unwrap()
}

fn administer(statement: String) {
    block_on(async {
        Sql::Postgres(server_options().connect().await.unwrap()).run(&statement).await;
    });
}

pub(crate) enum Sql {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

/// Runs the same code on either connection.
macro_rules! either {
    ($sql:expr, |$connection:ident| $body:expr) => {
        match $sql {
            $crate::harness::Sql::Sqlite($connection) => $body,
            $crate::harness::Sql::Postgres($connection) => $body,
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

/// The dead letters, once there are exactly this many.
pub(crate) async fn letters(host: &Handle, count: usize) -> Vec<FailureRecord> {
    let mut letters;
    eventually!({
        letters = host.bus().dead_letters(count + 1).await.unwrap();
        letters.len() >= count
    });
    assert_eq!(letters.len(), count, "{letters:?}");
    letters
}

pub(crate) async fn backlog(host: &Handle, subscriber: &str) -> Backlog {
    host.backlogs().await.unwrap().into_iter().find(|each| each.subscriber == subscriber).unwrap()
}

pub(crate) fn retrying(attempts: u32, wait: Duration) -> Settings {
    Settings::new().retry(Retry::attempts(attempts).backoff(wait, wait))
}

pub(crate) fn sorted<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.sort();
    values
}
