//! Many processes, and many builds, on one store.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use sidework::{ErrorKind, Filter, Publication};

use crate::support::sql::{Act, Role, Task, Worker};
use crate::support::{Backend, Kind, Number, Seen, backlog, dead_letters, ms, secs, sorted};

suite! {
    sql: [
        ten_processes_start_at_once_on_an_empty_database,
        four_processes_publish_and_run_nothing_twice,
        slow_work_is_shared_and_rate_limits_are_per_process,
        a_key_keeps_its_order_across_processes,
        one_of_many_publishers_gets_a_unique_key,
        a_pause_reaches_every_process,
        an_old_build_reaches_a_new_subscriber_and_leaves_it_alone,
        a_subscriber_is_retired_only_on_request,
        retiring_a_running_subscriber_loses_and_strands_nothing,
    ],
}

async fn crew(count: usize, role: impl Fn(usize) -> Role) -> Vec<Worker> {
    let mut workers = Vec::from_iter((0..count).map(|index| Worker::spawn(role(index))));
    for worker in &mut workers {
        worker.ready().await;
    }
    workers
}

async fn ten_processes_start_at_once_on_an_empty_database(store: &Backend) {
    let workers = crew(10, |index| store.role(index)).await;
    let backlogs = store.client().await.backlogs().await.unwrap();
    assert_eq!((backlogs.len(), backlogs[0].processes), (1, 10));
    workers.into_iter().for_each(|worker| drop(worker.stop()));
}

async fn four_processes_publish_and_run_nothing_twice(store: &Backend) {
    let numbers = |index: usize| index as u64 * 150..(index as u64 + 1) * 150;
    let role =
        |index| Role { publishes: Some((numbers(index), Act::Pass, None)), ..store.role(index) };
    let workers = crew(4, role).await;
    workers.iter().for_each(Worker::open_gate);
    eventually!(store.notes("published").len() == 600 || !store.notes("refused").is_empty());
    store.drained().await;
    for log in workers.into_iter().map(Worker::stop) {
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
    }
    assert_eq!(sorted(store.numbers("start")), Vec::from_iter(0..600));
}

async fn slow_work_is_shared_and_rate_limits_are_per_process(store: &Backend) {
    let web = store.web().await;
    web.bus().publish_all((0..100).map(|n| Task(n, Act::Hold))).await.unwrap();
    let _workers =
        crew(3, |index| Role { concurrency: 3, rate: Some(2), ..store.role(index) }).await;
    let starters = sorted(store.noted("start", 6).await.into_iter().map(|note| note.who));
    assert_eq!(starters, ["0", "0", "1", "1", "2", "2"]);
    assert_eq!(backlog(&web, "work").await.claimed, 9);
}

async fn a_key_keeps_its_order_across_processes(store: &Backend) {
    let _workers = crew(3, |index| Role { attempts: 2, concurrency: 1, ..store.role(index) }).await;
    let act = |n| if n % 7 == 0 { Act::FailFirst } else { Act::Sleep(ms(2)) };
    let tasks = (0..100).map(|n| Publication::new(Task(n, act(n))).key((n % 5).to_string()));
    store.client().await.bus().publish_all(tasks).await.unwrap();
    store.drained().await;
    let mut journal = store.journal();
    journal.retain(|note| note.what != "ready");
    for key in 0..5 {
        let steps = Vec::from_iter(journal.iter().map(|note| note.number).filter(|n| n % 5 == key));
        assert!(steps.is_sorted(), "{steps:?}");
    }
    assert_eq!(sorted(store.numbers("done")), Vec::from_iter(0..100));
}

async fn one_of_many_publishers_gets_a_unique_key(store: &Backend) {
    let hosts = [store.web().await, store.web().await, store.web().await];
    // Each takes the keys in an order of its own.
    let publishes = hosts.iter().zip(0..).map(|(host, seed)| async move {
        let mut keys = Vec::from_iter(0..60);
        fastrand::Rng::with_seed(seed).shuffle(&mut keys);
        let task = |key: u64| Publication::new(Task(key, Act::Pass)).unique(key.to_string());
        host.bus().publish_all(keys.into_iter().map(task)).await.unwrap().len()
    });
    assert_eq!(join_all(publishes).await.into_iter().sum::<usize>(), 60);
    assert_eq!(backlog(&hosts[0], "work").await.waiting, 60);
}

async fn a_pause_reaches_every_process(store: &Backend) {
    let _workers = crew(2, |index| Role { rate: Some(1), ..store.role(index) }).await;
    let operator = store.client().await;
    operator.bus().publish_all((0..50).map(|n| Task(n, Act::Pass))).await.unwrap();
    store.noted("done", 2).await;
    operator.pause("work").await.unwrap();
    // They give back what they have fetched ahead.
    eventually!(backlog(&operator, "work").await.waiting == 48);
    let _third = Worker::start(Role { ticks: Some(ms(20)), ..store.role("third") }).await;
    store.noted("tick", 2).await;
    assert_eq!(store.notes("start").len(), 2);
    operator.resume("work").await.unwrap();
    store.noted("done", 3).await;
}

async fn an_old_build_reaches_a_new_subscriber_and_leaves_it_alone(store: &Backend) {
    let (mail, audit) = (Seen::new(), Seen::new());
    let old_build = || store.builder().subscribe("mail", mail.numbers());
    let new_build = || old_build().subscribe("audit", audit.numbers());
    let old = old_build().start().await.unwrap();
    new_build().start().await.unwrap().shutdown().await;
    old.bus().publish(Number(1)).await.unwrap();
    mail.wait_for(1).await;
    old.shutdown().await;

    let old = old_build().start().await.unwrap();
    old.bus().publish(Number(2)).await.unwrap();
    mail.wait_for(2).await;
    let waiting = backlog(&old, "audit").await;
    assert_eq!((&*waiting.event, waiting.waiting, waiting.processes), ("number", 2, 0));
    let _new = new_build().start().await.unwrap();
    assert_eq!(sorted(audit.wait_for(2).await), [1, 2]);
}

async fn a_subscriber_is_retired_only_on_request(store: &Backend) {
    let task = |number| Publication::new(Task(number, Act::Pass));
    let web = store.web().await;
    let tasks = [task(0), task(1).key("k"), task(2).key("k"), task(3).delay(secs(3600))];
    web.bus().publish_all(tasks).await.unwrap();
    assert_eq!(web.retire("nobody").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(web.retire("work").await.unwrap(), 4);
    assert!(dead_letters(&web, 4).await.iter().all(|letter| letter.error.contains("retired")));
    assert_eq!(web.backlogs().await.unwrap(), []);
    web.bus().publish(task(4)).await.unwrap();
    assert_eq!(dead_letters(&web, 5).await[0].subscriber, None);
    assert_eq!(web.bus().replay(&Filter::all()).await.unwrap().skipped, 5);

    let _worker = Worker::start(store.role("back")).await;
    assert_eq!(web.bus().replay(&Filter::all()).await.unwrap().replayed, 5);
    store.noted("done", 4).await;
    assert_eq!(sorted(store.numbers("done")), [0, 1, 2, 4]);
    assert_eq!(backlog(&web, "work").await.deferred, 1, "the delayed one keeps its time");
}

async fn retiring_a_running_subscriber_loses_and_strands_nothing(store: &Backend) {
    let seen = Seen::new();
    let report = seen.handler(|number: Arc<Number>, _| number.0);
    let host = store.builder().subscribe("a", report).start().await.unwrap();
    let operator = store.client().await;
    let count = if store.kind == Kind::Postgres { 9000 } else { 4500 };
    let events = (0..count).map(|n| Publication::new(Number(n)).key((n % 50).to_string()));
    host.bus().publish_all(events).await.unwrap();
    let buried = operator.retire("a").await.unwrap();
    store.drained().await;
    let letters = dead_letters(&host, buried as usize).await;
    let dead = letters.iter().map(|letter| letter.payload.as_ref().unwrap().parse().unwrap());
    let ended = Vec::from_iter(dead.chain(seen.all()));
    assert_eq!((ended.len(), BTreeSet::from_iter(ended).len()), (count as usize, count as usize));
}
