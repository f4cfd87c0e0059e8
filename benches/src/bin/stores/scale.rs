//! sidework alone: a deep backlog, several processes, and many idle subscribers.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sidework_benches::process::{MEGABYTE, idle_cpu_percent, resident_bytes};
use sidework_benches::queues::stop_host;

use crate::database::{Database, Pool};
use crate::ours::{Shape, Sidework, start_host};
use crate::work::{Body, Work};
use crate::workload::{Message, SMALL_TEXT, all_acknowledged, fill};

/// Holds the database's URL in a process that is to be a worker, not the benchmark.
pub const WORKER_VARIABLE: &str = "BENCH_WORKER_URL";

const SLOW_DELIVERIES: u64 = 1_000;
const SLOW_HANDLER: Body = Body::Sleep(Duration::from_millis(100));

pub const BACKLOG_FIGURES: &[&str] =
    &["first 200,000 (deliveries/s)", "all (deliveries/s)", "peak resident memory (MB)"];

pub async fn deep_backlog(database: &Database, backlog: u64) -> Result<Vec<f64>> {
    const FIRST: u64 = 200_000;
    let store = Sidework::open(database, Shape::PLAIN).await?;
    let deliveries = fill(&store, SMALL_TEXT, backlog, Duration::MAX).await?;

    let work = Work::new(Body::Empty);
    let started = Instant::now();
    let stop = store.start_workers(work).await?;
    let (mut first_rate, mut peak_resident) = (0.0, 0.0_f64);
    for milestone in (0..=deliveries).step_by(FIRST as usize / 10) {
        // Counted from now, so that it looks often enough to see every milestone.
        work.block_until(milestone, Instant::now())?;
        peak_resident = peak_resident.max(resident_bytes()?);
        if milestone == FIRST {
            first_rate = work.finished() as f64 / started.elapsed().as_secs_f64();
        }
    }
    let elapsed = all_acknowledged(&*store).await? - started;

    stop.await?;
    store.close().await?;
    work.ensure_ran(deliveries)?;
    Ok(vec![first_rate, deliveries as f64 / elapsed.as_secs_f64(), peak_resident / MEGABYTE])
}

pub const SHARING_FIGURES: &[&str] = &["(deliveries/s)", "smallest share", "largest share"];

/// Slow deliveries, published to `processes` idle workers.
pub async fn sharing(database: &Database, processes: usize) -> Result<Vec<f64>> {
    let store = Sidework::open(database, Shape::PLAIN).await?;
    let workers = (0..processes).map(|_| WorkerProcess::start(&database.url()));
    let workers = workers.collect::<Result<Vec<_>>>()?;

    let messages = vec![Message::with_text_of(SMALL_TEXT); SLOW_DELIVERIES as usize];
    let started = Instant::now();
    store.publish_batch(messages).await?;
    let elapsed = all_acknowledged(&*store).await? - started;

    let mut shares = workers.into_iter().map(WorkerProcess::finish).collect::<Result<Vec<_>>>()?;
    store.close().await?;
    ensure!(shares.iter().sum::<u64>() == SLOW_DELIVERIES, "the workers ran {shares:?}");
    shares.sort_unstable();
    let rate = SLOW_DELIVERIES as f64 / elapsed.as_secs_f64();
    Ok(vec![rate, shares[0] as f64, shares[processes - 1] as f64])
}

/// This program again, in [`serve_as_worker`].
struct WorkerProcess {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl WorkerProcess {
    /// Returns once the worker's host has started.
    fn start(url: &str) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .env(WORKER_VARIABLE, url)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        ensure!(output.read_line(&mut String::new())? > 0, "a worker process did not start");
        Ok(Self { child, output })
    }

    /// Gives the number of deliveries that it ran.
    fn finish(mut self) -> Result<u64> {
        // Waiting closes the worker's input, which is its signal to stop.
        ensure!(self.child.wait()?.success(), "a worker process failed");
        Ok(std::io::read_to_string(self.output)?.trim().parse()?)
    }
}

/// Works until its input closes, so it also ends if the benchmark dies.
pub async fn serve_as_worker(url: &str) -> Result<()> {
    let work = Work::new(SLOW_HANDLER);
    let host = start_host(url, 1, Some(work)).await?;
    println!("started");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    stop_host(host).await?;
    println!("{}", work.finished());
    Ok(())
}

/// SQLite has no server to count connections, so it gives the first figure only.
pub const IDLE_FIGURES: &[&str] = &["CPU (% of a core)", "connections"];

pub async fn idle(database: &Database) -> Result<Vec<f64>> {
    let host = start_host(&database.url(), 100, Some(Work::new(Body::Empty))).await?;
    let mut figures = vec![idle_cpu_percent()];
    if let Database::Postgres { .. } = database {
        let others = "
            select count(*) from pg_stat_activity
            where datname = current_database() and backend_type = 'client backend'
              and pid <> pg_backend_pid()";
        figures.push(Pool::open(database).await?.count(others).await? as f64);
    }
    stop_host(host).await?;
    Ok(figures)
}
