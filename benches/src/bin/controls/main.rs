//! Timeouts, retries, keys and the other controls: beside the peers, and at scale.

mod scale;

use anyhow::Result;
use sidework_benches::options::Options;
use sidework_benches::queues::{ApalisInline, Control, Load, SideworkControlled, Taskvisor};
use sidework_benches::table::{Ratio, Table};
use sidework_benches::work::Body;

fn main() -> Result<()> {
    let options = Options::from_command_line()?;
    beside_peers(&options)?;
    scale::measure(&options)
}

fn beside_peers(options: &Options) -> Result<()> {
    let mut table = Table::new(options, "Controls beside the peers (jobs/s)", Ratio::OfRates).note(
        "`p`, `w` and `c` are producers, workers and capacity. A job under a timeout yields once, \
         so that its timer is really armed. A retried job fails twice, with no backoff. apalis \
         has no keys.",
    );
    let kinds = [
        ("timeout", Body::Yield, Control::Timeout),
        ("retries", Body::Empty, Control::Retries),
        ("keys-16", Body::Empty, Control::Keys(16)),
        ("keys-distinct", Body::Empty, Control::Keys(u64::MAX)),
    ];
    for (kind, body, control) in kinds {
        for (producers, workers, capacity) in [(1, 4, 100), (8, 64, 1_000)] {
            let load = Load::new(body, producers, workers, capacity).with(control);
            let mut contenders = vec![
                load.throughput::<SideworkControlled>(None),
                load.throughput::<Taskvisor>(None),
            ];
            if !matches!(control, Control::Keys(_)) {
                contenders.push(load.throughput::<ApalisInline>(None));
            }
            table.measure(&load.name(kind), contenders)?;
        }
    }
    table.print();
    Ok(())
}
