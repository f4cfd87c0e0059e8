//! The soak test: several processes under load, with faults at random, and a ledger of every
//! acknowledged event.
//!
//! `soak [sqlite] [postgres] [rabbitmq] [--events N] [--faults N] [--seconds N] [--seed N]`

mod fleet;
mod ledger;
mod place;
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
        "| | events | kill -9 | SIGTERM | SIGSTOP | cuts | lost | dead letters | repeats | seconds |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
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
    let mut fleet = Fleet::start(place, PROCESSES, rate / PROCESSES as f64).await?;

    let mut faults = [0; Fault::ALL.len()];
    while ledger.acknowledged() < plan.events || faults.iter().sum::<u64>() < plan.faults {
        ensure!(
            began.elapsed().as_secs() < plan.seconds,
            "out of time, after {} events",
            ledger.acknowledged()
        );
        tokio::time::sleep(FAULT_EVERY.mul_f64(2.0 * random.f64())).await;
        if let Some(fault) = fleet.strike(&mut random)? {
            faults[fault as usize] += 1;
        }
        ledger.read()?;
    }
    fleet.stop().await?;

    let observer = worker::observe(place).await?;
    let last = Fleet::start(place, 1, 0.0).await?;
    let deadline = Instant::now() + LONGEST_DRAIN;
    let audit = loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let backlogs = observer.backlogs().await?;
        let left: u64 =
            backlogs.iter().map(|each| each.waiting + each.deferred + each.claimed).sum();
        let dead = observer.bus().find_dead_letters(&Filter::all(), usize::MAX).await?;
        ledger.read()?;
        let audit = ledger.audit(&dead)?;
        if (left == 0 && audit.lost == 0) || Instant::now() > deadline {
            ensure!(left == 0, "{left} deliveries are stuck: {backlogs:?}");
            break audit;
        }
    };
    last.stop().await?;
    worker::clean_up(observer).await?;

    let ([kills, terms, stops, cuts], seconds) = (faults, began.elapsed().as_secs());
    let (name, events) = (place.kind.name(), ledger.acknowledged());
    let ledger::Audit { lost, dead, repeats } = audit;
    println!(
        "| {name} | {events} | {kills} | {terms} | {stops} | {cuts} | {lost} | {dead} | {repeats} | {seconds} |"
    );
    ensure!(lost == 0, "{lost} deliveries were lost");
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
