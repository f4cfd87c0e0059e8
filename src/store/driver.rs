//! What differs between the databases. Every other module writes its SQL once, with these parts.

use async_trait::async_trait;
use sqlx::Row as _;
use uuid::Uuid;

use super::lane::Lane;
use super::wake::Wake;
use crate::bus::Message;

pub(crate) type SqlResult<T> = Result<T, sqlx::Error>;

/// The pieces of SQL that are spelt differently.
pub(crate) struct Dialect {
    pub(super) name: &'static str,
    /// The migration to each format, from 1.
    pub(super) migrations: &'static [&'static str],
    /// Gives a row if the table `sidework_schema` exists.
    pub(super) has_schema: &'static str,
    /// Readies the database for a store, outside any transaction.
    pub(super) prepare: Option<&'static str>,
    pub(super) begin_write: &'static str,
    pub(super) begin_read: &'static str,
    /// Takes lock `$1` until the transaction ends. `None` if a transaction excludes all others.
    pub(super) lock: Option<&'static str>,
    /// The database's clock, in microseconds.
    pub(super) now: &'static str,
    pub(super) for_update: &'static str,
    pub(super) skip_locked: &'static str,
    /// The column that finds a row fastest.
    pub(super) row: &'static str,
    /// Tests that the column before it is among the results of a query.
    pub(super) among: fn(&str) -> String,
    /// A table `r` with one column `value`, from a list parameter.
    pub(super) list: fn(&str) -> String,
    /// Picks the deliveries of subscriber `$1` in lane `$2` whose ids are in the list `$3`.
    pub(super) picked: &'static str,
    /// Gives the position of a text in another, or 0.
    pub(super) position: &'static str,
    /// Whether transactions that write have to take turns.
    pub(super) one_writer: bool,
    /// Whether a statement did nothing because another connection holds a lock, and can be repeated.
    pub(super) is_busy: fn(&sqlx::Error) -> bool,
}

/// A parameter of a statement.
#[derive(Clone, Copy)]
pub(crate) enum Arg<'a> {
    Int(Option<i64>),
    Text(Option<&'a str>),
    Id(Uuid),
    Ints(&'a [i64]),
    Texts(&'a [String]),
}

impl From<i64> for Arg<'_> {
    fn from(value: i64) -> Self {
        Self::Int(Some(value))
    }
}

impl From<Lane> for Arg<'_> {
    fn from(lane: Lane) -> Self {
        Self::Int(Some(lane as i64))
    }
}

impl<'a> From<&'a str> for Arg<'a> {
    fn from(value: &'a str) -> Self {
        Self::Text(Some(value))
    }
}

/// Binds arguments for either driver. Only lists differ.
macro_rules! bind {
    ($sql:expr, $args:expr, |$list:ident| $bind_list:expr) => {
        $args.iter().fold(sqlx::query(sqlx::AssertSqlSafe($sql)), |query, arg| match *arg {
            Arg::Int(value) => query.bind(value),
            Arg::Text(value) => query.bind(value),
            Arg::Id(value) => query.bind(value),
            Arg::Ints($list) => query.bind($bind_list),
            Arg::Texts($list) => query.bind($bind_list),
        })
    };
}
pub(super) use bind;

pub(crate) enum Row {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::postgres::PgRow),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::sqlite::SqliteRow),
}

/// A type that both drivers read.
pub(super) trait Cell<'r>: Sized {
    fn read(row: &'r Row, column: usize) -> SqlResult<Self>;
}

macro_rules! cells {
    ($($type:ty),+) => {$(
        impl<'r> Cell<'r> for $type {
            fn read(row: &'r Row, column: usize) -> SqlResult<Self> {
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
cells!(i64, Option<i64>, String, Option<String>, Uuid, &'r [u8], Option<&'r [u8]>);

impl Row {
    pub(super) fn get<'r, T: Cell<'r>>(&'r self, column: usize) -> SqlResult<T> {
        T::read(self, column)
    }
}

/// One connection.
#[async_trait]
pub(crate) trait Driver: Send {
    fn dialect(&self) -> &'static Dialect;

    /// Runs statements that have no parameters.
    async fn script(&mut self, sql: &str) -> SqlResult<()>;

    /// Gives the number of rows changed.
    async fn execute(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<u64>;

    async fn fetch(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>>;

    /// Adds a delivery of each message for each subscriber, in one statement and in order, and gives
    /// their number. The messages agree in their event, subscriber and time.
    async fn insert(&mut self, messages: &[&Message]) -> SqlResult<u64>;

    /// Gives deliveries new ids, in the order listed, which puts them at the back of their lane.
    /// `set` makes the other changes.
    async fn line_up(
        &mut self,
        subscriber: i64,
        from: Lane,
        ids: &[i64],
        set: &str,
    ) -> SqlResult<()>;
}

/// A database, as a source of connections and of news from other processes.
#[async_trait]
pub(crate) trait Database: Send + Sync {
    fn dialect(&self) -> &'static Dialect;

    async fn connect(&self) -> SqlResult<Box<dyn Driver>>;

    /// Passes on what other processes have done, until it fails.
    async fn listen(&self, heard: &(dyn Fn(Wake) + Send + Sync)) -> SqlResult<()>;

    /// The statement that sends the list `$1` of encoded wakes to listeners, and its `$2`.
    fn announce(&self) -> Option<(&'static str, &str)>;
}

/// What both insert statements fill, and select from: `m` has a row for each message.
pub(super) const INSERT_PLAIN: &str =
    "INSERT INTO sidework_deliveries (subscriber, lane, priority, published_at, event_id, payload)
     SELECT s.id, 1, 1, $3, m.event_id, m.payload";

pub(super) fn insert_with_controls(now: &str) -> String {
    format!(
        "INSERT INTO sidework_deliveries
             (subscriber, lane, priority, published_at, event_id, payload, turn, due_at, key, unique_key)
         SELECT s.id, m.lane, m.priority, $3, m.event_id, m.payload,
                CASE WHEN m.lane = {arriving} THEN {AWAITS_KEY} END,
                coalesce(m.due_at, {now} + m.delay), m.key, m.unique_key",
        arriving = Lane::Arriving,
        AWAITS_KEY = super::lane::AWAITS_KEY,
    )
}

/// The subscribers `s` of event `$1`, or the one of them named `$2`.
pub(super) const SUBSCRIBED: &str =
    "s.event = $1 AND s.retired = 0 AND s.name = coalesce($2, s.name)";

/// A message's controls, as the columns of `m`: lane, priority, delay, due_at, key, unique_key.
pub(crate) type Controls<'a> =
    (i64, i64, Option<i64>, Option<i64>, Option<&'a str>, Option<&'a str>);

pub(super) fn controls_of(message: &Message) -> Controls<'_> {
    use crate::queue::line::Due;
    let placement = &message.placement;
    // A delay is added to the database's clock; a time is compared with it.
    let (delay, due_at) = match placement.due {
        None => (None, None),
        Some(Due::At(time)) => (None, Some(crate::bus::Micros::from(time).0.max(0))),
        Some(due @ Due::After(_)) => (Some(super::micros(due.remaining())), None),
    };
    let (lane, priority) = (Lane::first_of(placement), Lane::of_priority(placement.priority));
    (
        lane as i64,
        priority as i64,
        delay,
        due_at,
        placement.key.as_deref(),
        placement.unique.as_deref(),
    )
}
