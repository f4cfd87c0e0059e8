//! The event bus beside its peers.
//!
//! A workload named `empty/s8-p4-1KB` has empty handlers, 8 subscribers, 4 publishers and events
//! of 1 KB.

mod buses;

use std::time::{Duration, Instant};

use anyhow::Result;
use sidework_benches::contender::{Contender, Role, Timing};
use sidework_benches::options::Options;
use sidework_benches::process::on_fresh_runtime;
use sidework_benches::table::{Ratio, Table};
use sidework_benches::work::{Body, Work, run_producers};

use crate::buses::{Broadcast, EventBus, Jaeb, Setup, Sidework, Spawn, UnboundedSpawn};

const KB: usize = 1024;

/// Subscribers, publishers and the bytes of an event.
type Shape = (usize, u64, usize);

const EMPTY_SHAPES: [Shape; 10] = [
    (1, 1, 64),
    (1, 32, 64),
    (4, 1, 64),
    (4, 4, KB),
    (4, 4, 64 * KB),
    (16, 1, KB),
    (16, 8, 64),
    (64, 1, 64),
    (64, 4, 64 * KB),
    (64, 32, KB),
];
const YIELD_SHAPES: [Shape; 2] = [(4, 1, 64), (16, 8, KB)];

fn main() -> Result<()> {
    let options = Options::from_command_line()?;
    deliveries(&options)?;
    publish_time(&options)
}

fn deliveries(options: &Options) -> Result<()> {
    let mut table = Table::new(options, "Deliveries per second", Ratio::OfRates).note(
        "`s` and `p` are subscribers and publishers. `jaeb` and `spawn` have sidework's bounds on \
         waiting events and running handlers. `spawn-unbounded` has neither, and `broadcast` \
         catches no panic and has room for every event: those two are not part of the ratio. \
         Events cannot be cloned, and a run fails if one is serialized.",
    );
    let kinds = [("empty", Body::Empty, &EMPTY_SHAPES[..]), ("yield", Body::Yield, &YIELD_SHAPES)];
    for (kind, body, shapes) in kinds {
        for &(subscribers, publishers, event_bytes) in shapes {
            let load = Load { body, subscribers, publishers, event_bytes };
            let contenders = vec![
                load.throughput::<Sidework>(),
                load.throughput::<Jaeb>(),
                load.throughput::<Spawn>(),
                load.throughput::<UnboundedSpawn>(),
                load.throughput::<Broadcast>(),
            ];
            table.measure(&load.name(kind), contenders)?;
        }
    }
    table.print();
    Ok(())
}

fn publish_time(options: &Options) -> Result<()> {
    const EVENTS: u64 = 2_000;
    let title = "Time of `publish` while there is room (ns)";
    let mut table = Table::new(options, title, Ratio::Named("slow / empty"));
    for subscribers in [1, 16] {
        let with_handlers = |name, role, body| {
            let load = Load { body, subscribers, publishers: 1, event_bytes: 64 };
            Contender::new(name, role, move || {
                let run = on_fresh_runtime(load.run::<Sidework>(EVENTS))?;
                Ok(vec![1e9 / run.publishing.per_second()])
            })
        };
        let contenders = vec![
            with_handlers("empty-handlers", Role::Peer, Body::Empty),
            with_handlers("slow-handlers", Role::Subject, Body::Sleep(Duration::from_millis(1))),
        ];
        table.measure(&format!("publish-time/s{subscribers}"), contenders)?;
    }
    table.print();
    Ok(())
}

#[derive(Clone, Copy)]
struct Load {
    body: Body,
    subscribers: usize,
    publishers: u64,
    event_bytes: usize,
}

struct Run {
    publishing: Timing,
    delivering: Timing,
}

impl Load {
    fn name(self, kind: &str) -> String {
        let size = match self.event_bytes {
            bytes @ ..KB => format!("{bytes}B"),
            bytes => format!("{}KB", bytes / KB),
        };
        format!("{kind}/s{}-p{}-{size}", self.subscribers, self.publishers)
    }

    /// sidework's default, but for large events: a backlog full of them would time page faults.
    fn capacity(self) -> usize {
        if self.event_bytes > KB { 256 } else { 10_000 }
    }

    fn throughput<B: EventBus>(self) -> Contender<'static> {
        Contender::self_sized(B::NAME, B::ROLE, move |deliveries| {
            let events = deliveries.div_ceil(self.subscribers as u64);
            Ok(on_fresh_runtime(self.run::<B>(events))?.delivering)
        })
    }

    async fn run<B: EventBus>(self, events: u64) -> Result<Run> {
        let work = Work::new(self.body);
        let share = events.div_ceil(self.publishers);
        let events = share * self.publishers;
        let deliveries = events * self.subscribers as u64;
        let setup =
            Setup { subscribers: self.subscribers, capacity: self.capacity(), events, work };
        let (bus, stop) = B::start(setup).await?;

        let started = Instant::now();
        run_producers(self.publishers, |_| {
            let bus = bus.clone();
            async move {
                for _ in 0..share {
                    bus.publish(vec![1; self.event_bytes]).await?;
                }
                Ok(share)
            }
        })
        .await?;
        let publishing = Timing { items: events, elapsed: started.elapsed() };
        work.block_until(deliveries, started)?;
        let delivering = Timing { items: deliveries, elapsed: started.elapsed() };

        stop.await?;
        work.ensure_ran(deliveries)?;
        Ok(Run { publishing, delivering })
    }
}
