//! Events between services, through RabbitMQ.
//!
//! Publishing and consuming have a connection each: while the broker blocks publishers, it reads
//! nothing from their connection, acknowledgements included.

mod acks;
mod consumer;
mod letters;
mod link;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) mod outbox;
mod parked;
mod prefetch;
mod publish;
mod registry;
mod route;
mod sender;
mod topology;
mod wire;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::bus::{
    Backlog, ErrorGroup, FailureRecord, Fate, Filter, Message, Replayed, Store, SubscriberLine,
};
use crate::config::RabbitMqConfig;
use crate::error::{Error, ErrorKind};
use crate::health::{Health, TaskHealth};
use consumer::Feed;
use link::Link;
use registry::Registry;
pub use route::{ExchangeKind, Route};
use sender::Sender;
use topology::{Destination, Subscription, check_name};

const WATCH_EVERY: Duration = Duration::from_millis(500);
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
    /// Retries, errors and replays. On a channel of their own, so that one which the broker refuses
    /// fails no publisher.
    copies: Sender,
    tasks: Arc<TaskHealth>,
    is_registered: AtomicBool,
    scanning: tokio::sync::Mutex<()>,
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
        let channel = consuming.channel().await?;
        for route in routes.values() {
            let exchange = Destination::Exchange(route.exchange.as_str().into(), route.kind);
            consuming.in_time(exchange.declare(&channel, config)).await?;
        }
        for feed in &feeds {
            consuming.in_time(feed.subscription.declare(&channel)).await?;
        }
        if is_tool {
            routes = consuming.in_time(Registry::read(&channel, config)).await?.routes;
        } else {
            // Now, or a queue that was declared otherwise would show only at the first failure.
            consuming.in_time(topology::declare_error_queue(&channel, config)).await?;
        }

        let [(events, event_requests), (copies, copy_requests)] = [(); 2].map(|()| Sender::new());
        let broker = Self(Arc::new(Shared {
            config: config.clone(),
            routes,
            feeds,
            publishing,
            consuming,
            events,
            copies,
            tasks: Arc::new(TaskHealth::new(config.timeout)),
            is_registered: AtomicBool::new(is_tool),
            scanning: tokio::sync::Mutex::default(),
            consumers: TaskTracker::new(),
            stopping: CancellationToken::new(),
            closing: CancellationToken::new(),
            closed: CancellationToken::new(),
        }));
        for requests in [event_requests, copy_requests] {
            tokio::spawn(broker.task("publish", |shared| sender::run(shared, requests)));
        }
        // If the broker blocks publishers, `watch` does it later.
        let _ = tokio::time::timeout(FIRST_REGISTRATION, broker.0.register()).await;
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
            }
        }
        Ok(())
    }

    fn outage(&self) -> Option<String> {
        self.publishing.problem().or_else(|| self.consuming.problem())
    }
}

/// Reconnects even while nothing needs the broker, so that the health check tells the truth.
async fn watch(shared: Arc<Shared>) {
    let mut was_out = false;
    loop {
        let outage = shared.outage();
        match (&outage, was_out) {
            (Some(error), false) => {
                tracing::error!(target: "sidework", error, "the broker is out of reach")
            }
            (None, true) => {
                shared.tasks.forget_failures();
                tracing::info!(target: "sidework", "the broker is back");
            }
            _ => {}
        }
        was_out = outage.is_some();
        if was_out {
            // The broker may come back empty.
            shared.is_registered.store(false, Ordering::Relaxed);
        } else {
            let _ = shared.register().await;
        }
        let _ = tokio::join!(
            shared.publishing.connect(),
            shared.consuming.connect(),
            tokio::time::sleep(WATCH_EVERY)
        );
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
        tokio::spawn(self.task("reconnect", watch));
        for feed in self
            .0
            .feeds
            .iter()
            .filter(|feed| self.0.config.consume || feed.subscription.every_replica)
        {
            let feed = Arc::clone(feed);
            self.0.consumers.spawn(self.task("consume", |shared| consumer::run(shared, feed)));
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
        let deleted = self.0.delete_replica_queues().await;
        closed.cancel();
        // A blocked connection would not read the goodbye. Nothing is lost if one fails.
        let connections = [consuming, publishing].map(Link::disconnect).into_iter().flatten();
        let goodbyes = connections
            .filter(|connection| !connection.status().blocked())
            .map(|connection| async move { connection.close(200, "shutting down".into()).await });
        futures_util::future::join_all(goodbyes.collect::<Vec<_>>()).await;
        deleted
    }

    fn abandon(&self) {
        self.0.closed.cancel();
        self.0.consuming.disconnect();
        self.0.publishing.disconnect();
    }

    fn report(&self, health: &mut Health) {
        let outage = self.0.outage().map(|error| format!("the broker is out of reach: {error}"));
        let stopped = || self.0.feeds.iter().find_map(|feed| feed.problem.lock().clone());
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
        self.0.resend(message).await
    }

    async fn dead_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error> {
        self.0.list_letters(filter, limit).await
    }

    async fn dead_letter_groups(
        &self,
        filter: &Filter,
        _limit: usize,
    ) -> Result<Vec<ErrorGroup>, Error> {
        self.0.group_letters(filter).await
    }

    async fn unlisted_dead_letters(&self) -> Result<u64, Error> {
        self.0.unlisted_letters().await
    }

    async fn replay(&self, filter: &Filter) -> Result<Replayed, Error> {
        self.0.clear_letters(filter, true).await
    }

    async fn discard(&self, filter: &Filter) -> Result<u64, Error> {
        Ok(self.0.clear_letters(filter, false).await?.replayed)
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
