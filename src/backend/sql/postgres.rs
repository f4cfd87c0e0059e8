//! PostgreSQL.

use std::str::FromStr;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::postgres::{PgConnectOptions, PgDatabaseError, PgListener, PgPoolOptions, PgQueryResult};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, PgConnection, PgPool};
use tokio::time::timeout;

use super::connections::timed_out;
use super::driver::{
    Arg, Column, Database, Dialect, Driver, ErrorClass, OnWake, QueryResult, Role, Row, SqlResult,
    Table, first_column,
};
use crate::config::{PostgresUrl, StoreConfig};
use crate::error::{Error, ErrorKind, Result};

/// A listening connection that has been silent this long is tested, since it may be half open.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

static DIALECT: Dialect = Dialect {
    name: "PostgreSQL",
    migrations: &[include_str!("postgres-1.sql"), include_str!("postgres-2.sql")],
    // From the catalog itself: `to_regclass` may answer from a cache that a lock wait has outdated.
    has_schema: "SELECT 1 FROM pg_tables WHERE tablename = 'sidework_schema' \
        AND schemaname = current_schema()",
    prepare: None,
    begin,
    // The first key is "side" in ASCII.
    lock: Some("SELECT pg_advisory_xact_lock(1936286821, id::integer) FROM unnest($1) AS id"),
    cancel: Some(
        "SELECT pg_cancel_backend(pid) FROM pg_stat_activity \
         WHERE state = 'active' AND starts_with(query, $1)",
    ),
    now: "(date_part('epoch', statement_timestamp()) * 1000000)::bigint",
    durable: "(SELECT CASE WHEN current_setting('synchronous_commit') = 'off' \
        THEN set_config('synchronous_commit', 'local', true) END) IS DISTINCT FROM 'off'",
    for_update: "FOR UPDATE OF d",
    skip_locked: "FOR UPDATE SKIP LOCKED",
    row: "ctid",
    find: |lane| {
        format!(
            "(SELECT ctid FROM sidework_deliveries \
              WHERE subscriber = r.subscriber AND lane = {lane} AND id = r.id)"
        )
    },
    each: |table, query| format!("SELECT unnest(ARRAY({query})) FROM {table}"),
    among: |query| format!("= ANY(ARRAY({query}))"),
    list: |parameter| format!("unnest({parameter}) AS r(value)"),
    table,
    reserve_ids: None,
    new_id: "nextval('sidework_delivery_ids')",
    position: "strpos",
    is_file: false,
    classify,
};

/// Statistics of a queue are stale within seconds, so plans must not rest on them: with these
/// settings each statement has one plan, through an index. They are local to the transaction, as
/// PgBouncer requires. The last frees the locks of a process that stops inside a transaction.
fn begin(statement_timeout: Duration, lock_timeout: Duration) -> String {
    let millis = |limit: Duration| limit.as_millis().clamp(1, i32::MAX as u128);
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; \
         SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off; \
         SET LOCAL enable_mergejoin = off; SET LOCAL jit = off; SET LOCAL statement_timeout = {}; \
         SET LOCAL lock_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = '5s'",
        millis(statement_timeout),
        millis(lock_timeout)
    )
}

fn table(first_parameter: usize, table: &Table<'_>) -> String {
    let of_messages = ["event_id", "payload"].into_iter().filter(|_| !table.messages.is_empty());
    let names: Vec<_> = of_messages.chain(table.columns.iter().map(|(name, _)| *name)).collect();
    let arrays: Vec<_> = (0..names.len()).map(|at| format!("${}", first_parameter + at)).collect();
    format!("unnest({}) AS r({})", arrays.join(", "), names.join(", "))
}

/// By SQLSTATE, whose first two characters are its class.
fn classify(code: &str) -> ErrorClass {
    match (code, code.get(..2).unwrap_or_default()) {
        ("55P03", _) | (_, "40") => ErrorClass::Locked,
        ("57014", _) => ErrorClass::TimedOut,
        ("25P03", _) | (_, "08" | "57") => ErrorClass::Disconnected,
        (_, "25" | "28" | "3D" | "53" | "58") => ErrorClass::Unavailable,
        (_, "42") => ErrorClass::Denied,
        _ => ErrorClass::Refused,
    }
}

/// What each kind of process needs: a right, the object that it is on, and the first role that
/// needs it.
const RIGHTS: &[(&str, &str, Role)] = &[
    ("SELECT", "sidework_subscribers", Role::Publish),
    ("INSERT", "sidework_deliveries", Role::Publish),
    ("SELECT (event_id)", "sidework_deliveries", Role::Publish),
    ("INSERT", "sidework_dead_letters", Role::Publish),
    ("INSERT", "sidework_duplicates", Role::Publish),
    ("USAGE", "sidework_delivery_ids", Role::Publish),
    ("INSERT, UPDATE", "sidework_subscribers", Role::Register),
    ("SELECT, UPDATE, DELETE", "sidework_deliveries", Role::Consume),
    ("SELECT, INSERT, UPDATE, DELETE", "sidework_workers", Role::Consume),
];

pub(crate) struct Postgres {
    /// Only makes connections, with the hooks of the application's pool. The store keeps its own,
    /// so that handlers which hold every pooled connection cannot starve a lease.
    factory: PgPool,
    /// Its options are read for each new connection, since it may rotate its credentials.
    application: Option<PgPool>,
    /// The schema that the URL names.
    schema: Option<String>,
    /// Starts this store's own notifications, so that it can skip them.
    signature: String,
    listening: PgPool,
    has_listen_url: bool,
}

impl Postgres {
    pub(crate) fn from_url(url: &str, config: &StoreConfig) -> Result<Self> {
        let (options, schema) = parse("store.url", url)?;
        let pool = PgPoolOptions::new().acquire_timeout(config.timeout);
        Ok(Self { schema, ..Self::new(pool, options, config)? })
    }

    pub(crate) fn from_pool(pool: &PgPool, config: &StoreConfig) -> Result<Self> {
        let options = (*pool.connect_options()).clone();
        let new = Self::new(pool.options().clone(), options, config)?;
        Ok(Self { application: Some(pool.clone()), ..new })
    }

    fn new(pool: PgPoolOptions, connect: PgConnectOptions, config: &StoreConfig) -> Result<Self> {
        let pool =
            pool.min_connections(0).max_connections(16).idle_timeout(None).max_lifetime(None);
        let listen = match &config.listen_url {
            Some(url) => parse("store.listen_url", url)?.0,
            None => connect.clone(),
        };
        Ok(Self {
            listening: pool.clone().connect_lazy_with(listen.disable_statement_logging()),
            has_listen_url: config.listen_url.is_some(),
            factory: pool.connect_lazy_with(connect.disable_statement_logging()),
            application: None,
            schema: None,
            signature: format!("{} ", uuid::Uuid::new_v4().simple()),
        })
    }

    fn follow_application(&self, pool: &PgPool) {
        if let Some(application) = &self.application {
            let options = (*application.connect_options()).clone();
            pool.set_connect_options(options.disable_statement_logging());
        }
    }
}

fn parse(key: &str, url: &str) -> Result<(PgConnectOptions, Option<String>)> {
    let invalid = |why: &str| Error::new(ErrorKind::Config, format!("{key}: {why}"));
    let PostgresUrl { url, schema, files, .. } =
        PostgresUrl::parse(url).map_err(|why| invalid(&why))?;
    for (parameter, path) in files {
        std::fs::File::open(&path).map_err(|error| {
            invalid(&format!("cannot read the file of `{parameter}`: {error}")).caused_by(error)
        })?;
    }
    // The parser's own message may quote the URL.
    let options = PgConnectOptions::from_str(&url).map_err(|_| invalid(PostgresUrl::FORM))?;
    // PgBouncer refuses `extra_float_digits`, and the store has no floats.
    Ok((options.extra_float_digits(None), schema))
}

#[async_trait]
impl Database for Postgres {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn address(&self) -> String {
        let options = self.factory.connect_options();
        let host = options.get_socket().map(|socket| socket.display().to_string());
        format!("{}:{}", host.as_deref().unwrap_or(options.get_host()), options.get_port())
    }

    fn may_hold_secrets(&self, error: &sqlx::Error) -> bool {
        let server =
            error.as_database_error().and_then(|it| it.try_downcast_ref::<PgDatabaseError>());
        server.is_some_and(|it| {
            it.detail().is_some() || it.r#where().is_some_and(|it| it.contains(" = "))
        })
    }

    async fn connect(&self) -> SqlResult<Box<dyn Driver>> {
        self.follow_application(&self.factory);
        // A pool tries a refused connection again until its time is up, and then hides the cause.
        let connection = if self.application.is_some() {
            self.factory.acquire().await?.detach()
        } else {
            self.factory.connect_options().connect().await?
        };
        Ok(Box::new(connection))
    }

    async fn table_prefix(&self, driver: &mut dyn Driver) -> SqlResult<Result<String>> {
        const CHOOSE: &str = "set `options=-csearch_path%3DNAME` in the URL, or the search_path \
            of the role or pool, to that one schema";
        let sql = "SELECT current_schema(), quote_ident(current_schema()), \
            (SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
             WHERE c.oid = to_regclass('sidework_schema'))";
        let row = driver.run(sql, None).await?.rows.pop().ok_or(sqlx::Error::RowNotFound)?;
        let (first, found): (Option<String>, Option<String>) = (row.get(0)?, row.get(2)?);
        let message = match (first, found, &self.schema) {
            (None, ..) => "no schema in the search_path exists and is open to this role; create \
                one, or grant USAGE on it"
                .to_owned(),
            (Some(first), _, Some(named)) if first != *named => format!(
                "store.url: `schema` does not move the tables from schema {first:?} to {named:?}. \
                 Leave it out to keep them there; to choose a schema, {CHOOSE}"
            ),
            (Some(first), Some(found), _) if first != found => format!(
                "the search_path starts with schema {first:?}, but leads to a store in schema \
                 {found:?}, which may be another application's. To choose, {CHOOSE}"
            ),
            _ => return Ok(Ok(format!("{}.", row.get::<String>(1)?))),
        };
        Ok(Err(Error::new(ErrorKind::Config, message)))
    }

    async fn missing_rights(&self, driver: &mut dyn Driver, role: Role) -> SqlResult<Vec<String>> {
        let needed = RIGHTS.iter().filter(|(.., needed_by)| *needed_by <= role);
        let tests = needed.flat_map(|(rights, object, _)| {
            rights.split(", ").map(move |right| match right {
                "USAGE" => format!(
                    "('USAGE ON SEQUENCE {object}', has_sequence_privilege('{object}', 'USAGE, UPDATE'))"
                ),
                "SELECT (event_id)" => format!(
                    "('{right} ON {object}', has_column_privilege('{object}', 'event_id', 'SELECT'))"
                ),
                _ => format!("('{right} ON {object}', has_table_privilege('{object}', '{right}'))"),
            })
        });
        // A host with no subscribers and no right to insert only reads, so nothing is missing.
        let publishes = match role {
            Role::Publish => "has_table_privilege('sidework_deliveries', 'INSERT')",
            _ => "true",
        };
        let sql = format!(
            "SELECT name FROM (VALUES {}) r(name, is_held) WHERE NOT is_held AND {publishes}",
            tests.collect::<Vec<_>>().join(", ")
        );
        first_column(&driver.run(&sql, None).await?.rows)
    }

    async fn listen(&self, heard: &OnWake<'_>) -> SqlResult<()> {
        if !self.has_listen_url {
            self.follow_application(&self.listening);
        }
        let start = async {
            let mut listener = PgListener::connect_with(&self.listening).await?;
            listener.listen("sidework").await.map(|()| listener)
        };
        let mut listener = timeout(LONGEST_SILENCE, start).await.map_err(|_| timed_out())??;
        heard("");
        loop {
            match timeout(LONGEST_SILENCE, listener.try_recv()).await {
                Ok(notification) => match notification? {
                    Some(notification) if notification.payload().starts_with(&self.signature) => {}
                    Some(notification) => {
                        heard(notification.payload().split_once(' ').unwrap_or_default().1)
                    }
                    // It has reconnected, and anything may have been missed.
                    None => heard(""),
                },
                Err(_) => {
                    let ping = sqlx::raw_sql("SELECT 1").execute(&mut listener);
                    timeout(LONGEST_SILENCE, ping).await.map_err(|_| timed_out())??;
                }
            }
        }
    }

    fn announce(&self) -> Option<(&'static str, &str)> {
        Some((
            "SELECT pg_notify('sidework', $2 || notification) FROM unnest($1) AS notification",
            &self.signature,
        ))
    }
}

#[async_trait]
impl Driver for PgConnection {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    async fn run(&mut self, sql: &str, args: Option<&[Arg<'_>]>) -> SqlResult<QueryResult> {
        let stream = match args {
            None => self.fetch_many(sqlx::raw_sql(AssertSqlSafe(sql))),
            Some(args) => self.fetch_many(args.iter().fold(sqlx::query(AssertSqlSafe(sql)), bind)),
        };
        QueryResult::collect(stream, PgQueryResult::rows_affected, Row::Postgres).await
    }

    fn shrink(&mut self) {
        self.shrink_buffers();
    }
}

type Query<'q> = sqlx::query::Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments>;

fn bind<'q>(mut query: Query<'q>, arg: &Arg<'_>) -> Query<'q> {
    match *arg {
        Arg::Int(value) => query.bind(value),
        Arg::Text(value) => query.bind(value),
        Arg::Id(value) => query.bind(value),
        Arg::Ints(list) => query.bind(list),
        Arg::Texts(list) => query.bind(list),
        Arg::Table(Table { messages, columns }) => {
            if !messages.is_empty() {
                query = query
                    .bind(Vec::from_iter(messages.iter().map(|message| message.envelope.id.0)))
                    .bind(Vec::from_iter(messages.iter().map(|message| &*message.payload)));
            }
            columns.iter().fold(query, |query, (_, column)| match column {
                Column::Ints(values) => query.bind(values),
                Column::Texts(values) => query.bind(values),
            })
        }
    }
}
