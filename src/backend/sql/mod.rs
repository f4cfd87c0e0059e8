//! Deliveries in SQLite or PostgreSQL: one row for each, in one of the states of [`state`].
//!
//! ```text
//!                       publish, replay
//!          ┌──────────────────┼────────────────────┐
//!        delay               key                 neither
//!          ▼                  ▼                    ▼
//!      Deferred ──due──► Arriving ─► Blocked ──► Ready ◄─────────────┐
//!        ▲  │     with key            key free   ▲  │ claim          │ given back,
//!        │  └──────────────due───────────────────┘  ▼                │ or a first crash
//!        └────────────────retry────────────────── Claimed ───────────┘
//!                                                 │ │  ▲ └─second crash─► Suspect
//!                      deleted ◄────success───────┘ │  └────────claim────────┘
//!                  dead letter ◄──final failure─────┘
//! ```
//!
//! The [`Publisher`] inserts rows. The [`Scheduler`] makes them ready when their time comes or
//! their key is free. The [`Claimer`] claims ready rows under this process's [`Lease`] and pushes
//! them to the inboxes, and the [`ResultWriter`] records what became of them.
//!
//! All but the publisher run on a thread of the store's own, so that handlers which block the
//! application's threads neither lose the lease nor leave a transaction open.

mod batch;
mod cancel;
mod claim;
mod claimer;
mod columns;
mod connections;
mod cursors;
mod driver;
mod feed;
mod health;
mod insert;
mod keys;
mod lease;
mod letters;
mod poll;
#[cfg(feature = "postgres")]
mod postgres;
mod publisher;
mod recovery;
mod results;
mod scheduler;
mod schema;
#[cfg(feature = "sqlite")]
mod sqlite;
mod state;
mod subscribers;
mod thread;
mod ticks;
mod wake;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::monitor::Monitor;
use super::{Capabilities, Inbox, Lifecycle, Phase, PublishResult, Transaction};
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Message;
use crate::health::Health;
use crate::work::HostId;
use claimer::Claimer;
use connections::Connections;
use driver::{Database, Driver, Role};
use feed::Feeds;
use health::StoreHealth;
use lease::Lease;
#[cfg(feature = "postgres")]
pub(crate) use postgres::Postgres;
use publisher::Publisher;
use scheduler::Scheduler;
#[cfg(feature = "sqlite")]
pub(crate) use sqlite::Sqlite;
use wake::Wakes;
use writer::ResultWriter;

/// How long shutdown may take to release the lease and send the last wakes.
const LONGEST_RELEASE: Duration = Duration::from_secs(1);

pub(crate) type FromPool = Box<dyn FnOnce(&StoreConfig) -> Result<Box<dyn Database>> + Send>;

pub(super) struct SqlStore {
    common: Arc<Common>,
    thread: Handle,
    publisher: Arc<Publisher>,
    lease: Arc<Lease>,
    writer: Arc<ResultWriter>,
    claimer: Mutex<Option<JoinHandle<()>>>,
    /// Shares of the pool of the application's runtime: for operators' calls, and for schedules.
    operator: Connections,
    ticks: Connections,
}

/// What every part of the store uses.
struct Common {
    config: StoreConfig,
    /// The pool of the store's own thread.
    connections: Connections,
    feeds: Arc<Feeds>,
    wakes: Arc<Wakes>,
    health: StoreHealth,
}

/// The database that a validated URL names.
pub(crate) fn database(url: &str, config: &StoreConfig) -> Result<Box<dyn Database>> {
    match url.trim().split(':').next() {
        #[cfg(feature = "sqlite")]
        Some("sqlite") => Ok(Box::new(Sqlite::from_url(url, config)?)),
        #[cfg(feature = "postgres")]
        Some("postgres" | "postgresql") => Ok(Box::new(Postgres::from_url(url, config)?)),
        _ => Err(Error::new(ErrorKind::Config, "store.url: no store of this kind is built in")),
    }
}

impl SqlStore {
    /// Connects, migrates and registers the subscribers. Nothing is claimed until
    /// [`Phase::Running`].
    pub(super) async fn open(
        database: Box<dyn Database>,
        config: &StoreConfig,
        host: HostId,
        inboxes: Vec<Inbox>,
    ) -> Result<Self> {
        let monitor = Monitor::new("the store", config.timeout);
        let close_unless_opened = monitor.closed.clone().drop_guard();
        let thread = thread::start(monitor.closed.clone()).await?;
        let open = Self::connect(
            database.into(),
            config.clone(),
            host,
            inboxes,
            monitor,
            Handle::current(),
        );
        let store = thread.spawn(open).await.map_err(|_| thread::ended())??;
        close_unless_opened.disarm();
        Ok(store)
    }

    /// Runs on the store's thread.
    async fn connect(
        database: Arc<dyn Database>,
        config: StoreConfig,
        host: HostId,
        inboxes: Vec<Inbox>,
        monitor: Arc<Monitor>,
        application: Handle,
    ) -> Result<Self> {
        let connections = Connections::new(database, config.timeout);
        let role = match (inboxes.is_empty(), config.consume) {
            (true, _) => Role::Publish,
            (false, false) => Role::Register,
            (false, true) => Role::Consume,
        };
        let table_prefix = schema::prepare(&connections, config.migrate, role).await?;
        let ids = subscribers::register(&connections, &inboxes)
            .await
            .map_err(|it| connections.error(it))?;
        let feeds = Arc::new(Feeds::new(ids.into_iter().zip(inboxes).filter(|_| config.consume)));
        let wakes = Arc::new(Wakes::new(Arc::clone(&feeds), connections.clone()));
        let (health, pool) =
            (StoreHealth::new(monitor, connections.clone()), connections.with_new_pool());
        let common = Arc::new(Common { config, connections, feeds, wakes, health });
        let lease = Lease::take(Arc::clone(&common), pool.clone(), host)
            .await
            .map_err(|it| pool.error(it))?;
        let (publisher, requests) = Publisher::new(Arc::clone(&common), &pool, table_prefix);
        let store = Self {
            thread: Handle::current(),
            publisher: Arc::new(publisher),
            lease: Arc::new(lease),
            writer: Arc::new(ResultWriter::new(Arc::clone(&common))),
            claimer: Mutex::default(),
            operator: pool.at_most(4),
            ticks: pool.at_most(2),
            common,
        };
        let Common { health: StoreHealth { monitor, .. }, wakes, .. } = &*store.common;
        application.spawn(monitor.supervise("publish", Arc::clone(&store.publisher).run(requests)));
        application.spawn(
            monitor.supervise("watch the runtime", Arc::clone(&store.lease).watch_runtime()),
        );
        store.spawn("announce deliveries", Arc::clone(wakes).announce());
        store.spawn("look for commits", Arc::clone(wakes).repeat());
        Ok(store)
    }

    /// Runs a task on the store's thread. `name` completes "cannot …".
    fn spawn(&self, name: &'static str, task: impl Future + Send + 'static) -> JoinHandle<()> {
        self.thread.spawn(self.common.health.monitor.supervise(name, task))
    }

    fn start(&self) {
        let Self { common, lease, writer, .. } = self;
        self.spawn("renew the lease", Arc::clone(lease).keep());
        if common.feeds.all.is_empty() {
            return;
        }
        self.spawn("watch the lease", Arc::clone(lease).enforce());
        self.spawn(
            "listen for new deliveries",
            Arc::clone(&common.wakes).listen(Arc::clone(&common.health.monitor)),
        );
        self.spawn("start delayed and keyed deliveries", Scheduler::new(Arc::clone(common)).run());
        for queue in 0..common.feeds.notifiers.writers.len() {
            self.spawn("record results", Arc::clone(writer).run(queue));
        }
        self.spawn("record results", Arc::clone(writer).retry());
        let claimer = Claimer::new(Arc::clone(common), Arc::clone(lease));
        *self.claimer.lock() = Some(self.spawn("claim deliveries", claimer.run()));
    }
}

impl Drop for SqlStore {
    fn drop(&mut self) {
        self.enter(Phase::Closed);
    }
}

#[async_trait]
impl Lifecycle for SqlStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: self.operator.dialect.name,
            transactions: true,
            keeps_values: false,
            consumes: self.common.config.consume,
            ..Capabilities::MEMORY
        }
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<PublishResult>> {
        messages.iter().try_for_each(insert::check)?;
        self.publisher.publish(messages).await
    }

    async fn publish_in(
        &self,
        transaction: Transaction<'_>,
        message: Message,
    ) -> Result<PublishResult> {
        if transaction.database() != self.operator.dialect.name {
            return Err(transaction.needs_store());
        }
        insert::check(&message)?;
        let driver = match transaction {
            #[cfg(feature = "postgres")]
            Transaction::Postgres(connection) => connection as &mut dyn Driver,
            #[cfg(feature = "sqlite")]
            Transaction::Sqlite(connection) => connection as &mut dyn Driver,
        };
        self.publisher.publish_in(driver, &message).await
    }

    fn enter(&self, phase: Phase) {
        match phase {
            Phase::Running => self.start(),
            Phase::Draining => {
                self.common.feeds.stopping.cancel();
                self.common.feeds.notifiers.claimer.notify_one();
            }
            Phase::Closed => {
                self.common.health.monitor.closed.cancel();
                self.common.connections.close();
                self.operator.close();
            }
        }
    }

    async fn flush(&self) -> Result<()> {
        let (wakes, claimer) = (Arc::clone(&self.common.wakes), self.claimer.lock().take());
        let (lease, writer) = (Arc::clone(&self.lease), Arc::clone(&self.writer));
        let flush = async move {
            if let Some(claimer) = claimer {
                let _ = claimer.await;
            }
            let refused = writer.flush().await;
            let release = async {
                lease.release().await;
                wakes.announce_pending().await;
            };
            let _ = tokio::time::timeout(LONGEST_RELEASE, release).await;
            refused
        };
        match self.thread.spawn(flush).await.map_err(|_| thread::ended())? {
            0 => Ok(()),
            refused => Err(Error::new(
                ErrorKind::Store,
                format!("the database refused {refused} of their results"),
            )),
        }
    }

    fn report(&self, health: &mut Health) {
        self.common.health.report(health);
        self.writer.report(health);
    }
}

/// No stored text holds a NUL, and PostgreSQL refuses even to look for one.
fn can_be_stored(text: &str) -> bool {
    !text.contains('\0')
}

fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}
