//! Putting a host together.

use std::fmt;
use std::sync::Arc;

use super::service::Service;
use super::shutdown::Stage;
use super::signal::Signals;
use super::{Handle, Host, ServiceContext, ShutdownReport};
use crate::backend::Setup;
use crate::bus::{Context, Dependencies, Subscriber, Subscription};
use crate::config::{Config, Retry, Settings};
use crate::error::Error;
use crate::event::Event;
use crate::schedule::{Schedule, Tick, WallClock};
use crate::work::JobOutput;

type Provider = Box<dyn FnOnce(&Handle, &mut Dependencies) -> Result<(), Error> + Send>;

/// Collects what a [`Host`] runs. Mistakes are reported by [`start`](Self::start) or
/// [`run`](Self::run).
#[derive(Default)]
#[must_use = "a builder does nothing until `run` or `start`"]
pub struct Builder {
    pub(super) config: Option<Config>,
    pub(super) queues: Vec<(String, Settings)>,
    pub(super) subscriptions: Vec<Subscription>,
    pub(super) discover: Vec<String>,
    pub(super) providers: Vec<Provider>,
    pub(super) schedules: Vec<(String, Schedule)>,
    pub(super) services: Vec<Service>,
    pub(crate) wall_clock: Option<WallClock>,
    pub(super) backends: Setup,
}

impl Builder {
    /// The settings to use, in place of [`Config::from_env`].
    pub fn config(mut self, config: Config) -> Self {
        self.config = Some(config);
        self
    }

    /// Adds a queue with its own capacity and workers, for [`Handle::named_queue`].
    ///
    /// The name `"default"` sets the controls of [`Handle::queue`].
    pub fn queue(mut self, name: impl Into<String>, settings: Settings) -> Self {
        self.queues.push((name.into(), settings));
        self
    }

    /// Adds a long-running task, such as a web server. It should return when its token is
    /// cancelled.
    ///
    /// If it fails or panics, the host shuts down and reports it. If it returns, it just ends.
    pub fn service<F, Fut>(mut self, name: impl Into<String>, service: F) -> Self
    where
        F: FnOnce(ServiceContext) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        let mut service = Some(service);
        self.services.push(Service::new(name.into(), Retry::attempts(1), move |cx| {
            Some(service.take()?(cx))
        }));
        self
    }

    /// Adds a [service](Self::service) that is started again, with backoff, when it fails or
    /// panics. Only the failure of its last attempt shuts the host down. The count starts again
    /// after a run of five minutes.
    pub fn restarting_service<F, Fut>(
        mut self,
        name: impl Into<String>,
        retry: Retry,
        service: F,
    ) -> Self
    where
        F: Fn(ServiceContext) -> Fut + Send + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.services.push(Service::new(name.into(), retry, move |cx| Some(service(cx))));
        self
    }

    /// Adds a subscriber of the event type that the handler takes. Its name must be unique.
    pub fn subscribe<E, F, Fut>(self, name: impl Into<String>, handler: F) -> Self
    where
        E: Event,
        F: Fn(Arc<E>, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.subscribe_with(name, Settings::new(), handler)
    }

    /// As [`subscribe`](Self::subscribe), with controls.
    pub fn subscribe_with<E, F, Fut>(
        mut self,
        name: impl Into<String>,
        settings: Settings,
        handler: F,
    ) -> Self
    where
        E: Event,
        F: Fn(Arc<E>, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.subscriptions.push(Subscription::of_closure(name.into(), settings, handler));
        self
    }

    /// Adds one [`Subscriber`] type, which needs no [`register!`](crate::register).
    pub fn subscriber<S: Subscriber>(mut self) -> Self {
        self.subscriptions.push(Subscription::of_type::<S>());
        self
    }

    /// Adds every [`Subscriber`] that is [registered](crate::register) in this crate or module, or
    /// below it. Finding none is an error.
    ///
    /// Rust links only the crates that a program mentions. For one that holds nothing but
    /// subscribers, write `use that_crate as _;`.
    pub fn discover(mut self, module_path: impl Into<String>) -> Self {
        self.discover.push(module_path.into());
        self
    }

    /// Makes a value available to [`Subscriber::build`], which gets a clone of it by its type.
    pub fn provide<T: Clone + Send + Sync + 'static>(self, value: T) -> Self {
        self.provide_with(|_| value)
    }

    /// As [`provide`](Self::provide), for a value that needs the queue or the bus. Work that it
    /// hands in waits until the host has started.
    pub fn provide_with<T: Clone + Send + Sync + 'static>(
        mut self,
        build: impl FnOnce(Handle) -> T + Send + 'static,
    ) -> Self {
        self.providers
            .push(Box::new(|handle, dependencies| dependencies.insert(build(handle.clone()))));
        self
    }

    /// Adds recurring work. With a store, each tick runs once among all processes.
    ///
    /// A schedule is a subscriber of its own ticks: it has statistics and failure records under its
    /// name, and `[subscribers.NAME]` gives it a timeout or retries.
    pub fn schedule<F, Fut>(self, name: impl Into<String>, schedule: Schedule, work: F) -> Self
    where
        F: Fn(Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        self.schedule_with(name, schedule, Settings::new(), work)
    }

    /// As [`schedule`](Self::schedule), with controls.
    pub fn schedule_with<F, Fut>(
        mut self,
        name: impl Into<String>,
        schedule: Schedule,
        mut settings: Settings,
        work: F,
    ) -> Self
    where
        F: Fn(Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        let name = name.into();
        if !schedule.overlaps {
            // A replayed run must not overlap a scheduled one either.
            settings.concurrency.get_or_insert(1);
        }
        self.schedules.push((name.clone(), schedule));
        self.subscribe_with(name, settings, move |_: Arc<Tick>, cx| work(cx))
    }

    /// Starts the host, and touches no signals. End it with [`Host::shutdown`].
    ///
    /// # Errors
    ///
    /// An impossible setting, a repeated name, a missing dependency, or a store or broker that
    /// cannot be reached within its `timeout`.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with its timers enabled.
    pub async fn start(self) -> Result<Host, Error> {
        super::start::start(self).await
    }

    /// Runs the host until SIGTERM, Ctrl-C, a request or a failed service, and then shuts it down.
    ///
    /// A second signal cancels running work, and a third aborts it. Once this has returned, a
    /// signal ends the process as it would by default.
    ///
    /// # Errors
    ///
    /// Those of [`start`](Self::start); or, after the shutdown, the failure of a service, by name.
    /// That error [carries the report](Error::shutdown_report).
    pub async fn run(self) -> Result<ShutdownReport, Error> {
        let mut signals = Signals::listen()?;
        let mut host = tokio::select! {
            biased;
            host = self.start() => host?,
            () = signals.next() => return Ok(ShutdownReport::default()),
        };
        let inner = Arc::clone(&host.inner);
        let escalate = async {
            for stage in [Stage::Drain, Stage::Cancel, Stage::Abort] {
                signals.next().await;
                inner.escalate(stage);
            }
            std::future::pending().await
        };
        let report = tokio::select! {
            report = host.finished() => report,
            never = escalate => never,
        };
        match report.service_error.clone() {
            Some(error) => Err(error.with_report(report)),
            None => Ok(report),
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.config).finish_non_exhaustive()
    }
}
