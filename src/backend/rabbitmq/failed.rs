//! A failed message: in the error queue, in EasyNetQ's format, or as it was in the service's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::dotnet;
use super::message::{self, AmqpMessage, PERSISTENT};
use super::queues::text;
use super::sender::Outgoing;
use super::topology::{Destination, parked_queue};
use crate::config::RabbitMqConfig;
use crate::event::{EventId, Micros};

const ERROR_TYPE: &str = "EasyNetQ.SystemMessages.Error, EasyNetQ";
/// In the service's own queue, this header holds the error message, less the body.
const FAILURE: &str = "sidework-failure";

/// A failed message and why it failed.
pub(super) struct FailedMessage {
    pub(super) original: AmqpMessage,
    pub(super) exchange: String,
    /// Empty for an event that no queue took.
    pub(super) queue: String,
    pub(super) error: String,
    pub(super) failed_at: Micros,
    /// `None` for a failure of EasyNetQ.
    pub(super) origin: Option<FailureSource>,
}

/// What sidework adds. EasyNetQ ignores members that it does not know.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct FailureSource {
    pub(super) service: String,
    pub(super) event: String,
    pub(super) subscriber: Option<String>,
    pub(super) attempts: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Body {
    routing_key: Option<String>,
    exchange: Option<String>,
    queue: Option<String>,
    exception: Option<String>,
    message: Option<String>,
    date_time: String,
    #[serde(default)]
    basic_properties: Properties,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sidework: Option<FailureSource>,
}

/// An absent property is left out: EasyNetQ 8 throws on a null, and 7 takes it for a value.
///
/// Headers are read, but never written: no form of them suits both versions. They travel as the
/// headers of the error message itself.
type Properties = BTreeMap<String, Box<RawValue>>;

impl FailedMessage {
    pub(super) fn new(
        original: AmqpMessage,
        exchange: &str,
        queue: &str,
        error: String,
        origin: FailureSource,
    ) -> Self {
        let (exchange, queue) = (exchange.to_owned(), queue.to_owned());
        Self { original, exchange, queue, error, failed_at: Micros::now(), origin: Some(origin) }
    }

    pub(super) fn to_error_queue(&self, config: &RabbitMqConfig) -> Outgoing {
        let mut properties = BasicProperties::default()
            .with_type(ERROR_TYPE.into())
            .with_delivery_mode(PERSISTENT)
            .with_message_id(EventId::new(self.failed_at).to_string().into());
        let headers = self.original.own_headers();
        if !headers.is_empty() {
            properties = properties.with_headers(headers.into());
        }
        Outgoing {
            destination: Destination::Errors(self.original.topic.clone()),
            routing_key: self.original.topic.clone(),
            properties,
            body: Arc::new(self.error_message(config, Some(self.original.body.to_string()))),
        }
    }

    /// The copy has the original's body, so it passes any size limit that the original did.
    pub(super) fn to_own_queue(&self, config: &RabbitMqConfig) -> Outgoing {
        let mut headers = self.original.own_headers();
        headers.insert(FAILURE.into(), text(&self.error_message(config, None)));
        Outgoing {
            destination: Destination::Parked,
            routing_key: ShortString::default(),
            properties: self.original.copied_properties(headers),
            body: self.original.body.clone(),
        }
    }

    fn error_message(&self, config: &RabbitMqConfig, message: Option<String>) -> String {
        const SERIALIZES: &str = "strings and numbers serialize";
        let source = self.original.copied_properties(BTreeMap::new());
        let texts = [
            ("Type", source.kind()),
            ("MessageId", source.message_id()),
            ("CorrelationId", source.correlation_id()),
            ("ContentType", source.content_type()),
            ("ContentEncoding", source.content_encoding()),
            ("ReplyTo", source.reply_to()),
            ("AppId", source.app_id()),
        ];
        let numbers = [
            ("DeliveryMode", Some(PERSISTENT.into())),
            ("Priority", source.priority().map(u64::from)),
            ("Timestamp", *source.timestamp()),
        ];
        let texts = texts.map(|(name, it)| (name, it.as_ref().map(|it| Value::from(it.as_str()))));
        let values = texts.into_iter().chain(numbers.map(|(name, it)| (name, it.map(Value::from))));
        let property = |(name, value): (&str, Option<Value>)| {
            Some((name.to_owned(), to_raw_value(&value?).expect(SERIALIZES)))
        };
        // Hosepipe's `retry` stops at the first message whose queue does not exist.
        let queue = Some(self.queue.clone()).filter(|queue| !queue.is_empty());
        let body = Body {
            routing_key: Some(self.original.topic.to_string()),
            exchange: Some(self.exchange.clone()),
            queue: queue.or_else(|| Some(parked_queue(config).to_string())),
            exception: Some(self.error.clone()),
            message,
            date_time: self.failed_at.to_string(),
            basic_properties: values.filter_map(property).collect(),
            sidework: self.origin.clone(),
        };
        serde_json::to_string(&body).expect(SERIALIZES)
    }

    /// A message of the service's own queue. One with no error is an event that had no subscriber,
    /// which Hosepipe has sent there.
    pub(super) fn read_own(delivery: &lapin::message::Delivery) -> Self {
        let (properties, data) = (delivery.properties.clone(), delivery.data.clone());
        let (original, _) = AmqpMessage::of_parts(ShortString::default(), properties, data);
        let failure =
            message::header(&original.properties, FAILURE).and_then(AMQPValue::as_long_string);
        match failure.and_then(|json| Self::parse(json.as_bytes(), &delivery.properties)) {
            Some(parked) => {
                Self { original: AmqpMessage { body: original.body, ..parked.original }, ..parked }
            }
            None => Self {
                exchange: String::new(),
                queue: String::new(),
                error: "no subscriber".to_owned(),
                failed_at: original.published_at().unwrap_or(Micros(0)),
                origin: None,
                original,
            },
        }
    }

    /// `None` for anything else that is in the error queue.
    pub(super) fn read(delivery: &lapin::message::Delivery) -> Option<Self> {
        Self::parse(&delivery.data, &delivery.properties)
    }

    fn parse(json: &[u8], envelope: &BasicProperties) -> Option<Self> {
        let body: Body = serde_json::from_slice(json).ok()?;
        let mut properties = properties_of(&body.basic_properties);
        if let Some(headers) = envelope.headers().as_ref().filter(|_| body.sidework.is_some()) {
            properties = properties.with_headers(headers.clone());
        }
        let time = body
            .date_time
            .parse()
            .or_else(|_| format!("{}Z", body.date_time).parse::<jiff::Timestamp>())
            .ok()?;
        let original = AmqpMessage {
            id: message::id_of(&properties).unwrap_or_else(|| message::id_from(json)),
            topic: ShortString::truncated(body.routing_key.unwrap_or_default()),
            properties,
            body: Arc::new(body.message.unwrap_or_default()),
        };
        let is_unheard = body.sidework.as_ref().is_some_and(|origin| origin.subscriber.is_none());
        Some(Self {
            original,
            exchange: body.exchange.unwrap_or_default(),
            queue: body.queue.filter(|_| !is_unheard).unwrap_or_default(),
            error: body.exception.unwrap_or_default(),
            failed_at: Micros(time.as_microsecond()),
            origin: body.sidework,
        })
    }
}

fn properties_of(json: &Properties) -> BasicProperties {
    json.iter().fold(BasicProperties::default(), |properties, (name, value)| {
        // EasyNetQ 7 writes every property, with a flag beside it that says whether it was set.
        if json.get(&format!("{name}Present")).is_some_and(|flag| flag.get() == "false") {
            return properties;
        }
        if name == "Headers" {
            return properties.with_headers(dotnet::headers(value));
        }
        let value: Value = serde_json::from_str(value.get()).unwrap_or_default();
        match (name.as_str(), value.as_str().map(ShortString::truncated), value.as_u64()) {
            ("Type", Some(text), _) => properties.with_type(text),
            ("MessageId", Some(text), _) => properties.with_message_id(text),
            ("CorrelationId", Some(text), _) => properties.with_correlation_id(text),
            ("ContentType", Some(text), _) => properties.with_content_type(text),
            ("ContentEncoding", Some(text), _) => properties.with_content_encoding(text),
            ("ReplyTo", Some(text), _) => properties.with_reply_to(text),
            ("AppId", Some(text), _) => properties.with_app_id(text),
            ("Priority", _, Some(number)) => {
                properties.with_priority(u8::try_from(number).unwrap_or(u8::MAX))
            }
            ("Timestamp", _, Some(number)) => properties.with_timestamp(number),
            _ => properties,
        }
    })
}
