//! The memory that sidework holds, and the CPU that it uses when idle.
//!
//! A program apart, because counting allocations would slow the timed ones.

use std::alloc::System;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sidework::{Config, Context, Event, Host, Job};
use sidework_benches::options::Options;
use sidework_benches::process::{MEGABYTE, idle_cpu_percent, on_fresh_runtime, resident_bytes};
use sidework_benches::queues::{run_holding, start_host, stop_host};
use sidework_benches::table::abbreviate;
use sidework_benches::work::{Body, Work, run_producers};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio_util::sync::CancellationToken;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const HELD_JOBS: u64 = 100_000;

/// What was read, and its value.
type Readings = Vec<(String, f64)>;

fn main() -> Result<()> {
    let options = Options::from_command_line()?;
    println!("### Memory and idle CPU\n\n| workload | reading | value |\n|---|---|--:|");
    // First, because resident memory that an earlier workload freed would hide its growth.
    report(&options, "idle/1000-subscribers", idle_subscribers())?;
    report(&options, "idle/1024-workers", idle_workers())?;
    report(&options, "steady/10-million-jobs", steady_state())?;
    report(&options, "held/waiting", held_jobs(|job, _| job))?;
    report(&options, "held/delayed", held_jobs(|job, _| job.delay(Duration::from_secs(2))))?;
    report(&options, "held/distinct-keys", held_jobs(|job, serial| job.key(serial.to_string())))
}

fn report(
    options: &Options,
    workload: &str,
    measurement: impl Future<Output = Result<Readings>>,
) -> Result<()> {
    if options.selects_workload(workload) {
        for (reading, value) in on_fresh_runtime(measurement)? {
            println!("| {workload} | {reading} | {} |", abbreviate(value));
        }
    }
    Ok(())
}

fn heap_bytes() -> f64 {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as f64 - stats.bytes_deallocated as f64
}

#[derive(Serialize, Deserialize)]
struct Happened;

impl Event for Happened {
    const NAME: &'static str = "bench.happened";
}

/// Every subscriber handles one event first, so that nothing is still to be set up lazily.
async fn idle_subscribers() -> Result<Readings> {
    const SUBSCRIBERS: u64 = 1_000;
    let work = Work::new(Body::Empty);
    let (heap, resident) = (heap_bytes(), resident_bytes()?);
    let mut builder = Host::builder().config(Config::default());
    for number in 0..SUBSCRIBERS {
        let handler = move |_: Arc<Happened>, _: Context| work.run();
        builder = builder.subscribe(format!("subscriber-{number}"), handler);
    }
    let host = builder.start().await?;
    host.bus().publish(Happened).await?;
    work.block_until(SUBSCRIBERS, Instant::now())?;

    let readings = vec![
        ("CPU (% of a core)".into(), idle_cpu_percent()),
        ("heap (MB)".into(), (heap_bytes() - heap) / MEGABYTE),
        ("resident (MB)".into(), (resident_bytes()? - resident) / MEGABYTE),
    ];
    stop_host(host).await?;
    Ok(readings)
}

/// Every worker runs a job first, for the same reason.
async fn idle_workers() -> Result<Readings> {
    const WORKERS: usize = 1_024;
    let work = Work::new(Body::Sleep(Duration::from_millis(100)));
    let heap = heap_bytes();
    let host = start_host(100, WORKERS).await?;
    enqueue(&host, work, WORKERS as u64).await?;
    work.block_until(WORKERS as u64, Instant::now())?;

    let readings = vec![
        ("CPU (% of a core)".into(), idle_cpu_percent()),
        ("heap (MB)".into(), (heap_bytes() - heap) / MEGABYTE),
    ];
    stop_host(host).await?;
    Ok(readings)
}

async fn steady_state() -> Result<Readings> {
    let work = Work::new(Body::Empty);
    let heap = heap_bytes();
    let host = start_host(1_000, 16).await?;
    let mut readings = Readings::new();
    let mut jobs = 0;
    for millions in [1, 5, 10] {
        jobs += enqueue(&host, work, millions * 1_000_000 - jobs).await?;
        work.block_until(jobs, Instant::now())?;
        let (heap, resident) = (heap_bytes() - heap, resident_bytes()?);
        readings.push((format!("heap after {millions}M (KB)"), heap / 1e3));
        readings.push((format!("resident after {millions}M (MB)"), resident / MEGABYTE));
    }
    stop_host(host).await?;
    work.ensure_ran(jobs)?;
    Ok(readings)
}

async fn enqueue(host: &Host, work: &'static Work, jobs: u64) -> Result<u64> {
    run_producers(1, |_| {
        let queue = host.queue();
        async move {
            for _ in 0..jobs {
                queue.enqueue(move |token| run_holding(token, work)).await?;
            }
            Ok(jobs)
        }
    })
    .await
}

/// The heap for each job behind a busy worker, including whatever the host allocated ahead.
async fn held_jobs(control: fn(Job, u64) -> Job) -> Result<Readings> {
    let work = Work::new(Body::Empty);
    let closure = move |token: CancellationToken| run_holding(token, work);
    let own_bytes = size_of_val(&closure) + size_of_val(&closure(CancellationToken::new()));

    let heap = heap_bytes();
    let host = start_host(HELD_JOBS as usize, 1).await?;
    let queue = host.queue();
    let gate = CancellationToken::new();
    let gate_opened = gate.clone().cancelled_owned();
    queue.enqueue(move |_token| gate_opened).await?;
    for serial in 0..HELD_JOBS {
        queue.submit(control(Job::new(closure), serial)).await?;
    }
    let bytes = (heap_bytes() - heap) / HELD_JOBS as f64;

    gate.cancel();
    work.block_until(HELD_JOBS, Instant::now())?;
    stop_host(host).await?;
    work.ensure_ran(HELD_JOBS)?;
    Ok(vec![
        ("bytes for each job".into(), bytes),
        ("beyond its closure and future".into(), bytes - own_bytes as f64),
    ])
}
