//! Events through RabbitMQ, beside lapin on its own.
//!
//! Every contender serializes and parses the same event, and sends it persistent and mandatory with
//! the same properties to the same durable classic queue.

mod memory;
mod ours;
mod raw;
mod site;

use anyhow::Result;
use sidework_benches::contender::{Contender, Role, Timing};
use sidework_benches::options::Options;
use sidework_benches::process::on_fresh_runtime;
use sidework_benches::table::{Ratio, Table};

use site::{Load, Site};

const LOADS: [(&str, Load); 2] = [
    ("200B", Load { bytes: 200, messages: 24_000 }),
    ("64KB", Load { bytes: 65_536, messages: 3_000 }),
];

fn main() -> Result<()> {
    let options = Options::from_command_line()?;
    if options.asks_for("backlog") || options.asks_for("outage") {
        return memory::measure(&options);
    }
    bulk_publishing(&options)?;
    against_the_limit(&options)?;
    dead_letters(&options)
}

fn contender<'a>(
    name: &'static str,
    role: Role,
    run: impl AsyncFn(&Site) -> Result<Timing> + 'a,
) -> Contender<'a> {
    Contender::new(name, role, move || Ok(vec![on_fresh_runtime(Site::with(&run))?.per_second()]))
}

fn bulk_publishing(options: &Options) -> Result<()> {
    let mut table = Table::new(options, "Bulk publishing (messages/s)", Ratio::Named("of plain"))
        .default_rounds(3)
        .note("`plain` awaits each confirm before it sends the next message.");
    for (size, load) in LOADS {
        let few = Load { messages: 300, ..load };
        let contenders = vec![
            contender("sidework", Role::Subject, async |site| ours::publish(site, load).await),
            contender("plain", Role::Peer, async |site| raw::publish(site, few, 1).await),
        ];
        table.measure(&format!("bulk/{size}"), contenders)?;
    }
    table.print();
    Ok(())
}

fn against_the_limit(options: &Options) -> Result<()> {
    let ratio = Ratio::Named("of the limit");
    let mut table = Table::new(options, "Beside the limit (messages/s)", ratio).note(
        "The limit is the better of two windows of unconfirmed or unacknowledged messages; it \
         acknowledges a quarter of a window at once. `plain` acknowledges each message, with no \
         limit on its prefetch. sidework has its default settings.",
    );
    let limits = [("limit-256", 256), ("limit-2048", 2048)];
    for (size, load) in LOADS {
        let mut contenders = vec![contender("sidework", Role::Subject, async |site| {
            ours::publish(site, load).await
        })];
        contenders.extend(limits.map(|(name, window)| {
            contender(name, Role::Peer, async move |site| raw::publish(site, load, window).await)
        }));
        table.measure(&format!("publish/{size}"), contenders)?;

        let mut contenders = vec![contender("sidework", Role::Subject, async |site| {
            ours::consume(site, load).await
        })];
        contenders.extend(limits.map(|(name, window)| {
            let consume =
                async move |site: &Site| raw::consume(site, load, window, window / 4).await;
            contender(name, Role::Peer, consume)
        }));
        let plain = async |site: &Site| raw::consume(site, load, 0, 1).await;
        contenders.push(contender("plain", Role::Reference, plain));
        table.measure(&format!("consume/{size}"), contenders)?;
    }
    table.print();
    Ok(())
}

fn dead_letters(options: &Options) -> Result<()> {
    let title = "50 selected dead letters among 10,000 (messages of the error queue/s)";
    let mut table = Table::new(options, title, Ratio::Named("of one listing")).default_rounds(3);
    let contenders = vec![
        contender("discard", Role::Subject, async |site| ours::pass(site, 50).await),
        contender("list", Role::Peer, async |site| ours::pass(site, 0).await),
    ];
    table.measure("selection", contenders)?;
    table.print();
    Ok(())
}
