//! The soak test: several processes under load, with faults at random, and a ledger of every
//! acknowledged event. A shorter second part has graceful restarts as its only faults.
//!
//! `soak [sqlite] [postgres] [rabbitmq] [cluster] [--events N] [--faults N] [--seconds N] [--seed N]`

mod fleet;
mod ledger;
#[path = "../../../../tests/support/nodes.rs"]
mod nodes;
mod ping;
mod place;
#[path = "../../../../tests/support/proxy.rs"]
mod proxy;
mod worker;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fleet::{Fault, Fleet};
use ledger::Ledger;
use place::{Kind, Place};
use sidework::Filter;

const PROCESSES: usize = 4;
/// The average time from one fault to the next.
const FAULT_EVERY: Duration = Duration::from_millis(350);
const GRACEFUL_RESTARTS: u64 = 40;
/// How long the last process has to work off what is left.
const LONGEST_DRAIN: Duration = Duration::from_secs(120);

struct Plan {
    kinds: Vec<Kind>,
    events: u64,
    faults: u64,
    /// The most that the load may last, for each kind.
    seconds: u64,
    seed: u64,
}

#[tokio::main]
async fn main() -> Result<()> {
    if let Ok(role) = std::env::var(worker::ROLE_VARIABLE) {
        return worker::run(serde_json::from_str(&role)?).await;
    }
    let plan = Plan::from_command_line()?;
    println!("Seed {}.\n", plan.seed);
    println!(
        "| | events | kill -9 | SIGTERM | SIGSTOP | cuts | stalls | node stops | lost | out of order | dead letters | repeats | repeats after SIGTERM | seconds |"
    );
    println!("|---|{}", "--:|".repeat(13));
    for &kind in &plan.kinds {
        let place = Place::create(kind).await?;
        let soaked = soak(&plan, &place).await;
        place.remove().await?;
        soaked.with_context(|| kind.name())?;
    }
    Ok(())
}

async fn soak(plan: &Plan, place: &Place) -> Result<()> {
    let began = Instant::now();
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let mut ledger = Ledger::new(place.folder());
    // So that the events last about as long as the faults do. Processes are down some of the time.
    let rate = 1.4 * plan.events as f64 / (FAULT_EVERY.as_secs_f64() * plan.faults as f64);
    let mut fleet = Fleet::start(place, PROCESSES, rate / PROCESSES as f64, true).await?;

    let mut faults = [0; Fault::COUNT];
    while ledger.acknowledged() < plan.events || faults.iter().sum::<u64>() < plan.faults {
        ensure!(
            began.elapsed().as_secs() < plan.seconds,
            "out of time, after {} events",
            ledger.acknowledged()
        );
        tokio::time::sleep(FAULT_EVERY.mul_f64(2.0 * random.f64())).await;
        let fault = Fault::pick(&mut random, place);
        faults[fault as usize] += u64::from(fleet.strike(fault, place, &mut random)?);
        ledger.read()?;
    }
    fleet.stop().await?;

    place.await_nodes()?;
    ledger.expect_no_repeats()?;
    let mut fleet = Fleet::start(place, PROCESSES, rate / PROCESSES as f64, false).await?;
    let restarts = &mut faults[Fault::Terminate as usize];
    let goal = *restarts + GRACEFUL_RESTARTS;
    while *restarts < goal {
        tokio::time::sleep(FAULT_EVERY.mul_f64(4.0 * random.f64())).await;
        *restarts += u64::from(fleet.strike(Fault::Terminate, place, &mut random)?);
    }
    fleet.stop().await?;

    let observer = worker::observe(place).await?;
    let last = Fleet::start(place, 1, 0.0, false).await?;
    let deadline = Instant::now() + LONGEST_DRAIN;
    let audit = loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let backlogs = observer.backlogs().await?;
        let left: u64 =
            backlogs.iter().map(|each| each.waiting + each.deferred + each.claimed).sum();
        if left > 0 && Instant::now() < deadline {
            continue;
        }
        // In pages, since one answer from a broker is bounded in bytes.
        let mut dead = observer.bus().dead_letters(usize::MAX).await?;
        while let Some(last) = dead.last() {
            let older = Filter::all().before(last.cursor);
            let page = observer.bus().find_dead_letters(&older, usize::MAX).await?;
            if page.is_empty() {
                break;
            }
            dead.extend(page);
        }
        ledger.read()?;
        let audit = ledger.audit(&dead)?;
        if audit.lost == 0 || Instant::now() > deadline {
            ensure!(left == 0, "{left} deliveries are stuck: {backlogs:?}");
            break audit;
        }
    };
    last.stop().await?;
    worker::clean_up(observer).await?;

    let ([kills, terms, stops, cuts, stalls, nodes], seconds) = (faults, began.elapsed().as_secs());
    let (name, events) = (place.kind.name(), ledger.acknowledged());
    let ledger::Audit { lost, dead, repeats, graceful_repeats, overtaken } = audit;
    let overtaken = place.kind.is_store().then_some(overtaken);
    let disorder = overtaken.map_or("no keys".to_owned(), |count| count.to_string());
    println!(
        "| {name} | {events} | {kills} | {terms} | {stops} | {cuts} | {stalls} | {nodes} | {lost} | {disorder} | {dead} | {repeats} | {graceful_repeats} | {seconds} |"
    );
    ensure!(lost == 0, "{lost} deliveries were lost");
    ensure!(overtaken.unwrap_or(0) == 0, "{disorder} deliveries ran out of their key's order");
    ensure!(graceful_repeats == 0, "{graceful_repeats} deliveries ran again after a SIGTERM");
    Ok(())
}

impl Plan {
    fn from_command_line() -> Result<Self> {
        let mut plan = Self {
            kinds: Vec::new(),
            events: 1_000_000,
            faults: 200,
            seconds: 300,
            seed: fastrand::u64(..),
        };
        let mut arguments = std::env::args().skip(1);
        while let Some(argument) = arguments.next() {
            let number = match argument.as_str() {
                "--events" => &mut plan.events,
                "--faults" => &mut plan.faults,
                "--seconds" => &mut plan.seconds,
                "--seed" => &mut plan.seed,
                name => {
                    let Some(kind) = Kind::ALL.into_iter().find(|kind| kind.name() == name) else {
                        bail!("unknown argument {name:?}");
                    };
                    plan.kinds.push(kind);
                    continue;
                }
            };
            *number = arguments
                .next()
                .unwrap_or_default()
                .parse()
                .with_context(|| format!("{argument} needs a number"))?;
        }
        ensure!(plan.events > 0 && plan.faults > 0, "--events and --faults must be above zero");
        if plan.kinds.is_empty() {
            plan.kinds = Kind::ALL.into();
        }
        Ok(plan)
    }
}
