//! The in-memory job queues, behind one interface, and the measurements taken of them.

mod apalis;
mod ours;
mod plain_tokio;
mod taskvisor;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::Instrument;

pub use self::apalis::{ApalisInline, ApalisSpawning};
pub use self::ours::{Sidework, SideworkControlled, SideworkDyn, start_host, stop_host};
pub use self::plain_tokio::{BareChannel, ChannelAndSpawn, Spawn};
pub use self::taskvisor::Taskvisor;
use crate::contender::{Contender, Role, Timing};
use crate::process::on_fresh_runtime;
use crate::statistics::percentile;
use crate::work::{Body, Stop, Work, run_producers};

/// Long enough that no job reaches it: what is timed is arming and disarming.
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// A retried job succeeds on this attempt.
const ATTEMPTS: u32 = 3;
const LATENCY_SAMPLES: u64 = 300;

/// The guarantees that every contender is set up to give.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// How many jobs may wait.
    pub capacity: usize,
    /// How many jobs may run.
    pub workers: usize,
    pub control: Option<Control>,
}

#[derive(Clone, Copy, Debug)]
pub enum Control {
    Timeout,
    /// Each job fails twice, and is tried again with no backoff.
    Retries,
    /// Jobs take turns among this many keys.
    Keys(u64),
}

/// A queue that catches panics and gives each job a cancellation token of its own.
pub trait JobQueue: Clone + Send + Sync + 'static {
    const NAME: &'static str;
    const ROLE: Role;

    fn start(setup: Setup) -> impl Future<Output = Result<(Self, Stop)>>;

    /// Waits for room. `serial` is different for each job.
    fn enqueue(&self, work: &'static Work, serial: u64) -> impl Future<Output = Result<()>> + Send;
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub producers: u64,
    pub body: Body,
    pub setup: Setup,
}

impl Load {
    pub fn new(body: Body, producers: u64, workers: usize, capacity: usize) -> Self {
        Self { producers, body, setup: Setup { capacity, workers, control: None } }
    }

    pub fn with(mut self, control: Control) -> Self {
        self.setup.control = Some(control);
        self
    }

    /// Such as `empty/p4-w16-c100`.
    pub fn name(&self, kind: &str) -> String {
        format!("{kind}/p{}-w{}-c{}", self.producers, self.setup.workers, self.setup.capacity)
    }

    /// Jobs per second, from the first enqueue to the end of the last job.
    ///
    /// Without a number of `jobs`, each contender runs as many as fit the same time.
    pub fn throughput<Q: JobQueue>(self, jobs: Option<u64>) -> Contender<'static> {
        let run = move |jobs| on_fresh_runtime(self.run::<Q>(jobs));
        match jobs {
            Some(jobs) => {
                Contender::new(Q::NAME, Q::ROLE, move || Ok(vec![run(jobs)?.per_second()]))
            }
            None => Contender::self_sized(Q::NAME, Q::ROLE, run),
        }
    }

    async fn run<Q: JobQueue>(self, jobs: u64) -> Result<Timing> {
        let (queue, stop) = Q::start(self.setup).await?;
        let work = Work::new(self.body);
        let share = jobs.div_ceil(self.producers);

        let started = Instant::now();
        let items = run_producers(self.producers, |producer| {
            let queue = queue.clone();
            let produce = async move {
                for serial in producer * share..(producer + 1) * share {
                    queue.enqueue(work, serial).await?;
                }
                Ok(share)
            };
            produce.instrument(tracing::info_span!("request", producer))
        })
        .await?;
        work.block_until(items, started)?;
        let elapsed = started.elapsed();

        stop.await?;
        work.ensure_ran(items)?;
        Ok(Timing { items, elapsed })
    }
}

/// The p50 and p99 of the microseconds from enqueue to start, on an idle queue.
pub fn latency<Q: JobQueue>(setup: Setup) -> Contender<'static> {
    Contender::new(Q::NAME, Q::ROLE, move || on_fresh_runtime(sample_latency::<Q>(setup)))
}

async fn sample_latency<Q: JobQueue>(setup: Setup) -> Result<Vec<f64>> {
    let (queue, stop) = Q::start(setup).await?;
    let work = Work::new(Body::RecordStart);
    let producer = tokio::spawn(async move {
        let mut sent = Vec::with_capacity(LATENCY_SAMPLES as usize);
        for serial in 0..LATENCY_SAMPLES {
            // Long enough for every worker to go back to sleep.
            tokio::time::sleep(Duration::from_millis(1)).await;
            sent.push(Instant::now());
            queue.enqueue(work, serial).await?;
        }
        anyhow::Ok(sent)
    });
    let sent = producer.await??;
    work.block_until(LATENCY_SAMPLES, Instant::now())?;
    stop.await?;
    work.ensure_ran(LATENCY_SAMPLES)?;

    let latencies = work.latencies_since(&sent);
    Ok(vec![percentile(&latencies, 0.5), percentile(&latencies, 0.99)])
}

/// The job of [`Control::Retries`]. Clones share the count of attempts.
#[derive(Clone, Debug)]
struct FlakyJob {
    work: &'static Work,
    attempts: Arc<AtomicU32>,
}

impl FlakyJob {
    fn new(work: &'static Work) -> Self {
        Self { work, attempts: Arc::default() }
    }

    async fn attempt(self) -> Result<(), &'static str> {
        if self.attempts.fetch_add(1, Relaxed) + 1 < ATTEMPTS {
            return Err("not yet");
        }
        self.work.run().await;
        Ok(())
    }
}

/// Runs `work` as a job that was handed `token`, which lives as long as the job does.
pub async fn run_holding<T>(token: T, work: &'static Work) {
    work.run().await;
    drop(token);
}
