//! Random combinations of the controls keep each one's promise.

use std::time::Duration;

use fastrand::Rng;
use sidework::{Counts, Job, JobFailure, JobHandle, Priority, Queue, Retry, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[derive(Clone, Debug)]
struct Plan {
    id: usize,
    key: Option<u8>,
    delay: Option<Duration>,
    attempts: usize,
    submitted: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Began,
    Ended,
}

type Trace = Seen<(usize, Step, Instant)>;

/// Reports the end of an attempt, also one that is aborted.
struct Attempt(usize, Trace);

impl Drop for Attempt {
    fn drop(&mut self) {
        self.1.push((self.0, Step::Ended, Instant::now()));
    }
}

fn random_job(id: usize, rng: &mut Rng, trace: &Trace) -> (Plan, Job) {
    let plan = Plan {
        id,
        key: rng.bool().then(|| rng.u8(..3)),
        delay: (rng.u8(..4) == 0).then(|| ms(rng.u64(..40))),
        attempts: rng.usize(1..4),
        submitted: Instant::now(),
    };
    let (trace, luck) = (trace.clone(), parking_lot::Mutex::new(rng.fork()));
    let retry = Retry::attempts(plan.attempts as u32).backoff(ms(rng.u64(..5)), ms(5));
    let mut job = Job::retrying(retry, move |token| {
        trace.push((id, Step::Began, Instant::now()));
        let (attempt, mut luck) = (Attempt(id, trace.clone()), luck.lock().fork());
        async move {
            let (_attempt, work) = (attempt, sleep(ms(luck.u64(..12))));
            if luck.bool() {
                work.await;
            } else {
                token.run_until_cancelled(work).await;
            }
            match luck.u8(..6) {
                0 => quiet_panic(),
                1 | 2 => fail("no"),
                _ => Ok(()),
            }
        }
    });
    job = job.priority([Priority::High, Priority::Normal, Priority::Low][rng.usize(..3)]);
    if let Some(key) = plan.key {
        job = job.key(key.to_string());
    }
    if let Some(delay) = plan.delay {
        job = job.delay(delay);
    }
    match rng.u8(..4) {
        0 => (plan, job.timeout(ms(rng.u64(1..8)))),
        1 => (plan, job.unique(rng.u8(..3).to_string())),
        _ => (plan, job),
    }
}

fn check_trace(trace: &Trace, plans: &[Plan], workers: usize, rate: Option<usize>) {
    let plan = |id| plans.iter().find(|plan| plan.id == id).expect("a refused job ran");
    let (mut running, mut starts) = (Vec::new(), Vec::new());
    for (id, step, at) in trace.all() {
        if step == Step::Ended {
            running.retain(|&other| other != id);
            continue;
        }
        let Plan { key, delay, submitted, .. } = *plan(id);
        assert!(at >= submitted + delay.unwrap_or_default(), "job {id} ran early");
        assert!(running.len() < workers, "too many run beside job {id}");
        assert!(key.is_none() || running.iter().all(|&other| plan(other).key != key), "{id}");
        running.push(id);
        starts.push((id, at));
    }
    for plan in plans {
        assert!(starts.iter().filter(|(id, _)| *id == plan.id).count() <= plan.attempts);
    }
    for key in 0..3 {
        let in_order = |id: &usize| plan(*id).key == Some(key) && plan(*id).delay.is_none();
        assert!(starts.iter().map(|(id, _)| *id).filter(in_order).is_sorted(), "key {key}");
    }
    for window in rate.iter().flat_map(|count| starts.windows(count + 1)) {
        assert!(window[window.len() - 1].1 - window[0].1 >= ms(10), "over the rate limit");
    }
}

async fn check_handles(handles: Vec<JobHandle>, counts: Counts) {
    let mut told = Counts::default();
    for handle in handles {
        told.accepted += 1;
        *match handle.await {
            Ok(()) => &mut told.succeeded,
            Err(JobFailure::Failed(_)) => &mut told.failed,
            Err(JobFailure::Panicked(_)) => &mut told.panicked,
            Err(JobFailure::Cancelled) => &mut told.cancelled,
            Err(JobFailure::Aborted) => &mut told.aborted,
            Err(_) => &mut told.never_started,
        } += 1;
    }
    assert_eq!(counts, told);
}

/// Once all work has ended, no room or key may be left taken.
fn check_nothing_is_held(queue: &Queue, capacity: usize, max_deferred: usize) {
    assert_eq!(queue.stats().counts.accepted, ended(queue.stats().counts), "work is stuck");
    let job = |n: usize| Job::new(|_| async {}).unique(n.to_string());
    let room = (0..).take_while(|&n| queue.try_submit(job(n)).is_ok());
    assert_eq!(room.count(), capacity);
    let room = (100..).take_while(|&n| queue.try_submit(job(n).delay(secs(1))).is_ok());
    assert_eq!(room.count(), max_deferred);
}

#[apply(sync_test)]
fn any_combination_of_controls_keeps_its_promises() {
    for_each_seed(300, async |mut rng| {
        let (capacity, workers, max_deferred) =
            (rng.usize(1..12), rng.usize(1..5), rng.usize(1..8));
        let rate = rng.bool().then(|| rng.usize(1..5));
        let settings = Settings::new().capacity(capacity).concurrency(workers);
        let settings = settings.max_deferred(max_deferred).timeout_grace(ms(rng.u64(..3)));
        let settings = rate.into_iter().fold(settings, |all, count| all.rate_limit(count, ms(10)));
        let host = configured(|config| {
            config.shutdown.drain_timeout = ms(rng.u64(..20));
            config.shutdown.cancel_timeout = ms(rng.u64(..4));
        });
        let host = host.queue("default", settings).start().await.unwrap();
        let (queue, trace) = (host.queue(), Seen::new());
        let (mut plans, mut handles) = (Vec::new(), Vec::<JobHandle>::new());
        for id in 0..rng.usize(10..120) {
            match rng.u8(..20) {
                0 => queue.pause(),
                1..4 => queue.resume(),
                4 | 5 => {
                    handles.iter().rev().skip(rng.usize(..5)).take(1).for_each(JobHandle::cancel)
                }
                6..10 => sleep(ms(rng.u64(..10))).await,
                _ => {
                    let (plan, job) = random_job(id, &mut rng, &trace);
                    let (job, handle) = job.with_handle();
                    if queue.submit_within(ms(rng.u64(..5)), job).await.is_ok() {
                        plans.push(plan);
                        handles.push(handle);
                    }
                }
            }
            let stats = queue.stats();
            // Work that has fallen due is waiting, and counts against `max_deferred` until it starts.
            assert!(stats.deferred <= max_deferred, "{stats:?}");
            assert!(stats.waiting + stats.deferred <= capacity + max_deferred, "{stats:?}");
            let under_way = (stats.waiting + stats.deferred + stats.running) as u64;
            assert_eq!(stats.counts.accepted, ended(stats.counts) + under_way);
        }
        let counts = if rng.bool() {
            host.shutdown().await.jobs
        } else {
            queue.resume();
            sleep(secs(30)).await;
            let counts = queue.stats().counts;
            check_nothing_is_held(&queue, capacity, max_deferred);
            counts
        };
        check_handles(handles, counts).await;
        check_trace(&trace, &plans, workers, rate);
    });
}
