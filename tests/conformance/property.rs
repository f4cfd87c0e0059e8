//! Random mixes of controls, failures and hosts, against what must always hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidework::{Context, Event, Filter, Host, Priority, Publication};

use crate::support::{Backend, Seen, dead_letters, fail, ms, retrying, sorted};

suite! {
    any: [every_event_ends_once_and_in_its_turn],
}

const ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Plan {
    number: u32,
    key: Option<u8>,
    failures: u32,
}

impl Event for Plan {
    const NAME: &'static str = "plan";
}

/// An attempt, as it begins and again as it ends.
type Step = (Plan, u32);

async fn start(backend: &Backend, concurrency: usize, steps: &Seen<Step>) -> Host {
    let steps = steps.clone();
    let handler = move |plan: Arc<Plan>, cx: Context| {
        let steps = steps.clone();
        async move {
            steps.push((*plan, cx.attempt()));
            tokio::task::yield_now().await;
            steps.push((*plan, cx.attempt()));
            if cx.attempt() <= plan.failures { fail("as planned") } else { Ok(()) }
        }
    };
    let settings = retrying(ATTEMPTS, ms(1)).concurrency(concurrency);
    backend.builder_for::<Plan>().subscribe_with("a", settings, handler).start().await.unwrap()
}

async fn every_event_ends_once_and_in_its_turn(backend: &Backend) {
    let is_placed = backend.kind.has("placement");
    for seed in 0..5 {
        let (mut rng, steps) = (fastrand::Rng::with_seed(seed), Seen::new());
        let mut hosts = Vec::new();
        for _ in 0..if backend.is_durable() { 3 } else { 1 } {
            hosts.push(start(backend, rng.usize(1..9), &steps).await);
        }
        let mut plans = Vec::new();
        for _ in 0..20 {
            let mut events = Vec::new();
            for _ in 0..rng.usize(1..12) {
                let (key, failures) = (
                    (rng.bool() && is_placed).then(|| rng.u8(..6)),
                    rng.u32(..9).saturating_sub(5),
                );
                let plan = Plan { number: plans.len() as u32, key, failures };
                let priority = [Priority::High, Priority::Normal, Priority::Low][rng.usize(..3)];
                let event = Publication::new(plan).priority(if is_placed {
                    priority
                } else {
                    Priority::Normal
                });
                events.push(match key {
                    Some(key) => event.key(key.to_string()),
                    None if rng.bool() && is_placed => event.delay(ms(rng.u64(..20))),
                    None => event,
                });
                plans.push(plan);
            }
            let chosen = rng.usize(..hosts.len());
            hosts[chosen].bus().publish_all(events).await.unwrap();
            match rng.u8(..8) {
                0 => hosts[chosen].pause("a").await.unwrap(),
                1 | 2 => hosts[chosen].resume("a").await.unwrap(),
                3 if backend.is_durable() => {
                    hosts.remove(chosen).shutdown().await;
                    hosts.push(start(backend, rng.usize(1..9), &steps).await);
                }
                _ => {}
            }
        }
        hosts[0].resume("a").await.unwrap();

        let expected = Vec::from_iter(plans.iter().flat_map(|&plan| {
            (1..=ATTEMPTS.min(plan.failures + 1)).flat_map(move |attempt| [(plan, attempt); 2])
        }));
        eventually!(steps.count() >= expected.len());
        let doomed = plans.iter().filter(|plan| plan.failures >= ATTEMPTS).count();
        dead_letters(&hosts[0], doomed).await;
        hosts[0].bus().discard(&Filter::all()).await.unwrap();
        for host in hosts {
            host.shutdown().await;
        }
        assert_eq!(by_key(&steps.all()), by_key(&expected), "seed {seed}");
        if backend.kind.has("sql") {
            assert_eq!(backend.rows("sidework_deliveries").await, 0, "seed {seed}");
        }
    }
}

/// Steps with a key stay in their order.
fn by_key(steps: &[Step]) -> BTreeMap<Option<u8>, Vec<(u32, u32)>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    for (plan, attempt) in steps {
        keys.entry(plan.key).or_default().push((plan.number, *attempt));
    }
    keys.entry(None).and_modify(|steps| *steps = sorted(steps.clone()));
    keys
}
