//! Messages as they are on the wire, following EasyNetQ.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use uuid::Uuid;

use super::queues::{RETURNS, text};
use super::route::Route;
use super::sender::Outgoing;
use super::topology::{Destination, LONGEST_WAIT, SubscriberQueue};
use crate::event::{Envelope, EventId, Message, Micros};

pub(super) const PERSISTENT: u8 = 2;
/// Headers of a retry: the attempts that have failed, and the topic that it first came with.
const ATTEMPTS: &str = "sidework-attempts";
const TOPIC: &str = "sidework-topic";

/// A message without its destination.
#[derive(Clone)]
pub(super) struct AmqpMessage {
    pub(super) id: EventId,
    pub(super) topic: ShortString,
    pub(super) properties: BasicProperties,
    pub(super) body: Arc<String>,
}

impl AmqpMessage {
    /// Writes the envelope. The router has checked the length of its topic.
    pub(super) fn of(message: Message, route: &Route) -> Self {
        let Message { envelope, payload, .. } = message;
        let id = ShortString::from(envelope.id.to_string());
        let properties = BasicProperties::default()
            .with_type(route.type_name.as_str().into())
            .with_delivery_mode(PERSISTENT)
            .with_correlation_id(id.clone())
            .with_message_id(id)
            .with_timestamp(u64::try_from(envelope.published_at.0 / 1_000_000).unwrap_or_default());
        let topic = envelope.options().topic.as_deref().unwrap_or_default().into();
        Self { id: envelope.id, topic, properties, body: Arc::new(payload) }
    }

    /// Reads the envelope. `fallback` is the time of a message that tells none.
    pub(super) fn envelope(&self, fallback: impl FnOnce() -> Micros) -> Envelope {
        let published_at = self.published_at().unwrap_or_else(fallback);
        Envelope { id: self.id, published_at, options: None }.with(|options| {
            options.topic = Some(self.topic.as_str()).filter(|it| !it.is_empty()).map(Arc::from);
        })
    }

    /// Parses a message, and gives its defect if no handler should see it.
    pub(super) fn received(delivery: lapin::message::Delivery) -> (Self, Option<&'static str>) {
        Self::of_parts(delivery.routing_key, delivery.properties, delivery.data)
    }

    pub(super) fn of_parts(
        routing_key: ShortString,
        properties: BasicProperties,
        data: Vec<u8>,
    ) -> (Self, Option<&'static str>) {
        let mut defect =
            properties.kind().is_none().then_some("the message has no `type` property");
        let body = String::from_utf8(data).unwrap_or_else(|error| {
            defect = Some("the body is not JSON: it is not UTF-8");
            String::from_utf8_lossy(error.as_bytes()).into_owned()
        });
        let topic = match header(&properties, TOPIC) {
            Some(AMQPValue::LongString(topic)) => ShortString::truncated(topic.to_string()),
            _ => routing_key,
        };
        let id = id_of(&properties).unwrap_or_else(|| EventId::new(Micros::now()));
        (Self { id, topic, properties, body: Arc::new(body) }, defect)
    }

    /// EasyNetQ sends no time, and AMQP's has whole seconds. Our ids hold the exact one.
    pub(super) fn published_at(&self) -> Option<Micros> {
        let stamped = self
            .properties
            .timestamp()
            .and_then(|seconds| jiff::Timestamp::from_second(seconds.try_into().ok()?).ok())
            .map(jiff::Timestamp::as_microsecond);
        let exact = time_of(self.id).filter(|exact| {
            stamped.is_none_or(|stamped| exact.0 / 1_000_000 == stamped / 1_000_000)
        });
        exact.or(stamped.map(Micros))
    }

    pub(super) fn failed_attempts(&self) -> u32 {
        header(&self.properties, ATTEMPTS)
            .and_then(|value| u32::try_from(value.as_long_long_int()?).ok())
            .unwrap_or(0)
    }

    pub(super) fn to_exchange(&self, route: &Route) -> Outgoing {
        let destination = Destination::Exchange(route.exchange.as_str().into(), route.kind);
        Outgoing {
            destination,
            routing_key: self.topic.clone(),
            properties: self.properties.clone(),
            body: self.body.clone(),
        }
    }

    /// A copy for one queue alone.
    pub(super) fn to_queue(&self, queue: ShortString, attempts: u32) -> Outgoing {
        let mut headers = self.own_headers();
        if attempts > 0 {
            headers.insert(ATTEMPTS.into(), AMQPValue::LongLongInt(attempts.into()));
            headers.insert(TOPIC.into(), text(self.topic.as_str()));
        }
        let properties = self.copied_properties(headers);
        Outgoing {
            destination: Destination::Queue,
            routing_key: queue,
            properties,
            body: self.body.clone(),
        }
    }

    /// A copy that reaches its subscriber's queue after a delay.
    pub(super) fn to_retry(
        &self,
        subscription: &SubscriberQueue,
        attempts: u32,
        delay: Duration,
    ) -> Outgoing {
        let mut copy = self.to_queue(subscription.queue(), attempts);
        if !delay.is_zero() {
            let delay = delay.min(LONGEST_WAIT);
            copy.properties = copy.properties.with_expiration(delay.as_millis().to_string().into());
            copy.destination = Destination::after(delay, subscription.every_replica);
        }
        copy
    }

    /// The publisher's headers, without those that a broker or a retry added.
    pub(super) fn own_headers(&self) -> BTreeMap<ShortString, AMQPValue> {
        let added =
            ["x-death", "x-first-death-", "x-last-death-", RETURNS, "sidework-", "CC", "BCC"];
        let mut headers =
            self.properties.headers().as_ref().map(FieldTable::inner).cloned().unwrap_or_default();
        headers.retain(|name, _| {
            let is_added = |start: &&str| {
                name.as_str() == *start
                    || (start.ends_with('-') && name.as_str().starts_with(start))
            };
            !added.iter().any(is_added)
        });
        headers
    }

    pub(super) fn copied_properties(
        &self,
        headers: BTreeMap<ShortString, AMQPValue>,
    ) -> BasicProperties {
        copy_of(&self.properties, self.id, headers)
    }
}

/// Without `expiration`, which could drop the copy, or `user_id`, which the broker would refuse
/// from another user. It has an id, so that the event keeps one.
pub(super) fn copy_of(
    source: &BasicProperties,
    id: EventId,
    headers: BTreeMap<ShortString, AMQPValue>,
) -> BasicProperties {
    let message_id = source.message_id().clone().unwrap_or_else(|| id.to_string().into());
    let mut copy =
        BasicProperties::default().with_delivery_mode(PERSISTENT).with_message_id(message_id);
    macro_rules! keep {
            ($($get:ident => $set:ident),+) => {$(
                if let Some(value) = source.$get() {
                    copy = copy.$set(value.to_owned());
                }
            )+};
        }
    keep!(kind => with_type, correlation_id => with_correlation_id, timestamp => with_timestamp);
    keep!(content_type => with_content_type, content_encoding => with_content_encoding);
    keep!(priority => with_priority, reply_to => with_reply_to, app_id => with_app_id);
    if headers.is_empty() { copy } else { copy.with_headers(headers.into()) }
}

/// The same for every redelivery of a message that has an id of any form.
pub(super) fn id_of(properties: &BasicProperties) -> Option<EventId> {
    let id = properties.message_id().as_ref().or(properties.correlation_id().as_ref())?;
    Some(id.as_str().parse().unwrap_or_else(|_| id_from(id.as_str().as_bytes())))
}

/// The time in a version 7 id.
fn time_of(id: EventId) -> Option<Micros> {
    let high = id.0.as_u64_pair().0 as i64;
    (id.0.get_version_num() == 7 && high >= 0)
        .then(|| Micros((high >> 16) * 1000 + (high & 0xfff) * 1000 / 4096))
}

pub(super) fn id_from(bytes: &[u8]) -> EventId {
    EventId(Uuid::new_v5(&Uuid::NAMESPACE_OID, bytes))
}

/// The JSON of a body. EasyNetQ writes null as an empty one.
pub(super) fn payload_of(body: &str) -> &str {
    if body.is_empty() { "null" } else { body.trim_start_matches('\u{feff}') }
}

pub(super) fn header<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a AMQPValue> {
    properties.headers().as_ref()?.inner().get(name)
}
