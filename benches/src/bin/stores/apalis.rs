//! apalis-postgres and apalis-sqlite, with large fetches, no task locks and wake-ups on insert.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use apalis::prelude::*;
use apalis_postgres::PostgresStorage;
use apalis_sqlite::SqliteStorage;
use async_trait::async_trait;
use futures::channel::mpsc;
use sqlx::sqlite::SqliteOperation;
use sqlx::{PgPool, SqlitePool};

use crate::database::{self, Database, count_in_postgres, count_in_sqlite};
use crate::work::{Stop, Work, stop_with_runtime};
use crate::workload::{Message, Store};

const QUEUE: &str = "bench";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

async fn handle(_: Message, work: Data<&'static Work>) -> Result<(), BoxDynError> {
    work.run().await;
    Ok(())
}

pub struct ApalisPostgres(PgPool);

impl ApalisPostgres {
    pub async fn open(database: &Database) -> Result<Arc<dyn Store>> {
        let pool = database.postgres_pool().await?;
        PostgresStorage::setup(&pool).await?;
        Ok(Arc::new(Self(pool)))
    }

    fn storage(&self) -> PostgresStorage<Message> {
        let config = apalis_postgres::Config::default().queue(QUEUE);
        PostgresStorage::new(&self.0).with_config(config.batch_size(5_000).lock_tasks(false))
    }
}

#[async_trait]
impl Store for ApalisPostgres {
    async fn publish(&self, message: Message) -> Result<()> {
        Ok(self.storage().push(message).await?)
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        Ok(self.storage().push_bulk(messages).await?)
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        let backend = self.storage().with_pubsub().poll_with_interval(POLL_INTERVAL);
        tokio::spawn(WorkerBuilder::new("bench").backend(backend).data(work).build(handle).run());
        Ok(stop_with_runtime())
    }

    async fn unfinished(&self) -> Result<u64> {
        count_in_postgres(&self.0, "select count(*) from apalis.jobs where status <> 'Done'").await
    }

    async fn analyze(&self) -> Result<()> {
        database::analyze(&self.0).await
    }
}

pub struct ApalisSqlite {
    pool: SqlitePool,
    inserts: Mutex<Option<mpsc::Receiver<()>>>,
}

impl ApalisSqlite {
    pub async fn open(database: &Database) -> Result<Arc<dyn Store>> {
        // apalis's own update hook comes with a pool of ten connections that cannot be changed.
        let (inserted, inserts) = mpsc::channel(0);
        let options = Database::sqlite_pool_options().after_connect(move |connection, _| {
            let mut inserted = inserted.clone();
            Box::pin(async move {
                connection.lock_handle().await?.set_update_hook(move |change| {
                    if change.operation == SqliteOperation::Insert {
                        // If the channel is full, a wake-up is already on its way.
                        let _ = inserted.try_send(());
                    }
                });
                Ok(())
            })
        });
        let pool = database.sqlite_pool(options).await?;
        SqliteStorage::setup(&pool).await?;
        // Its set-up turns syncing off, and makes an index that slows a drain many times over.
        sqlx::raw_sql("pragma synchronous = full; drop index LIdx").execute(&pool).await?;
        Ok(Arc::new(Self { pool, inserts: Mutex::new(Some(inserts)) }))
    }

    fn storage(&self) -> SqliteStorage<Message> {
        let config = apalis_sqlite::Config::default().queue(QUEUE);
        SqliteStorage::new(&self.pool).with_config(config.batch_size(1_000).lock_tasks(false))
    }
}

#[async_trait]
impl Store for ApalisSqlite {
    async fn publish(&self, message: Message) -> Result<()> {
        Ok(self.storage().push(message).await?)
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        Ok(self.storage().push_bulk(messages).await?)
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        let inserts = self.inserts.lock().unwrap().take().context("workers were started twice")?;
        let backend = self.storage().poll_with_stream(inserts).poll_with_interval(POLL_INTERVAL);
        tokio::spawn(WorkerBuilder::new("bench").backend(backend).data(work).build(handle).run());
        Ok(stop_with_runtime())
    }

    async fn unfinished(&self) -> Result<u64> {
        count_in_sqlite(&self.pool, "select count(*) from Jobs where status <> 'Done'").await
    }
}
