//! What a host, its handles and its shutdown task share.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::ShutdownReport;
use super::service::ServiceStatus;
use super::shutdown::Stage;
use crate::backend::{Inbox, Phase};
use crate::bus::Bus;
use crate::config::{Config, ShutdownConfig};
use crate::engine::{AnyExecutor, Runtime};
use crate::error::Error;
use crate::queue::Queue;
use crate::schedule::Ticker;

pub(crate) struct HostInner {
    pub(super) timeouts: ShutdownConfig,
    pub(super) runtime: Arc<Runtime>,
    pub(crate) bus: Bus,
    pub(super) queues: BTreeMap<String, Queue>,
    /// Set when the host has started.
    pub(super) tickers: OnceLock<Vec<Arc<Ticker>>>,
    pub(super) stage: watch::Sender<Stage>,
    /// Cancelled by the first step of shutdown.
    pub(crate) stopping: CancellationToken,
    pub(super) services: Mutex<ServiceStatus>,
}

impl HostInner {
    pub(super) fn new(
        timeouts: ShutdownConfig,
        queues: BTreeMap<String, Queue>,
        bus: Bus,
        runtime: Arc<Runtime>,
    ) -> Self {
        Self {
            timeouts,
            runtime,
            bus,
            queues,
            tickers: OnceLock::new(),
            stage: watch::Sender::new(Stage::None),
            stopping: CancellationToken::new(),
            services: Mutex::default(),
        }
    }

    pub(super) fn executors(&self) -> impl Iterator<Item = &dyn AnyExecutor> + Send {
        let queues = self.queues.values().map(|queue| &*queue.executor as &dyn AnyExecutor);
        queues.chain(self.bus.0.inboxes.values().map(Inbox::executor))
    }

    pub(super) fn executor(&self, name: &str) -> Result<&dyn AnyExecutor, Error> {
        let names = || self.executors().map(AnyExecutor::name);
        let found = Config::find_name(name, names());
        let executor = self.executors().find(|executor| Some(executor.name()) == found);
        executor.ok_or_else(|| Error::unknown("queue or subscriber", name, names()))
    }

    pub(super) fn has_started(&self) -> bool {
        self.tickers.get().is_some()
    }

    /// A process that does not consume fires only its `local` schedules.
    pub(super) fn open(&self, mut tickers: Vec<Arc<Ticker>>) {
        let router = &self.bus.0.router;
        tickers.retain(|ticker| router.backend_of(&ticker.inbox).capabilities().consumes);
        router.enter(Phase::Running);
        self.executors().for_each(AnyExecutor::open);
        for ticker in self.tickers.get_or_init(|| tickers) {
            let (ticker, bus, stopping) =
                (Arc::clone(ticker), self.bus.clone(), self.stopping.clone());
            self.runtime.spawn(async move {
                stopping
                    .run_until_cancelled(ticker.run(bus.0.router.backend_of(&ticker.inbox)))
                    .await;
            });
        }
    }

    /// Whether timers matter now, and application code may be blocking a thread.
    pub(super) fn is_busy(&self) -> bool {
        let stage = *self.stage.borrow();
        (Stage::Drain..Stage::Done).contains(&stage)
            || self.executors().any(AnyExecutor::is_running)
    }

    pub(super) fn escalate(&self, stage: Stage) {
        self.stage.send_modify(|current| *current = stage.max(*current));
        self.stopping.cancel();
        self.bus.0.router.enter(Phase::Draining);
        self.runtime.note_activity();
        // The caller may be a job that goes on to block its thread.
        self.runtime.vacate_lifo_slot();
    }

    /// Waits until all executors are idle at once. One may hand work to another that has been
    /// looked at, so it takes two rounds with no activity between them. Gives a number that changes
    /// with any activity.
    pub(crate) async fn idle(&self, awaits_deferred: bool) -> u64 {
        let mut last_round = None;
        loop {
            let mut activity = 0;
            for executor in self.executors() {
                activity += executor.idle(awaits_deferred).await;
            }
            if last_round.replace(activity) == Some(activity) {
                return activity;
            }
        }
    }

    /// Aborts and accounts for whatever is left. Calling it again does nothing.
    pub(super) fn halt(&self) {
        self.bus.0.halt();
        self.executors().for_each(AnyExecutor::cancel_all);
        let halt = || self.executors().for_each(AnyExecutor::halt);
        self.bus.0.router.memory.failures.gather_undone(halt);
    }

    pub(super) fn report(&self) -> ShutdownReport {
        let services = self.services.lock();
        ShutdownReport {
            jobs: self.queues.values().map(|queue| queue.stats().counts).sum(),
            deliveries: self.bus.0.inboxes.values().map(|it| it.executor().stats().counts).sum(),
            undone: self.bus.0.router.memory.failures.take_undone(),
            aborted_services: services.running.iter().cloned().collect(),
            service_error: services.first_error.clone(),
        }
    }
}
