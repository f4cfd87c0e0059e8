//! Subscribers as an operator sees them: their backlogs, pausing and retiring.

use async_trait::async_trait;
use lapin::Channel;
use lapin::options::{
    BasicAckOptions, BasicGetOptions, BasicNackOptions, QueueDeleteOptions, QueuePurgeOptions,
};
use lapin::types::ShortString;

use super::failed::FailedMessage;
use super::message::AmqpMessage;
use super::queues::Arguments;
use super::registry::Registry;
use super::topology::{Binding, pause_marker};
use super::{Broker, RabbitMq, document, failure};
use crate::backend::{Backlog, Command, Fleet};
use crate::error::Result;

#[async_trait]
impl Fleet for RabbitMq {
    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.0.backlogs().await
    }

    async fn command(&self, subscriber: &str, command: Command) -> Result<Option<u64>> {
        match command {
            Command::SetPaused(paused) => Ok(self.0.pause(subscriber, paused).await?.then_some(0)),
            Command::Retire => self.0.retire(subscriber).await,
            Command::Cancel(_) => Ok(None),
        }
    }
}

impl Broker {
    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        let mut bindings = self.registry().await?.subscribers;
        let own = self.feeds.iter().map(|feed| &feed.subscription.binding);
        bindings.extend(own.map(|binding| (binding.subscriber.clone(), binding.clone())));
        let mut backlogs = Vec::new();
        for Binding { subscriber, event, queue, retired, .. } in bindings.into_values() {
            let (connection, channel) = (&self.consuming, self.channel().await?);
            let found = connection.inspect_queue(&channel, &ShortString::truncated(queue)).await?;
            if let Some(queue) = found.filter(|queue| !retired || queue.message_count() > 0) {
                backlogs.push(Backlog {
                    paused: !retired && self.is_paused(&channel, &subscriber, false).await?,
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
            connection.close(channel).await;
        }
        Ok(backlogs)
    }

    /// A slow quorum queue reports itself as empty. `takes_marker` checks with a get and a nack.
    pub(super) async fn is_paused(
        &self,
        channel: &Channel,
        subscriber: &str,
        takes_marker: bool,
    ) -> Result<bool> {
        let (connection, marker) = (&self.consuming, pause_marker(&self.config, subscriber));
        let Some(queue) = connection.inspect_queue(channel, &marker).await? else {
            return self.declare_marker(subscriber).await.map(|()| false);
        };
        if queue.message_count() > 0 || !takes_marker {
            return Ok(queue.message_count() > 0);
        }
        let got = connection.in_time(channel.basic_get(marker, BasicGetOptions::default())).await?;
        if let Some(got) = &got {
            let back = BasicNackOptions { multiple: false, requeue: true };
            connection.in_time(channel.basic_nack(got.delivery.delivery_tag, back)).await?;
        }
        Ok(got.is_some())
    }

    pub(super) async fn declare_marker(&self, subscriber: &str) -> Result<()> {
        let marker = pause_marker(&self.config, subscriber);
        let arguments = Arguments::own(self.config.queue_type);
        self.consuming.ensure_queue(&marker, arguments).await.map(drop)
    }

    async fn pause(&self, subscriber: &str, paused: bool) -> Result<bool> {
        if self.binding_of(subscriber).await?.is_none() {
            return Ok(false);
        }
        let (channel, marker) = (self.channel().await?, pause_marker(&self.config, subscriber));
        let was_paused = self.is_paused(&channel, subscriber, true).await?;
        if was_paused && !paused {
            self.consuming
                .in_time(channel.queue_purge(marker, QueuePurgeOptions::default()))
                .await?;
        } else if paused && !was_paused {
            document::put(&self.publishing, marker, b"").await?;
        }
        self.consuming.close(channel).await;
        for feed in self.feeds.iter().filter(|feed| feed.inbox.name() == subscriber) {
            feed.set_paused(paused);
        }
        Ok(true)
    }

    /// Unbinds the queue, and moves what it holds to the error queue.
    ///
    /// The queue itself stays, for the retries that are still to come back to it.
    async fn retire(&self, subscriber: &str) -> Result<Option<u64>> {
        let mut registry = self.registry().await?;
        let Some(binding) = registry.subscribers.remove(subscriber) else { return Ok(None) };
        let route = registry.routes.get(&binding.event);
        let exchange = route.map(|route| route.exchange.as_str()).unwrap_or_default();
        let (connection, channel, mut moved) = (&self.consuming, self.channel().await?, 0);
        let queue = ShortString::truncated(&binding.queue);
        if let Some(found) = connection.inspect_queue(&channel, &queue).await? {
            if found.consumer_count() > 0 {
                return Err(failure(format!(
                    "subscriber {subscriber:?} still has consumers; stop them first"
                )));
            }
            let bindings = registry.bound_to(&binding).into_iter().chain(binding.former.clone());
            self.unbind(&channel, &binding.queue, bindings).await?;
            while let Some(message) = connection
                .in_time(channel.basic_get(queue.clone(), BasicGetOptions::default()))
                .await?
            {
                let (tag, (amqp, _)) =
                    (message.delivery.delivery_tag, AmqpMessage::received(message.delivery));
                let origin = self.origin(&binding.event, Some(subscriber), amqp.failed_attempts());
                let error = "its subscriber was retired".to_owned();
                self.park(&FailedMessage::new(amqp, exchange, &binding.queue, error, origin))
                    .await?;
                connection.in_time(channel.basic_ack(tag, BasicAckOptions::default())).await?;
                moved += 1;
            }
            let marker = pause_marker(&self.config, subscriber);
            connection.in_time(channel.queue_delete(marker, QueueDeleteOptions::default())).await?;
        }
        connection.close(channel).await;
        let (held, mut stored) = Registry::hold(self.connections(), true).await?;
        stored.subscribers.insert(subscriber.to_owned(), Binding { retired: true, ..binding });
        held.replace(&stored).await.map(|()| Some(moved))
    }
}
