//! Deliveries in SQLite or PostgreSQL.
//!
//! A publisher adds a row for each subscriber. The scheduler makes rows ready when their time or
//! their key's turn comes. The pump claims ready rows under this process's lease and feeds them to
//! the subscribers' lines, and the recorder writes back what became of them.
//!
//! Those three and the lease run on a thread of the store's own, so that handlers which block the
//! application's threads neither lose the lease nor leave a transaction open.

mod batch;
mod cancel;
mod claim;
mod connections;
mod driver;
mod feed;
mod insert;
mod keys;
mod lane;
mod lease;
mod letters;
mod poll;
#[cfg(feature = "postgres")]
mod postgres;
mod publisher;
mod pump;
mod recorder;
mod recovery;
mod results;
mod scheduler;
mod schema;
#[cfg(feature = "sqlite")]
mod sqlite;
mod subscribers;
mod thread;
mod ticks;
mod transaction;
mod wake;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::bus::{
    Backlog, ErrorGroup, FailureRecord, Fate, Filter, Message, Replayed, Store, SubscriberLine,
    TickChange, TickState,
};
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind};
use crate::health::{Health, Severity, TaskHealth};
use crate::work::HostId;
use connections::{Access, Connections};
pub(crate) use driver::Database;
use driver::{Duties, Fault, SqlResult};
use feed::{Feed, Signals};
#[cfg(feature = "postgres")]
pub(crate) use postgres::Postgres;
#[cfg(feature = "sqlite")]
pub(crate) use sqlite::Sqlite;
use thread::StoreThread;
pub use transaction::Connection;

/// How long the store's tasks wait for a lock before they turn to other work.
const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(2);
/// How long shutdown spends on what only saves the other processes time.
const LONGEST_GOODBYE: Duration = Duration::from_secs(1);

pub(crate) struct SqlStore(Arc<Shared>);

struct Shared {
    config: StoreConfig,
    host: HostId,
    table_prefix: String,
    thread: StoreThread,
    /// The pool of the store's own thread, and the same with a bound on waits for locks.
    connections: Connections,
    bounded_wait: Connections,
    /// The pool of the application's runtime, and its shares for operators' calls and schedules.
    application: Connections,
    operator: Connections,
    ticks: Connections,
    /// The subscribers that this process runs, sorted by id.
    feeds: Vec<Arc<Feed>>,
    signals: Arc<Signals>,
    publisher: publisher::Publisher,
    recorder: recorder::Recorder,
    lease: lease::Lease,
    announcements: wake::Pending,
    echoes: wake::Pending,
    /// How often this process has paused or resumed. Held while a line is told.
    pause_changes: Mutex<u64>,
    /// Why the database takes no writes, if so.
    outage: Mutex<Option<String>>,
    tasks: Arc<TaskHealth>,
    pump: Mutex<Option<JoinHandle<()>>>,
    stopping: CancellationToken,
    closed: CancellationToken,
}

/// The database that a validated URL names.
pub(crate) fn database(url: &str, config: &StoreConfig) -> Result<Box<dyn Database>, Error> {
    match url.trim().split(':').next() {
        #[cfg(feature = "sqlite")]
        Some("sqlite") => Ok(Box::new(Sqlite::from_url(url, config)?)),
        #[cfg(feature = "postgres")]
        Some("postgres" | "postgresql") => Ok(Box::new(Postgres::from_url(url, config)?)),
        _ => Err(Error::new(ErrorKind::Config, "store.url: no store of this kind is built in")),
    }
}

impl SqlStore {
    /// Connects, migrates and registers the subscribers. Nothing is claimed until [`Store::start`].
    pub(crate) async fn open(
        database: Box<dyn Database>,
        config: &StoreConfig,
        host: HostId,
        lines: Vec<SubscriberLine>,
    ) -> Result<Self, Error> {
        let closed = CancellationToken::new();
        let close_unless_opened = closed.clone().drop_guard();
        let thread = StoreThread::start(closed.clone()).await?;
        let open =
            Shared::open(database.into(), config.clone(), host, lines, thread.clone(), closed);
        let (shared, requests) = thread.run(open).await??;
        close_unless_opened.disarm();
        let application = Handle::current();
        shared.spawn(&application, "publish", |shared| publisher::run(shared, requests));
        shared.spawn(&application, "watch the runtime", lease::heartbeat);
        shared.spawn(thread.handle(), "announce deliveries", wake::announce);
        shared.spawn(thread.handle(), "look for commits", wake::echo);
        Ok(Self(shared))
    }

    async fn call<T>(&self, call: impl Future<Output = SqlResult<T>>) -> Result<T, Error> {
        call.await.map_err(|error| self.0.connections.error(&error))
    }

    fn tick_result<T>(&self, result: SqlResult<T>) -> Result<T, Error> {
        const TASK: &str = "fire schedules";
        match &result {
            Ok(_) => self.0.tasks.succeeded(TASK),
            Err(error) => self.0.note_failure(TASK, error),
        }
        result.map_err(|error| self.0.connections.error(&error))
    }
}

impl Drop for SqlStore {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Shared {
    async fn open(
        database: Arc<dyn Database>,
        config: StoreConfig,
        host: HostId,
        lines: Vec<SubscriberLine>,
        thread: StoreThread,
        closed: CancellationToken,
    ) -> Result<(Arc<Self>, publisher::Requests), Error> {
        let connections = Connections::new(database, config.timeout);
        let failed = |error| connections.error(&error);
        let duties = match (lines.is_empty(), config.consume) {
            (true, _) => Duties::Publish,
            (false, false) => Duties::Register,
            (false, true) => Duties::Consume,
        };
        let table_prefix = schema::prepare(&connections, config.migrate, duties).await?;
        let ids = subscribers::register(&connections, &lines).await.map_err(failed)?;
        let signals = Arc::default();
        let served = ids.into_iter().zip(lines).filter(|_| config.consume);
        let mut feeds: Vec<_> = served.map(|(id, line)| Feed::new(id, line, &signals)).collect();
        feeds.sort_by_key(|feed| feed.id);
        let application = connections.with_new_pool();
        let (publisher, requests) = publisher::Publisher::new(&application);
        let shared = Arc::new(Self {
            host,
            table_prefix,
            thread,
            bounded_wait: connections.with_lock_timeout(LONGEST_LOCK_WAIT),
            connections: connections.clone(),
            operator: application.at_most(4),
            ticks: application.at_most(2),
            application,
            feeds,
            signals,
            publisher,
            recorder: recorder::Recorder::default(),
            lease: lease::Lease::new(config.lease),
            announcements: wake::Pending::default(),
            echoes: wake::Pending::default(),
            pause_changes: Mutex::default(),
            outage: Mutex::default(),
            tasks: Arc::new(TaskHealth::new(config.timeout)),
            pump: Mutex::default(),
            stopping: CancellationToken::new(),
            closed,
            config,
        });
        if shared.feeds.is_empty() {
            // A long wait for SQLite's lock would keep a tool from looking.
            match shared.probe(&connections.with_timeout(Duration::from_millis(200))).await {
                Err(error) if connections.dialect.fault(&error) == Fault::TimedOut => {}
                probed => shared.note_availability(probed),
            }
        } else {
            shared.take_lease().await.map_err(failed)?;
        }
        Ok((shared, requests))
    }

    fn feed(&self, subscriber: i64) -> Option<&Arc<Feed>> {
        self.feeds.binary_search_by_key(&subscriber, |feed| feed.id).ok().map(|at| &self.feeds[at])
    }

    /// Runs a task until the store closes. `name` completes "cannot …".
    fn spawn<Task>(
        self: &Arc<Self>,
        runtime: &Handle,
        name: &'static str,
        task: impl FnOnce(Arc<Self>) -> Task,
    ) -> JoinHandle<()>
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        let task = Arc::clone(&self.tasks).watch(name, task(Arc::clone(self)));
        let task = self.closed.clone().run_until_cancelled_owned(task);
        runtime.spawn(async { task.await.unwrap_or_default() })
    }

    /// Takes note of a failure of a task that will try again.
    fn note_failure(&self, task: &str, error: &sqlx::Error) {
        let fault = self.connections.dialect.fault(error);
        if fault == Fault::Unavailable {
            // An old connection may still take writes, and hide this from the next probe.
            self.connections.close_idle();
        }
        let severity = match fault {
            Fault::Refused | Fault::Locked => Severity::Warning,
            _ => Severity::Problem,
        };
        self.tasks.failed(task, severity, &self.connections.error(error));
    }

    fn note_availability(&self, checked: SqlResult<()>) {
        let outage = checked.err().map(|error| {
            let state = match self.connections.dialect.fault(&error) {
                Fault::Disconnected | Fault::TimedOut => "is out of reach",
                _ => "takes no writes",
            };
            (state, self.connections.error(&error).to_string())
        });
        let problem = outage.as_ref().map(|(state, error)| format!("the store {state}: {error}"));
        let before = std::mem::replace(&mut *self.outage.lock(), problem);
        match (before, outage) {
            (None, Some((state, error))) => {
                tracing::error!(target: "sidework", error, "the store {state}")
            }
            (Some(_), None) => {
                self.tasks.forget_failures();
                tracing::info!(target: "sidework", "the store is back");
            }
            _ => {}
        }
    }

    async fn leave(self: Arc<Self>) -> Result<(), Error> {
        let pump = self.pump.lock().take();
        if let Some(pump) = pump {
            let _ = pump.await;
        }
        let refused = self.flush_results().await;
        let goodbye = async {
            if let Some(owner) = self.lease.release() {
                let resign = format!("DELETE FROM sidework_workers WHERE id = {owner}");
                let _ = self.connections.in_one_trip(Access::Write, &resign).await;
            }
            self.announce_pending().await;
        };
        let _ = tokio::time::timeout(LONGEST_GOODBYE, goodbye).await;
        if refused > 0 {
            let message = format!("the database refused {refused} of their results");
            return Err(Error::new(ErrorKind::Store, message));
        }
        Ok(())
    }
}

/// No stored text holds a NUL, and PostgreSQL refuses even to look for one.
fn can_be_stored(text: &str) -> bool {
    !text.contains('\0')
}

fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

#[async_trait]
impl Store for SqlStore {
    fn start(&self) {
        let (shared, thread) = (&self.0, self.0.thread.handle());
        shared.spawn(thread, "renew the lease", lease::keep);
        if shared.feeds.is_empty() {
            return;
        }
        shared.spawn(thread, "watch the lease", lease::enforce);
        shared.spawn(thread, "listen for new deliveries", wake::listen);
        shared.spawn(thread, "start delayed and keyed deliveries", scheduler::run);
        for queue in 0..shared.signals.recorders.len() {
            shared.spawn(thread, "record results", |shared| recorder::run(shared, queue));
        }
        shared.spawn(thread, "record results", recorder::retry);
        *shared.pump.lock() = Some(shared.spawn(thread, "claim deliveries", pump::run));
    }

    fn stop_claiming(&self) {
        self.0.stopping.cancel();
        self.0.signals.pump.notify_one();
    }

    async fn close(&self) -> Result<(), Error> {
        self.0.thread.run(Arc::clone(&self.0).leave()).await?
    }

    fn abandon(&self) {
        self.0.closed.cancel();
        self.0.connections.close();
        self.0.application.close();
    }

    fn report(&self, health: &mut Health) {
        health.problems.extend(self.0.outage.lock().clone());
        self.0.tasks.report("the store", health);
        self.0.report_refusals(health);
    }

    #[cfg(feature = "testing")]
    fn consumes(&self, subscriber: &str, event: &str) -> bool {
        let mut lines = self.0.feeds.iter().map(|feed| &feed.line);
        lines.any(|line| (&*line.name, line.source.event.name) == (subscriber, event))
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<Fate>, Error> {
        messages.iter().try_for_each(insert::check)?;
        self.0.publish(messages).await
    }

    async fn resend(&self, message: Message) -> Result<Fate, Error> {
        insert::check(&message)?;
        if !can_be_stored(&message.event)
            || !message.subscriber.as_deref().is_none_or(can_be_stored)
        {
            return Ok(Fate::Unheard);
        }
        self.call(self.0.resend(&message)).await
    }

    async fn dead_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error> {
        self.call(self.0.list_letters(filter, limit)).await
    }

    async fn dead_letter_groups(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<ErrorGroup>, Error> {
        self.call(self.0.group_letters(filter, limit)).await
    }

    async fn dead_letter_counts(&self) -> Result<Vec<(Option<String>, u64)>, Error> {
        self.call(self.0.count_letters()).await
    }

    async fn replay(&self, filter: &Filter) -> Result<Replayed, Error> {
        self.call(self.0.clear_letters(filter, true)).await
    }

    async fn discard(&self, filter: &Filter) -> Result<u64, Error> {
        Ok(self.call(self.0.clear_letters(filter, false)).await?.replayed)
    }

    async fn backlogs(&self) -> Result<Vec<Backlog>, Error> {
        self.call(self.0.backlogs()).await
    }

    async fn set_paused(&self, subscriber: &str, paused: bool) -> Result<bool, Error> {
        Ok(can_be_stored(subscriber) && self.call(self.0.pause(subscriber, paused)).await?)
    }

    async fn retire(&self, subscriber: &str) -> Result<Option<u64>, Error> {
        if !can_be_stored(subscriber) {
            return Ok(None);
        }
        self.call(self.0.retire(subscriber)).await
    }

    async fn cancel_elsewhere(&self, subscriber: &str, id: u64) -> Result<Option<bool>, Error> {
        if !can_be_stored(subscriber) {
            return Ok(None);
        }
        self.call(self.0.request_cancel(subscriber, id)).await
    }

    fn calendar(&self) -> Option<&dyn crate::bus::Calendar> {
        Some(self)
    }
}

#[async_trait]
impl crate::bus::Calendar for SqlStore {
    async fn read_tick(&self, tick: &Message) -> Result<TickState, Error> {
        self.tick_result(self.0.read_tick(tick).await)
    }

    async fn change_tick(&self, tick: &Message, change: &TickChange<'_>) -> Result<(), Error> {
        self.tick_result(self.0.change_tick(tick, change).await)
    }
}
