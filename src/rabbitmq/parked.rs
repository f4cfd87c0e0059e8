//! A message in the error queue, in EasyNetQ's format.

use std::collections::BTreeMap;
use std::sync::Arc;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::sender::Outgoing;
use super::topology::{Destination, text};
use super::wire::{self, Letter, PERSISTENT};
use crate::bus::{EventId, Micros};

const ERROR_TYPE: &str = "EasyNetQ.SystemMessages.Error, EasyNetQ";

/// A failed message and why it failed.
pub(super) struct Parked {
    pub(super) letter: Letter,
    pub(super) exchange: String,
    /// Empty for an event that no queue took.
    pub(super) queue: String,
    pub(super) error: String,
    pub(super) failed_at: Micros,
    /// `None` for a failure of EasyNetQ.
    pub(super) origin: Option<Origin>,
}

/// What sidework adds. EasyNetQ ignores members that it does not know.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Origin {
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
    sidework: Option<Origin>,
}

/// An absent property is left out: EasyNetQ 8 throws on a null, and 7 takes it for a value.
///
/// Headers are read, but never written: no form of them suits both versions. They travel as the
/// headers of the error message itself.
type Properties = BTreeMap<String, Value>;

impl Parked {
    pub(super) fn to_outgoing(&self) -> Outgoing {
        let source = self.letter.copied_properties(BTreeMap::new());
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
        let texts = texts
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value.as_ref()?.as_str().into())));
        let numbers =
            numbers.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.into())));
        let body = Body {
            routing_key: Some(self.letter.topic.to_string()),
            exchange: Some(self.exchange.clone()),
            queue: Some(self.queue.clone()),
            exception: Some(self.error.clone()),
            message: Some(self.letter.body.to_string()),
            date_time: self.failed_at.to_string(),
            basic_properties: texts.chain(numbers).collect(),
            sidework: self.origin.clone(),
        };
        let mut properties = BasicProperties::default()
            .with_type(ERROR_TYPE.into())
            .with_delivery_mode(PERSISTENT)
            .with_message_id(EventId::new(self.failed_at).to_string().into());
        let headers = self.letter.own_headers();
        if !headers.is_empty() {
            properties = properties.with_headers(headers.into());
        }
        Outgoing {
            destination: Destination::Errors(self.letter.topic.clone()),
            routing_key: self.letter.topic.clone(),
            properties,
            body: Arc::new(serde_json::to_string(&body).expect("strings and numbers serialize")),
        }
    }

    /// `None` for anything else that is in the error queue.
    pub(super) fn read(delivery: &lapin::message::Delivery) -> Option<Self> {
        let body: Body = serde_json::from_slice(&delivery.data).ok()?;
        let mut properties = properties_of(&body.basic_properties);
        if let Some(headers) =
            delivery.properties.headers().as_ref().filter(|_| body.sidework.is_some())
        {
            properties = properties.with_headers(headers.clone());
        }
        let time = body
            .date_time
            .parse()
            .or_else(|_| format!("{}Z", body.date_time).parse::<jiff::Timestamp>())
            .ok()?;
        let letter = Letter {
            id: wire::id_of(&properties).unwrap_or_else(|| wire::id_from(&delivery.data)),
            topic: ShortString::truncated(body.routing_key.unwrap_or_default()),
            properties,
            body: Arc::new(body.message.unwrap_or_default()),
        };
        Some(Self {
            letter,
            exchange: body.exchange.unwrap_or_default(),
            queue: body.queue.unwrap_or_default(),
            error: body.exception.unwrap_or_default(),
            failed_at: Micros(time.as_microsecond()),
            origin: body.sidework,
        })
    }
}

fn properties_of(json: &Properties) -> BasicProperties {
    json.iter().fold(BasicProperties::default(), |properties, (name, value)| {
        // EasyNetQ 7 writes every property, with a flag beside it that says whether it was set.
        if json.get(&format!("{name}Present")) == Some(&Value::Bool(false)) {
            return properties;
        }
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
            ("Headers", ..) => {
                let headers = value.as_object().into_iter().flatten();
                let headers =
                    headers.map(|(name, value)| (ShortString::truncated(name), header_of(value)));
                properties.with_headers(headers.collect::<BTreeMap<_, _>>().into())
            }
            _ => properties,
        }
    })
}

/// EasyNetQ 7 writes a header's value as it is, and 8 as `{"Type": n, "Value": …}`.
fn header_of(value: &Value) -> AMQPValue {
    use base64::prelude::{BASE64_STANDARD, Engine};
    const INT32: u64 = 6;
    const BYTES: u64 = 14;
    let (kind, value) = match (value.get("Type").and_then(Value::as_u64), value.get("Value")) {
        (Some(kind), Some(value)) => (Some(kind), value),
        _ => (None, value),
    };
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Number(number) => match (number.as_i64(), kind) {
            (Some(whole), Some(INT32)) => AMQPValue::LongInt(whole as i32),
            (Some(whole), _) => AMQPValue::LongLongInt(whole),
            _ => AMQPValue::Double(number.as_f64().unwrap_or_default()),
        },
        // .NET's client reads every string header as bytes.
        Value::String(encoded) if kind == Some(BYTES) => BASE64_STANDARD
            .decode(encoded)
            .map_or_else(|_| text(encoded), |bytes| AMQPValue::LongString(bytes.into())),
        Value::String(string) => text(string),
        Value::Array(items) => {
            AMQPValue::FieldArray(items.iter().map(header_of).collect::<Vec<_>>().into())
        }
        Value::Object(table) => {
            let entries =
                table.iter().map(|(name, value)| (ShortString::truncated(name), header_of(value)));
            AMQPValue::FieldTable(entries.collect::<BTreeMap<_, _>>().into())
        }
    }
}
