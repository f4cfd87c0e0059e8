//! What a service has on the broker, kept there for tools that have none of its code.
//!
//! AMQP cannot list queues. So each process adds its routes and subscribers to the one message of a
//! small queue. Delivery does not depend on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lapin::options::{
    BasicAckOptions, BasicGetOptions, BasicRejectOptions, QueueDeleteOptions, QueuePurgeOptions,
};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel};
use serde::{Deserialize, Serialize};

use super::consumer::park;
use super::route::Route;
use super::sender::{Confirmed, Outgoing};
use super::topology::{self, Binding, Destination, declare_queue, inspect_queue};
use super::wire::{Letter, PERSISTENT};
use super::{Shared, failure};
use crate::bus::Backlog;
use crate::config::RabbitMqConfig;
use crate::error::Error;
use crate::queue::line::Control;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Registry {
    pub(super) routes: BTreeMap<String, Route>,
    pub(super) subscribers: BTreeMap<String, Binding>,
}

impl Registry {
    pub(super) async fn read(channel: &Channel, config: &RabbitMqConfig) -> lapin::Result<Self> {
        const TRIES: usize = 3;
        let queue = topology::own_name(config, "registry");
        let mut newest_only = FieldTable::default();
        newest_only.insert("x-max-length".into(), AMQPValue::LongInt(1));
        declare_queue(channel, &queue, newest_only).await?;
        for _ in 0..TRIES {
            if let Some(message) =
                channel.basic_get(queue.clone(), BasicGetOptions::default()).await?
            {
                channel
                    .basic_reject(
                        message.delivery.delivery_tag,
                        BasicRejectOptions { requeue: true },
                    )
                    .await?;
                return Ok(serde_json::from_slice(&message.delivery.data).unwrap_or_default());
            }
            // Another reader may hold it for a moment.
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
        Ok(Self::default())
    }
}

fn note(queue: ShortString, body: String) -> Outgoing {
    let id = uuid::Uuid::new_v4().to_string();
    let properties =
        BasicProperties::default().with_delivery_mode(PERSISTENT).with_message_id(id.into());
    Outgoing {
        destination: Destination::Queue,
        routing_key: queue,
        properties,
        body: Arc::new(body),
    }
}

impl Shared {
    /// The stored registry with this process's entries added, and whether that added anything.
    async fn registry(&self) -> Result<(Registry, bool), Error> {
        let channel = self.channel().await?;
        let stored = self.consuming.in_time(Registry::read(&channel, &self.config)).await?;
        let mut registry = stored.clone();
        registry.routes.extend(self.routes.clone());
        let shared_queues =
            self.feeds.iter().map(|feed| &feed.subscription).filter(|each| !each.every_replica);
        registry.subscribers.extend(
            shared_queues.map(|each| (each.binding.subscriber.clone(), each.binding.clone())),
        );
        let is_new = registry != stored;
        Ok((registry, is_new))
    }

    async fn write_registry(&self, registry: &Registry) -> Result<(), Error> {
        let json = serde_json::to_string(registry).map_err(failure)?;
        self.send(&self.copies, note(topology::own_name(&self.config, "registry"), json))
            .await
            .map(drop)
    }

    pub(super) async fn register(&self) -> Result<(), Error> {
        match self.registry().await? {
            (registry, true) => self.write_registry(&registry).await,
            (_, false) => Ok(()),
        }
    }

    pub(super) async fn binding_of(&self, subscriber: &str) -> Result<Option<Binding>, Error> {
        match self.feeds.iter().find(|feed| *feed.line.name == *subscriber) {
            Some(feed) => Ok(Some(feed.subscription.binding.clone())),
            None => Ok(self.registry().await?.0.subscribers.remove(subscriber)),
        }
    }

    pub(super) async fn backlogs(&self) -> Result<Vec<Backlog>, Error> {
        let mut bindings = self.registry().await?.0.subscribers;
        bindings.extend(
            self.feeds
                .iter()
                .map(|feed| (feed.line.name.to_string(), feed.subscription.binding.clone())),
        );
        let mut backlogs = Vec::new();
        for Binding { subscriber, event, queue, .. } in bindings.into_values() {
            let channel = self.channel().await?;
            let Some(queue) = self.consuming.in_time(inspect_queue(&channel, &queue)).await? else {
                continue;
            };
            let marker = topology::pause_marker(&self.config, &subscriber);
            backlogs.push(Backlog {
                paused: self.consuming.in_time(topology::is_paused(&channel, &marker)).await?,
                subscriber,
                event,
                waiting: queue.message_count().into(),
                deferred: 0,
                claimed: 0,
                processes: queue.consumer_count().into(),
                retired: false,
                schedule: None,
                next_tick: None,
            });
        }
        Ok(backlogs)
    }

    pub(super) async fn pause(&self, subscriber: &str, paused: bool) -> Result<bool, Error> {
        if self.binding_of(subscriber).await?.is_none() {
            return Ok(false);
        }
        let (channel, marker) =
            (self.channel().await?, topology::pause_marker(&self.config, subscriber));
        let was_paused = self.consuming.in_time(topology::is_paused(&channel, &marker)).await?;
        if !paused {
            self.consuming
                .in_time(channel.queue_purge(marker, QueuePurgeOptions::default()))
                .await?;
        } else if !was_paused {
            self.send(&self.copies, note(marker, String::new())).await?;
        }
        for feed in self.feeds.iter().filter(|feed| *feed.line.name == *subscriber) {
            feed.line.set_paused(paused);
            feed.poll_now.notify_one();
        }
        Ok(true)
    }

    /// Unbinds the queue, moves what it holds to the error queue, and deletes it.
    pub(super) async fn retire(&self, subscriber: &str) -> Result<Option<u64>, Error> {
        let (mut registry, _) = self.registry().await?;
        let Some(binding) = registry.subscribers.remove(subscriber) else { return Ok(None) };
        let exchange = registry
            .routes
            .get(&binding.event)
            .map(|route| route.exchange.clone())
            .unwrap_or_default();
        let (link, channel, mut buried) = (&self.consuming, self.channel().await?, 0);
        let queue = ShortString::truncated(&binding.queue);
        if let Some(found) = link.in_time(inspect_queue(&channel, &binding.queue)).await? {
            if found.consumer_count() > 0 {
                return Err(failure(format!(
                    "subscriber {subscriber:?} still has consumers; stop them first"
                )));
            }
            for topic in &binding.topics {
                let (exchange, topic) =
                    (ShortString::truncated(&exchange), ShortString::truncated(topic));
                link.in_time(channel.queue_unbind(
                    queue.clone(),
                    exchange,
                    topic,
                    FieldTable::default(),
                ))
                .await?;
            }
            while let Some(message) =
                link.in_time(channel.basic_get(queue.clone(), BasicGetOptions::default())).await?
            {
                let (tag, (letter, _)) =
                    (message.delivery.delivery_tag, Letter::received(message.delivery));
                let origin =
                    self.origin(&binding.event, Some(subscriber), letter.failed_attempts());
                let copy = park(
                    letter,
                    &exchange,
                    &binding.queue,
                    "its subscriber was retired".to_owned(),
                    origin,
                );
                if self.send(&self.copies, copy).await? == Confirmed::Returned {
                    return Err(failure("the error queue was deleted"));
                }
                link.in_time(channel.basic_ack(tag, BasicAckOptions::default())).await?;
                buried += 1;
            }
            for queue in [queue, topology::pause_marker(&self.config, subscriber)] {
                link.in_time(channel.queue_delete(queue, QueueDeleteOptions::default())).await?;
            }
        }
        self.write_registry(&registry).await.map(|()| Some(buried))
    }
}
