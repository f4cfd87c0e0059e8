//! The shared view of a running host.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::service::ServiceStatus;
use super::shutdown::Urgency;
use super::{Health, HostStats, ShutdownReport};
use crate::bus::Bus;
use crate::config::{Config, ShutdownConfig};
use crate::error::Error;
use crate::queue::line::{Control, Quiet, RunningWork};
use crate::queue::{Queue, Runtime};
use crate::schedule::{Schedule, Ticker};

/// All that a [`Host`](crate::Host) offers but its shutdown. Clones are cheap.
#[derive(Clone)]
pub struct Handle {
    pub(super) parts: Arc<Parts>,
}

pub(super) struct Parts {
    pub(super) timeouts: ShutdownConfig,
    pub(super) runtime: Arc<Runtime>,
    pub(super) bus: Bus,
    queues: BTreeMap<String, Queue>,
    /// Set when the host has started.
    tickers: OnceLock<Vec<Arc<Ticker>>>,
    pub(super) urgency: watch::Sender<Urgency>,
    /// Cancelled by the first step of shutdown.
    pub(super) stopping: CancellationToken,
    pub(super) services: Mutex<ServiceStatus>,
}

impl Handle {
    /// The default queue.
    pub fn queue(&self) -> Queue {
        self.parts.queues[Queue::DEFAULT_NAME].clone()
    }

    /// A queue from [`Builder::queue`](crate::Builder::queue) or `[queues.NAME]`.
    ///
    /// # Errors
    ///
    /// If there is none of that name.
    pub fn named_queue(&self, name: &str) -> Result<Queue, Error> {
        let queues = &self.parts.queues;
        let respelt =
            || queues.iter().find(|(key, _)| Config::same_name(key, name)).map(|(_, queue)| queue);
        queues
            .get(name)
            .or_else(respelt)
            .cloned()
            .ok_or_else(|| Error::unknown("queue", name, queues.keys()))
    }

    /// The event bus.
    pub fn bus(&self) -> Bus {
        self.parts.bus.clone()
    }

    /// Depth, outcomes and timings of every queue and subscriber in this process.
    pub fn stats(&self) -> HostStats {
        let routes = &self.parts.bus.routes;
        HostStats {
            queues: self.parts.queues.values().map(Queue::stats).collect(),
            subscribers: routes.subscribers.values().map(|line| line.stats()).collect(),
            unheard_events: routes.unheard(),
            evicted_dead_letters: routes.letters.evicted(),
        }
    }

    /// Whether this process should be sent work: the answer to a readiness probe.
    pub fn health(&self) -> Health {
        let Parts { bus, tickers, stopping, services, .. } = &*self.parts;
        let mut problems = Vec::new();
        if stopping.is_cancelled() {
            problems.push("the host is shutting down".to_owned());
        } else if tickers.get().is_none() {
            problems.push("the host is starting".to_owned());
        }
        problems.extend(
            services
                .lock()
                .restarting
                .iter()
                .map(|name| format!("service {name:?} waits to restart")),
        );
        let stalled = bus
            .routes
            .subscribers
            .values()
            .filter(|line| line.is_stalled(bus.routes.config.stall_timeout));
        problems.extend(stalled.map(|line| format!("subscriber {:?} is stalled", line.name)));
        Health { problems }
    }

    /// Every schedule's name and rule, and the time of its next tick.
    pub fn schedules(&self) -> Vec<(String, Schedule, SystemTime)> {
        let tickers = self.parts.tickers.get().into_iter().flatten();
        tickers
            .map(|ticker| {
                (ticker.line.name.to_string(), ticker.schedule.clone(), ticker.next_tick())
            })
            .collect()
    }

    /// What a queue or subscriber is running in this process.
    ///
    /// # Errors
    ///
    /// If there is none of that name.
    pub fn running(&self, name: &str) -> Result<Vec<RunningWork>, Error> {
        Ok(self.parts.line(name)?.running_work())
    }

    /// Cancels the token of one piece of [running](Self::running) work, and tells whether it still
    /// ran. A cancelled delivery becomes a dead letter.
    ///
    /// # Errors
    ///
    /// If there is no queue or subscriber of that name.
    pub fn cancel(&self, name: &str, id: u64) -> Result<bool, Error> {
        Ok(self.parts.line(name)?.cancel_running(id))
    }

    /// Starts no more work of a queue, subscriber or schedule until it is resumed. Running work goes
    /// on, and new work is accepted while there is room. Shutdown does not wait for paused work.
    ///
    /// # Errors
    ///
    /// If there is none of that name, or the store fails.
    pub async fn pause(&self, name: &str) -> Result<(), Error> {
        self.set_paused(name, true).await
    }

    /// Undoes [`pause`](Self::pause).
    ///
    /// # Errors
    ///
    /// As for `pause`.
    pub async fn resume(&self, name: &str) -> Result<(), Error> {
        self.set_paused(name, false).await
    }

    /// Starts the shutdown, as a first signal does, and returns at once.
    pub fn request_shutdown(&self) {
        self.parts.hurry(Urgency::Drain);
    }

    /// Waits until shutdown has begun, whatever began it.
    pub async fn shutdown_requested(&self) {
        self.parts.stopping.cancelled().await;
    }

    /// Waits until no work runs or waits, including follow-ups, delays and retries. Paused work and
    /// future ticks of schedules do not count.
    #[cfg(feature = "testing")]
    pub async fn idle(&self) {
        self.parts.quiet(Quiet::Idle).await;
    }

    async fn set_paused(&self, name: &str, paused: bool) -> Result<(), Error> {
        self.parts.line(name)?.set_paused(paused);
        Ok(())
    }
}

impl Parts {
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
            urgency: watch::Sender::new(Urgency::None),
            stopping: CancellationToken::new(),
            services: Mutex::default(),
        }
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = &dyn Control> + Send {
        let queues = self.queues.values().map(|queue| &*queue.line as &dyn Control);
        queues.chain(self.bus.routes.subscribers.values().map(|line| &**line as &dyn Control))
    }

    fn line(&self, name: &str) -> Result<&dyn Control, Error> {
        let line = self.lines().find(|line| line.name() == name);
        line.ok_or_else(|| {
            Error::unknown("queue or subscriber", name, self.lines().map(Control::name))
        })
    }

    pub(super) fn open(&self, tickers: Vec<Arc<Ticker>>) {
        self.lines().for_each(Control::open);
        for ticker in self.tickers.get_or_init(|| tickers) {
            let (ticker, bus, stopping) =
                (Arc::clone(ticker), self.bus.clone(), self.stopping.clone());
            self.runtime.spawn(async move {
                stopping.run_until_cancelled(ticker.run(&bus)).await;
            });
        }
    }

    /// Whether timers matter now, and application code may be blocking a thread.
    pub(super) fn is_busy(&self) -> bool {
        let urgency = *self.urgency.borrow();
        (Urgency::Drain..Urgency::Done).contains(&urgency) || self.lines().any(Control::is_running)
    }

    pub(super) fn hurry(&self, urgency: Urgency) {
        self.urgency.send_modify(|current| *current = urgency.max(*current));
        self.stopping.cancel();
        self.runtime.note_activity();
        // The caller may be a job that goes on to block its thread.
        self.runtime.vacate_lifo_slot();
    }

    /// Waits until all lines are quiet at once. One may hand work to another that has been looked
    /// at, so it takes two rounds with no activity between them.
    pub(super) async fn quiet(&self, until: Quiet) {
        let mut last_round = None;
        loop {
            let mut activity = 0;
            for line in self.lines() {
                activity += line.quiet(until).await;
            }
            if last_round.replace(activity) == Some(activity) {
                return;
            }
        }
    }

    /// Aborts and accounts for whatever is left. Calling it again does nothing.
    pub(super) fn halt(&self) {
        self.bus.routes.halt();
        self.lines().for_each(Control::cancel_all);
        self.lines().for_each(Control::halt);
        self.hurry(Urgency::Abort);
    }

    pub(super) fn report(&self) -> ShutdownReport {
        let subscribers = || self.bus.routes.subscribers.values();
        let services = self.services.lock();
        ShutdownReport {
            jobs: self.queues.values().map(|queue| queue.stats().counts).sum(),
            deliveries: subscribers().map(|line| line.stats().counts).sum(),
            undone: subscribers().flat_map(|line| line.source.take_undone()).collect(),
            aborted_services: services.running.iter().cloned().collect(),
            service_error: services.first_error.clone(),
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
