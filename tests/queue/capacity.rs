//! Exact capacity, waiting producers and follow-ups.

use std::pin::pin;

use sidework::{Job, Priority, Queue, Settings};
use tokio::time::Instant;

use crate::support::*;

fn fill(queue: &Queue, job: impl Fn(usize) -> Job) -> usize {
    (0..10_000).take_while(|&n| queue.try_submit(job(n)).is_ok()).count()
}

#[apply(paused_test)]
async fn capacity_counts_what_waits_and_not_what_runs() {
    for (capacity, workers) in [(1, 1), (3, 2), (100, 1), (200, 7)] {
        let host = start(Settings::new().capacity(capacity).concurrency(workers)).await;
        let (queue, gate) = (host.queue(), Gate::default());
        for _ in 0..workers {
            queue.submit(gate.job()).await.unwrap();
        }
        settle().await;
        assert_eq!(fill(&queue, |_| gate.job()), capacity);
        settle().await;
        assert!(queue.try_enqueue(|_| async {}).unwrap_err().is_full());
        assert_eq!((queue.stats().waiting, queue.stats().running), (capacity, workers));
        gate.open();
        assert_counts!(host.shutdown().await.jobs, succeeded: (capacity + workers) as u64);
    }
}

#[apply(paused_test)]
async fn each_start_frees_exactly_one_place() {
    let host = start(Settings::new().capacity(150)).await;
    let (queue, job) = (host.queue(), |_| Job::new(|_| tokio::time::sleep(secs(1))));
    fill(&queue, job);
    tokio::time::sleep(ms(500)).await;
    for _ in 0..200 {
        assert_eq!(fill(&queue, job), 1);
        tokio::time::sleep(secs(1)).await;
    }
}

#[apply(paused_test)]
async fn capacity_stays_exact_with_keys_and_priorities() {
    let host = start(Settings::new().capacity(9).concurrency(4)).await;
    let (queue, gate) = (host.queue(), Gate::default());
    queue.submit(gate.job().key("busy")).await.unwrap();
    settle().await;
    let priorities = [Priority::High, Priority::Normal, Priority::Low];
    assert_eq!(fill(&queue, |n| gate.job().key("busy").priority(priorities[n % 3])), 9);
    settle().await;
    assert!(queue.try_enqueue(|_| async {}).unwrap_err().is_full());
    gate.open();
    settle().await;
    queue.pause();
    assert_eq!(fill(&queue, |_| gate.job()), 9);
}

#[apply(paused_test)]
async fn a_refused_job_comes_back_and_can_be_submitted_again() {
    let host = start(Settings::new().capacity(1)).await;
    let (queue, seen) = (host.queue(), Seen::new());
    queue.try_submit(seen.job(1)).unwrap();
    let error = queue.try_submit(seen.job(2)).unwrap_err();
    assert!(error.is_full() && !error.is_closed());
    queue.submit(error.into_job()).await.unwrap();
    assert_counts!(host.shutdown().await.jobs, succeeded: 2);
    assert_eq!(seen.all(), [1, 2]);
}

#[apply(paused_test)]
async fn waiting_producers_are_served_in_order() {
    let host = start(Settings::new().capacity(1)).await;
    let (queue, seen) = (host.queue(), Seen::new());
    queue.pause();
    for n in 0..5 {
        let (queue, job) = (queue.clone(), seen.job(n));
        tokio::spawn(async move { queue.submit(job).await.unwrap() });
        settle().await;
    }
    assert_eq!(queue.stats().counts.accepted, 1);
    queue.resume();
    assert_eq!(seen.wait_for(5).await, [0, 1, 2, 3, 4]);
}

#[apply(paused_test)]
async fn an_abandoned_enqueue_is_not_run_or_counted_and_loses_no_room() {
    for is_served_first in [false, true] {
        let host = start(Settings::new().capacity(1)).await;
        let (queue, seen) = (host.queue(), Seen::new());
        queue.pause();
        queue.try_submit(seen.job("accepted")).unwrap();
        let mut abandoned = Box::pin(queue.submit(seen.job("abandoned")));
        let mut patient = pin!(queue.submit(seen.job("patient")));
        assert!(is_pending(&mut abandoned).await && is_pending(&mut patient).await);
        if is_served_first {
            queue.resume();
            settle().await;
        }
        drop(abandoned);
        queue.resume();
        patient.await.unwrap();
        settle().await;
        assert_eq!(fill(&queue, |_| seen.job("later")), 1);
        assert_counts!(host.shutdown().await.jobs, succeeded: 3);
        assert_eq!(seen.all(), ["accepted", "patient", "later"]);
    }
}

#[apply(paused_test)]
async fn an_enqueue_with_a_deadline_hands_the_job_back() {
    let host = start(Settings::new().capacity(1)).await;
    let (queue, seen, began) = (host.queue(), Seen::new(), Instant::now());
    queue.pause();
    queue.submit_within(secs(0), seen.job(1)).await.unwrap();
    let error = queue.submit_within(secs(3), seen.job(2)).await.unwrap_err();
    assert!(error.is_full());
    assert_eq!(began.elapsed(), secs(3));
    queue.resume();
    queue.submit_within(secs(3), error.into_job()).await.unwrap();
    assert_eq!(seen.wait_for(2).await, [1, 2]);
}

#[apply(paused_test)]
async fn follow_ups_are_admitted_over_capacity_in_order() {
    let host = start(Settings::new().capacity(2)).await;
    let (queue, seen) = (host.queue(), Seen::new());
    let jobs: Vec<_> = (0..500).map(|n| seen.job(n)).collect();
    let parent = |_| async move {
        for job in jobs {
            queue.submit(job).await?;
        }
        Ok(())
    };
    host.queue().enqueue(parent).await.unwrap();
    assert_eq!(seen.wait_for(500).await, Vec::from_iter(0..500));
    assert_eq!(fill(&host.queue(), |_| seen.job(0)), 2);
}

#[apply(paused_test)]
async fn a_job_that_floods_its_own_queue_gets_an_error_and_not_a_hang() {
    let host = start(Settings::new().capacity(5)).await;
    let (queue, began) = (host.queue(), Instant::now());
    let flood = Job::new(|_| async move {
        let mut admitted = 0_u64;
        loop {
            match queue.enqueue(|_| async {}).await {
                Ok(()) => admitted += 1,
                Err(error) => return Ok((admitted, error.to_string())),
            }
        }
    });
    let (job, handle) = flood.with_handle();
    host.queue().submit(job).await.unwrap();
    let (admitted, error) = handle.await.unwrap();
    assert!((100_000..=100_005).contains(&admitted), "{admitted}");
    assert_eq!(began.elapsed(), secs(10));
    assert_mentions(error, &["full", "deadlock"]);
    assert_counts!(host.shutdown().await.jobs, succeeded: admitted + 1);
}

#[apply(paused_test)]
async fn spawned_tasks_and_other_hosts_jobs_are_ordinary_producers() {
    let (host, other) = (start(Settings::new().capacity(1)).await, start(Settings::new()).await);
    let (queue, full) = (host.queue(), host.queue());
    let spawns = |_| async move {
        queue.enqueue(|_| async {}).await?;
        Ok(tokio::spawn(async move { queue.enqueue(|_| async {}).await }).await??)
    };
    host.queue().enqueue(spawns).await.unwrap();
    settle().await;
    other.queue().enqueue(async move |_| Ok(full.enqueue(|_| async {}).await?)).await.unwrap();
    settle().await;
    assert_eq!(host.queue().stats().waiting, 1);
    assert_eq!(other.queue().stats().running, 1);
}
