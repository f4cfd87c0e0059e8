//! SQLite.

use std::str::FromStr;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, SqliteConnection, SqlitePool};

use super::driver::{
    self, Arg, Database, Dialect, Driver, INSERT_PLAIN, Row, SUBSCRIBED, SqlResult, bind,
};
use super::lane::Lane;
use super::wake::Wake;
use crate::bus::Message;
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind};

/// How often the file is checked for the commits of other processes.
const POLL: Duration = Duration::from_millis(100);
/// Short, since SQLite's own waits grow to 100 ms and would lose every race with a busy neighbour.
/// The store tries again until its timeout.
const BUSY_TIMEOUT: Duration = Duration::from_millis(8);

static DIALECT: Dialect = Dialect {
    name: "SQLite",
    migrations: &[include_str!("sqlite.sql")],
    has_schema: "SELECT 1 FROM sqlite_master WHERE name = 'sidework_schema'",
    prepare: Some("PRAGMA journal_mode = WAL"),
    begin_write: "BEGIN IMMEDIATE",
    begin_read: "BEGIN",
    lock: None,
    now: "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
    for_update: "",
    skip_locked: "",
    row: "id",
    among: |query| format!("IN ({query})"),
    list: |parameter| format!("json_each({parameter}) AS r"),
    // The pluses keep the planner to the ids, whatever its statistics say.
    picked: "+subscriber = $1 AND +lane = $2 AND id IN (SELECT value FROM json_each($3))",
    position: "instr",
    one_writer: true,
    is_busy,
};

pub(crate) struct Sqlite(SqliteConnectOptions);

impl Sqlite {
    pub(crate) fn from_url(url: &str, config: &StoreConfig) -> Result<Self, Error> {
        let invalid =
            |_| Error::new(ErrorKind::Config, "store.url: not a valid URL; expected sqlite://PATH");
        let options = SqliteConnectOptions::from_str(url).map_err(invalid)?;
        Self::new(options.create_if_missing(config.migrate))
    }

    pub(crate) fn from_pool(pool: &SqlitePool) -> Result<Self, Error> {
        Self::new((*pool.connect_options()).clone())
    }

    fn new(options: SqliteConnectOptions) -> Result<Self, Error> {
        let file = options.get_filename().to_string_lossy();
        // sqlx tells the mode only in a URL, and panics if the file's name does not fit into one.
        let is_in_memory = options
            .clone()
            .filename("file")
            .to_url_lossy()
            .query_pairs()
            .any(|(key, value)| key == "mode" && value == "memory");
        if file.is_empty() || file == ":memory:" || is_in_memory {
            let message =
                "store.url: SQLite needs a file; leave the URL out to keep deliveries in memory";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let options = options
            .busy_timeout(BUSY_TIMEOUT)
            // With less, a power cut could take back a commit.
            .synchronous(sqlx::sqlite::SqliteSynchronous::Full)
            .pragma("fullfsync", "on")
            .pragma("temp_store", "memory")
            .pragma("cache_size", "-8000")
            // Handing rows over in small lots makes the two threads take turns.
            .row_buffer_size(4096)
            .disable_statement_logging();
        Ok(Self(options))
    }
}

#[async_trait]
impl Database for Sqlite {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    async fn connect(&self) -> SqlResult<Box<dyn Driver>> {
        Ok(Box::new(self.0.connect().await?))
    }

    async fn listen(&self, heard: &(dyn Fn(Wake) + Send + Sync)) -> SqlResult<()> {
        let mut connection = self.0.connect().await?;
        let mut seen = None;
        loop {
            let version: i64 =
                sqlx::query_scalar("PRAGMA data_version").fetch_one(&mut connection).await?;
            if seen.replace(version) != Some(version) {
                heard(Wake::Anything);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn announce(&self) -> Option<(&'static str, &str)> {
        None
    }
}

fn is_busy(error: &sqlx::Error) -> bool {
    const SQLITE_BUSY: i32 = 5;
    let code = error.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok());
    code.is_some_and(|code| code & 0xff == SQLITE_BUSY)
}

fn json(list: impl serde::Serialize) -> String {
    serde_json::to_string(&list).expect("numbers and strings serialize")
}

#[async_trait]
impl Driver for SqliteConnection {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    async fn script(&mut self, sql: &str) -> SqlResult<()> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(self).await.map(drop)
    }

    async fn execute(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<u64> {
        Ok(bind!(sql, args, |list| json(list)).execute(self).await?.rows_affected())
    }

    async fn fetch(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        Ok(bind!(sql, args, |list| json(list))
            .fetch_all(self)
            .await?
            .into_iter()
            .map(Row::Sqlite)
            .collect())
    }

    async fn insert(&mut self, messages: &[&Message]) -> SqlResult<u64> {
        let Some(last) = messages.last() else { return Ok(0) };
        // Ids and payloads travel in one blob, which spares escaping and parsing them. Each slice of
        // it is one number: its start, shifted left, and the length of its payload.
        let mut blob =
            Vec::with_capacity(messages.iter().map(|message| 16 + message.payload.len()).sum());
        let slices = messages.iter().map(|message| {
            let slice = (blob.len() as i64 + 1) << 32 | message.payload.len() as i64;
            blob.extend_from_slice(message.id.0.as_bytes());
            blob.extend_from_slice(message.payload.as_bytes());
            slice
        });
        let from = |slice: &str, controls: &str| {
            format!(
                "FROM sidework_subscribers s CROSS JOIN (SELECT substr($4, ({slice}) >> 32, 16) AS event_id, \
                 CAST(substr($4, (({slice}) >> 32) + 16, ({slice}) & 4294967295) AS TEXT) AS payload{controls} \
                 FROM json_each($5)) m WHERE {SUBSCRIBED}"
            )
        };
        let (sql, list) = if messages.iter().all(|message| message.placement.is_plain()) {
            (format!("{INSERT_PLAIN} {}", from("value", "")), json(slices.collect::<Vec<_>>()))
        } else {
            let controls = ", value->>'$[1][0]' AS lane, value->>'$[1][1]' AS priority, value->>'$[1][2]' AS delay, \
                value->>'$[1][3]' AS due_at, value->>'$[1][4]' AS key, value->>'$[1][5]' AS unique_key";
            let rows = slices.zip(messages.iter().map(|message| driver::controls_of(message)));
            let insert = driver::insert_with_controls(DIALECT.now);
            (
                format!("{insert} {} ON CONFLICT DO NOTHING", from("value->>0", controls)),
                json(rows.collect::<Vec<_>>()),
            )
        };
        let query = sqlx::query(AssertSqlSafe(sql))
            .bind(&*last.event)
            .bind(last.subscriber.as_deref())
            .bind(last.published_at.0)
            .bind(blob)
            .bind(list);
        Ok(query.execute(self).await?.rows_affected())
    }

    async fn line_up(
        &mut self,
        subscriber: i64,
        from: Lane,
        ids: &[i64],
        set: &str,
    ) -> SqlResult<()> {
        let reserve = "UPDATE sqlite_sequence SET seq = seq + $1 WHERE name = 'sidework_deliveries' RETURNING seq - $1";
        let last: i64 =
            sqlx::query_scalar(reserve).bind(ids.len() as i64).fetch_one(&mut *self).await?;
        let sql = format!(
            "UPDATE sidework_deliveries SET id = $4 + moved.place + 1, {set}
             FROM (SELECT key AS place, value AS old_id FROM json_each($3)) moved
             WHERE id = moved.old_id AND +subscriber = $1 AND +lane = $2"
        );
        Driver::execute(self, &sql, &[subscriber.into(), from.into(), Arg::Ints(ids), last.into()])
            .await
            .map(drop)
    }
}
