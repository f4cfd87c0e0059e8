//! graphile_worker, with local queues and batched completion.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use graphile_worker::{
    IntoTaskHandlerResult, JobSpec, LocalQueueConfig, TaskHandler, WorkerContext, WorkerOptions,
    WorkerUtils,
};
use sqlx::PgPool;

use crate::database::{self, Database, count_in_postgres};
use crate::work::{Stop, Work};
use crate::workload::{Message, Store};

impl TaskHandler for Message {
    const IDENTIFIER: &'static str = "message";

    async fn run(self, context: WorkerContext) -> impl IntoTaskHandlerResult {
        let work = *context.get_ext::<&'static Work>().ok_or("the worker was given no work")?;
        work.run().await;
        Ok::<(), &str>(())
    }
}

pub struct Graphile {
    pool: PgPool,
    client: WorkerUtils,
}

fn worker_options(pool: &PgPool) -> WorkerOptions {
    let options = WorkerOptions::default().pg_pool(pool.clone());
    options.listen_os_shutdown_signals(false).define_job::<Message>()
}

impl Graphile {
    pub async fn open(database: &Database) -> Result<Arc<dyn Store>> {
        let pool = database.postgres_pool().await?;
        // A worker that never runs: making one migrates the schema and registers the task.
        let client = worker_options(&pool).init().await?.create_utils();
        Ok(Arc::new(Self { pool, client }))
    }
}

#[async_trait]
impl Store for Graphile {
    async fn publish(&self, message: Message) -> Result<()> {
        self.client.add_job(message, JobSpec::default()).await?;
        Ok(())
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        let spec = JobSpec::default();
        let jobs: Vec<_> = messages.into_iter().map(|message| (message, &spec)).collect();
        self.client.add_jobs(&jobs).await?;
        Ok(())
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        let options = worker_options(&self.pool)
            .concurrency(24)
            .local_queue(LocalQueueConfig::default().with_size(2_000).with_queue_count(2))
            .complete_job_batch_delay(Duration::from_millis(5))
            .add_extension(work);
        let worker = Arc::new(options.init().await?);
        let running = Arc::clone(&worker);
        let running = tokio::spawn(async move { running.run().await });
        Ok(Box::pin(async move {
            worker.request_shutdown();
            running.await?.context("the worker failed")
        }))
    }

    async fn unfinished(&self) -> Result<u64> {
        count_in_postgres(&self.pool, "select count(*) from graphile_worker._private_jobs").await
    }

    async fn analyze(&self) -> Result<()> {
        database::analyze(&self.pool).await
    }
}
