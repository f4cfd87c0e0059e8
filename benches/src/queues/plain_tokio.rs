//! The queues that people build by hand from tokio's parts.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures::future::BoxFuture;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{JobQueue, Setup, run_holding};
use crate::contender::Role;
use crate::work::{Stop, Work, stop_with_runtime};

fn stop_tracker(tracker: TaskTracker) -> Stop {
    Box::pin(async move {
        tracker.close();
        tracker.wait().await;
        Ok(())
    })
}

/// A task for each job, spawned by the producer, which waits on a semaphore for its turn.
#[derive(Clone)]
pub struct Spawn {
    limits: Arc<Limits>,
    tracker: TaskTracker,
    shutdown: CancellationToken,
}

struct Limits {
    waiting: Semaphore,
    running: Semaphore,
}

impl JobQueue for Spawn {
    const NAME: &'static str = "spawn";
    const ROLE: Role = Role::Peer;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let limits = Arc::new(Limits {
            waiting: Semaphore::new(setup.capacity),
            running: Semaphore::new(setup.workers),
        });
        let tracker = TaskTracker::new();
        let stop = stop_tracker(tracker.clone());
        Ok((Self { limits, tracker, shutdown: CancellationToken::new() }, stop))
    }

    async fn enqueue(&self, work: &'static Work, _: u64) -> Result<()> {
        // Returned by hand below, which spares the reference count of an owned permit.
        self.limits.waiting.acquire().await?.forget();
        let (limits, token) = (Arc::clone(&self.limits), self.shutdown.child_token());
        self.tracker.spawn(async move {
            let _running = limits.running.acquire().await;
            limits.waiting.add_permits(1);
            run_holding(token, work).await;
        });
        Ok(())
    }
}

type BoxedJob = Box<dyn FnOnce(CancellationToken) -> BoxFuture<'static, ()> + Send>;

/// A bounded channel of closures, whose receiver spawns a task for each.
#[derive(Clone)]
pub struct ChannelAndSpawn(mpsc::Sender<BoxedJob>);

impl JobQueue for ChannelAndSpawn {
    const NAME: &'static str = "channel+spawn";
    const ROLE: Role = Role::Peer;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let (sender, mut receiver) = mpsc::channel::<BoxedJob>(setup.capacity);
        let running = Arc::new(Semaphore::new(setup.workers));
        let (tracker, shutdown) = (TaskTracker::new(), CancellationToken::new());
        let stop = stop_tracker(tracker.clone());
        tokio::spawn(async move {
            // The permit comes first, or a job taken out would wait beyond the capacity.
            while let Ok(permit) = Arc::clone(&running).acquire_owned().await
                && let Some(job) = receiver.recv().await
            {
                let token = shutdown.child_token();
                tracker.spawn(async move {
                    job(token).await;
                    drop(permit);
                });
            }
        });
        Ok((Self(sender), stop))
    }

    async fn enqueue(&self, work: &'static Work, _: u64) -> Result<()> {
        let job: BoxedJob = Box::new(move |token| Box::pin(run_holding(token, work)));
        self.0.send(job).await.map_err(|_| anyhow!("the receiver ended"))
    }
}

/// The limit: one loop that awaits boxed futures, with no token, panic capture or accounting.
#[derive(Clone)]
pub struct BareChannel(mpsc::Sender<BoxFuture<'static, ()>>);

impl JobQueue for BareChannel {
    const NAME: &'static str = "bare-mpsc";
    const ROLE: Role = Role::Reference;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let (sender, mut receiver) = mpsc::channel::<BoxFuture<'static, ()>>(setup.capacity);
        tokio::spawn(async move {
            while let Some(job) = receiver.recv().await {
                job.await;
            }
        });
        Ok((Self(sender), stop_with_runtime()))
    }

    async fn enqueue(&self, work: &'static Work, _: u64) -> Result<()> {
        self.0.send(Box::pin(work.run())).await.map_err(|_| anyhow!("the receiver ended"))
    }
}
