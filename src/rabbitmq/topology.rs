//! Exchanges and queues: their names, and how they are declared.

use std::time::Duration;

use lapin::Channel;
use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde::{Deserialize, Serialize};

use super::route::{ExchangeKind, Route};
use crate::bus::SubscriberLine;
use crate::config::{QueueType, RabbitMqConfig};
use crate::error::{Error, ErrorKind};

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
    },
    /// EasyNetQ's error queue, through the exchange for this routing key.
    Errors(ShortString),
}

impl Destination {
    /// A queue expires only the message at its head. So waits are sorted into tiers, four for each
    /// doubling, and none is held up by more than a quarter of its length.
    pub(super) fn after(delay: Duration) -> Self {
        let millis = (delay.as_millis() as u64).max(16);
        let step = 1 << (millis.ilog2() - 2);
        Self::QueueAfter { tier_ms: millis.next_multiple_of(step) }
    }

    pub(super) fn exchange(&self, config: &RabbitMqConfig) -> ShortString {
        match self {
            Self::Exchange(name, _) => name.clone(),
            Self::Queue => ShortString::default(),
            Self::QueueAfter { tier_ms } => {
                own_name(config, &format!("wait.{}.{tier_ms}ms", config.queue_type.name()))
            }
            // Every queue that is bound to an exchange gets a copy, so another error queue needs its own.
            Self::Errors(_) if config.error_queue != RabbitMqConfig::default().error_queue => {
                ShortString::default()
            }
            Self::Errors(key) => ShortString::truncated(format!("ErrorExchange_{key}")),
        }
    }

    pub(super) async fn declare(
        &self,
        channel: &Channel,
        config: &RabbitMqConfig,
    ) -> lapin::Result<()> {
        let exchange = self.exchange(config);
        match self {
            Self::Queue => Ok(()),
            Self::Exchange(_, kind) => declare_exchange(channel, &exchange, *kind).await,
            Self::QueueAfter { .. } => {
                // An expired message keeps its routing key, and so finds its queue by the default exchange.
                let mut arguments = arguments_of(config.queue_type);
                arguments.insert("x-dead-letter-exchange".into(), text(""));
                if config.queue_type == QueueType::Quorum {
                    arguments.insert("x-dead-letter-strategy".into(), text("at-least-once"));
                    arguments.insert("x-overflow".into(), text("reject-publish"));
                }
                declare_exchange(channel, &exchange, ExchangeKind::Fanout).await?;
                declare_queue(channel, &exchange, arguments).await?;
                bind(channel, &exchange, &exchange, "").await
            }
            Self::Errors(key) => {
                let queue = declare_error_queue(channel, config).await?;
                if exchange.is_empty() {
                    return Ok(());
                }
                declare_exchange(channel, &exchange, ExchangeKind::Direct).await?;
                bind(channel, &queue, &exchange, key.as_str()).await
            }
        }
    }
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
}

pub(super) struct Subscription {
    pub(super) binding: Binding,
    pub(super) route: Route,
    pub(super) every_replica: bool,
    arguments: FieldTable,
}

impl Subscription {
    pub(super) fn new(
        line: &SubscriberLine,
        route: &Route,
        config: &RabbitMqConfig,
    ) -> Result<Self, Error> {
        let (settings, name) = (&line.policy.settings, &line.name);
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
                line.policy.retry.max_backoff > LONGEST_WAIT,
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
        let mut arguments = FieldTable::default();
        if every_replica {
            queue = format!("{queue}.{}", uuid::Uuid::new_v4().simple());
            arguments.insert("x-expires".into(), AMQPValue::LongLongInt(REPLICA_QUEUE_LIFE_MS));
        } else {
            let queue_type = settings.queue_type.unwrap_or(config.queue_type);
            arguments = arguments_of(queue_type);
            // From RabbitMQ 4, the 20th return would drop a message, though shutdowns and pauses
            // return many. A queue that is named by hand must match the other side's declaration.
            if queue_type == QueueType::Quorum && settings.queue_name.is_none() {
                arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
            }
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
        let binding = Binding {
            subscriber: name.to_string(),
            event: line.source.event.name.to_owned(),
            queue,
            topics,
            retired: false,
        };
        Ok(Self { binding, route: route.clone(), every_replica, arguments })
    }

    pub(super) fn queue(&self) -> ShortString {
        self.binding.queue.as_str().into()
    }

    pub(super) async fn declare(&self, channel: &Channel) -> lapin::Result<()> {
        let (exchange, queue) = (self.route.exchange.as_str().into(), self.queue());
        declare_exchange(channel, &exchange, self.route.kind).await?;
        declare_queue(channel, &queue, self.arguments.clone()).await?;
        for topic in &self.binding.topics {
            bind(channel, &queue, &exchange, topic).await?;
        }
        Ok(())
    }
}

/// lapin panics on a longer name.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), Error> {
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

pub(super) async fn is_paused(channel: &Channel, marker: &ShortString) -> lapin::Result<bool> {
    Ok(declare_queue(channel, marker, FieldTable::default()).await?.message_count() > 0)
}

/// Classic, as in EasyNetQ. A quorum queue would count each listing as a failed delivery.
pub(super) async fn declare_error_queue(
    channel: &Channel,
    config: &RabbitMqConfig,
) -> lapin::Result<ShortString> {
    let queue = config.error_queue.as_str().into();
    declare_queue(channel, &queue, FieldTable::default()).await.map(|_| queue)
}

pub(super) async fn declare_queue(
    channel: &Channel,
    name: &ShortString,
    arguments: FieldTable,
) -> lapin::Result<lapin::Queue> {
    channel
        .queue_declare(
            name.clone(),
            QueueDeclareOptions { durable: true, ..Default::default() },
            arguments,
        )
        .await
}

/// `None` if there is no such queue, in which case the broker closes the channel.
pub(super) async fn inspect_queue(
    channel: &Channel,
    name: &str,
) -> lapin::Result<Option<lapin::Queue>> {
    const NOT_FOUND: u16 = 404;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    match channel.queue_declare(ShortString::truncated(name), passive, FieldTable::default()).await
    {
        Err(error) if matches!(error.kind(), lapin::ErrorKind::ProtocolError(cause) if cause.get_id() == NOT_FOUND) => {
            Ok(None)
        }
        queue => queue.map(Some),
    }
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

/// A classic queue has none, as in EasyNetQ.
fn arguments_of(queue_type: QueueType) -> FieldTable {
    let mut arguments = FieldTable::default();
    if queue_type == QueueType::Quorum {
        arguments.insert("x-queue-type".into(), text("quorum"));
    }
    arguments
}

pub(super) fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
