//! One measurement of effectum, for the `stores` program.
//!
//! Takes a database file and a workload in JSON, and prints the figures in JSON.

// The same source as every other contender is measured with. Parts of it serve only those.
#[expect(dead_code)]
#[path = "../../src/statistics.rs"]
mod statistics;
#[expect(dead_code)]
#[path = "../../src/work.rs"]
mod work;
#[path = "../../src/bin/stores/workload.rs"]
mod workload;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use effectum::{Job, JobRunner, Queue, RunningJob, Worker};

use crate::work::{Stop, Work};
use crate::workload::{Message, Store, Workload};

const JOB_TYPE: &str = "message";
const STOP_LIMIT: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [file, workload] = arguments.as_slice() else { bail!("arguments: FILE WORKLOAD-JSON") };
    let workload: Workload = serde_json::from_str(workload)?;
    let figures = workload.measure(Arc::new(Effectum::open(Path::new(file)).await?)).await?;
    println!("{}", serde_json::to_string(&figures)?);
    Ok(())
}

struct Effectum(Queue);

impl Effectum {
    async fn open(file: &Path) -> Result<Self> {
        // effectum means to use WAL but misspells the pragma. The mode is kept in the file.
        let set_mode = "pragma journal_mode = wal";
        let mode: String =
            rusqlite::Connection::open(file)?.query_row(set_mode, [], |row| row.get(0))?;
        ensure!(mode == "wal", "the journal mode is {mode}");
        Ok(Self(Queue::new(file).await?))
    }
}

fn job_for(message: &Message) -> Result<Job> {
    Ok(Job::builder(JOB_TYPE).json_payload(message)?.build())
}

async fn handle(job: RunningJob, work: &'static Work) -> Result<(), effectum::Error> {
    job.json_payload::<Message>()?;
    work.run().await;
    Ok(())
}

#[async_trait]
impl Store for Effectum {
    async fn publish(&self, message: Message) -> Result<()> {
        self.0.add_job(job_for(&message)?).await?;
        Ok(())
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        self.0.add_jobs(messages.iter().map(job_for).collect::<Result<_>>()?).await?;
        Ok(())
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        let runner = JobRunner::builder(JOB_TYPE, handle).build();
        let worker = Worker::builder(&self.0, work).max_concurrency(1_000).jobs([runner]);
        let worker = worker.build().await?;
        Ok(Box::pin(async move { Ok(worker.unregister(Some(STOP_LIMIT)).await?) }))
    }

    async fn unfinished(&self) -> Result<u64> {
        let active = self.0.num_active_jobs().await?;
        Ok(active.pending + active.running)
    }

    async fn close(&self) -> Result<()> {
        Ok(self.0.close(STOP_LIMIT).await?)
    }
}
