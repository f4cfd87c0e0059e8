//! Finding out at start which permissions the user lacks.
//!
//! The broker checks an `unbind` for `write` on its destination and `read` on its source, and does
//! nothing if there is no such binding. So that tests a name with no effect, even before it exists.

use lapin::Channel;
use lapin::types::{FieldTable, ShortString};

use super::queues::Refusal;
use super::topology::{self, Destination};
use super::{Shared, crashes, registry};
use crate::config::QueueType;
use crate::error::{Error, ErrorKind};

const DEFAULT_EXCHANGE: &str = "amq.default";
const UNUSED_KEY: &str = "sidework.permission-check";

enum Need {
    /// A name and a routing key: a topic exchange may give the user permissions for each key.
    Read(ShortString, ShortString),
    /// To bind the queue.
    WriteQueue(ShortString),
    /// To publish.
    WriteExchange(ShortString),
}

impl Need {
    fn read(name: ShortString) -> Self {
        Self::Read(name, UNUSED_KEY.into())
    }
}

impl Shared {
    /// Checks `read` and `write`. A missing `configure` shows when the name is declared.
    pub(super) async fn check_permissions(&self) -> Result<(), Error> {
        let (link, config) = (&self.consuming, &self.config);
        let channel = link.channel().await?;
        // The two that the other checks lean on.
        let registry = topology::own_name(config, registry::NAME);
        let both = unbind_exchange(&channel, DEFAULT_EXCHANGE.into(), registry.clone(), UNUSED_KEY);
        if let Err(error) = link.in_time(both).await {
            let is_write = error.to_string().contains(&format!("'{DEFAULT_EXCHANGE}'"));
            let lacking =
                if is_write { ("write", DEFAULT_EXCHANGE) } else { ("read", registry.as_str()) };
            return Err(named(error, lacking));
        }
        for need in self.needs() {
            let (lacking, checked) = match &need {
                Need::Read(name, key) => {
                    let check = unbind_exchange(
                        &channel,
                        DEFAULT_EXCHANGE.into(),
                        name.clone(),
                        key.as_str(),
                    );
                    (("read", name.as_str()), link.in_time(check).await)
                }
                Need::WriteExchange(name) => {
                    let check =
                        unbind_exchange(&channel, name.clone(), registry.clone(), UNUSED_KEY);
                    (("write", name.as_str()), link.in_time(check).await)
                }
                Need::WriteQueue(name) => {
                    let (key, none) = (UNUSED_KEY.into(), FieldTable::default());
                    let check = channel.queue_unbind(name.clone(), registry.clone(), key, none);
                    (("write", name.as_str()), link.ask_queue(name, check).await)
                }
            };
            match Refusal::Unavailable.allow(checked).map_err(|error| named(error, lacking))? {
                Some(()) => {}
                // That has cost the channel. What else is missing shows in the health.
                None => return Ok(()),
            }
        }
        if self.has_retries() {
            // No retry waits for no time, so there is no such queue to delete.
            let sample = waiting_name(self);
            let deleted = link.in_time(channel.queue_delete(sample, Default::default())).await;
            deleted.map_err(lacks_configure)?;
        }
        link.close(channel).await;
        Ok(())
    }

    fn has_retries(&self) -> bool {
        self.consumed_feeds().any(|feed| feed.line.policy.retry.attempts > 1)
    }

    fn needs(&self) -> Vec<Need> {
        let config = &self.config;
        let errors = ShortString::from(config.error_queue.as_str());
        let mut needs = vec![
            Need::read(errors.clone()),
            Need::read(topology::parked_queue(config)),
            Need::read(topology::lock_queue(config)),
        ];
        let exchange = Destination::Errors(ShortString::default()).exchange(config);
        if !exchange.is_empty() {
            let read = Need::read(exchange.clone());
            needs.extend([Need::WriteQueue(errors), Need::WriteExchange(exchange), read]);
        }
        // A service may well subscribe to an event that it is not allowed to publish.
        for (event, route) in &self.routes {
            if self.feeds.iter().all(|feed| feed.subscription.binding.event != *event) {
                needs.push(Need::WriteExchange(route.exchange.as_str().into()));
            }
        }
        for subscription in self.feeds.iter().map(|feed| &feed.subscription) {
            needs.push(Need::WriteQueue(subscription.queue()));
            let exchange = subscription.route.exchange.as_str();
            let topics = subscription.binding.topics.iter();
            needs.extend(topics.map(|topic| Need::Read(exchange.into(), topic.as_str().into())));
        }
        for feed in self.consumed_feeds() {
            needs.push(Need::read(feed.subscription.queue()));
            needs.push(Need::read(topology::pause_marker(config, &feed.line.name)));
        }
        if self.consumed_feeds().next().is_some() {
            needs.push(Need::read(topology::own_name(config, crashes::NAME)));
        }
        if self.has_retries() {
            needs.extend(
                [Need::read, Need::WriteQueue, Need::WriteExchange]
                    .map(|need| need(waiting_name(self))),
            );
        }
        needs
    }
}

fn waiting_name(shared: &Shared) -> ShortString {
    Destination::QueueAfter { tier_ms: 0, queue_type: QueueType::Quorum }.exchange(&shared.config)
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
    if Refusal::of(&error) != Some(Refusal::Denied) {
        return error;
    }
    let message =
        format!("the broker's user lacks the `{permission}` permission on {name:?} ({error})");
    Error::new(ErrorKind::Store, message)
}

/// For the error of a declaration. RabbitMQ 3.10 names only what was refused, and not the permission.
pub(super) fn lacks_configure(error: Error) -> Error {
    if Refusal::of(&error) != Some(Refusal::Denied) {
        return error;
    }
    Error::new(ErrorKind::Store, format!("{error} (declaring needs the `configure` permission)"))
}
