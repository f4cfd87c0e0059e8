//! Subscribers as an operator sees them: their backlogs, pausing and retiring.

use lapin::Channel;
use lapin::options::{
    BasicAckOptions, BasicGetOptions, BasicNackOptions, QueueDeleteOptions, QueuePurgeOptions,
};
use lapin::types::ShortString;

use super::parked::Parked;
use super::queues::Arguments;
use super::registry::Registry;
use super::topology::{Binding, pause_marker};
use super::wire::Letter;
use super::{Shared, failure, notes};
use crate::bus::Backlog;
use crate::error::Error;

impl Shared {
    pub(super) async fn backlogs(&self) -> Result<Vec<Backlog>, Error> {
        let mut bindings = self.registry().await?.subscribers;
        let own = self.feeds.iter().map(|feed| &feed.subscription.binding);
        bindings.extend(own.map(|binding| (binding.subscriber.clone(), binding.clone())));
        let mut backlogs = Vec::new();
        for Binding { subscriber, event, queue, retired, .. } in bindings.into_values() {
            let (link, channel) = (&self.consuming, self.channel().await?);
            let found = link.inspect_queue(&channel, &ShortString::truncated(queue)).await?;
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
            link.close(channel).await;
        }
        Ok(backlogs)
    }

    /// A quorum queue that is slow to answer counts as empty. To make sure, it takes the message.
    pub(super) async fn is_paused(
        &self,
        channel: &Channel,
        subscriber: &str,
        makes_sure: bool,
    ) -> Result<bool, Error> {
        let (link, marker) = (&self.consuming, pause_marker(&self.config, subscriber));
        let Some(queue) = link.inspect_queue(channel, &marker).await? else {
            return self.declare_marker(subscriber).await.map(|()| false);
        };
        if queue.message_count() > 0 || !makes_sure {
            return Ok(queue.message_count() > 0);
        }
        let got = link.in_time(channel.basic_get(marker, BasicGetOptions::default())).await?;
        if let Some(got) = &got {
            let back = BasicNackOptions { multiple: false, requeue: true };
            link.in_time(channel.basic_nack(got.delivery.delivery_tag, back)).await?;
        }
        Ok(got.is_some())
    }

    pub(super) async fn declare_marker(&self, subscriber: &str) -> Result<(), Error> {
        let marker = pause_marker(&self.config, subscriber);
        let arguments = Arguments::own(self.config.queue_type);
        self.consuming.ensure_queue(&marker, arguments).await.map(drop)
    }

    pub(super) async fn pause(&self, subscriber: &str, paused: bool) -> Result<bool, Error> {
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
            notes::put(&self.publishing, marker, b"").await?;
        }
        self.consuming.close(channel).await;
        for feed in self.feeds.iter().filter(|feed| *feed.line.name == *subscriber) {
            feed.set_paused(paused);
        }
        Ok(true)
    }

    /// Unbinds the queue, and moves what it holds to the error queue.
    ///
    /// The queue itself stays, for the retries that are still to come back to it.
    pub(super) async fn retire(&self, subscriber: &str) -> Result<Option<u64>, Error> {
        let mut registry = self.registry().await?;
        let Some(binding) = registry.subscribers.remove(subscriber) else { return Ok(None) };
        let route = registry.routes.get(&binding.event);
        let exchange = route.map(|route| route.exchange.as_str()).unwrap_or_default();
        let (link, channel, mut buried) = (&self.consuming, self.channel().await?, 0);
        let queue = ShortString::truncated(&binding.queue);
        if let Some(found) = link.inspect_queue(&channel, &queue).await? {
            if found.consumer_count() > 0 {
                return Err(failure(format!(
                    "subscriber {subscriber:?} still has consumers; stop them first"
                )));
            }
            let bindings = registry.bound_to(&binding).into_iter().chain(binding.former.clone());
            self.unbind(&channel, &binding.queue, bindings).await?;
            while let Some(message) =
                link.in_time(channel.basic_get(queue.clone(), BasicGetOptions::default())).await?
            {
                let (tag, (letter, _)) =
                    (message.delivery.delivery_tag, Letter::received(message.delivery));
                let origin =
                    self.origin(&binding.event, Some(subscriber), letter.failed_attempts());
                let error = "its subscriber was retired".to_owned();
                self.park(&Parked::new(letter, exchange, &binding.queue, error, origin)).await?;
                link.in_time(channel.basic_ack(tag, BasicAckOptions::default())).await?;
                buried += 1;
            }
            let marker = pause_marker(&self.config, subscriber);
            link.in_time(channel.queue_delete(marker, QueueDeleteOptions::default())).await?;
        }
        link.close(channel).await;
        let (notes, mut stored) = Registry::hold(self.links(), true).await?;
        stored.subscribers.insert(subscriber.to_owned(), Binding { retired: true, ..binding });
        notes.replace(&stored).await.map(|()| Some(buried))
    }
}
