//! Events between services, through RabbitMQ.
//!
//! Publishing and consuming have a connection each: while the broker blocks publishers, it reads
//! nothing from their connection, acknowledgements included.

mod acks;
mod address;
mod connection;
mod consumer;
mod copies;
mod crashes;
mod declare;
mod document;
mod dotnet;
mod failed;
mod feed;
mod letters;
mod lock;
mod message;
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
mod upkeep;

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

use super::monitor::Monitor;
use super::{Capabilities, Inbox, Lifecycle, Phase, PublishResult};
use crate::config::RabbitMqConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Message;
use crate::health::Health;
use connection::BrokerConnection;
use document::ConnectionPair;
use feed::Feed;
use queues::Arguments;
use registry::Registry;
pub use route::{ExchangeKind, Route};
use sender::Sender;
use topology::{SubscriberQueue, check_name};

const FIRST_REGISTRATION: Duration = Duration::from_secs(1);

pub(super) struct RabbitMq(Arc<Broker>);

struct Broker {
    config: RabbitMqConfig,
    /// By event name.
    routes: BTreeMap<String, Route>,
    feeds: Vec<Arc<Feed>>,
    publishing: BrokerConnection,
    consuming: BrokerConnection,
    events: Sender,
    /// Errors and replays. On a channel of their own, so that one which the broker refuses fails no
    /// publisher.
    copies: Sender,
    /// On a third channel, since confirms come in order and a waiting queue may hold its own back.
    retries: Sender,
    monitor: Arc<Monitor>,
    /// When to register next, if at all, and whether that is the first time.
    registration: Mutex<Option<(Instant, bool)>>,
    is_tool: bool,
    /// Whether failures go straight to the service's own queue.
    is_error_queue_down: tokio::sync::watch::Sender<bool>,
    crashes: crashes::Crashes,
    /// This process's scans take turns here, before they ask for the lock of all processes.
    scanning: Arc<tokio::sync::Mutex<()>>,
    /// The arguments that the queues of failures had at the last scan.
    queue_arguments: Mutex<BTreeMap<ShortString, Arguments>>,
    /// The consumers and scans, which shutdown waits for.
    consumers: TaskTracker,
    stopping: CancellationToken,
    closing: CancellationToken,
}

impl RabbitMq {
    /// Connects, and declares every exchange and queue. Nothing is consumed until
    /// [`Phase::Running`].
    ///
    /// A tool, which has no routes or subscribers of its own, takes its service's routes.
    pub(super) async fn open(
        config: &RabbitMqConfig,
        mut routes: BTreeMap<String, Route>,
        inboxes: Vec<Inbox>,
        is_tool: bool,
    ) -> Result<Self> {
        for (event, route) in &routes {
            check_name(&format!("the type of event {event:?}"), &route.type_name)?;
            check_name(&format!("the exchange of event {event:?}"), &route.exchange)?;
        }
        let feed = |inbox: Inbox| {
            let subscription =
                SubscriberQueue::new(&inbox, &routes[inbox.event_type().name], config)?;
            Ok(Arc::new(Feed::new(inbox, subscription)))
        };
        let feeds = inboxes.into_iter().map(feed).collect::<Result<Vec<_>>>()?;

        let (publishing, consuming) = (
            BrokerConnection::new(config, "publishing")?,
            BrokerConnection::new(config, "consuming")?,
        );
        tokio::try_join!(consuming.reach(), publishing.reach())?;
        if is_tool {
            let connections =
                ConnectionPair { consuming: &consuming, publishing: &publishing, config };
            routes = Registry::read(connections).await?.routes;
        }

        let [(events, event_requests), (copies, copy_requests), (retries, retry_requests)] =
            [(); 3].map(|()| Sender::new());
        let this = Self(Arc::new(Broker {
            config: config.clone(),
            routes,
            feeds,
            publishing,
            consuming,
            events,
            copies,
            retries,
            monitor: Monitor::new("the broker", config.timeout),
            registration: Mutex::new((!is_tool).then(|| (Instant::now(), true))),
            is_tool,
            is_error_queue_down: Default::default(),
            crashes: crashes::Crashes::new(),
            scanning: Arc::default(),
            queue_arguments: Mutex::default(),
            consumers: TaskTracker::new(),
            stopping: CancellationToken::new(),
            closing: CancellationToken::new(),
        }));
        let broker = &this.0;
        if !is_tool {
            broker.check_permissions().await?;
            broker.declare_all().await.map_err(permissions::lacks_configure)?;
        }
        for requests in [event_requests, copy_requests, retry_requests] {
            tokio::spawn(
                broker.monitor.supervise("publish", sender::run(Arc::clone(broker), requests)),
            );
        }
        // If the broker blocks publishers, `upkeep` does it later.
        let _ = tokio::time::timeout(FIRST_REGISTRATION, broker.register_if_due()).await;
        Ok(this)
    }

    pub(super) fn events(&self) -> impl Iterator<Item = String> {
        self.0.routes.keys().cloned()
    }

    fn start(&self) {
        let (Broker { monitor, closing, consumers, .. }, broker) =
            (&*self.0, || Arc::clone(&self.0));
        let upkeep = closing.clone().run_until_cancelled_owned(upkeep::run(broker()));
        tokio::spawn(monitor.supervise("reconnect", upkeep));
        tokio::spawn(
            monitor.supervise("wait for the error queue", copies::await_error_queue(broker())),
        );
        for feed in self.0.consumed_feeds() {
            consumers
                .spawn(monitor.supervise("consume", consumer::run(broker(), Arc::clone(feed))));
            consumers.spawn(monitor.supervise("poll", poll::run(broker(), Arc::clone(feed))));
        }
    }
}

impl Drop for RabbitMq {
    fn drop(&mut self) {
        self.enter(Phase::Closed);
    }
}

impl Broker {
    fn consumed_feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        self.feeds.iter().filter(|feed| self.config.consume || feed.subscription.every_replica)
    }

    fn connections(&self) -> ConnectionPair<'_> {
        ConnectionPair {
            consuming: &self.consuming,
            publishing: &self.publishing,
            config: &self.config,
        }
    }

    /// A channel for a call of the application, which waits no longer than the timeout.
    async fn channel(&self) -> Result<lapin::Channel> {
        tokio::time::timeout(self.config.timeout, self.consuming.channel())
            .await
            .map_err(|_| timed_out())?
    }

    fn origin(
        &self,
        event: &str,
        subscriber: Option<&str>,
        attempts: u32,
    ) -> failed::FailureSource {
        let (service, event) = (self.config.service().to_owned(), event.to_owned());
        failed::FailureSource {
            service,
            event,
            subscriber: subscriber.map(str::to_owned),
            attempts,
        }
    }

    /// If the broker is out of reach, they are left to expire.
    async fn delete_replica_queues(&self) -> Result<()> {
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

fn client_error(cause: lapin::Error) -> Error {
    Error::wrap(ErrorKind::Store, "RabbitMQ", cause)
}

fn timed_out() -> Error {
    failure("no answer in time (rabbitmq.timeout)")
}

#[async_trait]
impl Lifecycle for RabbitMq {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "RabbitMQ",
            placement: false,
            longest_topic: 255,
            transactions: false,
            keeps_values: false,
            consumes: self.0.config.consume,
        }
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<PublishResult>> {
        self.0.publish(messages).await
    }

    fn enter(&self, phase: Phase) {
        match phase {
            Phase::Running => self.start(),
            Phase::Draining => self.0.stopping.cancel(),
            Phase::Closed => {
                self.0.monitor.closed.cancel();
                self.0.consuming.disconnect();
                self.0.publishing.disconnect();
            }
        }
    }

    async fn flush(&self) -> Result<()> {
        let Broker { closing, consumers, monitor, consuming, publishing, .. } = &*self.0;
        closing.cancel();
        consumers.close();
        consumers.wait().await;
        self.0.remove_marks().await;
        let deleted = self.0.delete_replica_queues().await;
        // A blocked connection would not read the close. Nothing is lost if one fails.
        let connections =
            [consuming, publishing].map(BrokerConnection::disconnect).into_iter().flatten();
        let closes = connections
            .filter(|connection| !connection.status().blocked())
            .map(|connection| async move { connection.close(200, "shutting down".into()).await });
        futures_util::future::join_all(closes.collect::<Vec<_>>()).await;
        // Only now: lapin logs an error if a channel is dropped while its connection closes.
        monitor.closed.cancel();
        deleted
    }

    fn report(&self, health: &mut Health) {
        let outage = self.0.outage().map(|error| format!("the broker is out of reach: {error}"));
        let stopped = || self.0.feeds.iter().find_map(|feed| feed.problem());
        health.problems.extend(outage.or_else(stopped));
        self.0.monitor.report(health);
    }
}
