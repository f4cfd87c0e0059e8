//! PostgreSQL.

use std::str::FromStr;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{AssertSqlSafe, ConnectOptions, PgConnection, PgPool};
use tokio::time::timeout;

use super::connections::timed_out;
use super::driver::{
    self, Arg, Database, Dialect, Driver, INSERT_PLAIN, Row, SUBSCRIBED, SqlResult, bind,
};
use super::lane::Lane;
use super::wake::Wake;
use crate::bus::Message;
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind};

/// A listening connection that has been silent this long is tested, since it may be half open.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// Statistics of a queue are stale within seconds, so plans must not rest on them: with these
/// settings each statement has one plan, through an index. They are local to the transaction, as
/// PgBouncer requires. The last frees the locks of a process that stops inside a transaction.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; \
    SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; \
    SET LOCAL jit = off; SET LOCAL idle_in_transaction_session_timeout = '5s'";

/// Always true. It makes this transaction's commit wait for the disk on a server that is set not to.
const DURABLE: &str = "(SELECT CASE WHEN current_setting('synchronous_commit') = 'off' \
    THEN set_config('synchronous_commit', 'local', true) END) IS DISTINCT FROM 'off'";

static DIALECT: Dialect = Dialect {
    name: "PostgreSQL",
    migrations: &[include_str!("postgres.sql")],
    // From the catalog itself: `to_regclass` may answer from a cache that a lock wait has outdated.
    has_schema: "SELECT 1 FROM pg_tables WHERE tablename = 'sidework_schema' \
        AND schemaname = ANY(current_schemas(false))",
    prepare: None,
    begin_write: BEGIN,
    begin_read: BEGIN,
    // The first key is "side" in ASCII.
    lock: Some("SELECT pg_advisory_xact_lock(1936286821, $1::integer)"),
    now: "(date_part('epoch', statement_timestamp()) * 1000000)::bigint",
    for_update: "FOR UPDATE",
    skip_locked: "FOR UPDATE SKIP LOCKED",
    row: "ctid",
    among: |query| format!("= ANY(ARRAY({query}))"),
    list: |parameter| format!("unnest({parameter}) AS r(value)"),
    picked: "ctid = ANY(ARRAY(SELECT (SELECT ctid FROM sidework_deliveries \
        WHERE subscriber = $1 AND lane = $2 AND id = r.id) FROM unnest($3) AS r(id)))",
    position: "strpos",
    one_writer: false,
    is_busy: |_| false,
};

pub(crate) struct Postgres {
    /// Only makes connections, with the hooks of the application's pool. The store keeps its own,
    /// so that handlers which hold every pooled connection cannot starve a lease.
    factory: PgPool,
    has_hooks: bool,
    /// Marks this store's own announcements, which it has acted on already.
    signature: String,
    listening: PgPool,
}

impl Postgres {
    pub(crate) fn from_url(url: &str, config: &StoreConfig) -> Result<Self, Error> {
        let options = PgPoolOptions::new().acquire_timeout(config.timeout);
        Self::new(options, parse("store.url", url)?, config)
    }

    pub(crate) fn from_pool(pool: &PgPool, config: &StoreConfig) -> Result<Self, Error> {
        Ok(Self {
            has_hooks: true,
            ..Self::new(pool.options().clone(), (*pool.connect_options()).clone(), config)?
        })
    }

    fn new(
        pool: PgPoolOptions,
        connect: PgConnectOptions,
        config: &StoreConfig,
    ) -> Result<Self, Error> {
        let pool =
            pool.min_connections(0).max_connections(16).idle_timeout(None).max_lifetime(None);
        let listen =
            config.listen_url.as_deref().map(|url| parse("store.listen_url", url)).transpose()?;
        let quiet = |options: PgConnectOptions| options.disable_statement_logging();
        Ok(Self {
            listening: pool
                .clone()
                .connect_lazy_with(quiet(listen.unwrap_or_else(|| connect.clone()))),
            factory: pool.connect_lazy_with(quiet(connect)),
            has_hooks: false,
            signature: format!("{} ", uuid::Uuid::new_v4().simple()),
        })
    }
}

fn parse(key: &str, url: &str) -> Result<PgConnectOptions, Error> {
    // The parser's own message may quote the URL.
    let invalid = |_| {
        let form =
            "postgres://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded";
        Error::new(ErrorKind::Config, format!("{key}: not a valid URL; expected {form}"))
    };
    // PgBouncer refuses `extra_float_digits`, and the store has no floats.
    Ok(PgConnectOptions::from_str(url).map_err(invalid)?.extra_float_digits(None))
}

#[async_trait]
impl Database for Postgres {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    async fn connect(&self) -> SqlResult<Box<dyn Driver>> {
        // A pool tries a refused connection again until its time is up, and then hides the cause.
        let connection = if self.has_hooks {
            self.factory.acquire().await?.detach()
        } else {
            self.factory.connect_options().connect().await?
        };
        Ok(Box::new(connection))
    }

    async fn listen(&self, heard: &(dyn Fn(Wake) + Send + Sync)) -> SqlResult<()> {
        let start = async {
            let mut listener = PgListener::connect_with(&self.listening).await?;
            listener.listen("sidework").await.map(|()| listener)
        };
        let mut listener = timeout(LONGEST_SILENCE, start).await.map_err(|_| timed_out())??;
        heard(Wake::Anything);
        loop {
            match timeout(LONGEST_SILENCE, listener.try_recv()).await {
                Ok(news) => match news? {
                    Some(news) if news.payload().starts_with(&self.signature) => {}
                    Some(news) => {
                        heard(Wake::decode(news.payload().split_once(' ').unwrap_or_default().1))
                    }
                    // It has reconnected, and anything may have been missed.
                    None => heard(Wake::Anything),
                },
                Err(_) => {
                    let ping = sqlx::raw_sql("SELECT 1").execute(&mut listener);
                    timeout(LONGEST_SILENCE, ping).await.map_err(|_| timed_out())??;
                }
            }
        }
    }

    fn announce(&self) -> Option<(&'static str, &str)> {
        Some(("SELECT pg_notify('sidework', $2 || news) FROM unnest($1) AS news", &self.signature))
    }
}

#[async_trait]
impl Driver for PgConnection {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    async fn script(&mut self, sql: &str) -> SqlResult<()> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(self).await.map(drop)
    }

    async fn execute(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<u64> {
        Ok(bind!(sql, args, |list| list).execute(self).await?.rows_affected())
    }

    async fn fetch(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        Ok(bind!(sql, args, |list| list)
            .fetch_all(self)
            .await?
            .into_iter()
            .map(Row::Postgres)
            .collect())
    }

    async fn insert(&mut self, messages: &[&Message]) -> SqlResult<u64> {
        let Some(last) = messages.last() else { return Ok(0) };
        let is_plain = messages.iter().all(|message| message.placement.is_plain());
        // The few subscribers are the outer loop, so each gets the messages in the arrays' order.
        let from = |arrays: &str, columns: &str| {
            format!(
                "FROM sidework_subscribers s, LATERAL (SELECT s.id AS subscriber, * FROM \
                 unnest($4, $5{arrays}) AS m(event_id, payload{columns}) OFFSET 0) m \
                 WHERE {SUBSCRIBED} AND {DURABLE}"
            )
        };
        let sql = if is_plain {
            format!("{INSERT_PLAIN} {}", from("", ""))
        } else {
            let from = from(
                ", $6, $7, $8, $9, $10, $11",
                ", lane, priority, delay, due_at, key, unique_key",
            );
            let has_unique = messages.iter().any(|message| message.placement.unique.is_some());
            let conflict = if has_unique { "ON CONFLICT DO NOTHING" } else { "" };
            format!("{} {from} {conflict}", driver::insert_with_controls(DIALECT.now))
        };
        let mut query = sqlx::query(AssertSqlSafe(sql))
            .bind(&*last.event)
            .bind(last.subscriber.as_deref())
            .bind(last.published_at.0)
            .bind(messages.iter().map(|message| message.id.0).collect::<Vec<_>>())
            .bind(messages.iter().map(|message| message.payload.as_str()).collect::<Vec<_>>());
        if !is_plain {
            let columns: (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                messages.iter().map(|message| driver::controls_of(message)).collect();
            let (lane, priority, delay, due_at, key, unique) = columns;
            query = query.bind(lane).bind(priority).bind(delay).bind(due_at).bind(key).bind(unique);
        }
        Ok(query.execute(self).await?.rows_affected())
    }

    async fn line_up(
        &mut self,
        subscriber: i64,
        from: Lane,
        ids: &[i64],
        set: &str,
    ) -> SqlResult<()> {
        let sql = format!(
            "UPDATE sidework_deliveries SET id = moved.new_id, {set}
             FROM (SELECT nextval('sidework_delivery_ids') AS new_id,
                          (SELECT ctid FROM sidework_deliveries
                           WHERE subscriber = $1 AND lane = $2 AND id = r.id) AS place
                   FROM unnest($3) AS r(id)) moved
             WHERE ctid = moved.place"
        );
        Driver::execute(self, &sql, &[subscriber.into(), from.into(), Arg::Ints(ids)])
            .await
            .map(drop)
    }
}
