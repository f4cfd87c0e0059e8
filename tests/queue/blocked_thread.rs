//! One job blocks its thread, and everything else must go on.

use std::sync::Arc;

use sidework::{Context, Job, JobFailure, Settings};

use crate::support::*;

/// Which thread wakes for what differs from one round to the next.
const ROUNDS: usize = 10;

#[apply(two_thread_test)]
async fn no_job_waits_while_a_worker_is_free() {
    let host = start(Settings::new().concurrency(2)).await;
    for _ in 0..ROUNDS {
        let (queue, blocker, seen) = (host.queue(), Blocker::new(), Seen::new());
        queue.pause();
        queue.try_submit(blocker.job()).unwrap();
        (0..50).for_each(|n| queue.try_submit(seen.job(n)).unwrap());
        queue.resume();
        seen.wait_for(50).await;
    }
}

#[apply(threaded_test)]
async fn jobs_that_compute_spread_over_the_threads() {
    let host = start(Settings::new().concurrency(3)).await;
    for _ in 0..ROUNDS {
        let (queue, blocker) = (host.queue(), Blocker::new());
        let jobs = [(); 3].map(|()| blocker.job());
        tokio::spawn(async move { jobs.map(|job| queue.try_submit(job).unwrap()) });
        blocker.has_blocked(3).await;
    }
}

#[apply(two_thread_test)]
async fn follow_ups_do_not_wait_for_the_job_that_made_them() {
    let seen = Seen::new();
    let host = configured(|config| config.queue.workers = 2).subscribe("other", seen.numbers());
    let host = host.start().await.unwrap();
    for round in 1..=ROUNDS {
        let (handle, blocker, follow_up) = (host.handle(), Blocker::new(), seen.job(0));
        let block = blocker.block();
        let job = |_| async move {
            handle.bus().publish(Number(1)).await?;
            handle.queue().submit(follow_up).await?;
            block();
            Ok(())
        };
        host.queue().enqueue(job).await.unwrap();
        seen.wait_for(2 * round).await;
    }
}

#[apply(two_thread_test)]
async fn a_waiting_producer_gets_the_room_that_a_blocking_job_left() {
    for quick_jobs in [0, 1, 1000, 1001, 1002] {
        let host = start(Settings::new().capacity(2000)).await;
        let (queue, blocker) = (host.queue(), Blocker::new());
        queue.pause();
        (0..quick_jobs).for_each(|_| queue.try_enqueue(|_| async {}).unwrap());
        queue.try_submit(blocker.job()).unwrap();
        while queue.try_enqueue(|_| async {}).is_ok() {}
        // One producer for each place that comes free. The blocking job's start wakes the last.
        let (waiting, admitted) = (Seen::new(), Seen::new());
        for _ in 0..=quick_jobs {
            let (queue, waiting, admitted) = (queue.clone(), waiting.clone(), admitted.clone());
            tokio::spawn(async move {
                let mut enqueue = std::pin::pin!(queue.enqueue(|_| async {}));
                assert!(is_pending(&mut enqueue).await);
                waiting.push(());
                admitted.push(enqueue.await.is_ok());
            });
        }
        waiting.wait_for(quick_jobs + 1).await;
        queue.resume();
        let all = tokio::time::timeout(secs(10), admitted.wait_for(quick_jobs + 1)).await;
        assert!(all.is_ok(), "a producer is stuck, after {quick_jobs} quick jobs");
    }
}

#[apply(two_thread_test)]
async fn a_handle_hears_of_its_job_although_the_next_one_blocks() {
    let host = start(Settings::new()).await;
    for _ in 0..ROUNDS {
        let (queue, blocker) = (host.queue(), Blocker::new());
        let (job, handle) = Job::new(|_| tokio::time::sleep(ms(1))).with_handle();
        let waiter = tokio::spawn(handle);
        queue.try_submit(job).unwrap();
        queue.try_submit(blocker.job()).unwrap();
        waiter.await.unwrap().unwrap();
    }
}

#[apply(two_thread_test)]
async fn a_timeout_reaches_a_job_that_never_yields() {
    let host = start(Settings::new().timeout(ms(5))).await;
    for _ in 0..ROUNDS {
        let spins = Job::new(|token| async move {
            // Woken by a timer, the job goes on on the thread that had been driving the timers.
            tokio::time::sleep(ms(1)).await;
            while !token.is_cancelled() {
                std::thread::yield_now();
            }
        });
        let (job, handle) = spins.with_handle();
        host.queue().submit(job).await.unwrap();
        assert_eq!(handle.await, Err(JobFailure::Failed("timed out after 5ms".into())));
    }
}

#[apply(two_thread_test)]
async fn a_subscriber_that_blocks_holds_up_no_other() {
    for _ in 0..ROUNDS {
        let (blocker, seen) = (Blocker::new(), Seen::new());
        let block = parking_lot::Mutex::new(Some(blocker.block()));
        let blocks = move |_: Arc<Number>, _: Context| {
            let block = block.lock().take().unwrap();
            async { block() }
        };
        let host = builder()
            .subscribe("before", seen.numbers())
            .subscribe("blocks", blocks)
            .subscribe("after", seen.numbers());
        let host = host.start().await.unwrap();
        let bus = host.bus();
        tokio::spawn(async move { bus.publish(Number(1)).await });
        assert_eq!(seen.wait_for(2).await, [1, 1]);
    }
}

#[apply(two_thread_test)]
async fn shutdown_returns_and_counts_the_job_as_aborted() {
    for _ in 0..3 {
        let host = configured(|config| {
            config.shutdown.drain_timeout = ms(5);
            config.shutdown.cancel_timeout = ms(5);
        });
        let (host, blocker, seen) = (host.start().await.unwrap(), Blocker::new(), Seen::new());
        let queue = host.queue();
        queue.try_submit(blocker.job()).unwrap();
        queue.try_submit(seen.job(())).unwrap();
        blocker.has_blocked(1).await;
        assert_counts!(host.shutdown().await.jobs, aborted: 1, never_started: 1);
        drop(blocker);
        assert_counts!(queue.stats().counts, aborted: 1, never_started: 1);
        assert_eq!(seen.count(), 0);
    }
}
