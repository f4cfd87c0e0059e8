//! Schedules that fire once in the whole fleet.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use sidework::{Host, Schedule};

use crate::support::sql::{Role, SHORT_LEASE, Worker};
use crate::support::{Backend, Seen, backlog, ms, secs};

suite! {
    sql: [
        five_processes_killed_at_random_fire_each_tick_once,
        ticks_that_were_missed_run_once,
        frequent_restarts_do_not_put_a_tick_off,
        a_new_rule_holds_from_the_start,
        an_old_build_that_leaves_does_not_delay_the_new_rule,
    ],
}

async fn ticking(store: &Backend, period: Duration, ticks: &Seen<SystemTime>) -> Host {
    let ticks = ticks.clone();
    let builder = store.builder().schedule("tick", Schedule::every(period), move |cx| {
        ticks.push(cx.published_at());
        async {}
    });
    builder.start().await.unwrap()
}

async fn next_tick(host: &Host) -> SystemTime {
    eventually!(backlog(host, "tick").await.next_tick.is_some());
    backlog(host, "tick").await.next_tick.unwrap()
}

async fn five_processes_killed_at_random_fire_each_tick_once(store: &Backend) {
    const PERIOD: u64 = 100_000;
    let ticks = Some(Duration::from_micros(PERIOD));
    let spawn = |name| Worker::spawn(Role { lease: SHORT_LEASE, ticks, ..store.role(name) });
    let (mut workers, mut rng) = (Vec::from_iter((0..5).map(spawn)), fastrand::Rng::with_seed(1));
    for round in 1..=8 {
        store.noted("tick", 2 * round).await;
        workers[rng.usize(..5)] = spawn(4 + round);
    }
    drop(workers);
    let last = Worker::start(Role { ticks, ..store.role("last") }).await;
    store.drained().await;
    last.stop();

    // A run that a kill interrupted is repeated, under the same id.
    let mut fired = BTreeMap::new();
    for note in store.notes("tick") {
        assert_eq!(*fired.entry(note.number).or_insert(note.detail.clone()), note.detail);
    }
    let times = Vec::from_iter(fired.into_keys());
    assert!(times.iter().all(|time| (time - times[0]) % PERIOD == 0), "{times:?}");
    // A machine that stalls may miss a tick, which then shares a run with the next.
    let in_step = times.windows(2).filter(|pair| pair[1] - pair[0] == PERIOD).count();
    assert!(in_step > times.len() / 2, "{times:?}");
}

async fn ticks_that_were_missed_run_once(store: &Backend) {
    let (ticks, operator) = (Seen::new(), store.client().await);
    let host = ticking(store, ms(200), &Seen::new()).await;
    next_tick(&host).await;
    host.shutdown().await;
    let missed = next_tick(&operator).await;
    eventually!(SystemTime::now() > missed + ms(601));
    let _host = ticking(store, ms(200), &ticks).await;
    eventually!(ticks.all().iter().any(|&tick| tick > missed));
    let ticks = Vec::from_iter(ticks.all().into_iter().filter(|&tick| tick >= missed));
    assert_eq!(ticks[0], missed);
    assert!(ticks[1] >= missed + ms(800), "{ticks:?}");
}

async fn frequent_restarts_do_not_put_a_tick_off(store: &Backend) {
    let (ticks, mut due) = (Seen::new(), None);
    eventually!({
        let host = ticking(store, ms(600), &ticks).await;
        let tick = next_tick(&host).await;
        due.get_or_insert(tick);
        eventually!(tick > SystemTime::now() && host.schedules()[0].2 >= tick || ticks.count() > 0);
        host.shutdown().await;
        ticks.count() > 0
    });
    assert_eq!(ticks.all()[0], due.unwrap());
}

async fn a_new_rule_holds_from_the_start(store: &Backend) {
    let ticks = Seen::new();
    for hours in [2, 1, 3] {
        let (period, began) = (secs(hours * 3600), SystemTime::now());
        let host = ticking(store, period, &ticks).await;
        let rule = Some(format!("every {hours}h"));
        eventually!(backlog(&host, "tick").await.schedule == rule);
        assert!(
            (began + period - secs(1)..began + period + secs(60)).contains(&next_tick(&host).await)
        );
        host.shutdown().await;
    }
    assert_eq!(ticks.count(), 0);
}

async fn an_old_build_that_leaves_does_not_delay_the_new_rule(store: &Backend) {
    let ticks = Seen::new();
    let _new = ticking(store, ms(50), &ticks).await;
    ticks.wait_for(1).await;
    // What an old build leaves when it has fired the last tick.
    let old =
        "UPDATE sidework_subscribers SET schedule = 'every 1h', next_tick = next_tick + 3600000000";
    store.sql().await.run(old).await;
    let before = ticks.count();
    eventually!(ticks.count() > before + 2);
}
