//! Events between services, through RabbitMQ.
//!
//! Publishing and consuming have a connection each: while the broker blocks publishers, it reads
//! nothing from their connection, acknowledgements included.

mod acks;
mod address;
mod consumer;
mod copies;
mod crashes;
mod declare;
mod dotnet;
mod feed;
mod letters;
mod link;
mod lock;
mod notes;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) mod outbox;
mod parked;
mod pass;
mod permissions;
mod poll;
mod prefetch;
mod publish;
mod queues;
mod redeliveries;
mod registry;
mod route;
mod scan;
mod sender;
mod subscribers;
mod topology;
mod watch;
mod wire;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lapin::types::ShortString;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::bus::{
    Backlog, ErrorGroup, FailureRecord, Fate, Filter, Message, Replayed, Store, SubscriberLine,
};
use crate::config::RabbitMqConfig;
use crate::error::{Error, ErrorKind};
use crate::health::{Health, TaskHealth};
use feed::Feed;
use link::Link;
use notes::Links;
use queues::Arguments;
use registry::Registry;
pub use route::{ExchangeKind, Route};
use sender::Sender;
use topology::{Subscription, check_name};

const FIRST_REGISTRATION: Duration = Duration::from_secs(1);

pub(crate) struct Broker(Arc<Shared>);

struct Shared {
    config: RabbitMqConfig,
    /// By event name.
    routes: BTreeMap<String, Route>,
    feeds: Vec<Arc<Feed>>,
    publishing: Link,
    consuming: Link,
    events: Sender,
    /// Errors and replays. On a channel of their own, so that one which the broker refuses fails no
    /// publisher.
    copies: Sender,
    /// Apart too, since confirms come in order and a waiting queue may hold its own back.
    retries: Sender,
    tasks: Arc<TaskHealth>,
    /// When to register next, if at all, and whether that is the first time.
    registration: Mutex<Option<(Instant, bool)>>,
    is_tool: bool,
    /// Whether failures go straight to the service's own queue.
    is_error_queue_down: tokio::sync::watch::Sender<bool>,
    crashes: crashes::Crashes,
    /// This process's scans take turns here, before they ask for the lock of all processes.
    scanning: Arc<tokio::sync::Mutex<()>>,
    /// What the queues of failures had at the last scan.
    queue_arguments: Mutex<BTreeMap<ShortString, Arguments>>,
    /// The consumers and scans, which shutdown waits for.
    consumers: TaskTracker,
    stopping: CancellationToken,
    closing: CancellationToken,
    closed: CancellationToken,
}

impl Broker {
    /// Connects, and declares every exchange and queue. Nothing is consumed until [`Store::start`].
    ///
    /// A tool, which has no routes or subscribers of its own, takes its service's routes.
    pub(crate) async fn open(
        config: &RabbitMqConfig,
        mut routes: BTreeMap<String, Route>,
        lines: Vec<SubscriberLine>,
        is_tool: bool,
    ) -> Result<Self, Error> {
        for (event, route) in &routes {
            check_name(&format!("the type of event {event:?}"), &route.type_name)?;
            check_name(&format!("the exchange of event {event:?}"), &route.exchange)?;
        }
        let feed = |line: SubscriberLine| {
            let subscription = Subscription::new(&line, &routes[line.source.event.name], config)?;
            Ok(Arc::new(Feed::new(line, subscription)))
        };
        let feeds = lines.into_iter().map(feed).collect::<Result<Vec<_>, Error>>()?;

        let (publishing, consuming) =
            (Link::new(config, "publishing")?, Link::new(config, "consuming")?);
        tokio::try_join!(consuming.reach(), publishing.reach())?;
        if is_tool {
            let links = Links { consuming: &consuming, publishing: &publishing, config };
            routes = Registry::read(links).await?.routes;
        }

        let [(events, event_requests), (copies, copy_requests), (retries, retry_requests)] =
            [(); 3].map(|()| Sender::new());
        let broker = Self(Arc::new(Shared {
            config: config.clone(),
            routes,
            feeds,
            publishing,
            consuming,
            events,
            copies,
            retries,
            tasks: Arc::new(TaskHealth::new(config.timeout)),
            registration: Mutex::new((!is_tool).then(|| (Instant::now(), true))),
            is_tool,
            is_error_queue_down: Default::default(),
            crashes: crashes::Crashes::new(),
            scanning: Arc::default(),
            queue_arguments: Mutex::default(),
            consumers: TaskTracker::new(),
            stopping: CancellationToken::new(),
            closing: CancellationToken::new(),
            closed: CancellationToken::new(),
        }));
        if !is_tool {
            broker.0.check_permissions().await?;
            broker.0.declare_all().await.map_err(permissions::lacks_configure)?;
        }
        for requests in [event_requests, copy_requests, retry_requests] {
            tokio::spawn(broker.task("publish", |shared| sender::run(shared, requests)));
        }
        // If the broker blocks publishers, `watch` does it later.
        let _ = tokio::time::timeout(FIRST_REGISTRATION, broker.0.register_if_due()).await;
        Ok(broker)
    }

    pub(crate) fn events(&self) -> impl Iterator<Item = String> {
        self.0.routes.keys().cloned()
    }

    /// Takes note of whether the outbox could pass an event on.
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    fn note_forwarding(&self, result: &Result<Fate, Error>) {
        const TASK: &str = "pass an event on from the outbox";
        match result {
            Ok(_) => self.0.tasks.succeeded(TASK),
            Err(error) => self.0.tasks.failed(TASK, crate::health::Severity::Warning, error),
        }
    }

    /// The message to store in a transaction, in place of this one.
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub(crate) fn wrap_for_outbox(&self, message: Message) -> Result<Message, Error> {
        publish::check(&message)?;
        outbox::wrap(message, &self.0.config)
    }

    /// Runs a scan on a task of its own. If it ended with its caller, it could not leave the
    /// messages as it found them.
    async fn scan<T: Send + 'static, Scan>(
        &self,
        scan: impl FnOnce(Arc<Shared>) -> Scan,
    ) -> Result<T, Error>
    where
        Scan: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let turn = Arc::clone(&self.0.scanning).lock_owned().await;
        let scan = self.0.closed.clone().run_until_cancelled_owned(scan(Arc::clone(&self.0)));
        let scanned = self.0.consumers.spawn(async move { (scan.await, turn).0 }).await;
        scanned.map_err(failure)?.unwrap_or_else(|| Err(failure("the host has shut down")))
    }

    fn task<Task: Future, Make: FnOnce(Arc<Shared>) -> Task>(
        &self,
        name: &'static str,
        make: Make,
    ) -> impl Future<Output = Option<Task::Output>> + use<Task, Make> {
        self.0.closed.clone().run_until_cancelled_owned(
            Arc::clone(&self.0.tasks).watch(name, make(Arc::clone(&self.0))),
        )
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Shared {
    fn consumed_feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        self.feeds.iter().filter(|feed| self.config.consume || feed.subscription.every_replica)
    }

    fn links(&self) -> Links<'_> {
        Links { consuming: &self.consuming, publishing: &self.publishing, config: &self.config }
    }

    /// A channel for a call of the application, which waits no longer than the timeout.
    async fn channel(&self) -> Result<lapin::Channel, Error> {
        tokio::time::timeout(self.config.timeout, self.consuming.channel())
            .await
            .map_err(|_| timed_out())?
    }

    fn origin(&self, event: &str, subscriber: Option<&str>, attempts: u32) -> parked::Origin {
        let (service, event) = (self.config.service().to_owned(), event.to_owned());
        parked::Origin { service, event, subscriber: subscriber.map(str::to_owned), attempts }
    }

    /// If the broker is out of reach, they are left to expire.
    async fn delete_replica_queues(&self) -> Result<(), Error> {
        for feed in self.feeds.iter().filter(|feed| feed.subscription.every_replica) {
            if self.consuming.problem().is_none() {
                let (channel, queue) = (self.channel().await?, feed.subscription.queue());
                self.consuming.in_time(channel.queue_delete(queue, Default::default())).await?;
                self.consuming.close(channel).await;
            }
        }
        Ok(())
    }

    fn outage(&self) -> Option<String> {
        self.publishing.problem().or_else(|| self.consuming.problem())
    }
}

fn failure(cause: impl Display) -> Error {
    Error::new(ErrorKind::Store, format!("RabbitMQ: {cause}"))
}

fn timed_out() -> Error {
    failure("no answer in time (rabbitmq.timeout)")
}

#[async_trait]
impl Store for Broker {
    fn start(&self) {
        let watch = |it: Arc<Shared>| it.closing.clone().run_until_cancelled_owned(watch::run(it));
        tokio::spawn(self.task("reconnect", watch));
        tokio::spawn(self.task("wait for the error queue", copies::await_error_queue));
        for feed in self.0.consumed_feeds() {
            let (consumed, polled) = (Arc::clone(feed), Arc::clone(feed));
            self.0.consumers.spawn(self.task("consume", |shared| consumer::run(shared, consumed)));
            self.0.consumers.spawn(self.task("poll", |shared| poll::run(shared, polled)));
        }
    }

    fn stop_claiming(&self) {
        self.0.stopping.cancel();
    }

    async fn close(&self) -> Result<(), Error> {
        let Shared { closing, consumers, closed, consuming, publishing, .. } = &*self.0;
        closing.cancel();
        consumers.close();
        consumers.wait().await;
        self.0.remove_marks().await;
        let deleted = self.0.delete_replica_queues().await;
        // A blocked connection would not read the goodbye. Nothing is lost if one fails.
        let connections = [consuming, publishing].map(Link::disconnect).into_iter().flatten();
        let goodbyes = connections
            .filter(|connection| !connection.status().blocked())
            .map(|connection| async move { connection.close(200, "shutting down".into()).await });
        futures_util::future::join_all(goodbyes.collect::<Vec<_>>()).await;
        // Only now: lapin logs an error if a channel is dropped while its connection closes.
        closed.cancel();
        deleted
    }

    fn abandon(&self) {
        self.0.closed.cancel();
        self.0.consuming.disconnect();
        self.0.publishing.disconnect();
    }

    fn report(&self, health: &mut Health) {
        let outage = self.0.outage().map(|error| format!("the broker is out of reach: {error}"));
        let stopped = || self.0.feeds.iter().find_map(|feed| feed.problem());
        health.problems.extend(outage.or_else(stopped));
        self.0.tasks.report("the broker", health);
    }

    #[cfg(feature = "testing")]
    fn consumes(&self, subscriber: &str, _event: &str) -> bool {
        self.0.config.consume && self.0.feeds.iter().any(|feed| *feed.line.name == *subscriber)
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<Fate>, Error> {
        self.0.publish(messages).await
    }

    async fn resend(&self, message: Message) -> Result<Fate, Error> {
        self.scan(|shared| async move { shared.resend(message).await }).await
    }

    async fn dead_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error> {
        let filter = filter.clone();
        self.scan(|shared| async move { shared.list_letters(&filter, limit).await }).await
    }

    async fn dead_letter_groups(
        &self,
        filter: &Filter,
        _limit: usize,
    ) -> Result<Vec<ErrorGroup>, Error> {
        let filter = filter.clone();
        self.scan(|shared| async move { shared.group_letters(&filter).await }).await
    }

    async fn unlisted_dead_letters(&self) -> Result<u64, Error> {
        Ok(self.scan(|shared| async move { shared.count_letters().await }).await?.1)
    }

    async fn dead_letter_counts(&self) -> Result<Vec<(Option<String>, u64)>, Error> {
        let (all, _) = self.scan(|shared| async move { shared.count_letters().await }).await?;
        Ok(vec![(None, all)])
    }

    async fn replay(&self, filter: &Filter) -> Result<Replayed, Error> {
        let filter = filter.clone();
        self.scan(|shared| async move { shared.clear_letters(filter, true).await }).await
    }

    async fn discard(&self, filter: &Filter) -> Result<u64, Error> {
        let filter = filter.clone();
        let done = self.scan(|shared| async move { shared.clear_letters(filter, false).await });
        Ok(done.await?.replayed)
    }

    async fn backlogs(&self) -> Result<Vec<Backlog>, Error> {
        self.0.backlogs().await
    }

    async fn set_paused(&self, subscriber: &str, paused: bool) -> Result<bool, Error> {
        self.0.pause(subscriber, paused).await
    }

    async fn retire(&self, subscriber: &str) -> Result<Option<u64>, Error> {
        self.0.retire(subscriber).await
    }
}
