//! apalis's memory store.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use apalis::layers::retry::RetryPolicy;
use apalis::prelude::*;
use futures::SinkExt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{ATTEMPTS, Control, FlakyJob, JobQueue, Setup, TIMEOUT, run_holding};
use crate::contender::Role;
use crate::work::{Stop, Work, stop_with_runtime};

/// All jobs on the worker's own task: the least overhead, on one core.
pub type ApalisInline = Apalis<false>;
/// A task for each job, which uses every core.
pub type ApalisSpawning = Apalis<true>;

#[derive(Clone)]
pub struct Apalis<const SPAWNING: bool> {
    sender: mpsc::Sender<Task<Arguments>>,
    control: Option<Control>,
}

#[derive(Clone)]
enum Arguments {
    Plain(&'static Work),
    Flaky(FlakyJob),
}

async fn handle(arguments: Arguments, token: CancellationToken) -> Result<(), BoxDynError> {
    match arguments {
        Arguments::Plain(work) => run_holding(token, work).await,
        Arguments::Flaky(job) => job.attempt().await?,
    }
    Ok(())
}

/// The store's own channel has no bound, so it is given one that has.
fn bounded_store(capacity: usize) -> (mpsc::Sender<Task<Arguments>>, MemoryStorage<Arguments>) {
    let (sender, mut receiver) = mpsc::channel(capacity);
    let tasks = futures::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    // Producers send to the channel itself: the store's sink would put them all behind one lock.
    let unused_sink = futures::sink::drain().sink_map_err(|never| match never {});
    let sink = MemorySink::new(Arc::new(futures::lock::Mutex::new(Box::new(unused_sink))));
    (sender, MemoryStorage::new_with(sink, Box::pin(tasks)))
}

impl<const SPAWNING: bool> JobQueue for Apalis<SPAWNING> {
    const NAME: &'static str = if SPAWNING { "apalis-spawn" } else { "apalis" };
    const ROLE: Role = Role::Peer;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let (sender, store) = bounded_store(setup.capacity);
        let shutdown = CancellationToken::new();
        let handler = move |arguments| handle(arguments, shutdown.child_token());
        let worker = WorkerBuilder::new("bench").backend(store).concurrency(setup.workers);

        // Each stack of layers is a type of its own, so the arms cannot share their tails.
        match (SPAWNING, setup.control) {
            (true, None) => tokio::spawn(worker.parallelize(tokio::spawn).build(handler).run()),
            (false, None) => tokio::spawn(worker.catch_panic().build(handler).run()),
            (false, Some(Control::Timeout)) => {
                tokio::spawn(worker.timeout(TIMEOUT).catch_panic().build(handler).run())
            }
            (false, Some(Control::Retries)) => {
                let policy = RetryPolicy::retries(ATTEMPTS as usize - 1);
                tokio::spawn(worker.retry(policy).catch_panic().build(handler).run())
            }
            (_, Some(control)) => bail!("{} is not set up for {control:?}", Self::NAME),
        };
        Ok((Self { sender, control: setup.control }, stop_with_runtime()))
    }

    async fn enqueue(&self, work: &'static Work, _: u64) -> Result<()> {
        let arguments = match self.control {
            Some(Control::Retries) => Arguments::Flaky(FlakyJob::new(work)),
            _ => Arguments::Plain(work),
        };
        // The id that the store's own sink would give.
        let task = TaskBuilder::new(arguments).task_id(TaskId::from_string(RandomId::default()));
        self.sender.send(task.build()).await.map_err(|_| anyhow!("the worker ended"))
    }
}
