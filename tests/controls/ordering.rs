//! Keys, uniqueness and priorities.

use std::sync::Arc;

use sidework::{Context, Job, Priority, Publication, Retry, Settings};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::support::*;

on_both_flavours!(each_key_runs_one_at_a_time_in_order, racing_producers_get_one_unique_job_in);

async fn each_key_runs_one_at_a_time_in_order() {
    let host = start(Settings::new().capacity(10).concurrency(8)).await;
    let keys = [(); 4].map(|()| (Seen::new(), Peak::default()));
    for n in 0..2000 {
        let (seen, peak) = keys[n % 4].clone();
        let job = Job::new(move |_| async move {
            let _under_way = peak.enter();
            tokio::task::yield_now().await;
            seen.push(n / 4);
        });
        let priority = [Priority::High, Priority::Normal, Priority::Low][n % 3];
        host.queue().submit(job.key((n % 4).to_string()).priority(priority)).await.unwrap();
    }
    host.shutdown().await;
    for (seen, peak) in keys {
        assert_eq!((seen.all(), peak.most()), (Vec::from_iter(0..500), 1));
    }
}

#[apply(paused_test)]
async fn a_key_keeps_its_order_across_retries_while_others_run() {
    let tries = Seen::new();
    let seen = tries.clone();
    let handler = move |number: Arc<Number>, cx: Context| {
        seen.push(number.0);
        async move { if number.0 == 1 && cx.attempt() < 3 { fail("no") } else { Ok(()) } }
    };
    let host = builder().subscribe_with("sync", Settings::new().retry(Retry::attempts(3)), handler);
    let host = host.start().await.unwrap();
    let keyed = |(n, key)| Publication::new(Number(n)).key(key);
    host.bus().publish_all([(1, "a"), (2, "a"), (3, "b")].map(keyed)).await.unwrap();
    assert_eq!(tries.wait_for(5).await, [1, 3, 1, 1, 2]);
}

#[apply(paused_test)]
async fn a_key_is_passed_on_however_its_job_ends() {
    let (host, seen) = (start(Settings::new().concurrency(4)).await, Seen::new());
    for job in [
        Job::new(|_| async { fail("no") }),
        Job::new(|_| async { quiet_panic() }),
        Job::new(|_| std::future::pending::<()>()).timeout(secs(1)),
        seen.job("last"),
    ] {
        host.queue().submit(job.key("a")).await.unwrap();
    }
    sleep(secs(2)).await;
    assert_eq!(seen.count(), 0);
    sleep(secs(2)).await;
    assert_eq!(seen.all(), ["last"]);
}

#[apply(paused_test)]
async fn a_key_with_a_deep_backlog_starves_no_other() {
    let (host, seen) = (start(Settings::new().capacity(1001)).await, Seen::new());
    (0..1000).for_each(|_| host.queue().try_submit(seen.job("deep").key("deep")).unwrap());
    host.queue().try_submit(seen.job("other").key("other")).unwrap();
    assert!(seen.wait_for(1001).await[..3].contains(&"other"));
}

#[apply(paused_test)]
async fn a_unique_job_is_refused_while_one_waits_but_not_while_one_runs() {
    let host = start(Settings::new().capacity(1)).await;
    let (queue, gate) = (host.queue(), Gate::default());
    queue.try_submit(gate.job().unique("report").delay(secs(5))).unwrap();
    let error = queue.submit(gate.job().unique("report")).await.unwrap_err();
    assert!(error.is_duplicate() && !error.is_full());
    sleep(secs(6)).await;
    queue.try_submit(error.into_job()).unwrap();
    // The queue is full, but waiting for room would be of no use.
    assert!(queue.submit(gate.job().unique("report")).await.unwrap_err().is_duplicate());
    gate.open();
    assert_counts!(host.shutdown().await.jobs, succeeded: 2);
}

async fn racing_producers_get_one_unique_job_in() {
    let host = start(Settings::new().capacity(1000)).await;
    host.queue().pause();
    let producer = |_| {
        let queue = host.queue();
        let job = |n: usize| Job::new(|_| async {}).unique(n.to_string());
        async move { (0..500).filter(|&n| queue.try_submit(job(n)).is_ok()).count() }
    };
    let accepted = (0..4).map(producer).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(accepted.into_iter().sum::<usize>(), 500);
    let room = std::iter::repeat_with(|| host.queue().try_enqueue(|_| async {}));
    assert_eq!(room.take_while(Result::is_ok).count(), 500);
}

#[apply(paused_test)]
async fn a_unique_event_goes_to_the_subscribers_that_have_none_waiting() {
    let (quick, paused) = (Seen::new(), Seen::new());
    let host = builder().subscribe("quick", quick.numbers()).subscribe("paused", paused.numbers());
    let host = host.start().await.unwrap();
    host.pause("paused").await.unwrap();
    let (bus, unique) = (host.bus(), |n| Publication::new(Number(n)).unique("sync"));
    bus.publish(unique(1)).await.unwrap();
    assert!(bus.publish(unique(2)).await.unwrap_err().is_duplicate());
    settle().await;
    assert_eq!(bus.publish_all([3, 4].map(unique)).await.unwrap().len(), 1);
    host.resume("paused").await.unwrap();
    host.shutdown().await;
    assert_eq!((quick.all(), paused.all()), (vec![1, 3], vec![1]));
}

#[apply(paused_test)]
async fn higher_priorities_go_first_and_each_keeps_its_order() {
    use Priority::{High, Low, Normal};
    let (host, seen) = (start(Settings::new()).await, Seen::new());
    for (n, priority) in [(5, Low), (3, Normal), (1, High), (6, Low), (2, High), (4, Normal)] {
        host.queue().try_submit(seen.job(n).priority(priority)).unwrap();
    }
    assert_eq!(seen.wait_for(6).await, [1, 2, 3, 4, 5, 6]);
}

#[apply(paused_test)]
async fn no_priority_starves() {
    let (host, seen) = (start(Settings::new().capacity(900)).await, Seen::new());
    let priorities = [Priority::High, Priority::Low, Priority::Normal];
    for priority in priorities {
        (0..300)
            .for_each(|_| host.queue().try_submit(seen.job(priority).priority(priority)).unwrap());
    }
    for window in seen.wait_for(900).await[..300].windows(20) {
        assert!(priorities.iter().all(|priority| window.contains(priority)), "{window:?}");
    }
}
