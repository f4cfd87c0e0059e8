//! What a service has on the broker, since AMQP cannot list queues or bindings.
//!
//! Tools that have none of the service's code read it, and it tells which bindings are left from
//! earlier settings. The entries of the process that started last win. Delivery does not depend on
//! it.

use std::collections::BTreeMap;
use std::time::Duration;

use lapin::Channel;
use lapin::types::{FieldTable, ShortString};
use serde::{Deserialize, Serialize};

use super::Broker;
use super::document::{ConnectionPair, Document};
use super::route::Route;
use super::topology::Binding;
use crate::error::Result;

pub(super) const NAME: &str = "registry";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Registry {
    pub(super) routes: BTreeMap<String, Route>,
    pub(super) subscribers: BTreeMap<String, Binding>,
}

impl Registry {
    pub(super) async fn read(connections: ConnectionPair<'_>) -> Result<Self> {
        let (held, registry) = Self::hold(connections, true).await?;
        held.give_back(&registry).await.map(|()| registry)
    }

    /// If it `waits`, it tries again while it finds nothing, since another process may hold the
    /// messages.
    pub(super) async fn hold(
        connections: ConnectionPair<'_>,
        waits: bool,
    ) -> Result<(Document<'_>, Self)> {
        let mut tries = if waits { 20 } else { 1 };
        loop {
            let (held, parts) = Document::hold::<Self>(connections, NAME).await?;
            tries -= 1;
            if !parts.is_empty() || tries == 0 {
                return Ok((held, parts.into_iter().fold(Self::default(), Self::with)));
            }
            held.give_back(&Self::default()).await?;
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
    }

    /// Its exchanges and topics.
    pub(super) fn bound_to(&self, binding: &Binding) -> Vec<(String, String)> {
        let Some(route) = self.routes.get(&binding.event) else { return Vec::new() };
        binding.topics.iter().map(|topic| (route.exchange.clone(), topic.clone())).collect()
    }

    /// Adds newer entries, and remembers the bindings that they do without.
    fn with(mut self, newer: Self) -> Self {
        for (name, binding) in &newer.subscribers {
            let mut binding = binding.clone();
            if let Some(older) = self.subscribers.get(name).filter(|it| it.queue == binding.queue) {
                binding.former.extend(self.bound_to(older).into_iter().chain(older.former.clone()));
            }
            newer.bound_to(&binding).iter().for_each(|current| _ = binding.former.remove(current));
            self.subscribers.insert(name.clone(), binding);
        }
        self.routes.extend(newer.routes);
        self
    }
}

impl Broker {
    /// The stored registry, with this process's entries added.
    pub(super) async fn registry(&self) -> Result<Registry> {
        Ok(Registry::read(self.connections()).await?.with(self.own_entries()))
    }

    fn own_entries(&self) -> Registry {
        let shared_queues =
            self.feeds.iter().map(|feed| &feed.subscription).filter(|each| !each.every_replica);
        let entries = shared_queues.map(|it| (it.binding.subscriber.clone(), it.binding.clone()));
        Registry { routes: self.routes.clone(), subscribers: entries.collect() }
    }

    /// Adds this process's entries, and removes the bindings that they do without. Unless it is the
    /// first time, it adds only what is missing: a newer build may have started since.
    ///
    /// Tells whether to do it again in a while, as a process of an older build binds its topics
    /// again.
    pub(super) async fn register(&self, is_first: bool) -> Result<bool> {
        let (held, stored) = Registry::hold(self.connections(), !is_first).await?;
        let mut own = self.own_entries();
        if !is_first {
            own.routes.retain(|event, _| !stored.routes.contains_key(event));
            own.subscribers.retain(|name, _| !stored.subscribers.contains_key(name));
        }
        let registry = stored.clone().with(own);
        if registry == stored {
            held.give_back(&registry).await?;
        } else {
            held.replace(&registry).await?;
        }

        let (own, channel) = (self.own_entries(), self.consuming.channel().await?);
        let mut has_former = false;
        for (name, binding) in &own.subscribers {
            let entry = &registry.subscribers[name];
            if entry.queue == binding.queue && registry.bound_to(entry) == own.bound_to(binding) {
                has_former |= !entry.former.is_empty();
                self.unbind(&channel, &entry.queue, entry.former.iter().cloned()).await?;
            }
        }
        self.consuming.close(channel).await;
        // The first registration does not wait, and may have missed the older entries.
        Ok(has_former || (is_first && !own.subscribers.is_empty()))
    }

    pub(super) async fn unbind(
        &self,
        channel: &Channel,
        queue: &str,
        bindings: impl Iterator<Item = (String, String)>,
    ) -> Result<()> {
        for (exchange, topic) in bindings {
            let [queue, exchange, topic] = [queue, &exchange, &topic].map(ShortString::truncated);
            let unbind = channel.queue_unbind(queue, exchange, topic, FieldTable::default());
            self.consuming.in_time(unbind).await?;
        }
        Ok(())
    }

    pub(super) async fn binding_of(&self, subscriber: &str) -> Result<Option<Binding>> {
        match self.feeds.iter().find(|feed| feed.inbox.name() == subscriber) {
            Some(feed) => Ok(Some(feed.subscription.binding.clone())),
            None => Ok(self.registry().await?.subscribers.remove(subscriber)),
        }
    }
}
