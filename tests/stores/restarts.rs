//! Shutdown, and what holds across a restart.

use std::time::Instant;

use sidework::{Filter, Priority, Publication};

use crate::support::sql::{Act, Role, Task, Worker};
use crate::support::{Backend, backlog, dead_letters, ms, secs, sorted};

suite! {
    sql: [
        five_restarts_use_up_no_attempt,
        sigterm_frees_what_has_not_started_and_finishes_what_has,
        a_retry_keeps_its_count_its_wait_and_its_key,
        waiting_work_keeps_its_controls,
        dead_letters_outlast_their_process,
    ],
}

/// Nothing in these tests may depend on a lease running out.
fn role(store: &Backend, name: impl ToString) -> Role {
    Role { lease: secs(3600), ..store.role(name) }
}

async fn five_restarts_use_up_no_attempt(store: &Backend) {
    let web = store.web().await;
    web.bus().publish(Task(0, Act::Hold)).await.unwrap();
    for restart in 1..=5 {
        let worker = Worker::start(Role { drain: ms(0), ..role(store, restart) }).await;
        store.noted("start", restart).await;
        worker.stop();
        let backlog = backlog(&web, "work").await;
        assert_eq!((backlog.waiting, backlog.claimed, backlog.processes), (1, 0, 0));
    }
    let last = Worker::start(role(store, "last")).await;
    last.open_gate();
    store.drained().await;
    assert_eq!(store.notes("done")[0].detail, "1");
    dead_letters(&web, 0).await;
}

async fn sigterm_frees_what_has_not_started_and_finishes_what_has(store: &Backend) {
    let web = store.web().await;
    web.bus().publish_all((0..40).map(|n| Task(n, Act::Hold))).await.unwrap();
    // Its rate limit lets it start only one of those that it claims.
    let first = Worker::start(Role { rate: Some(1), ..role(store, "first") }).await;
    store.noted("start", 1).await;
    assert_eq!(backlog(&web, "work").await.claimed, 16);
    first.signal("TERM");
    let second = Worker::start(role(store, "second")).await;
    second.open_gate();
    assert!(store.noted("done", 39).await.iter().all(|note| note.who == "second"));
    first.open_gate();
    first.succeeds();
    store.drained().await;
    assert_eq!(sorted(store.numbers("done")), Vec::from_iter(0..40));
    assert!(store.notes("start").iter().all(|note| note.detail == "1"));
}

async fn a_retry_keeps_its_count_its_wait_and_its_key(store: &Backend) {
    let web = store.web().await;
    let role = |name| Role { attempts: 2, backoff: secs(1), ..role(store, name) };
    let first = Worker::start(role("first")).await;
    let began = Instant::now();
    let tasks = [Task(0, Act::FailFirst), Task(1, Act::Pass)];
    web.bus().publish_all(tasks.map(|task| Publication::new(task).key("k"))).await.unwrap();
    store.noted("start", 1).await;
    first.stop();
    let _second = Worker::start(role("second")).await;
    let done = store.noted("done", 2).await;
    assert!(began.elapsed() >= secs(1));
    assert_eq!(
        Vec::from_iter(done.iter().map(|it| (it.number, &*it.detail))),
        [(0, "2"), (1, "1")]
    );
}

async fn waiting_work_keeps_its_controls(store: &Backend) {
    let task = |number| Publication::new(Task(number, Act::Pass));
    let web = store.web().await;
    let tasks = [
        task(0).priority(Priority::Low),
        task(1).unique("u"),
        task(2).priority(Priority::High),
        task(3).delay(secs(3600)).unique("later"),
    ];
    web.bus().publish_all(tasks).await.unwrap();
    web.pause("work").await.unwrap();
    web.shutdown().await;

    let ticking = Role { concurrency: 1, ticks: Some(ms(20)), ..role(store, "worker") };
    let _worker = Worker::start(ticking).await;
    let web = store.web().await;
    for key in ["u", "later"] {
        assert!(web.bus().publish(task(9).unique(key)).await.unwrap_err().is_duplicate());
    }
    store.noted("tick", 2).await;
    let before = backlog(&web, "work").await;
    assert_eq!((before.paused, before.waiting, before.deferred), (true, 3, 1));
    web.resume("work").await.unwrap();
    store.noted("done", 3).await;
    assert_eq!(store.numbers("done"), [2, 1, 0]);
    assert_eq!(backlog(&web, "work").await.deferred, 1);
}

async fn dead_letters_outlast_their_process(store: &Backend) {
    let web = store.web().await;
    web.bus().publish(Task(7, Act::Hold)).await.unwrap();
    let first = Worker::start(Role { fails: true, ..role(store, "first") }).await;
    first.open_gate();
    store.noted("failed", 1).await;
    let log = first.stop();
    assert!(log.contains("held in vain") && !log.contains("payload"), "{log}");

    let operator = store.client().await;
    assert_eq!(dead_letters(&operator, 1).await[0].payload.as_deref(), Some(r#"[7,"Hold"]"#));
    assert_eq!(operator.bus().replay(&Filter::all()).await.unwrap().replayed, 1);
    let second = Worker::start(role(store, "second")).await;
    second.open_gate();
    assert_eq!(store.noted("done", 1).await[0].number, 7);
}
