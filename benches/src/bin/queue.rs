//! The work queue beside its peers.
//!
//! A workload named `empty/p4-w16-c100` has empty jobs, 4 producers, 16 workers and capacity 100.

use std::time::Duration;

use anyhow::Result;
use sidework_benches::contender::Contender;
use sidework_benches::options::Options;
use sidework_benches::queues::{
    ApalisInline, ApalisSpawning, BareChannel, ChannelAndSpawn, Load, Setup, Sidework, SideworkDyn,
    Spawn, Taskvisor, latency,
};
use sidework_benches::table::{Ratio, Table};
use sidework_benches::work::Body;

/// Producers, workers and capacity.
type Shape = (u64, usize, usize);

const EMPTY_SHAPES: [Shape; 8] = [
    (1, 1, 1),
    (1, 1, 100),
    (1, 16, 10_000),
    (4, 4, 1_000),
    (8, 16, 1),
    (32, 1, 10_000),
    (32, 16, 100),
    (32, 1_024, 10_000),
];
const YIELD_SHAPES: [Shape; 3] = [(1, 1, 100), (4, 16, 1_000), (32, 1_024, 10_000)];

fn main() -> Result<()> {
    let options = Options::from_command_line()?;
    where_overhead_dominates(&options)?;
    where_jobs_dominate(&options)?;
    idle_latency(&options)?;
    // Last, because a global subscriber cannot be taken out again.
    with_tracing_subscriber(&options)
}

fn sidework_and_peers(load: Load, jobs: Option<u64>) -> Vec<Contender<'static>> {
    vec![
        load.throughput::<Sidework>(jobs),
        load.throughput::<Spawn>(jobs),
        load.throughput::<ChannelAndSpawn>(jobs),
        load.throughput::<ApalisInline>(jobs),
        load.throughput::<ApalisSpawning>(jobs),
        load.throughput::<Taskvisor>(jobs),
    ]
}

fn where_overhead_dominates(options: &Options) -> Result<()> {
    let mut table = Table::new(options, "Where overhead dominates (jobs/s)", Ratio::OfRates).note(
        "`p`, `w` and `c` are producers, workers and capacity. Neither `sidework-dyn` (through \
         `Arc<dyn BackgroundTaskQueue>`) nor `bare-mpsc` (one loop with no token, panic capture \
         or accounting) is part of the ratio.",
    );
    let kinds = [("empty", Body::Empty, &EMPTY_SHAPES[..]), ("yield", Body::Yield, &YIELD_SHAPES)];
    for (kind, body, shapes) in kinds {
        for &(producers, workers, capacity) in shapes {
            let load = Load::new(body, producers, workers, capacity);
            let mut contenders = sidework_and_peers(load, None);
            contenders.insert(1, load.throughput::<SideworkDyn>(None));
            // One loop is no limit for several workers whose jobs wait.
            if body == Body::Empty || workers == 1 {
                contenders.push(load.throughput::<BareChannel>(None));
            }
            table.measure(&load.name(kind), contenders)?;
        }
    }
    table.print();
    Ok(())
}

fn where_jobs_dominate(options: &Options) -> Result<()> {
    let mut table = Table::new(options, "Where the jobs dominate (jobs/s)", Ratio::OfRates);
    let sleep = |milliseconds| Body::Sleep(Duration::from_millis(milliseconds));
    // Every contender gets the same number of jobs: the last, partly filled wave of workers
    // would otherwise weigh differently on each.
    let workloads = [
        ("sleep-1ms", Load::new(sleep(1), 1, 16, 100), 800),
        ("sleep-10ms", Load::new(sleep(10), 32, 1_024, 10_000), 8_192),
        ("compute-short", Load::new(Body::Compute(30_000), 1, 2, 100), 4_000),
        ("compute-long", Load::new(Body::Compute(600_000), 4, 16, 1_000), 200),
    ];
    for (kind, load, jobs) in workloads {
        table.measure(&load.name(kind), sidework_and_peers(load, Some(jobs)))?;
    }
    table.print();
    Ok(())
}

fn idle_latency(options: &Options) -> Result<()> {
    let mut table = Table::new(options, "Enqueue to start on an idle queue (µs)", Ratio::OfTimes)
        .figures(&["p50", "p99"]);
    for workers in [1, 16] {
        let setup = Setup { capacity: 100, workers, control: None };
        let contenders = vec![latency::<Sidework>(setup), latency::<ChannelAndSpawn>(setup)];
        table.measure(&format!("latency/w{workers}"), contenders)?;
    }
    table.print();
    Ok(())
}

fn with_tracing_subscriber(options: &Options) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::sink).init();
    let mut table = Table::new(options, "With a tracing subscriber (jobs/s)", Ratio::OfRates).note(
        "The subscriber is at INFO and each producer is inside a span. Only sidework carries \
         that span to the job.",
    );
    for load in [Load::new(Body::Empty, 1, 1, 100), Load::new(Body::Empty, 4, 16, 1_000)] {
        let contenders = vec![
            load.throughput::<Sidework>(None),
            load.throughput::<Spawn>(None),
            load.throughput::<ChannelAndSpawn>(None),
            load.throughput::<ApalisInline>(None),
        ];
        table.measure(&load.name("traced"), contenders)?;
    }
    table.print();
    Ok(())
}
