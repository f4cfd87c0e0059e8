//! riverqueue, with many workers and almost no fetch cooldown.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use riverqueue::migrate::PostgresMigrator;
use riverqueue::{BoxError, Client, Job, JobArgs, QueueConfig, WorkOutcome, Workers};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

use crate::database::{self, Database, count_in_postgres};
use crate::work::{Stop, Work};
use crate::workload::{Message, Store};

/// Also the least time between two notifications of a client that inserts.
const FETCH_COOLDOWN: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, Deserialize, JobArgs, Serialize)]
#[river(kind = "message")]
struct Arguments {
    text: String,
}

impl From<Message> for Arguments {
    fn from(Message { text }: Message) -> Self {
        Self { text }
    }
}

pub struct River {
    pool: PgPool,
    client: Client,
    working_client: OnceLock<Client>,
}

impl River {
    pub async fn open(database: &Database) -> Result<Arc<dyn Store>> {
        let pool = database.postgres_pool().await?;
        PostgresMigrator::new(pool.clone()).migrate_up().await?;
        // With no workers to wake, the default cooldown is the faster one: it notifies less.
        let client = Client::builder(pool.clone()).build()?;
        Ok(Arc::new(Self { pool, client, working_client: OnceLock::new() }))
    }

    fn client(&self) -> &Client {
        self.working_client.get().unwrap_or(&self.client)
    }
}

#[async_trait]
impl Store for River {
    async fn publish(&self, message: Message) -> Result<()> {
        self.client().insert(Arguments::from(message)).await?;
        Ok(())
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        let jobs: Vec<_> = messages.into_iter().map(Arguments::from).collect();
        self.client().insert_many(jobs).await?;
        Ok(())
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        let mut workers = Workers::new();
        workers.add_fn(move |_, _: Job<Arguments>| async move {
            work.run().await;
            Ok::<_, BoxError>(WorkOutcome::Complete)
        })?;
        let client = Client::builder(self.pool.clone())
            .workers(workers)
            .fetch_cooldown(FETCH_COOLDOWN)
            .queue("default", QueueConfig::new(500))
            .build()?;
        let mut running = self.working_client.get_or_init(|| client).start()?;
        Ok(Box::pin(async move { Ok(running.stop().await?) }))
    }

    async fn unfinished(&self) -> Result<u64> {
        let query = "select count(*) from river_job where state <> 'completed'";
        count_in_postgres(&self.pool, query).await
    }

    async fn analyze(&self) -> Result<()> {
        database::analyze(&self.pool).await
    }
}
