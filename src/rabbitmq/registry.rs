//! What a service has on the broker, kept there for tools that have none of its code.
//!
//! AMQP cannot list queues. So each process adds its routes and subscribers to a small queue, whose
//! messages together are the registry. A writer replaces only the messages that it holds, so none
//! undoes another's work. Delivery does not depend on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use lapin::options::{
    BasicAckOptions, BasicGetOptions, BasicNackOptions, QueueDeleteOptions, QueuePurgeOptions,
};
use lapin::types::{FieldTable, ShortString};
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

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Registry {
    pub(super) routes: BTreeMap<String, Route>,
    pub(super) subscribers: BTreeMap<String, Binding>,
}

impl Registry {
    pub(super) async fn read(channel: &Channel, config: &RabbitMqConfig) -> lapin::Result<Self> {
        let (registry, held) = Self::hold_some(channel, config).await?;
        give_back(channel, held).await.map(|()| registry)
    }

    /// As [`hold`](Self::hold), but patient: another process may have the messages for a moment.
    async fn hold_some(channel: &Channel, config: &RabbitMqConfig) -> lapin::Result<(Self, usize)> {
        const TRIES: usize = 20;
        for _ in 0..TRIES {
            if let found @ (_, 1..) = Self::hold(channel, config).await? {
                return Ok(found);
            }
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
        Ok(Default::default())
    }

    /// Takes the messages, unacknowledged, and gives their number.
    async fn hold(channel: &Channel, config: &RabbitMqConfig) -> lapin::Result<(Self, usize)> {
        let queue = topology::own_name(config, "registry");
        declare_queue(channel, &queue, FieldTable::default()).await?;
        let (mut registry, mut held) = (Self::default(), 0);
        while let Some(got) = channel.basic_get(queue.clone(), BasicGetOptions::default()).await? {
            let part: Self = serde_json::from_slice(&got.delivery.data).unwrap_or_default();
            registry.routes.extend(part.routes);
            registry.subscribers.extend(part.subscribers);
            held += 1;
        }
        Ok((registry, held))
    }
}

async fn give_back(channel: &Channel, held: usize) -> lapin::Result<()> {
    if held == 0 {
        return Ok(());
    }
    channel.basic_nack(0, BasicNackOptions { multiple: true, requeue: true }).await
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
    /// The stored registry, with this process's entries added.
    async fn registry(&self) -> Result<Registry, Error> {
        let channel = self.channel().await?;
        let mut registry = self.consuming.in_time(Registry::read(&channel, &self.config)).await?;
        self.add_own(&mut registry);
        Ok(registry)
    }

    fn add_own(&self, registry: &mut Registry) {
        registry.routes.extend(self.routes.clone());
        let shared_queues =
            self.feeds.iter().map(|feed| &feed.subscription).filter(|each| !each.every_replica);
        registry.subscribers.extend(
            shared_queues.map(|each| (each.binding.subscriber.clone(), each.binding.clone())),
        );
    }

    /// Replaces the messages that `channel` holds, if `change` changes what they say.
    async fn rewrite(
        &self,
        channel: &Channel,
        (stored, held): (Registry, usize),
        change: impl FnOnce(&mut Registry),
    ) -> Result<(), Error> {
        let mut registry = stored.clone();
        change(&mut registry);
        if registry == stored && held <= 1 {
            return self.consuming.in_time(give_back(channel, held)).await;
        }
        let json = serde_json::to_string(&registry).map_err(failure)?;
        self.send(&self.copies, note(topology::own_name(&self.config, "registry"), json)).await?;
        self.consuming.in_time(channel.basic_ack(0, BasicAckOptions { multiple: true })).await
    }

    pub(super) async fn register(&self) -> Result<(), Error> {
        if self.is_registered.load(Ordering::Relaxed) {
            return Ok(());
        }
        let channel = self.channel().await?;
        let held = self.consuming.in_time(Registry::hold(&channel, &self.config)).await?;
        self.rewrite(&channel, held, |registry| self.add_own(registry)).await?;
        self.is_registered.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) async fn binding_of(&self, subscriber: &str) -> Result<Option<Binding>, Error> {
        match self.feeds.iter().find(|feed| *feed.line.name == *subscriber) {
            Some(feed) => Ok(Some(feed.subscription.binding.clone())),
            None => Ok(self.registry().await?.subscribers.remove(subscriber)),
        }
    }

    pub(super) async fn backlogs(&self) -> Result<Vec<Backlog>, Error> {
        let mut bindings = self.registry().await?.subscribers;
        bindings.extend(
            self.feeds
                .iter()
                .map(|feed| (feed.line.name.to_string(), feed.subscription.binding.clone())),
        );
        let mut backlogs = Vec::new();
        for Binding { subscriber, event, queue, retired, .. } in bindings.into_values() {
            let channel = self.channel().await?;
            let Some(queue) = self.consuming.in_time(inspect_queue(&channel, &queue)).await? else {
                continue;
            };
            if retired && queue.message_count() == 0 {
                continue;
            }
            let marker = topology::pause_marker(&self.config, &subscriber);
            backlogs.push(Backlog {
                paused: self.consuming.in_time(topology::is_paused(&channel, &marker)).await?,
                subscriber,
                event,
                waiting: queue.message_count().into(),
                deferred: 0,
                claimed: 0,
                processes: queue.consumer_count().into(),
                retired,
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
            feed.set_paused(paused);
        }
        Ok(true)
    }

    /// Unbinds the queue, and moves what it holds to the error queue.
    ///
    /// The queue itself stays: the broker would drop a pending retry that came back to none.
    pub(super) async fn retire(&self, subscriber: &str) -> Result<Option<u64>, Error> {
        let mut registry = self.registry().await?;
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
            let marker = topology::pause_marker(&self.config, subscriber);
            link.in_time(channel.queue_delete(marker, QueueDeleteOptions::default())).await?;
        }
        let channel = self.channel().await?;
        let held = link.in_time(Registry::hold_some(&channel, &self.config)).await?;
        self.rewrite(&channel, held, |registry| {
            registry
                .subscribers
                .insert(subscriber.to_owned(), Binding { retired: true, ..binding });
        })
        .await?;
        Ok(Some(buried))
    }
}
