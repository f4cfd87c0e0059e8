//! What differs between the databases. Every other module writes its SQL once, with these parts.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::{Stream, TryStreamExt};
use sqlx::{Either, Row as _};
use uuid::Uuid;

use super::state::RowState;
use crate::error::Result;
use crate::event::Message;

pub(crate) type SqlResult<T> = Result<T, sqlx::Error>;

/// The pieces of SQL that are spelt differently.
pub(crate) struct Dialect {
    pub(super) name: &'static str,
    /// The migration to each format, from 1.
    pub(super) migrations: &'static [&'static str],
    /// Gives a row if the table `sidework_schema` exists.
    pub(super) has_schema: &'static str,
    /// Prepares the database for a store, outside any transaction.
    pub(super) prepare: Option<&'static str>,
    /// Begins a transaction that writes, with limits on each statement and each wait for a lock.
    pub(super) begin: fn(Duration, Duration) -> String,
    /// Takes the locks in the list `$1`, in order, until the transaction ends. `None` if a
    /// transaction excludes all others.
    pub(super) lock: Option<&'static str>,
    /// Cancels the statements that start with the text `$1`.
    pub(super) cancel: Option<&'static str>,
    /// The database's clock, in microseconds.
    pub(super) now: &'static str,
    /// A condition that always holds, and makes the commit wait for the disk.
    pub(super) durable: &'static str,
    /// Locks the rows that a query selects from the table `d`.
    pub(super) for_update: &'static str,
    pub(super) skip_locked: &'static str,
    /// The column that finds a row fastest.
    pub(super) row: &'static str,
    /// Gives the `row` of the delivery `r.id` of subscriber `r.subscriber`, in the state given.
    pub(super) find: fn(&str) -> String,
    /// Runs a query that selects `row` for each row of a table `r`, and joins up the results.
    pub(super) each: fn(&str, &str) -> String,
    /// Tests that the column before it is among the results of a query.
    pub(super) among: fn(&str) -> String,
    /// A table `r` with one column `value`, from a list parameter.
    pub(super) list: fn(&str) -> String,
    /// A table `r`, from the [`Table`] that is the parameter with this number.
    pub(super) table: fn(usize, &Table<'_>) -> String,
    /// Sets `$1` ids of deliveries aside for `new_id`.
    pub(super) reserve_ids: Option<&'static str>,
    /// An id for each of the `$1` rows of the table `r`, rising in their order.
    pub(super) new_id: &'static str,
    /// Gives the position of a text in another, or 0.
    pub(super) position: &'static str,
    /// True for SQLite: one writer at a time, no network, and a delivery is found by its id alone.
    pub(super) is_file: bool,
    /// Classifies the database's own error codes.
    pub(super) classify: fn(&str) -> ErrorClass,
}

/// Why a statement failed, as far as that decides what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorClass {
    /// Another connection holds the file. The statement did nothing, and can be repeated as it is.
    Busy,
    /// Another transaction holds a lock that this one needs.
    Locked,
    TimedOut,
    Disconnected,
    /// The database takes no writes now: it is read-only, or out of room.
    Unavailable,
    /// The role lacks a right, or a table is missing.
    Denied,
    /// Anything else, which may be down to a single row.
    Refused,
}

impl Dialect {
    pub(super) fn class(&self, error: &sqlx::Error) -> ErrorClass {
        match error {
            sqlx::Error::Database(error) => (self.classify)(&error.code().unwrap_or_default()),
            sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::TimedOut => {
                ErrorClass::TimedOut
            }
            sqlx::Error::PoolTimedOut => ErrorClass::TimedOut,
            sqlx::Error::Io(_) | sqlx::Error::WorkerCrashed => ErrorClass::Disconnected,
            _ => ErrorClass::Unavailable,
        }
    }

    /// Whether the statement may have taken effect all the same. A pooler that loses its server
    /// answers with an error, also after a commit.
    pub(super) fn leaves_in_doubt(&self, error: &sqlx::Error) -> bool {
        error.as_database_error().is_none() || self.class(error) == ErrorClass::Disconnected
    }

    /// Tests that the column before it is in the list that is this parameter.
    pub(super) fn listed(&self, parameter: &str) -> String {
        (self.among)(&format!("SELECT value FROM {}", (self.list)(parameter)))
    }

    /// Selects the `row` of the first rows of `query` whose payloads come to `bytes`. The query
    /// starts at its `FROM`, and has a `LIMIT`.
    pub(super) fn within_bytes(&self, query: &str, bytes: impl std::fmt::Display) -> String {
        format!(
            "SELECT place FROM (
                 SELECT place, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before
                 FROM (SELECT {} AS place, octet_length(payload) AS size {query}) next
             ) sized WHERE before < {bytes}",
            self.row
        )
    }

    /// The table `m`: all of `table`, and in `found` the `row` of each of its deliveries.
    pub(super) fn located(&self, table: &str, lane: &str) -> String {
        // The limit keeps planners from merging this into the statement around it.
        format!("(SELECT {} AS found, r.* FROM {table} LIMIT {}) m", (self.find)(lane), i32::MAX)
    }
}

/// A parameter of a statement.
#[derive(Clone, Copy)]
pub(crate) enum Arg<'a> {
    Int(Option<i64>),
    Text(Option<&'a str>),
    Id(Uuid),
    Ints(&'a [i64]),
    Texts(&'a [String]),
    /// It may take up several parameters, so it comes last.
    Table(&'a Table<'a>),
}

impl From<i64> for Arg<'_> {
    fn from(value: i64) -> Self {
        Self::Int(Some(value))
    }
}

impl From<RowState> for Arg<'_> {
    fn from(state: RowState) -> Self {
        state.number().into()
    }
}

impl<'a> From<&'a str> for Arg<'a> {
    fn from(value: &'a str) -> Self {
        Self::Text(Some(value))
    }
}

/// Many rows as one parameter, so that a batch takes one statement whatever its values.
#[derive(Default)]
pub(crate) struct Table<'a> {
    /// Unless this is empty, the first two columns are their `event_id` and `payload`.
    pub(super) messages: &'a [&'a Message],
    pub(super) columns: Vec<(&'static str, Column<'a>)>,
}

pub(super) enum Column<'a> {
    Ints(Vec<Option<i64>>),
    Texts(Vec<Option<&'a str>>),
}

impl<'a> Table<'a> {
    /// What [`Dialect::find`] needs of these pairs of a subscriber and an id.
    pub(super) fn of_deliveries(
        dialect: &Dialect,
        deliveries: impl Iterator<Item = (i64, i64)> + Clone,
    ) -> Self {
        let table = Self::default().ints("id", deliveries.clone().map(|(_, id)| id));
        if dialect.is_file {
            return table;
        }
        table.ints("subscriber", deliveries.map(|(subscriber, _)| subscriber))
    }

    pub(super) fn ints(
        mut self,
        name: &'static str,
        values: impl IntoIterator<Item: Into<Option<i64>>>,
    ) -> Self {
        self.columns.push((name, Column::Ints(values.into_iter().map(Into::into).collect())));
        self
    }

    pub(super) fn texts(
        mut self,
        name: &'static str,
        values: impl IntoIterator<Item: Into<Option<&'a str>>>,
    ) -> Self {
        self.columns.push((name, Column::Texts(values.into_iter().map(Into::into).collect())));
        self
    }

    pub(super) fn len(&self) -> usize {
        match self.columns.first() {
            Some((_, Column::Ints(values))) => values.len(),
            Some((_, Column::Texts(values))) => values.len(),
            None => self.messages.len(),
        }
    }
}

pub(crate) enum Row {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::postgres::PgRow),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::sqlite::SqliteRow),
}

/// A type that both drivers read.
pub(super) trait Cell: Sized {
    fn read(row: &Row, column: usize) -> SqlResult<Self>;
}

macro_rules! cells {
    ($($type:ty),+) => {$(
        impl Cell for $type {
            fn read(row: &Row, column: usize) -> SqlResult<Self> {
                // Unchecked, so that integers of every width read as `i64`.
                match row {
                    #[cfg(feature = "postgres")]
                    Row::Postgres(row) => row.try_get_unchecked(column),
                    #[cfg(feature = "sqlite")]
                    Row::Sqlite(row) => row.try_get_unchecked(column),
                }
            }
        }
    )+};
}
cells!(i64, Option<i64>, Uuid);

impl Cell for Option<String> {
    fn read(row: &Row, column: usize) -> SqlResult<Self> {
        match row {
            #[cfg(feature = "postgres")]
            Row::Postgres(row) => row.try_get_unchecked(column),
            // Another program may have put anything in a SQLite column. That must fail one
            // delivery, and not the batch around it.
            #[cfg(feature = "sqlite")]
            Row::Sqlite(row) => {
                let bytes: Option<&[u8]> = row.try_get_unchecked(column)?;
                Ok(bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
            }
        }
    }
}

impl Cell for String {
    fn read(row: &Row, column: usize) -> SqlResult<Self> {
        Option::<Self>::read(row, column).map(Option::unwrap_or_default)
    }
}

impl Row {
    pub(super) fn get<T: Cell>(&self, column: usize) -> SqlResult<T> {
        T::read(self, column)
    }
}

/// The first column of each row.
pub(super) fn first_column<T: Cell>(rows: &[Row]) -> SqlResult<Vec<T>> {
    rows.iter().map(|row| row.get(0)).collect()
}

/// What a statement gave.
#[derive(Default)]
pub(crate) struct QueryResult {
    pub(super) rows: Vec<Row>,
    pub(super) changed: u64,
}

impl QueryResult {
    /// Reads a driver's stream of counts and rows.
    pub(super) async fn collect<Done, DriverRow>(
        mut stream: impl Stream<Item = SqlResult<Either<Done, DriverRow>>> + Unpin,
        changed: fn(&Done) -> u64,
        row: fn(DriverRow) -> Row,
    ) -> SqlResult<Self> {
        let mut answer = Self::default();
        while let Some(item) = stream.try_next().await? {
            match item {
                Either::Left(done) => answer.changed += changed(&done),
                Either::Right(next) => answer.rows.push(row(next)),
            }
        }
        Ok(answer)
    }
}

/// One connection.
#[async_trait]
pub(crate) trait Driver: Send {
    fn dialect(&self) -> &'static Dialect;

    /// Runs one prepared statement, or with no `args` a script.
    async fn run(&mut self, sql: &str, args: Option<&[Arg<'_>]>) -> SqlResult<QueryResult>;

    /// Frees buffers that a large statement has grown.
    fn shrink(&mut self) {}
}

/// Takes an encoded wake. An empty one means that anything may have happened.
pub(crate) type OnWake<'a> = dyn Fn(&str) + Send + Sync + 'a;

/// A database, as a source of connections and of wakes from other processes.
#[async_trait]
pub(crate) trait Database: Send + Sync {
    fn dialect(&self) -> &'static Dialect;

    /// The host or file, for an error. It holds no password.
    fn address(&self) -> String;

    /// Whether the error's fields may quote a row or a parameter, and so a payload.
    fn may_hold_secrets(&self, _: &sqlx::Error) -> bool {
        false
    }

    async fn connect(&self) -> SqlResult<Box<dyn Driver>>;

    /// What goes before a table's name on a connection that is not the store's. It refuses a set-up
    /// that leaves in doubt which tables are meant.
    async fn table_prefix(&self, _: &mut dyn Driver) -> SqlResult<Result<String>> {
        Ok(Ok(String::new()))
    }

    /// The rights that this role needs and lacks, as `GRANT` words them.
    async fn missing_rights(&self, _: &mut dyn Driver, _: Role) -> SqlResult<Vec<String>> {
        Ok(Vec::new())
    }

    /// Passes on what other processes have done, until it fails.
    async fn listen(&self, heard: &OnWake<'_>) -> SqlResult<()>;

    /// The statement that sends the list `$1` of encoded wakes to listeners, and its `$2`.
    fn announce(&self) -> Option<(&'static str, &str)>;
}

/// What a process does with the store. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Publish,
    Register,
    Consume,
}
