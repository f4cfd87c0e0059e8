//! The limit: the fewest statements that lease and delete, through sqlx.
//!
//! There are no retries, renewals, keys or recovery, and concurrent publishes are not merged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use async_trait::async_trait;
use sqlx::postgres::PgListener;
use sqlx::{PgPool, SqlitePool};
use tokio::sync::Notify;

use crate::database::{self, Database, count_in_postgres, count_in_sqlite};
use crate::work::{Stop, Work, stop_with_runtime};
use crate::workload::{Message, Store};

const CLAIM_SIZE: i64 = 2_000;
const COUNT: &str = "select count(*) from jobs";

/// Gives the ids to acknowledge.
async fn handle(claimed: Vec<(i64, String)>, work: &Work) -> Result<Vec<i64>> {
    let mut ids = Vec::with_capacity(claimed.len());
    for (id, payload) in claimed {
        serde_json::from_str::<Message>(&payload)?;
        work.run().await;
        ids.push(id);
    }
    Ok(ids)
}

/// A loop that fails leaves work undone, which fails the measurement; this says why.
fn spawn_worker(worker: impl Future<Output = Result<()>> + Send + 'static) {
    tokio::spawn(async {
        worker.await.inspect_err(|error| eprintln!("raw SQL worker: {error:#}"))
    });
}

pub struct RawPostgres {
    pool: PgPool,
    /// Notifying makes commits take turns, so it is left out while nobody listens.
    has_listeners: AtomicBool,
}

impl RawPostgres {
    pub async fn open(database: &Database) -> Result<Arc<dyn Store>> {
        let pool = database.postgres_pool().await?;
        let schema = "
            create table jobs (id bigserial primary key, lease timestamptz, payload text not null);
            create index on jobs (id) where lease is null";
        sqlx::raw_sql(schema).execute(&pool).await?;
        Ok(Arc::new(Self { pool, has_listeners: AtomicBool::new(false) }))
    }

    async fn drain(pool: PgPool, mut listener: PgListener, work: &'static Work) -> Result<()> {
        let claim = "
            update jobs set lease = now() + interval '30s'
            where ctid = any(array(
                select ctid from jobs where lease is null order by id limit $1 for update skip locked))
            returning id, payload";
        loop {
            let claimed = sqlx::query_as(claim).bind(CLAIM_SIZE).fetch_all(&mut listener).await?;
            if claimed.is_empty() {
                listener.recv().await?;
                continue;
            }
            let ids = handle(claimed, work).await?;
            sqlx::query("delete from jobs where id = any($1)").bind(ids).execute(&pool).await?;
        }
    }
}

#[async_trait]
impl Store for RawPostgres {
    async fn publish(&self, message: Message) -> Result<()> {
        let insert = if self.has_listeners.load(Relaxed) {
            "insert into jobs (payload) values ($1) returning pg_notify('jobs', '')"
        } else {
            "insert into jobs (payload) values ($1)"
        };
        sqlx::query(insert).bind(serde_json::to_string(&message)?).execute(&self.pool).await?;
        Ok(())
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        let payloads = messages.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
        let insert = "insert into jobs (payload) select unnest($1::text[])";
        sqlx::query(insert).bind(payloads).execute(&self.pool).await?;
        Ok(())
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        // Two, so that the server works on one batch while the client handles the other.
        for _ in 0..2 {
            let mut listener = PgListener::connect_with(&self.pool).await?;
            listener.listen("jobs").await?;
            spawn_worker(Self::drain(self.pool.clone(), listener, work));
        }
        self.has_listeners.store(true, Relaxed);
        Ok(stop_with_runtime())
    }

    async fn unfinished(&self) -> Result<u64> {
        count_in_postgres(&self.pool, COUNT).await
    }

    async fn analyze(&self) -> Result<()> {
        database::analyze(&self.pool).await
    }
}

pub struct RawSqlite {
    pool: SqlitePool,
    inserted: Arc<Notify>,
}

impl RawSqlite {
    pub async fn open(database: &Database) -> Result<Arc<dyn Store>> {
        let pool = database.sqlite_pool(Database::sqlite_pool_options()).await?;
        let schema = "
            create table jobs (id integer primary key, lease integer, payload text not null);
            create index waiting on jobs (id) where lease is null";
        sqlx::raw_sql(schema).execute(&pool).await?;
        Ok(Arc::new(Self { pool, inserted: Arc::default() }))
    }

    async fn insert(&self, statement: &'static str, json: String) -> Result<()> {
        sqlx::query(statement).bind(json).execute(&self.pool).await?;
        self.inserted.notify_one();
        Ok(())
    }

    async fn drain(pool: SqlitePool, inserted: Arc<Notify>, work: &'static Work) -> Result<()> {
        let claim = "
            update jobs set lease = unixepoch() + 30
            where id in (select id from jobs where lease is null order by id limit $1)
            returning id, payload";
        let delete = "delete from jobs where id in (select value from json_each($1))";
        loop {
            let claimed = sqlx::query_as(claim).bind(CLAIM_SIZE).fetch_all(&pool).await?;
            if claimed.is_empty() {
                inserted.notified().await;
                continue;
            }
            let ids = serde_json::to_string(&handle(claimed, work).await?)?;
            sqlx::query(delete).bind(ids).execute(&pool).await?;
        }
    }
}

#[async_trait]
impl Store for RawSqlite {
    async fn publish(&self, message: Message) -> Result<()> {
        let insert = "insert into jobs (payload) values ($1)";
        self.insert(insert, serde_json::to_string(&message)?).await
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        let insert = "insert into jobs (payload) select value from json_each($1)";
        self.insert(insert, serde_json::to_string(&messages)?).await
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        spawn_worker(Self::drain(self.pool.clone(), Arc::clone(&self.inserted), work));
        Ok(stop_with_runtime())
    }

    async fn unfinished(&self) -> Result<u64> {
        count_in_sqlite(&self.pool, COUNT).await
    }
}
