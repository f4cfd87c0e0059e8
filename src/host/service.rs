//! The application's long-running tasks.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{error, error_span, warn};

use super::Handle;
use crate::bus::Bus;
use crate::config::{Retry, check_name};
use crate::error::{Error, ErrorKind};
use crate::queue::Queue;
use crate::work::{self, Attempt, BoxTask, Failure, JobOutput};

/// After a run of this length, a service's earlier failures no longer count.
const STABLE_AFTER: Duration = Duration::from_secs(5 * 60);

/// What a service is given.
#[derive(Clone, Debug)]
pub struct ServiceContext {
    token: CancellationToken,
    handle: Handle,
}

impl ServiceContext {
    /// Cancelled by the first step of shutdown. Work is accepted until every service has returned.
    pub fn token(&self) -> &CancellationToken {
        &self.token
    }

    /// The default queue.
    pub fn queue(&self) -> Queue {
        self.handle.queue()
    }

    /// The event bus.
    pub fn bus(&self) -> Bus {
        self.handle.bus()
    }

    /// The host's named queues, statistics and health.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Starts the shutdown, as a first signal does, and returns at once.
    pub fn request_shutdown(&self) {
        self.handle.request_shutdown();
    }
}

pub(super) struct Service {
    name: String,
    retry: Retry,
    /// Gives `None` only if it is called more often than `retry` allows.
    start: Box<dyn FnMut(ServiceContext) -> Option<BoxTask> + Send>,
}

#[derive(Default)]
pub(super) struct ServiceStatus {
    /// Those that have not returned.
    pub(super) running: BTreeSet<String>,
    pub(super) restarting: BTreeSet<String>,
    pub(super) first_error: Option<Error>,
}

impl Service {
    pub(super) fn new<Fut>(
        name: String,
        retry: Retry,
        mut start: impl FnMut(ServiceContext) -> Option<Fut> + Send + 'static,
    ) -> Self
    where
        Fut: Future<Output: JobOutput> + Send + 'static,
    {
        Self { name, retry, start: Box::new(move |cx| start(cx).map(work::started)) }
    }

    async fn supervise(mut self, handle: Handle) {
        let failure = self.run_with_restarts(&handle).await.err();
        let service = self.name.as_str();
        let error = failure.map(|failure| {
            error!(target: "sidework", service, error = failure.message(), "service failed");
            Error::new(
                ErrorKind::Service,
                format!("service {service:?} failed: {}", failure.message()),
            )
        });
        let mut status = handle.inner.services.lock();
        status.running.remove(service);
        if let Some(error) = error {
            status.first_error.get_or_insert(error);
            drop(status);
            handle.request_shutdown();
        }
    }

    async fn run_with_restarts(&mut self, handle: &Handle) -> Result<(), Failure> {
        let inner = &handle.inner;
        let mut attempt = 0_u32;
        loop {
            let began = Instant::now();
            let Err(failure) = self.run_once(handle).await else { break };
            attempt = if began.elapsed() >= STABLE_AFTER { 1 } else { attempt.saturating_add(1) };
            let delay = failure
                .retry_delay(&self.retry, attempt)
                .filter(|_| !inner.stopping.is_cancelled());
            let Some(restart_in) = delay else { return Err(failure) };
            let (service, error) = (self.name.as_str(), failure.message());
            warn!(target: "sidework", service, attempt, error, ?restart_in, "service failed, and will restart");
            inner.services.lock().restarting.insert(self.name.clone());
            let waited = inner.stopping.run_until_cancelled(tokio::time::sleep(restart_in)).await;
            inner.services.lock().restarting.remove(&self.name);
            if waited.is_none() {
                break;
            }
        }
        Ok(())
    }

    async fn run_once(&mut self, handle: &Handle) -> Result<(), Failure> {
        // A child, so that a service which cancels its token stops no other.
        let token = handle.inner.stopping.child_token();
        let mut unstarted = Some(ServiceContext { token, handle: handle.clone() });
        let span = error_span!(target: "sidework", "service", service = self.name.as_str());
        let mut attempt = Attempt::new();
        attempt.span = span;
        let ended = poll_fn(|cx| match unstarted.take() {
            Some(context) => attempt.start(cx, |task| {
                *task = (self.start)(context);
                Ok(())
            }),
            None => attempt.poll(cx),
        });
        ended.await;
        attempt.failure.take().map_or(Ok(()), Err)
    }
}

/// The services of a host. Dropping this aborts them.
pub(super) struct Services(JoinSet<()>);

impl Services {
    pub(super) fn check(services: &[Service]) -> Result<(), Error> {
        let mut names = BTreeSet::new();
        for Service { name, retry, .. } in services {
            check_name("service", name)?;
            let named = |mistake| {
                Error::wrap(ErrorKind::Config, format!("service {name:?}"), Error::from(mistake))
            };
            retry.validate().map_err(named)?;
            if !names.insert(name) {
                return Err(Error::new(
                    ErrorKind::Setup,
                    format!("two services are named {name:?}"),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn start(services: Vec<Service>, handle: &Handle) -> Self {
        handle
            .inner
            .services
            .lock()
            .running
            .extend(services.iter().map(|service| service.name.clone()));
        Self(services.into_iter().map(|service| service.supervise(handle.clone())).collect())
    }

    /// Cancel safe.
    pub(super) async fn ended(&mut self) {
        while self.0.join_next().await.is_some() {}
    }

    pub(super) fn abort(&mut self) {
        self.0.abort_all();
    }
}
