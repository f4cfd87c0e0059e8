//! What every contender runs, and how the harness learns that it ran.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::BoxFuture;

const STALL_LIMIT: Duration = Duration::from_secs(30);
const SHARDS: usize = 16;

/// Stops a contender when awaited, and fails if the contender's own accounting shows a loss.
pub type Stop = BoxFuture<'static, Result<()>>;

/// The [`Stop`] of a contender that needs nothing but the end of its runtime.
pub fn stop_with_runtime() -> Stop {
    Box::pin(async { Ok(()) })
}

/// What one job or handler does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Empty,
    Yield,
    Sleep(Duration),
    /// This many dependent multiplications: a fixed amount of work, however it is scheduled.
    Compute(u32),
    RecordStart,
}

/// A body, and the count of its finished runs.
///
/// Threads count in cache lines of their own. One shared counter would cost more than an empty
/// job does, and hide the differences between contenders.
#[derive(Debug)]
pub struct Work {
    body: Body,
    finished: [Shard; SHARDS],
    starts: Mutex<Vec<Instant>>,
}

#[derive(Debug, Default)]
#[repr(align(128))]
struct Shard(AtomicU64);

static NEXT_SHARD: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SHARD: usize = NEXT_SHARD.fetch_add(1, Relaxed) % SHARDS;
}

impl Work {
    /// Leaked, so that handing it to a job touches no shared reference count.
    pub fn new(body: Body) -> &'static Self {
        Box::leak(Box::new(Self { body, finished: Default::default(), starts: Mutex::default() }))
    }

    pub async fn run(&self) {
        match self.body {
            Body::Empty => {}
            Body::Yield => tokio::task::yield_now().await,
            // Boxed, so that the other bodies' futures do not carry a timer's bytes.
            Body::Sleep(duration) => Box::pin(tokio::time::sleep(duration)).await,
            Body::Compute(steps) => compute(steps),
            Body::RecordStart => self.starts.lock().unwrap().push(Instant::now()),
        }
        self.count_run();
    }

    /// Counts a run without the body, for callers that cannot await.
    pub fn count_run(&self) {
        SHARD.with(|&shard| self.finished[shard].0.fetch_add(1, Relaxed));
    }

    pub fn finished(&self) -> u64 {
        self.finished.iter().map(|shard| shard.0.load(Relaxed)).sum()
    }

    /// Blocks until `runs` have finished, and fails if they stop coming.
    ///
    /// It looks at intervals of 1/200 of the time since `started`, which bounds both the error of
    /// a timing and the CPU that looking takes from the contender.
    pub fn block_until(&self, runs: u64, started: Instant) -> Result<()> {
        let (mut seen, mut seen_at) = (0, Instant::now());
        loop {
            let finished = self.finished();
            if finished >= runs {
                return Ok(());
            }
            if finished > seen {
                (seen, seen_at) = (finished, Instant::now());
            }
            ensure!(seen_at.elapsed() < STALL_LIMIT, "stalled after {finished} of {runs} runs");
            std::thread::sleep(started.elapsed() / 200);
        }
    }

    /// Fails if work was lost or ran twice.
    pub fn ensure_ran(&self, runs: u64) -> Result<()> {
        let finished = self.finished();
        ensure!(finished == runs, "{finished} runs instead of {runs}");
        Ok(())
    }

    /// Microseconds from each of `sent` to the matching start of a [`Body::RecordStart`].
    pub fn latencies_since(&self, sent: &[Instant]) -> Vec<f64> {
        let starts = self.starts.lock().unwrap();
        let latencies = starts.iter().zip(sent).map(|(&start, &sent)| start - sent);
        latencies.map(|latency| latency.as_secs_f64() * 1e6).collect()
    }
}

fn compute(steps: u32) {
    let mix = |state: u64, _| state.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(13) ^ 1;
    black_box((0..steps).fold(black_box(1), mix));
}

/// Spawns `producers` tasks, numbered from zero, and sums what they return.
pub async fn run_producers<F>(producers: u64, mut producer: impl FnMut(u64) -> F) -> Result<u64>
where
    F: Future<Output = Result<u64>> + Send + 'static,
{
    let tasks: Vec<_> = (0..producers).map(|number| tokio::spawn(producer(number))).collect();
    let mut produced = 0;
    for task in tasks {
        produced += task.await??;
    }
    Ok(produced)
}
