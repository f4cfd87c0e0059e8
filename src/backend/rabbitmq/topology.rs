//! Exchanges and queues: their names, and how they are declared.

use std::collections::BTreeSet;
use std::time::Duration;

use lapin::Channel;
use lapin::options::{ExchangeDeclareOptions, QueueBindOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::connection::BrokerConnection;
use super::queues::{self, Arguments, Rejection, text};
use super::route::{ExchangeKind, Route};
use crate::backend::Inbox;
use crate::config::{QueueType, RabbitMqConfig};
use crate::error::{Error, ErrorKind, Result};

/// The longest wait that every supported broker can time: 2^32 ms.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(49 * 24 * 3600);
/// How long a replica's own queue outlives its process, and so its longest reconnection.
const REPLICA_QUEUE_LIFE_MS: i64 = 5 * 60 * 1000;

/// Where a message is sent. Whatever it needs is declared first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Destination {
    Exchange(ShortString, ExchangeKind),
    /// The queue that the routing key names.
    Queue,
    /// The same, after a stay in the waiting queue of this tier.
    QueueAfter {
        tier_ms: u64,
        queue_type: QueueType,
    },
    /// EasyNetQ's error queue, through the exchange for this routing key.
    Errors(ShortString),
    /// The service's own queue of failures.
    Parked,
}

impl Destination {
    /// A queue expires only the message at its head. So waits are sorted into tiers, four for each
    /// doubling, and none is held up by more than a quarter of its length.
    ///
    /// Only a quorum queue keeps an expired message until its next queue has taken it. But messages
    /// for a queue that is gone would stay for ever, and hold up the others.
    pub(super) fn after(delay: Duration, is_queue_temporary: bool) -> Self {
        let millis = (delay.as_millis() as u64).max(16);
        let step = 1 << (millis.ilog2() - 2);
        let queue_type = if is_queue_temporary { QueueType::Classic } else { QueueType::Quorum };
        Self::QueueAfter { tier_ms: millis.next_multiple_of(step), queue_type }
    }

    pub(super) fn exchange(&self, config: &RabbitMqConfig) -> ShortString {
        match self {
            Self::Exchange(name, _) => name.clone(),
            Self::Queue | Self::Parked => ShortString::default(),
            Self::QueueAfter { tier_ms, queue_type } => {
                own_name(config, &format!("wait.{}.{tier_ms}ms", queue_type.name()))
            }
            // Every queue that is bound to an exchange gets a copy, so another error queue needs
            // its own.
            Self::Errors(_) if !shares_error_queue(config) => ShortString::default(),
            Self::Errors(key) => ShortString::truncated(format!("ErrorExchange_{key}")),
        }
    }

    /// On a channel of its own, so that a rejection fails no message that is on its way.
    pub(super) async fn declare(
        &self,
        connection: &BrokerConnection,
        config: &RabbitMqConfig,
    ) -> Result<()> {
        let (exchange, error_queue) = (self.exchange(config), config.error_queue.as_str().into());
        let own = Arguments::own(config.queue_type);
        match self {
            Self::Parked => drop(connection.ensure_queue(&parked_queue(config), own).await?),
            Self::Errors(_) => {
                let arguments = if shares_error_queue(config) { Arguments::None } else { own };
                connection.ensure_queue(&error_queue, arguments).await?;
            }
            _ => {}
        }
        if exchange.is_empty() {
            return Ok(());
        }
        let channel = connection.channel().await?;
        let declare = async {
            match self {
                Self::Queue | Self::Parked => Ok(()),
                Self::Exchange(_, kind) => declare_exchange(&channel, &exchange, *kind).await,
                Self::QueueAfter { queue_type, .. } => {
                    declare_exchange(&channel, &exchange, ExchangeKind::Fanout).await?;
                    queues::declare(&channel, &exchange, waiting_arguments(*queue_type)).await?;
                    bind(&channel, &exchange, &exchange, "").await
                }
                Self::Errors(key) => {
                    declare_exchange(&channel, &exchange, ExchangeKind::Direct).await?;
                    bind(&channel, &error_queue, &exchange, key.as_str()).await
                }
            }
        };
        connection.in_time(declare).await?;
        connection.close(channel).await;
        Ok(())
    }
}

/// An expired message keeps its routing key, and so finds its queue by the default exchange.
fn waiting_arguments(queue_type: QueueType) -> FieldTable {
    let mut arguments = Arguments::shared(queue_type).table();
    arguments.insert("x-dead-letter-exchange".into(), text(""));
    if queue_type == QueueType::Quorum {
        arguments.insert("x-dead-letter-strategy".into(), text("at-least-once"));
        arguments.insert("x-overflow".into(), text("reject-publish"));
    }
    arguments
}

/// EasyNetQ's own declaration of its error queue fails if that has any arguments.
fn shares_error_queue(config: &RabbitMqConfig) -> bool {
    config.error_queue == RabbitMqConfig::default().error_queue
}

/// One subscriber's queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Binding {
    pub(super) subscriber: String,
    pub(super) event: String,
    pub(super) queue: String,
    pub(super) topics: Vec<String>,
    #[serde(default)]
    pub(super) retired: bool,
    /// The exchanges and topics that earlier settings bound this queue to.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) former: BTreeSet<(String, String)>,
}

pub(super) struct SubscriberQueue {
    pub(super) binding: Binding,
    pub(super) route: Route,
    pub(super) every_replica: bool,
    arguments: Mutex<FieldTable>,
    /// What the queue has instead, if it was declared under another default type of its virtual
    /// host.
    other_arguments: Option<Arguments>,
}

impl SubscriberQueue {
    pub(super) fn new(inbox: &Inbox, route: &Route, config: &RabbitMqConfig) -> Result<Self> {
        let (settings, name) = (&inbox.policy().settings, inbox.name());
        let refuse = |key: &str, why: &str| {
            Error::new(ErrorKind::Config, format!("subscribers.{name}.{key}: {why}"))
        };
        let every_replica = settings.every_replica == Some(true);
        let unbounded = "RabbitMQ cannot honour this: the broker holds the backlog";
        let alone =
            "cannot be combined with every_replica, whose queue lives and dies with its process";
        for (key, is_refused, why) in [
            ("capacity", settings.capacity.is_some(), unbounded),
            ("max_deferred", settings.max_deferred.is_some(), unbounded),
            (
                "max_backoff",
                inbox.policy().retry.max_backoff > LONGEST_WAIT,
                "RabbitMQ cannot hold a retry for more than 49 days",
            ),
            ("queue_name", every_replica && settings.queue_name.is_some(), alone),
            ("queue_type", every_replica && settings.queue_type == Some(QueueType::Quorum), alone),
            (
                "topics",
                settings.topics.as_ref().is_some_and(Vec::is_empty),
                "expected at least one topic",
            ),
            (
                "topics",
                settings.topics.is_some() && route.kind == ExchangeKind::Fanout,
                "a fanout exchange ignores topics",
            ),
        ] {
            if is_refused {
                return Err(refuse(key, why));
            }
        }

        let mut queue = format!("{}_{}.{name}", route.queue_prefix, config.service());
        let queue_type = settings.queue_type.unwrap_or(config.queue_type);
        let mut arguments = match (queue_type, &settings.queue_name) {
            (QueueType::Quorum, None) => Arguments::UnlimitedQuorum.table(),
            _ => Arguments::shared(queue_type).table(),
        };
        if every_replica {
            queue = format!("{queue}.{}", uuid::Uuid::new_v4().simple());
            arguments = Arguments::Classic.table();
            arguments.insert("x-expires".into(), AMQPValue::LongLongInt(REPLICA_QUEUE_LIFE_MS));
        }
        let queue = settings.queue_name.clone().unwrap_or(queue);
        let everything = if route.kind == ExchangeKind::Topic { "#" } else { "" };
        let topics = settings.topics.clone().unwrap_or_else(|| vec![everything.to_owned()]);
        check_name(&format!("the queue of subscriber {name:?}"), &queue)?;
        check_name(
            &format!("the pause marker of subscriber {name:?}"),
            &format!("sidework.{}.paused.{name}", config.service()),
        )?;
        if topics.iter().any(|topic| topic.len() > 255) {
            return Err(refuse("topics", "a topic may have at most 255 bytes"));
        }
        let stated =
            if queue_type == QueueType::Quorum { Arguments::Quorum } else { Arguments::Classic };
        let other_arguments = (!every_replica).then_some(stated);
        let binding = Binding {
            subscriber: name.to_string(),
            event: inbox.event_type().name.to_owned(),
            queue,
            topics,
            retired: false,
            former: BTreeSet::new(),
        };
        Ok(Self {
            binding,
            route: route.clone(),
            every_replica,
            arguments: arguments.into(),
            other_arguments,
        })
    }

    pub(super) fn queue(&self) -> ShortString {
        self.binding.queue.as_str().into()
    }

    /// Also finds out with which arguments to declare it from now on.
    pub(super) async fn declare_first(&self, connection: &BrokerConnection) -> Result<()> {
        let declare = async || {
            let channel = connection.channel().await?;
            self.declare(connection, &channel).await?;
            connection.close(channel).await;
            Ok(())
        };
        match (declare().await, self.other_arguments) {
            (Err(error), Some(other)) if Rejection::of(&error) == Some(Rejection::Differs) => {
                *self.arguments.lock() = other.table();
                declare().await.map_err(|_| error)
            }
            (declared, _) => declared,
        }
    }

    pub(super) async fn declare(
        &self,
        connection: &BrokerConnection,
        channel: &Channel,
    ) -> Result<()> {
        let (exchange, queue) = (self.route.exchange.as_str().into(), self.queue());
        let arguments = self.arguments.lock().clone();
        let declare = async {
            declare_exchange(channel, &exchange, self.route.kind).await?;
            queues::declare(channel, &queue, arguments).await?;
            for topic in &self.binding.topics {
                bind(channel, &queue, &exchange, topic).await?;
            }
            Ok(())
        };
        connection.ask_queue(&queue, declare).await
    }
}

/// lapin panics on a longer name.
pub(super) fn check_name(what: &str, name: &str) -> Result<()> {
    if (1..=255).contains(&name.len()) && !name.starts_with("amq.") {
        return Ok(());
    }
    let message = format!(
        "{what} has a name of {} bytes; RabbitMQ allows 1 to 255, not starting with \"amq.\"",
        name.len()
    );
    Err(Error::new(ErrorKind::Config, message))
}

/// The name of something that sidework keeps for this service.
pub(super) fn own_name(config: &RabbitMqConfig, what: &str) -> ShortString {
    ShortString::truncated(format!("sidework.{}.{what}", config.service()))
}

/// A subscriber is paused, in every replica, while this queue holds a message.
pub(super) fn pause_marker(config: &RabbitMqConfig, subscriber: &str) -> ShortString {
    own_name(config, &format!("paused.{subscriber}"))
}

/// Failures that the error queue did not take, and what Hosepipe retries of events with no
/// subscriber.
pub(super) fn parked_queue(config: &RabbitMqConfig) -> ShortString {
    own_name(config, "parked")
}

/// Whoever holds a token of this queue may read the error queue. All its services share it.
pub(super) fn lock_queue(config: &RabbitMqConfig) -> ShortString {
    ShortString::truncated(format!("sidework.lock.{}", config.error_queue))
}

async fn declare_exchange(
    channel: &Channel,
    name: &ShortString,
    kind: ExchangeKind,
) -> lapin::Result<()> {
    let kind = match kind {
        ExchangeKind::Topic => lapin::ExchangeKind::Topic,
        ExchangeKind::Direct => lapin::ExchangeKind::Direct,
        ExchangeKind::Fanout => lapin::ExchangeKind::Fanout,
    };
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(name.clone(), kind, durable, FieldTable::default()).await
}

async fn bind(
    channel: &Channel,
    queue: &ShortString,
    exchange: &ShortString,
    key: &str,
) -> lapin::Result<()> {
    channel
        .queue_bind(
            queue.clone(),
            exchange.clone(),
            key.into(),
            QueueBindOptions::default(),
            FieldTable::default(),
        )
        .await
}
