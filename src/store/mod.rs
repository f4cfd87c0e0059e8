//! Deliveries in SQLite or PostgreSQL.
//!
//! A publisher adds a row for each subscriber. The pump claims rows under this process's lease and
//! feeds them to the subscribers' lines; the recorder writes back what became of them.

mod claim;
mod connections;
mod driver;
mod feed;
mod insert;
mod lane;
mod lease;
mod letters;
mod order;
#[cfg(feature = "postgres")]
mod postgres;
mod publisher;
mod pump;
mod recorder;
mod schema;
#[cfg(feature = "sqlite")]
mod sqlite;
mod subscribers;
mod transaction;
mod wake;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::bus::{
    Backlog, ErrorGroup, FailureRecord, Fate, Filter, Message, Replayed, Store, SubscriberLine,
    TickChange, TickState,
};
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind};
use connections::{Connections, timed_out};
pub(crate) use driver::Database;
use driver::SqlResult;
use feed::{Feed, Signals};
#[cfg(feature = "postgres")]
pub(crate) use postgres::Postgres;
#[cfg(feature = "sqlite")]
pub(crate) use sqlite::Sqlite;
pub use transaction::Connection;

/// How many of the application's calls may each have a connection, beside the shared commits.
const MOST_CALLS: usize = 4;

pub(crate) struct SqlStore(Arc<Shared>);

struct Shared {
    config: StoreConfig,
    connections: Connections,
    /// The subscribers that this process runs, sorted by id.
    feeds: Vec<Arc<Feed>>,
    signals: Arc<Signals>,
    requests: mpsc::Sender<publisher::Request>,
    calls: Semaphore,
    lease: Mutex<Option<lease::Lease>>,
    claims: AtomicU64,
    claim_failed_at: Mutex<Option<tokio::time::Instant>>,
    wants_survey: AtomicBool,
    announcements: wake::Pending,
    echoes: wake::Pending,
    recording: tokio::sync::Mutex<()>,
    /// Held from reading whether subscribers are paused until their lines have been told.
    surveying: tokio::sync::Mutex<()>,
    outage: Mutex<Option<String>>,
    /// The last failure of a background task that was logged.
    last_failure: Mutex<String>,
    pump: Mutex<Option<JoinHandle<()>>>,
    stopping: CancellationToken,
    closed: CancellationToken,
}

/// The database that a validated URL names.
pub(crate) fn database(url: &str, config: &StoreConfig) -> Result<Box<dyn Database>, Error> {
    match url.split(':').next() {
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
        lines: Vec<SubscriberLine>,
    ) -> Result<Self, Error> {
        let connections = Connections::new(database, config.timeout);
        schema::ensure(&connections, config.migrate).await?;
        let ids = subscribers::register(&connections, &lines)
            .await
            .map_err(|error| connections.error(&error))?;
        let signals = Arc::default();
        let served = ids.into_iter().zip(lines).filter(|_| config.consume);
        let mut feeds: Vec<_> = served.map(|(id, line)| Feed::new(id, line, &signals)).collect();
        feeds.sort_by_key(|feed| feed.id);
        let (requests, received) = mpsc::channel(publisher::MOST_WAITING);
        let shared = Arc::new(Shared {
            config: config.clone(),
            connections,
            feeds,
            signals,
            requests,
            calls: Semaphore::new(MOST_CALLS),
            lease: Mutex::default(),
            claims: AtomicU64::default(),
            claim_failed_at: Mutex::default(),
            wants_survey: AtomicBool::default(),
            announcements: wake::Pending::default(),
            echoes: wake::Pending::default(),
            recording: tokio::sync::Mutex::default(),
            surveying: tokio::sync::Mutex::default(),
            outage: Mutex::default(),
            last_failure: Mutex::default(),
            pump: Mutex::default(),
            stopping: CancellationToken::new(),
            closed: CancellationToken::new(),
        });
        if !shared.feeds.is_empty() {
            shared.take_lease().await.map_err(|error| shared.connections.error(&error))?;
        }
        shared.spawn(|shared| publisher::run(shared, received));
        shared.spawn(wake::announce);
        shared.spawn(wake::echo);
        Ok(Self(shared))
    }

    /// A call that takes a connection of its own.
    async fn call<T>(&self, call: impl Future<Output = SqlResult<T>>) -> Result<T, Error> {
        let Shared { connections, calls, .. } = &*self.0;
        let turn = tokio::time::timeout(connections.timeout, calls.acquire()).await;
        let _turn = turn.map_err(|_| connections.error(&timed_out()))?;
        call.await.map_err(|error| connections.error(&error))
    }
}

impl Drop for SqlStore {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Shared {
    fn spawn<Task>(self: &Arc<Self>, task: impl FnOnce(Arc<Self>) -> Task) -> JoinHandle<()>
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        let task = self.closed.clone().run_until_cancelled_owned(task(Arc::clone(self)));
        tokio::spawn(async { task.await.unwrap_or_default() })
    }

    /// Logs a failure of a task that will try again, but not the same one over and over.
    fn note_failure(&self, what: &str, error: &sqlx::Error) {
        let error = self.connections.error(error).to_string();
        if std::mem::replace(&mut *self.last_failure.lock(), error.clone()) != error {
            tracing::warn!(target: "sidework", error, "{what}; trying again");
        }
    }

    fn note_outage(&self, error: &sqlx::Error) {
        let error = self.connections.error(error).to_string();
        if self.outage.lock().replace(error.clone()).is_none() {
            tracing::error!(target: "sidework", error, "the store is out of reach");
        }
    }

    fn note_recovery(&self) {
        if self.outage.lock().take().is_some() {
            self.last_failure.lock().clear();
            tracing::info!(target: "sidework", "the store is back");
        }
    }

    async fn leave(&self) -> SqlResult<()> {
        let pump = self.pump.lock().take();
        if let Some(pump) = pump {
            let _ = pump.await;
        }
        self.record_results().await?;
        let lease = self.lease.lock().take();
        if let Some(lease) = lease {
            if self.may_have_strays() {
                self.free_strays(lease.owner).await?;
            }
            let resign = "DELETE FROM sidework_workers WHERE id = $1";
            self.connections.write(resign, &[lease.owner.into()]).await?;
        }
        self.announce_pending().await;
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
        let shared = &self.0;
        shared.spawn(lease::keep);
        if !shared.feeds.is_empty() {
            shared.spawn(lease::enforce);
            shared.spawn(wake::listen);
            shared.spawn(recorder::run);
            *shared.pump.lock() = Some(shared.spawn(pump::run));
        }
    }

    fn stop_claiming(&self) {
        self.0.stopping.cancel();
        self.0.signals.pump.notify_one();
    }

    async fn close(&self) -> Result<(), Error> {
        self.0.leave().await.map_err(|error| self.0.connections.error(&error))
    }

    fn abandon(&self) {
        self.0.closed.cancel();
        self.0.connections.close_idle();
    }

    fn problem(&self) -> Option<String> {
        self.0.outage.lock().as_ref().map(|error| format!("the store is out of reach: {error}"))
    }

    async fn publish(&self, mut messages: Vec<Message>) -> Result<Vec<Fate>, Error> {
        messages.iter().try_for_each(insert::check)?;
        // A unique key may have to wait for someone's open transaction, and must not hold others up.
        let shares_commit = messages.len() == 1 && messages[0].placement.unique.is_none();
        match messages.pop_if(|_| shares_commit) {
            Some(message) => Ok(vec![self.0.publish_one(message).await?]),
            None => self.call(self.0.commit(&messages.iter().collect::<Vec<_>>())).await,
        }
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

    fn calendar(&self) -> Option<&dyn crate::bus::Calendar> {
        Some(self)
    }
}

#[async_trait]
impl crate::bus::Calendar for SqlStore {
    async fn read_tick(&self, tick: &Message) -> Result<TickState, Error> {
        self.call(self.0.read_tick(tick)).await
    }

    async fn change_tick(&self, tick: &Message, change: &TickChange<'_>) -> Result<(), Error> {
        self.call(self.0.change_tick(tick, change)).await
    }
}
