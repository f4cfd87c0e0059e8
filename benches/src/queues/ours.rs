//! sidework's queue, through its public API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use sidework::prelude::*;
use sidework::{BackgroundTaskQueue, Config, Host, Job, JobError, Queue, Retry};

use super::{ATTEMPTS, Control, FlakyJob, JobQueue, Setup, TIMEOUT, run_holding};
use crate::contender::Role;
use crate::work::{Stop, Work};

pub async fn start_host(capacity: usize, workers: usize) -> Result<Host> {
    let mut config = Config::default();
    config.queue.capacity = capacity;
    config.queue.workers = workers;
    config.queue.max_deferred = config.queue.max_deferred.max(capacity);
    Ok(Host::builder().config(config).start().await?)
}

/// Shuts down, and fails unless everything that was accepted succeeded, or went back to its store.
pub fn stop_host(host: Host) -> Stop {
    Box::pin(async move {
        let report = host.shutdown().await;
        ensure!(
            report.jobs.succeeded == report.jobs.accepted
                && report.deliveries.succeeded + report.deliveries.never_started
                    == report.deliveries.accepted,
            "not all work succeeded: {report:?}"
        );
        Ok(())
    })
}

#[derive(Clone)]
pub struct Sidework(Queue);

impl JobQueue for Sidework {
    const NAME: &'static str = "sidework";
    const ROLE: Role = Role::Subject;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let host = start_host(setup.capacity, setup.workers).await?;
        Ok((Self(host.queue()), stop_host(host)))
    }

    async fn enqueue(&self, work: &'static Work, _: u64) -> Result<()> {
        Ok(self.0.enqueue(move |token| run_holding(token, work)).await?)
    }
}

/// The queue as a service holds it when it depends on the trait alone.
#[derive(Clone)]
pub struct SideworkDyn(Arc<dyn BackgroundTaskQueue>);

impl JobQueue for SideworkDyn {
    const NAME: &'static str = "sidework-dyn";
    const ROLE: Role = Role::Reference;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let (Sidework(queue), stop) = Sidework::start(setup).await?;
        Ok((Self(Arc::new(queue)), stop))
    }

    async fn enqueue(&self, work: &'static Work, _: u64) -> Result<()> {
        Ok(self.0.enqueue(move |token| run_holding(token, work)).await?)
    }
}

/// The queue with a [`Control`] on every job.
#[derive(Clone)]
pub struct SideworkControlled {
    queue: Queue,
    control: Option<Control>,
}

impl JobQueue for SideworkControlled {
    const NAME: &'static str = "sidework";
    const ROLE: Role = Role::Subject;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let (Sidework(queue), stop) = Sidework::start(setup).await?;
        Ok((Self { queue, control: setup.control }, stop))
    }

    async fn enqueue(&self, work: &'static Work, serial: u64) -> Result<()> {
        let plain = || Job::new(move |token| run_holding(token, work));
        let job = match self.control {
            None => plain(),
            Some(Control::Timeout) => plain().timeout(TIMEOUT),
            Some(Control::Keys(keys)) => plain().key((serial % keys).to_string()),
            Some(Control::Retries) => {
                let flaky = FlakyJob::new(work);
                let retry = Retry::attempts(ATTEMPTS).backoff(Duration::ZERO, Duration::ZERO);
                Job::retrying(retry, move |_token| {
                    let attempt = flaky.clone().attempt();
                    async move { attempt.await.map_err(JobError::from) }
                })
            }
        };
        Ok(self.queue.submit(job).await?)
    }
}
