//! Every accepted job runs or is counted, whatever happens around it.

use std::future::pending;

use sidework::{Counts, Job, Queue, Settings};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::support::*;

/// What the jobs themselves saw, by their numbers.
#[derive(Clone)]
struct Ledger {
    accepted: Seen<u32>,
    started: Seen<u32>,
    returned: Seen<&'static str>,
}

impl Ledger {
    fn job(&self, id: u32, rng: &mut fastrand::Rng, queue: &Queue) -> Job {
        let (kind, takes) = (rng.u8(..20), ms(rng.u64(..15)));
        let follow_up = (kind == 0).then(|| (self.job(id + 10_000, rng, queue), queue.clone()));
        let ledger = self.clone();
        Job::new(move |token| async move {
            ledger.started.push(id);
            sleep(takes).await;
            if let Some((job, queue)) = follow_up
                && queue.submit(job).await.is_ok()
            {
                ledger.accepted.push(id + 10_000);
            }
            match kind {
                1 => pending().await,
                2 => token.cancelled().await,
                3..6 => {
                    ledger.returned.push("panicked");
                    quiet_panic()
                }
                _ => {}
            }
            let (outcome, result) =
                if kind < 10 { ("failed", fail("no")) } else { ("succeeded", Ok(())) };
            ledger.returned.push(if token.is_cancelled() { "cancelled" } else { outcome });
            result
        })
    }

    fn check(&self, counts: Counts) {
        let (accepted, mut started) = (self.accepted.all(), self.started.all());
        assert!(started.iter().all(|id| accepted.contains(id)), "a refused job ran");
        started.sort_unstable();
        assert!(started.is_sorted_by(|a, b| a < b), "a job ran twice");
        let returned = self.returned.all();
        let count = |outcome| returned.iter().filter(|&&seen| seen == outcome).count() as u64;
        assert_counts!(
            counts,
            succeeded: count("succeeded"),
            failed: count("failed"),
            panicked: count("panicked"),
            cancelled: count("cancelled"),
            aborted: (started.len() - returned.len()) as u64,
            never_started: (accepted.len() - started.len()) as u64,
        );
    }
}

#[apply(sync_test)]
fn any_mix_of_jobs_producers_and_shutdown_is_accounted_for() {
    for_each_seed(300, async |mut rng| {
        let host = configured(|config| {
            config.queue.capacity = rng.usize(1..8);
            config.queue.workers = rng.usize(1..6);
            config.shutdown.drain_timeout = ms(rng.u64(..4) * 10);
            config.shutdown.cancel_timeout = ms(rng.u64(..3) * 5);
        });
        let host = host.start().await.unwrap();
        let ledger = Ledger { accepted: Seen::new(), started: Seen::new(), returned: Seen::new() };
        let mut producers = JoinSet::new();
        for id in 0..rng.u32(1..60) {
            let (queue, accepted) = (host.queue(), ledger.accepted.clone());
            let job = ledger.job(id, &mut rng, &queue);
            let (at, way, patience) = (ms(rng.u64(..100)), rng.u8(..3), ms(rng.u64(..10)));
            producers.spawn(async move {
                sleep(at).await;
                let is_accepted = match way {
                    0 => queue.try_submit(job).is_ok(),
                    1 => queue.submit(job).await.is_ok(),
                    _ => matches!(timeout(patience, queue.submit(job)).await, Ok(Ok(()))),
                };
                if is_accepted {
                    accepted.push(id);
                }
            });
        }
        for _ in 0..rng.u8(..12) {
            sleep(ms(10)).await;
            let stats = host.queue().stats();
            let under_way = (stats.waiting + stats.running) as u64;
            assert_eq!(stats.counts.accepted, ended(stats.counts) + under_way);
            assert!(stats.running <= stats.concurrency);
        }
        let report = host.shutdown().await;
        producers.join_all().await;
        sleep(secs(1)).await;
        ledger.check(report.jobs);
    });
}

on_both_flavours!(start_enqueue_and_shut_down_with_no_pause, producers_race_the_shutdown);

async fn start_enqueue_and_shut_down_with_no_pause() {
    for _ in 0..1000 {
        let host = start(Settings::new()).await;
        host.queue().enqueue(|_| async {}).await.unwrap();
        assert_counts!(host.shutdown().await.jobs, succeeded: 1);
    }
}

async fn producers_race_the_shutdown() {
    for round in 0..300 {
        let (ran, drains) = (Seen::new(), round % 2 == 0);
        let host = configured(|config| {
            (config.queue.capacity, config.queue.workers) = (1 + round % 5, 1 + round % 3);
            config.bus.capacity = 2;
            config.shutdown.drain_timeout = if drains { PATIENCE } else { secs(0) };
        });
        let host = host.subscribe("one", ran.numbers()).subscribe("two", ran.numbers());
        let host = host.start().await.unwrap();
        let producers = (0..4).map(|producer| {
            let (handle, ran) = (host.handle(), ran.clone());
            async move {
                let mut accepted = 0;
                while match producer {
                    0 => handle.queue().submit(ran.job(0).key("key")).await.is_ok(),
                    1 => handle.bus().publish(Number(0)).await.is_ok(),
                    _ => handle.queue().submit(ran.job(0)).await.is_ok(),
                } {
                    accepted += if producer == 1 { 2 } else { 1 };
                }
                accepted
            }
        });
        let producers: JoinSet<u64> = producers.collect();
        ran.wait_for(round % 20).await;
        let report = host.shutdown().await;
        let accepted: u64 = producers.join_all().await.into_iter().sum();
        let total: Counts = [report.jobs, report.deliveries].into_iter().sum();
        assert_eq!((total.accepted, ended(total)), (accepted, accepted), "round {round}");
        if drains {
            assert_eq!((total.succeeded, ran.count() as u64), (accepted, accepted));
        }
    }
}
