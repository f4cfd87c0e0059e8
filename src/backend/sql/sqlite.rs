//! SQLite.

use std::str::FromStr;
use std::time::Duration;

use async_trait::async_trait;
use serde::ser::{Serialize, SerializeSeq, Serializer};
use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqliteQueryResult};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, SqliteConnection, SqlitePool};

use super::driver::{
    Arg, Column, Database, Dialect, Driver, ErrorClass, OnWake, QueryResult, Row, SqlResult, Table,
};
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind, Result};

/// How often the file is checked for the commits of other processes.
const POLL: Duration = Duration::from_millis(100);
/// Short, since SQLite's own waits grow to 100 ms and would lose every race with a busy neighbour.
/// The store tries again until its timeout.
const BUSY_TIMEOUT: Duration = Duration::from_millis(8);

static DIALECT: Dialect = Dialect {
    name: "SQLite",
    migrations: &[include_str!("sqlite-1.sql"), include_str!("sqlite-2.sql")],
    has_schema: "SELECT 1 FROM sqlite_master WHERE name = 'sidework_schema'",
    prepare: Some("PRAGMA journal_mode = WAL"),
    begin: |_, _| "BEGIN IMMEDIATE".to_owned(),
    lock: None,
    cancel: None,
    now: "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
    durable: "1 = 1",
    for_update: "",
    skip_locked: "",
    row: "id",
    find: |_| "r.id".to_owned(),
    each: |table, query| {
        format!("SELECT e.id FROM {table} CROSS JOIN sidework_deliveries e WHERE e.id IN ({query})")
    },
    among: |query| format!("IN ({query})"),
    list: |parameter| format!("json_each({parameter}) AS r"),
    table,
    reserve_ids: Some(
        "UPDATE sqlite_sequence SET seq = seq + $1 WHERE name = 'sidework_deliveries'",
    ),
    new_id: "(SELECT seq FROM sqlite_sequence WHERE name = 'sidework_deliveries') - $1 + r.place + 1",
    position: "instr",
    is_file: true,
    classify,
};

/// A table travels as a JSON array of rows. Ids and payloads go into a blob beside it, which spares
/// escaping and parsing them. A row has their slice of it as one number: its start, shifted left,
/// and the length of the payload.
fn table(parameter: usize, table: &Table<'_>) -> String {
    let has_messages = !table.messages.is_empty();
    let width = table.columns.len() + usize::from(has_messages);
    let mut cells = (0..width)
        .map(|at| if width == 1 { "value".to_owned() } else { format!("(value->>{at})") });
    let mut columns = vec!["key AS place".to_owned()];
    if let Some(slice) = has_messages.then(|| cells.next()).flatten() {
        let (blob, start) = (parameter + 1, format!("({slice} >> 32)"));
        columns.push(format!("substr(${blob}, {start}, 16) AS event_id"));
        columns.push(format!(
            "CAST(substr(${blob}, {start} + 16, {slice} & 4294967295) AS TEXT) AS payload"
        ));
    }
    columns.extend(cells.zip(&table.columns).map(|(cell, (name, _))| format!("{cell} AS {name}")));
    format!("(SELECT {} FROM json_each(${parameter})) r", columns.join(", "))
}

/// By the primary result code, which is the lowest byte of the extended one.
fn classify(code: &str) -> ErrorClass {
    const PERM: u32 = 3;
    const BUSY: u32 = 5;
    const TOO_BIG: u32 = 18;
    const CONSTRAINT: u32 = 19;
    const MISMATCH: u32 = 20;
    const ERROR: u32 = 1;
    match code.parse::<u32>().map(|code| code & 0xff) {
        Ok(PERM) => ErrorClass::Denied,
        Ok(BUSY) => ErrorClass::Busy,
        Ok(ERROR | TOO_BIG | CONSTRAINT | MISMATCH) => ErrorClass::Refused,
        _ => ErrorClass::Unavailable,
    }
}

pub(crate) struct Sqlite(SqliteConnectOptions);

impl Sqlite {
    pub(crate) fn from_url(url: &str, config: &StoreConfig) -> Result<Self> {
        let invalid = |why: String| Error::new(ErrorKind::Config, format!("store.url: {why}"));
        let parse = |url| SqliteConnectOptions::from_str(url).map_err(|it| invalid(it.to_string()));
        let options = parse(url.trim())?;
        // Opening the trimmed name would strand the deliveries in the other file.
        if url.trim() != url && parse(url).is_ok_and(|spaced| spaced.get_filename().exists()) {
            let file = options.get_filename().display();
            return Err(invalid(format!(
                "the URL ends in white space, and so does the name of an existing file; \
                 rename that file to {file}, along with its -wal file"
            )));
        }
        Self::new(options.create_if_missing(config.migrate))
    }

    pub(crate) fn from_pool(pool: &SqlitePool) -> Result<Self> {
        Self::new((*pool.connect_options()).clone())
    }

    fn new(options: SqliteConnectOptions) -> Result<Self> {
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

    fn address(&self) -> String {
        self.0.get_filename().display().to_string()
    }

    async fn connect(&self) -> SqlResult<Box<dyn Driver>> {
        Ok(Box::new(self.0.connect().await?))
    }

    async fn listen(&self, heard: &OnWake<'_>) -> SqlResult<()> {
        let mut connection = self.0.connect().await?;
        let mut seen = None;
        loop {
            let version: i64 =
                sqlx::query_scalar("PRAGMA data_version").fetch_one(&mut connection).await?;
            if seen.replace(version) != Some(version) {
                heard("");
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn announce(&self) -> Option<(&'static str, &str)> {
        None
    }
}

#[async_trait]
impl Driver for SqliteConnection {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    async fn run(&mut self, sql: &str, args: Option<&[Arg<'_>]>) -> SqlResult<QueryResult> {
        let stream = match args {
            None => self.fetch_many(sqlx::raw_sql(AssertSqlSafe(sql))),
            Some(args) => self.fetch_many(args.iter().fold(sqlx::query(AssertSqlSafe(sql)), bind)),
        };
        QueryResult::collect(stream, SqliteQueryResult::rows_affected, Row::Sqlite).await
    }
}

type Query<'q> = sqlx::query::Query<'q, sqlx::Sqlite, SqliteArguments>;

fn bind<'q>(query: Query<'q>, arg: &Arg<'_>) -> Query<'q> {
    match *arg {
        Arg::Int(value) => query.bind(value),
        Arg::Text(value) => query.bind(value),
        Arg::Id(value) => query.bind(value),
        Arg::Ints(list) => query.bind(json(list)),
        Arg::Texts(list) => query.bind(json(list)),
        Arg::Table(table) => {
            let size = table.messages.iter().map(|message| 16 + message.payload.len()).sum();
            let mut blob = Vec::with_capacity(size);
            let slices = table.messages.iter().map(|message| {
                let slice = (blob.len() as i64 + 1) << 32 | message.payload.len() as i64;
                blob.extend_from_slice(message.envelope.id.0.as_bytes());
                blob.extend_from_slice(message.payload.as_bytes());
                Some(slice)
            });
            let slices = Column::Ints(slices.collect());
            let slices = Some(&slices).filter(|_| !table.messages.is_empty());
            let columns: Vec<_> =
                slices.into_iter().chain(table.columns.iter().map(|(_, column)| column)).collect();
            let rows = (0..table.len()).map(|index| JsonRow { columns: &columns, index });
            query.bind(json(rows.collect::<Vec<_>>())).bind(blob)
        }
    }
}

fn json(list: impl Serialize) -> String {
    serde_json::to_string(&list).expect("numbers and strings serialize")
}

/// An array of cells, or the cell itself if there is only one.
struct JsonRow<'a> {
    columns: &'a [&'a Column<'a>],
    index: usize,
}

impl Serialize for JsonRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.columns {
            [Column::Ints(values)] => values[self.index].serialize(serializer),
            [Column::Texts(values)] => values[self.index].serialize(serializer),
            columns => {
                let mut row = serializer.serialize_seq(Some(columns.len()))?;
                for column in columns.chunks(1) {
                    row.serialize_element(&JsonRow { columns: column, index: self.index })?;
                }
                row.end()
            }
        }
    }
}
