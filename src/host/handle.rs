//! The shared view of a running host.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use super::HostStats;
use super::inner::HostInner;
use super::shutdown::Stage;
use crate::backend::{Backlog, Command};
use crate::bus::Bus;
use crate::config::Config;
use crate::engine::RunningWork;
use crate::error::{Error, ErrorKind};
use crate::health::Health;
use crate::queue::Queue;
use crate::schedule::Schedule;
use crate::work::HostId;

/// All that a [`Host`](crate::Host) offers but its shutdown. Clones are cheap.
#[derive(Clone)]
pub struct Handle {
    pub(crate) inner: Arc<HostInner>,
}

impl Handle {
    /// The default queue.
    pub fn queue(&self) -> Queue {
        self.inner.queues[Queue::DEFAULT_NAME].clone()
    }

    /// A queue from [`Builder::queue`](crate::Builder::queue) or `[queues.NAME]`.
    ///
    /// # Errors
    ///
    /// If there is none of that name.
    pub fn named_queue(&self, name: &str) -> Result<Queue, Error> {
        let queues = &self.inner.queues;
        Config::find_name(name, queues.keys().map(String::as_str))
            .and_then(|name| queues.get(name))
            .cloned()
            .ok_or_else(|| Error::unknown("queue", name, queues.keys()))
    }

    /// The event bus.
    pub fn bus(&self) -> Bus {
        self.inner.bus.clone()
    }

    /// Depth, outcomes and timings of every queue and subscriber in this process.
    pub fn stats(&self) -> HostStats {
        let bus = &self.inner.bus.0;
        HostStats {
            queues: self.inner.queues.values().map(Queue::stats).collect(),
            subscribers: bus.inboxes.values().map(|inbox| inbox.executor().stats()).collect(),
            unheard_events: bus.unheard.load(Ordering::Relaxed),
            evicted_dead_letters: bus.router.memory.failures.evicted(),
        }
    }

    /// Whether this process should be sent work: the answer to a readiness probe.
    pub fn health(&self) -> Health {
        let HostInner { bus, stopping, services, .. } = &*self.inner;
        let mut problems = Vec::new();
        if stopping.is_cancelled() {
            problems.push("the host is shutting down".to_owned());
        } else if !self.inner.has_started() {
            problems.push("the host is starting".to_owned());
        }
        problems.extend(
            services
                .lock()
                .restarting
                .iter()
                .map(|name| format!("service {name:?} waits to restart")),
        );
        let inboxes = bus.0.inboxes.values();
        let stalled = inboxes.filter(|it| it.executor().is_stalled(bus.0.config.stall_timeout));
        problems.extend(stalled.map(|inbox| format!("subscriber {:?} is stalled", inbox.name())));
        let mut health = Health { problems, warnings: Vec::new() };
        bus.0.router.report(&mut health);
        health
    }

    /// Every schedule's name and rule, and the time of its next tick.
    pub fn schedules(&self) -> Vec<(String, Schedule, SystemTime)> {
        let tickers = self.inner.tickers.get().into_iter().flatten();
        tickers
            .map(|ticker| {
                (ticker.inbox.name().to_owned(), ticker.schedule.clone(), ticker.next_tick())
            })
            .collect()
    }

    /// What a queue or subscriber is running in this process.
    ///
    /// # Errors
    ///
    /// If there is none of that name.
    pub fn running(&self, name: &str) -> Result<Vec<RunningWork>, Error> {
        Ok(self.inner.executor(name)?.running_work())
    }

    /// Cancels the token of one piece of [running](Self::running) work, and tells whether it still
    /// ran. A cancelled delivery becomes a dead letter. An id from another process matches nothing.
    ///
    /// # Errors
    ///
    /// If there is no queue or subscriber of that name.
    pub fn cancel(&self, name: &str, id: u64) -> Result<bool, Error> {
        Ok(self.inner.executor(name)?.cancel_running(id))
    }

    /// As [`cancel`](Self::cancel), also for a stored delivery that another process of the store
    /// lists as running.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Elsewhere`] if the work is another process's, and the store does not lead to
    /// it. Also if there is no queue or subscriber of that name, or the store fails.
    pub async fn cancel_anywhere(&self, name: &str, id: u64) -> Result<bool, Error> {
        if HostId::of_work(id) == self.inner.runtime.host.tag() {
            return self.cancel(name, id);
        }
        if let Some(cancelled) = self.inner.bus.0.router.command(name, Command::Cancel(id)).await? {
            return Ok(cancelled > 0);
        }
        self.inner.executor(name)?;
        let message =
            "this id is of work in another process, which cannot be reached from this one";
        Err(Error::new(ErrorKind::Elsewhere, message))
    }

    /// Starts no more work of a queue, subscriber or schedule until it is resumed. Running work
    /// goes on, and new work is accepted while there is room. Shutdown does not wait for paused
    /// work.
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
        self.inner.bus.0.router.backlogs().await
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
        if let Some(count) = self.inner.bus.0.router.command(subscriber, Command::Retire).await? {
            return Ok(count);
        }
        let known = self.backlogs().await?.into_iter().map(|backlog| backlog.subscriber);
        Err(Error::unknown("stored subscriber", subscriber, known))
    }

    /// Starts the shutdown, as a first signal does, and returns at once.
    pub fn request_shutdown(&self) {
        self.inner.escalate(Stage::Drain);
    }

    /// Waits until shutdown has begun, whatever began it.
    pub async fn shutdown_requested(&self) {
        self.inner.stopping.cancelled().await;
    }

    async fn set_paused(&self, name: &str, paused: bool) -> Result<(), Error> {
        let (bus, command) = (&self.inner.bus.0, Command::SetPaused(paused));
        let executor = self.inner.executor(name);
        let is_shared = match executor.as_ref().map(|it| bus.inboxes.get(it.name())) {
            Ok(Some(inbox)) => bus.router.backend_of(inbox).command(inbox.name(), command).await?,
            Ok(None) => None,
            // Another process may have it.
            Err(_) => bus.router.command(name, command).await?,
        };
        is_shared.map_or_else(|| executor.map(|it| it.set_paused(paused)), |_| Ok(()))
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
