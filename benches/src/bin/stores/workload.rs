//! What a durable store must offer to be measured, and the measurements that all of them share.
//!
//! The effectum program compiles this file too, so it may use nothing but `work` and `statistics`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::statistics::percentile;
use crate::work::{Body, Stop, Work, run_producers};

pub const BATCH: usize = 500;
/// With its JSON around it, a message is about 100 bytes.
pub const SMALL_TEXT: usize = 88;

const WARM_UP: Duration = Duration::from_millis(100);
const PUBLISHING_TIME: Duration = Duration::from_millis(400);
/// A backlog stops growing at this size or after this time, so that slow contenders end too.
const BACKLOG: u64 = 100_000;
const FILLING_TIME: Duration = Duration::from_millis(1_500);
const ACKNOWLEDGING_LIMIT: Duration = Duration::from_secs(30);
const LATENCY_SAMPLES: u64 = 100;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub text: String,
}

impl Message {
    /// Random letters, because PostgreSQL would compress a repeated one to nothing.
    pub fn with_text_of(bytes: usize) -> Self {
        Self { text: std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect() }
    }
}

/// A store on an empty database of its own.
#[async_trait]
pub trait Store: Send + Sync {
    /// Returns once the message is committed.
    async fn publish(&self, message: Message) -> Result<()>;

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()>;

    /// Starts handlers that decode each message, then run `work`.
    async fn start_workers(&self, work: &'static Work) -> Result<Stop>;

    /// How many deliveries the database shows as waiting or running.
    async fn unfinished(&self) -> Result<u64>;

    /// Brings the query planner's statistics up to date, as a server would on its own in time.
    async fn analyze(&self) -> Result<()> {
        Ok(())
    }

    fn deliveries_for_each_message(&self) -> u64 {
        1
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Workload {
    /// Messages per second, with no workers running.
    Publish { tasks: u64, batch: usize, text_bytes: usize },
    /// Deliveries per second, from the workers' start until the database shows none unfinished.
    Drain { text_bytes: usize },
    /// The p50 and p99 of the microseconds from the call to publish to the handler's start.
    Latency,
}

impl Workload {
    pub async fn measure(self, store: Arc<dyn Store>) -> Result<Vec<f64>> {
        let figures = match self {
            Self::Publish { tasks, batch, text_bytes } => {
                let message = Message::with_text_of(text_bytes);
                vec![publishing_rate(&store, Publishing { tasks, batch, message }).await?]
            }
            Self::Drain { text_bytes } => {
                let deliveries = fill(&store, text_bytes, BACKLOG, FILLING_TIME).await?;
                vec![draining_rate(&*store, deliveries, Work::new(Body::Empty)).await?]
            }
            Self::Latency => latency(&store).await?,
        };
        store.close().await?;
        Ok(figures)
    }
}

struct Publishing {
    tasks: u64,
    batch: usize,
    message: Message,
}

impl Publishing {
    /// Each task ends at `most` messages or after `time`. Gives the number that all published.
    async fn run(&self, store: &Arc<dyn Store>, most: u64, time: Duration) -> Result<u64> {
        let started = Instant::now();
        run_producers(self.tasks, |_| {
            let (store, batch, message) = (Arc::clone(store), self.batch, self.message.clone());
            async move {
                let mut published = 0;
                while published < most && started.elapsed() < time {
                    match batch {
                        1 => store.publish(message.clone()).await?,
                        _ => store.publish_batch(vec![message.clone(); batch]).await?,
                    }
                    published += batch as u64;
                }
                Ok(published)
            }
        })
        .await
    }
}

async fn publishing_rate(store: &Arc<dyn Store>, publishing: Publishing) -> Result<f64> {
    let warming = publishing.run(store, u64::MAX, WARM_UP).await?;
    let started = Instant::now();
    let timed = publishing.run(store, u64::MAX, PUBLISHING_TIME).await?;
    let elapsed = started.elapsed();
    ensure_stored(&**store, warming + timed).await?;
    Ok(timed as f64 / elapsed.as_secs_f64())
}

/// Builds a backlog of `most` deliveries, or what fits in `time`, and gives its size.
pub async fn fill(
    store: &Arc<dyn Store>,
    text_bytes: usize,
    most: u64,
    time: Duration,
) -> Result<u64> {
    let message = Message::with_text_of(text_bytes);
    let messages = most / store.deliveries_for_each_message();
    let published =
        Publishing { tasks: 1, batch: BATCH, message }.run(store, messages, time).await?;
    store.analyze().await?;
    ensure_stored(&**store, published).await
}

/// Gives the number of deliveries.
async fn ensure_stored(store: &dyn Store, messages: u64) -> Result<u64> {
    let (expected, stored) =
        (messages * store.deliveries_for_each_message(), store.unfinished().await?);
    ensure!(stored == expected, "{stored} deliveries stored instead of {expected}");
    Ok(stored)
}

pub async fn draining_rate(store: &dyn Store, deliveries: u64, work: &'static Work) -> Result<f64> {
    let started = Instant::now();
    let stop = store.start_workers(work).await?;
    work.block_until(deliveries, started)?;
    let elapsed = all_acknowledged(store).await? - started;
    stop.await?;
    work.ensure_ran(deliveries)?;
    Ok(deliveries as f64 / elapsed.as_secs_f64())
}

/// Gives the start of the first count that found nothing: counting is slow in some schemas.
pub async fn all_acknowledged(store: &dyn Store) -> Result<Instant> {
    let started = Instant::now();
    loop {
        let asked = Instant::now();
        let unfinished = store.unfinished().await?;
        if unfinished == 0 {
            return Ok(asked);
        }
        ensure!(started.elapsed() < ACKNOWLEDGING_LIMIT, "{unfinished} were never acknowledged");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

async fn latency(store: &Arc<dyn Store>) -> Result<Vec<f64>> {
    let work = Work::new(Body::RecordStart);
    let stop = store.start_workers(work).await?;
    // Listeners connect in the background.
    tokio::time::sleep(Duration::from_millis(200)).await;

    let (publisher, message) = (Arc::clone(store), Message::with_text_of(SMALL_TEXT));
    let publishing = tokio::spawn(async move {
        let mut sent = Vec::new();
        for _ in 0..LATENCY_SAMPLES {
            let message = message.clone();
            sent.push(Instant::now());
            publisher.publish(message).await?;
            // Long enough for the delivery to be acknowledged, and the workers to be idle again.
            tokio::time::sleep(Duration::from_millis(6)).await;
        }
        anyhow::Ok(sent)
    });
    let sent = publishing.await??;
    work.block_until(LATENCY_SAMPLES, Instant::now())?;
    all_acknowledged(&**store).await?;
    stop.await?;
    work.ensure_ran(LATENCY_SAMPLES)?;

    let latencies = work.latencies_since(&sent);
    Ok(vec![percentile(&latencies, 0.5), percentile(&latencies, 0.99)])
}
