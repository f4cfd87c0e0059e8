//! Order, concurrency and fairness, on both runtime flavours.

use std::sync::Arc;

use sidework::{Job, Queue, Settings};
use tokio::sync::Barrier;
use tokio::task::{JoinSet, yield_now};

use crate::support::*;

on_both_flavours!(
    one_worker_runs_jobs_one_at_a_time_in_order,
    all_workers_run_at_once_and_no_more,
    many_producers_lose_nothing_through_a_tiny_queue,
    a_resting_worker_misses_no_job,
    an_endless_stream_starves_no_timer_task_or_shutdown,
    a_thread_outside_the_runtime_can_enqueue,
);

async fn one_worker_runs_jobs_one_at_a_time_in_order() {
    let host = start(Settings::new().capacity(7)).await;
    let (seen, peak) = (Seen::new(), Peak::default());
    for n in 0..1000 {
        let (seen, peak) = (seen.clone(), peak.clone());
        let job = Job::new(move |_| async move {
            let _under_way = peak.enter();
            if n % 3 == 0 {
                yield_now().await;
            }
            seen.push(n);
        });
        // Jobs with controls take another way into the line.
        let job = if n % 5 == 0 { job.unique(n.to_string()) } else { job };
        host.queue().submit(job).await.unwrap();
    }
    assert_counts!(host.shutdown().await.jobs, succeeded: 1000);
    assert_eq!((seen.all(), peak.most()), (Vec::from_iter(0..1000), 1));
}

async fn all_workers_run_at_once_and_no_more() {
    let host = start(Settings::new().concurrency(8)).await;
    let (barrier, peak) = (Arc::new(Barrier::new(8)), Peak::default());
    for _ in 0..400 {
        let (barrier, peak) = (Arc::clone(&barrier), peak.clone());
        let job = |_| async move {
            let _under_way = peak.enter();
            barrier.wait().await;
        };
        host.queue().enqueue(job).await.unwrap();
    }
    assert_counts!(host.shutdown().await.jobs, succeeded: 400);
    assert_eq!(peak.most(), 8);
}

async fn many_producers_lose_nothing_through_a_tiny_queue() {
    for (capacity, workers) in [(1, 1), (1, 4), (3, 64)] {
        let host = start(Settings::new().capacity(capacity).concurrency(workers)).await;
        let seen = Seen::new();
        let producers = (0..8).map(|producer| {
            let (queue, seen) = (host.queue(), seen.clone());
            async move {
                for n in 0..500 {
                    queue.submit(seen.job(producer * 500 + n)).await.unwrap();
                }
            }
        });
        producers.collect::<JoinSet<_>>().join_all().await;
        let mut ran = seen.wait_for(4000).await;
        ran.sort_unstable();
        assert_eq!(ran, Vec::from_iter(0..4000));
        assert_counts!(host.shutdown().await.jobs, succeeded: 4000);
    }
}

async fn a_resting_worker_misses_no_job() {
    let host = start(Settings::new().concurrency(2)).await;
    for _ in 0..5000 {
        let (done, is_done) = tokio::sync::oneshot::channel();
        host.queue().try_enqueue(|_| async { done.send(()).unwrap() }).unwrap();
        is_done.await.unwrap();
    }
    assert_counts!(host.shutdown().await.jobs, succeeded: 5000);
}

async fn an_endless_stream_starves_no_timer_task_or_shutdown() {
    fn go_on(queue: Queue) {
        let _ = queue.clone().try_enqueue(|_| async { go_on(queue) });
    }
    let host = configured(|config| {
        config.queue.workers = 8;
        config.shutdown.drain_timeout = ms(20);
    });
    let host = host.start().await.unwrap();
    (0..8).for_each(|_| go_on(host.queue()));
    let queue = host.queue();
    let producer = tokio::spawn(async move { while queue.enqueue(|_| async {}).await.is_ok() {} });
    eventually!(host.queue().stats().counts.succeeded > 5000);
    tokio::spawn(tokio::time::sleep(ms(1))).await.unwrap();
    let jobs = host.shutdown().await.jobs;
    assert_eq!(jobs.accepted, ended(jobs));
    producer.await.unwrap();
}

async fn a_thread_outside_the_runtime_can_enqueue() {
    let host = start(Settings::new()).await;
    let (queue, seen) = (host.queue(), Seen::new());
    let job = seen.job("ran");
    std::thread::spawn(move || queue.try_submit(job).unwrap()).join().unwrap();
    assert_eq!(seen.wait_for(1).await, ["ran"]);
}

#[apply(paused_test)]
async fn no_job_waits_behind_a_slow_one_while_a_worker_is_free() {
    let host = start(Settings::new().concurrency(2)).await;
    let (gate, seen) = (Gate::default(), Seen::new());
    host.queue().try_submit(gate.job()).unwrap();
    (0..99).for_each(|n| host.queue().try_submit(seen.job(n)).unwrap());
    settle().await;
    assert_eq!(seen.count(), 99);
}

#[apply(paused_test)]
async fn cancelling_its_own_token_affects_no_other_job_and_is_no_cancellation() {
    let host = start(Settings::new().concurrency(2)).await;
    let seen = Seen::new();
    for n in 0..6 {
        let seen = seen.clone();
        let job = Job::new(move |token| async move {
            tokio::time::sleep(ms(n + 1)).await;
            seen.push(token.is_cancelled());
            token.cancel();
        });
        host.queue().submit(job).await.unwrap();
    }
    assert_counts!(host.shutdown().await.jobs, succeeded: 6);
    assert_eq!(seen.all(), [false; 6]);
}

#[apply(paused_test)]
async fn an_idle_host_sets_no_timer() {
    let host = builder().subscribe("idle", Seen::new().numbers()).start().await.unwrap();
    host.queue().submit(Job::new(|_| async {}).timeout(secs(5))).await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    tokio::time::sleep(secs(3600)).await;

    // While the runtime waits for this thread, its paused clock jumps to any timer that is set.
    let (began, gate) = (tokio::time::Instant::now(), Gate::default());
    let opener = gate.clone();
    std::thread::spawn(move || {
        std::thread::sleep(ms(50));
        opener.open();
    });
    gate.wait().await;
    assert_eq!(began.elapsed(), secs(0));
}
