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
use super::{HostStats, ShutdownReport};
use crate::bus::{Backlog, Bus};
use crate::config::{Config, ShutdownConfig};
use crate::error::{Error, ErrorKind};
use crate::health::Health;
use crate::queue::line::{Control, Quiet, RunningWork};
use crate::queue::{Queue, Runtime};
use crate::schedule::{Schedule, Ticker};
use crate::work::HostId;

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
        Config::find_name(name, queues.keys().map(String::as_str))
            .and_then(|name| queues.get(name))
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
        let Parts { bus, stopping, services, .. } = &*self.parts;
        let mut problems = Vec::new();
        if stopping.is_cancelled() {
            problems.push("the host is shutting down".to_owned());
        } else if !self.parts.has_started() {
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
        let mut health = Health { problems, warnings: Vec::new() };
        bus.routes.remotes().for_each(|remote| remote.report(&mut health));
        health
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
    /// ran. A cancelled delivery becomes a dead letter. An id from another process matches nothing.
    ///
    /// # Errors
    ///
    /// If there is no queue or subscriber of that name.
    pub fn cancel(&self, name: &str, id: u64) -> Result<bool, Error> {
        Ok(self.parts.line(name)?.cancel_running(id))
    }

    /// As [`cancel`](Self::cancel), also for a stored delivery that another process of the store
    /// lists as running.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Elsewhere`] if the work is another process's, and the store does not lead to it.
    /// Also if there is no queue or subscriber of that name, or the store fails.
    pub async fn cancel_anywhere(&self, name: &str, id: u64) -> Result<bool, Error> {
        if HostId::of_work(id) == self.parts.runtime.host.tag() {
            return self.cancel(name, id);
        }
        for remote in self.parts.bus.routes.remotes() {
            if let Some(still_ran) = remote.cancel_elsewhere(name, id).await? {
                return Ok(still_ran);
            }
        }
        self.parts.line(name)?;
        let message =
            "this id is of work in another process, which cannot be reached from this one";
        Err(Error::new(ErrorKind::Elsewhere, message))
    }

    /// Starts no more work of a queue, subscriber or schedule until it is resumed. Running work goes
    /// on, and new work is accepted while there is room. Shutdown does not wait for paused work.
    ///
    /// A subscriber on a store or broker is paused in every process, and stays so across restarts.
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

    /// Every subscriber that the store or broker knows, with its backlog across all processes.
    /// In memory there are none: see [`stats`](Self::stats).
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn backlogs(&self) -> Result<Vec<Backlog>, Error> {
        let mut backlogs = Vec::new();
        for remote in self.parts.bus.routes.remotes() {
            backlogs.extend(remote.backlogs().await?);
        }
        Ok(backlogs)
    }

    /// Tells the store that a subscriber is gone for good. It gets no more events, and those that
    /// wait for it become dead letters, whose number this gives.
    ///
    /// Being absent never retires a subscriber. Starting a process that has it brings it back.
    ///
    /// # Errors
    ///
    /// If the store has no such subscriber, or fails.
    pub async fn retire(&self, subscriber: &str) -> Result<u64, Error> {
        for remote in self.parts.bus.routes.remotes() {
            if let Some(buried) = remote.retire(subscriber).await? {
                return Ok(buried);
            }
        }
        let known = self.backlogs().await?.into_iter().map(|backlog| backlog.subscriber);
        Err(Error::unknown("stored subscriber", subscriber, known))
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
    ///
    /// That includes what a store or broker holds for the subscribers that this process runs.
    #[cfg(feature = "testing")]
    pub async fn idle(&self) {
        loop {
            let activity = self.parts.quiet(Quiet::Idle).await;
            // Work that ran meanwhile may have published after the store was asked.
            if self.parts.stopping.is_cancelled()
                || (self.is_store_drained().await
                    && self.parts.quiet(Quiet::Idle).await == activity)
            {
                return;
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }

    #[cfg(feature = "testing")]
    async fn is_store_drained(&self) -> bool {
        for remote in self.parts.bus.routes.remotes() {
            let is_drained = |backlog: &Backlog| {
                backlog.paused
                    || !remote.consumes(&backlog.subscriber, &backlog.event)
                    || backlog.waiting + backlog.deferred + backlog.claimed == 0
            };
            if !remote.backlogs().await.is_ok_and(|backlogs| backlogs.iter().all(is_drained)) {
                return false;
            }
        }
        true
    }

    async fn set_paused(&self, name: &str, paused: bool) -> Result<(), Error> {
        let routes = &self.parts.bus.routes;
        let line = self.parts.line(name);
        let (name, remotes) = match &line {
            Ok(line) => {
                let subscriber = routes.subscribers.get(line.name());
                (line.name(), Vec::from_iter(subscriber.and_then(|line| routes.remote_of(line))))
            }
            // Another process may have it.
            Err(_) => (name, routes.remotes().collect()),
        };
        for remote in remotes {
            if remote.set_paused(name, paused).await? {
                return Ok(());
            }
        }
        line.map(|line| line.set_paused(paused))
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
        let found = Config::find_name(name, self.lines().map(Control::name));
        let line = self.lines().find(|line| Some(line.name()) == found);
        line.ok_or_else(|| {
            Error::unknown("queue or subscriber", name, self.lines().map(Control::name))
        })
    }

    pub(super) fn has_started(&self) -> bool {
        self.tickers.get().is_some()
    }

    /// A process that does not consume fires only its `local` schedules.
    pub(super) fn open(&self, mut tickers: Vec<Arc<Ticker>>, consumes: bool) {
        let routes = &self.bus.routes;
        tickers.retain(|ticker| consumes || routes.remote_of(&ticker.line).is_none());
        routes.remotes().for_each(|remote| remote.start());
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
        self.bus.routes.remotes().for_each(|remote| remote.stop_claiming());
        self.runtime.note_activity();
        // The caller may be a job that goes on to block its thread.
        self.runtime.vacate_lifo_slot();
    }

    /// Waits until all lines are quiet at once. One may hand work to another that has been looked
    /// at, so it takes two rounds with no activity between them. Gives a number that changes with
    /// any activity.
    pub(super) async fn quiet(&self, until: Quiet) -> u64 {
        let mut last_round = None;
        loop {
            let mut activity = 0;
            for line in self.lines() {
                activity += line.quiet(until).await;
            }
            if last_round.replace(activity) == Some(activity) {
                return activity;
            }
        }
    }

    /// Aborts and accounts for whatever is left. Calling it again does nothing.
    pub(super) fn halt(&self) {
        self.bus.routes.halt();
        self.lines().for_each(Control::cancel_all);
        let routes = &self.bus.routes;
        routes.undone.gather(&routes.letters, || self.lines().for_each(Control::halt));
    }

    pub(super) fn report(&self) -> ShutdownReport {
        let subscribers = || self.bus.routes.subscribers.values();
        let services = self.services.lock();
        ShutdownReport {
            jobs: self.queues.values().map(|queue| queue.stats().counts).sum(),
            deliveries: subscribers().map(|line| line.stats().counts).sum(),
            undone: self.bus.routes.undone.take(),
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
