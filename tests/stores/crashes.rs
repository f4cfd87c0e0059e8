//! Processes that die, and disks that fill.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Instant;

use sidework::{Filter, Publication};

use crate::support::sql::{Act, Role, SHORT_LEASE, Task, Worker};
use crate::support::{Backend, assert_mentions, backlog, dead_letters, ms, secs, sorted};

suite! {
    sql: [
        kill_9_loses_no_acknowledged_event,
        a_crash_is_no_attempt_and_keeps_the_key,
        a_handler_that_aborts_is_given_up_alone,
    ],
    file: [a_full_disk_fails_publish_and_harms_nothing],
    server: [by_default_a_dead_process_is_replaced_within_15_seconds],
}

async fn kill_9_loses_no_acknowledged_event(store: &Backend) {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..8 {
        let publishes = Some((round << 32..u64::MAX, Act::Sleep(ms(2)), None));
        let before = store.notes("published").len();
        let worker = Worker::spawn(Role { lease: SHORT_LEASE, publishes, ..store.role(round) });
        worker.open_gate();
        store.noted("published", before + rng.usize(1..60)).await;
    }
    let _last = Worker::start(store.role("last")).await;
    store.drained().await;
    let done = BTreeSet::from_iter(store.numbers("done"));
    let lost = Vec::from_iter(store.numbers("published").into_iter().filter(|n| !done.contains(n)));
    assert_eq!(lost, [0_u64; 0]);
}

async fn a_crash_is_no_attempt_and_keeps_the_key(store: &Backend) {
    let web = store.web().await;
    let tasks = [Task(0, Act::Hold), Task(1, Act::Pass)];
    web.bus().publish_all(tasks.map(|task| Publication::new(task).key("k"))).await.unwrap();
    let first = Worker::start(Role { lease: SHORT_LEASE, ..store.role("first") }).await;
    store.noted("start", 1).await;
    drop(first);
    let second = Worker::start(store.role("second")).await;
    second.open_gate();
    let done = store.noted("done", 2).await;
    assert_eq!(
        Vec::from_iter(done.iter().map(|it| (it.number, &*it.detail))),
        [(0, "1"), (1, "1")]
    );
}

async fn a_handler_that_aborts_is_given_up_alone(store: &Backend) {
    const SIGABRT: i32 = 6;
    let web = store.web().await;
    let act = |n| if n == 2 { Act::Abort } else { Act::Sleep(ms(30)) };
    web.bus().publish_all((0..5).map(|n| Task(n, act(n)))).await.unwrap();
    for crash in 0..5 {
        let worker = Worker::spawn(Role { lease: SHORT_LEASE, ..store.role(crash) });
        assert_eq!(worker.exit().signal(), Some(SIGABRT));
    }
    let last = Worker::start(store.role("last")).await;
    store.drained().await;
    last.stop();
    let letter = dead_letters(&web, 1).await.remove(0);
    assert_mentions(letter, &["crashed 5 times", "Abort"]);
    assert_eq!(store.numbers("start").iter().filter(|&&number| number == 2).count(), 5);
    assert_eq!(BTreeSet::from_iter(store.numbers("done")), [0, 1, 3, 4].into());
    assert_eq!(web.bus().replay(&Filter::all()).await.unwrap().replayed, 1);
    assert_eq!(backlog(&web, "work").await.waiting, 1);
}

async fn a_full_disk_fails_publish_and_harms_nothing(store: &Backend) {
    let publishes = Some((0..1000, Act::Carry("x".repeat(50_000)), None));
    let web = Worker::start(Role { consumes: false, publishes, ..store.role("web") }).await;
    let pid = store.numbers("ready")[0].to_string();
    assert!(
        Command::new("prlimit")
            .args(["--fsize=1000000", "--pid", &pid])
            .status()
            .unwrap()
            .success()
    );
    web.open_gate();
    let refusal = store.noted("refused", 1).await.remove(0);
    assert_mentions(refusal.detail, &["Store: SQLite", "disk"]);
    web.stop();

    assert_eq!(store.sql().await.texts("PRAGMA integrity_check").await, ["ok"]);
    let _worker = Worker::start(store.role("worker")).await;
    store.drained().await;
    assert!(refusal.number > 0);
    assert_eq!(sorted(store.numbers("done")), Vec::from_iter(0..refusal.number));
}

async fn by_default_a_dead_process_is_replaced_within_15_seconds(store: &Backend) {
    store.web().await.bus().publish(Task(0, Act::Hold)).await.unwrap();
    let first = Worker::start(store.role("first")).await;
    store.noted("start", 1).await;
    let _second = Worker::start(store.role("second")).await;
    drop(first);
    let killed = Instant::now();
    assert_eq!(store.noted("start", 2).await[1].who, "second");
    assert!(killed.elapsed() < secs(15), "{:?}", killed.elapsed());
}
