//! What each control costs for one item, when a thousand or a million are held at once.
//!
//! The cost is CPU time, because delays and backoffs spend most of their wall time asleep.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use sidework::{Host, Job, JobError, Priority, Queue, Retry, Settings};
use sidework_benches::contender::{Contender, Role};
use sidework_benches::options::Options;
use sidework_benches::process::{CpuStopwatch, on_fresh_runtime};
use sidework_benches::queues::{TIMEOUT, run_holding, stop_host};
use sidework_benches::table::{Ratio, Table};
use sidework_benches::work::{Body, Work, run_producers};

const WORKERS: usize = 16;
/// Small batches are repeated up to this many items, or start-up would be most of their cost.
const FEWEST_ITEMS: u64 = 20_000;
const HOLD_FOR_EACH_ITEM: Duration = Duration::from_nanos(1_500);
const HOLD_DOUBLINGS: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
enum Control {
    Plain,
    Name,
    Timeout,
    Delay,
    Retry,
    DistinctKeys,
    OneKey,
    Unique,
    Priority,
    RateLimit,
    Handle,
    Blocking,
}

const CONTROLS: [(&str, Control); 12] = [
    ("plain", Control::Plain),
    ("name", Control::Name),
    ("timeout", Control::Timeout),
    ("delay", Control::Delay),
    ("pending-retry", Control::Retry),
    ("distinct-keys", Control::DistinctKeys),
    ("one-key", Control::OneKey),
    ("unique", Control::Unique),
    ("priority", Control::Priority),
    ("rate-limit", Control::RateLimit),
    ("handle", Control::Handle),
    ("blocking", Control::Blocking),
];

pub fn measure(options: &Options) -> Result<()> {
    let title = "Each control alone (ns of CPU for each job)";
    let mut table = Table::new(options, title, Ratio::Named("growth")).default_rounds(3).note(
        "All the jobs are held at once: deferred, or waiting in a paused queue. A cost of log n \
         grows 2x from the first column to the second.",
    );
    for (name, control) in CONTROLS {
        let holding = |column, role, items| {
            Contender::new(column, role, move || Ok(vec![cost_of_each(control, items)?]))
        };
        let mut contenders = vec![holding("thousand", Role::Peer, 1_000)];
        // A blocking job's cost is the hand-over to a thread, which no backlog changes.
        if control != Control::Blocking {
            contenders.push(holding("million", Role::Subject, 1_000_000));
        }
        table.measure(&format!("scale/{name}"), contenders)?;
    }
    table.print();
    Ok(())
}

/// Lengthens delays and backoffs until the last job is deferred before the first is due.
fn cost_of_each(control: Control, items: u64) -> Result<f64> {
    let shortest = Duration::from_millis(5) + HOLD_FOR_EACH_ITEM * items as u32;
    for doublings in 0..HOLD_DOUBLINGS {
        let batch = Batch { control, items, hold: shortest * (1 << doublings) };
        if let Some(cost) = on_fresh_runtime(batch.measure())? {
            return Ok(cost);
        }
    }
    bail!("{items} jobs were never deferred at once")
}

#[derive(Clone, Copy)]
struct Batch {
    control: Control,
    items: u64,
    /// How long a delay or a backoff lasts.
    hold: Duration,
}

impl Batch {
    /// Gives nothing if the hold was too short.
    async fn measure(self) -> Result<Option<f64>> {
        let mut settings = Settings::new()
            .capacity(self.items as usize)
            .max_deferred(self.items as usize)
            .concurrency(WORKERS);
        if self.control == Control::RateLimit {
            // Never reached: what is timed is the limiter's bookkeeping.
            settings = settings.rate_limit(100_000_000, Duration::from_secs(1));
        }
        let host = Host::builder().queue("bench", settings).start().await?;
        let queue = host.named_queue("bench")?;

        let batches = FEWEST_ITEMS.div_ceil(self.items);
        let cpu = CpuStopwatch::start();
        let mut all_held = true;
        for _ in 0..batches {
            all_held &= self.run(&queue).await?;
        }
        let cost = cpu.elapsed().as_nanos() as f64 / (batches * self.items) as f64;

        stop_host(host).await?;
        Ok(all_held.then_some(cost))
    }

    /// Tells whether the jobs were held at once.
    async fn run(self, queue: &Queue) -> Result<bool> {
        let (work, failures) = (Work::new(Body::Empty), Work::new(Body::Empty));
        let defers = matches!(self.control, Control::Delay | Control::Retry);
        if !defers {
            queue.pause();
        }

        let started = Instant::now();
        run_producers(1, |_| self.produce(queue.clone(), work, failures)).await?;
        if self.control == Control::Retry {
            failures.block_until(self.items, started)?;
        }
        // Jitter may bring a few retries forward.
        let all_held = work.finished() <= self.items / 20;

        work.block_until(self.items, started)?;
        work.ensure_ran(self.items)?;
        Ok(all_held || !defers)
    }

    async fn produce(
        self,
        queue: Queue,
        work: &'static Work,
        failures: &'static Work,
    ) -> Result<u64> {
        let mut handles = Vec::new();
        for serial in 0..self.items {
            let plain = || Job::new(move |token| run_holding(token, work));
            let job = match self.control {
                Control::Plain | Control::RateLimit => plain(),
                Control::Name => plain().name("named"),
                Control::Timeout => plain().timeout(TIMEOUT),
                Control::Delay => plain().delay(self.hold + self.scatter(serial)),
                Control::Retry => self.failing_once(work, failures),
                Control::DistinctKeys => plain().key(serial.to_string()),
                Control::OneKey => plain().key("key"),
                Control::Unique => plain().unique(serial.to_string()),
                Control::Priority => plain().priority(match serial % 3 {
                    0 => Priority::High,
                    1 => Priority::Normal,
                    _ => Priority::Low,
                }),
                Control::Blocking => Job::blocking(move |_token| work.count_run()),
                Control::Handle => {
                    let (job, handle) = plain().with_handle();
                    handles.push(handle);
                    job
                }
            };
            queue.submit(job).await?;
        }
        queue.resume();
        for handle in handles {
            handle.await?;
        }
        Ok(self.items)
    }

    /// Makes jobs fall due in another order than they came in, which is the hard case for a timer.
    fn scatter(self, serial: u64) -> Duration {
        const LARGE_PRIME: u64 = 2_654_435_761;
        Duration::from_nanos(serial * LARGE_PRIME % self.items * 200)
    }

    fn failing_once(self, work: &'static Work, failures: &'static Work) -> Job {
        let has_failed = AtomicBool::new(false);
        Job::retrying(Retry::attempts(2).backoff(self.hold, self.hold), move |token| {
            let is_retry = has_failed.swap(true, Relaxed);
            async move {
                if !is_retry {
                    failures.count_run();
                    return Err(JobError::from("not yet"));
                }
                run_holding(token, work).await;
                Ok(())
            }
        })
    }
}
