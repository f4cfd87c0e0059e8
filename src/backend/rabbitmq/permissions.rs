//! Finding out at start which permissions the user lacks.
//!
//! The broker checks an `unbind` for `write` on its destination and `read` on its source, and does
//! nothing if there is no such binding. So that tests a name with no effect, even before it exists.

use lapin::Channel;
use lapin::types::{FieldTable, ShortString};

use super::queues::Rejection;
use super::topology::{self, Destination};
use super::{Broker, crashes, registry};
use crate::config::QueueType;
use crate::error::{Error, Result};

const DEFAULT_EXCHANGE: &str = "amq.default";
const UNUSED_KEY: &str = "sidework.permission-check";

enum Permission {
    /// A name and a routing key: a topic exchange may give the user permissions for each key.
    Read(ShortString, ShortString),
    /// To bind the queue.
    WriteQueue(ShortString),
    /// To publish.
    WriteExchange(ShortString),
}

impl Permission {
    fn read(name: ShortString) -> Self {
        Self::Read(name, UNUSED_KEY.into())
    }
}

impl Broker {
    /// Checks `read` and `write`. A missing `configure` shows when the name is declared.
    pub(super) async fn check_permissions(&self) -> Result<()> {
        let (connection, config) = (&self.consuming, &self.config);
        let channel = connection.channel().await?;
        // The other checks need these two permissions.
        let registry = topology::own_name(config, registry::NAME);
        let both = unbind_exchange(&channel, DEFAULT_EXCHANGE.into(), registry.clone(), UNUSED_KEY);
        if let Err(error) = connection.in_time(both).await {
            let is_write = error.to_string().contains(&format!("'{DEFAULT_EXCHANGE}'"));
            let lacking =
                if is_write { ("write", DEFAULT_EXCHANGE) } else { ("read", registry.as_str()) };
            return Err(named(error, lacking));
        }
        for permission in self.needed_permissions() {
            let (lacking, checked) = match &permission {
                Permission::Read(name, key) => {
                    let check = unbind_exchange(
                        &channel,
                        DEFAULT_EXCHANGE.into(),
                        name.clone(),
                        key.as_str(),
                    );
                    (("read", name.as_str()), connection.in_time(check).await)
                }
                Permission::WriteExchange(name) => {
                    let check =
                        unbind_exchange(&channel, name.clone(), registry.clone(), UNUSED_KEY);
                    (("write", name.as_str()), connection.in_time(check).await)
                }
                Permission::WriteQueue(name) => {
                    let (key, none) = (UNUSED_KEY.into(), FieldTable::default());
                    let check = channel.queue_unbind(name.clone(), registry.clone(), key, none);
                    (("write", name.as_str()), connection.ask_queue(name, check).await)
                }
            };
            match Rejection::Unavailable.allow(checked).map_err(|error| named(error, lacking))? {
                Some(()) => {}
                // The broker has closed the channel. What else is missing shows in the health.
                None => return Ok(()),
            }
        }
        if self.has_retries() {
            // Deleting tests `configure`. It is harmless, since no waiting queue has the tier 0.
            let sample = waiting_name(self);
            let deleted =
                connection.in_time(channel.queue_delete(sample, Default::default())).await;
            deleted.map_err(lacks_configure)?;
        }
        connection.close(channel).await;
        Ok(())
    }

    fn has_retries(&self) -> bool {
        self.consumed_feeds().any(|feed| feed.inbox.policy().retry.attempts > 1)
    }

    fn needed_permissions(&self) -> Vec<Permission> {
        let config = &self.config;
        let errors = ShortString::from(config.error_queue.as_str());
        let mut needed_permissions = vec![
            Permission::read(errors.clone()),
            Permission::read(topology::parked_queue(config)),
            Permission::read(topology::lock_queue(config)),
        ];
        let exchange = Destination::Errors(ShortString::default()).exchange(config);
        if !exchange.is_empty() {
            let read = Permission::read(exchange.clone());
            needed_permissions.extend([
                Permission::WriteQueue(errors),
                Permission::WriteExchange(exchange),
                read,
            ]);
        }
        // A service may well subscribe to an event that it is not allowed to publish.
        for (event, route) in &self.routes {
            if self.feeds.iter().all(|feed| feed.subscription.binding.event != *event) {
                needed_permissions.push(Permission::WriteExchange(route.exchange.as_str().into()));
            }
        }
        for subscription in self.feeds.iter().map(|feed| &feed.subscription) {
            needed_permissions.push(Permission::WriteQueue(subscription.queue()));
            let exchange = subscription.route.exchange.as_str();
            let topics = subscription.binding.topics.iter();
            needed_permissions.extend(
                topics.map(|topic| Permission::Read(exchange.into(), topic.as_str().into())),
            );
        }
        for feed in self.consumed_feeds() {
            needed_permissions.push(Permission::read(feed.subscription.queue()));
            needed_permissions
                .push(Permission::read(topology::pause_marker(config, feed.inbox.name())));
        }
        if self.consumed_feeds().next().is_some() {
            needed_permissions.push(Permission::read(topology::own_name(config, crashes::NAME)));
        }
        if self.has_retries() {
            needed_permissions.extend(
                [Permission::read, Permission::WriteQueue, Permission::WriteExchange]
                    .map(|permission| permission(waiting_name(self))),
            );
        }
        needed_permissions
    }
}

fn waiting_name(broker: &Broker) -> ShortString {
    Destination::QueueAfter { tier_ms: 0, queue_type: QueueType::Quorum }.exchange(&broker.config)
}

async fn unbind_exchange(
    channel: &Channel,
    to: ShortString,
    from: ShortString,
    key: &str,
) -> lapin::Result<()> {
    let (options, arguments) = Default::default();
    channel.exchange_unbind(to, from, key.into(), options, arguments).await
}

fn named(error: Error, (permission, name): (&str, &str)) -> Error {
    if Rejection::of(&error) != Some(Rejection::Denied) {
        return error;
    }
    error.reworded(|cause| {
        format!("the broker's user lacks the `{permission}` permission on {name:?} ({cause})")
    })
}

/// For the error of a declaration. RabbitMQ 3.10 names only what was refused, and not the
/// permission.
pub(super) fn lacks_configure(error: Error) -> Error {
    if Rejection::of(&error) != Some(Rejection::Denied) {
        return error;
    }
    error.reworded(|cause| format!("{cause} (declaring needs the `configure` permission)"))
}
