//! Readings of this process, and the runtime that a measurement runs on.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cpu_time::{ProcessTime, ThreadTime};

pub const MEGABYTE: f64 = 1_000_000.0;

/// Runs `measurement` on a new multi-thread runtime, so that no task outlives its measurement.
///
/// The future itself runs on the calling thread, which is none of the runtime's workers: it may
/// block without holding up the contender.
pub fn on_fresh_runtime<T>(measurement: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Runtime::new()?.block_on(measurement)
}

pub fn resident_bytes() -> Result<f64> {
    let usage = memory_stats::memory_stats().context("this system does not report memory use")?;
    Ok(usage.physical_mem as f64)
}

/// The CPU time of every thread but the calling one, which only watches the others.
#[derive(Debug)]
pub struct CpuStopwatch {
    process: ProcessTime,
    watcher: ThreadTime,
}

impl CpuStopwatch {
    pub fn start() -> Self {
        Self { watcher: ThreadTime::now(), process: ProcessTime::now() }
    }

    pub fn elapsed(&self) -> Duration {
        self.process.elapsed().saturating_sub(self.watcher.elapsed())
    }
}

/// The percentage of one core that the other threads use when left alone, once start-up is over.
pub fn idle_cpu_percent() -> f64 {
    std::thread::sleep(Duration::from_millis(500));
    let (cpu, started) = (CpuStopwatch::start(), Instant::now());
    std::thread::sleep(Duration::from_secs(3));
    100.0 * cpu.elapsed().div_duration_f64(started.elapsed())
}

/// The most that has been resident so far, as Linux has counted it.
pub fn peak_resident_bytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}
