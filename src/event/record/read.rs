//! Reading a failure record, or a log line that holds one.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::json::Strings;
use super::log_line::{self, LogLine};
use super::replay_due;
use crate::config::LARGEST_PAYLOAD;
use crate::error::{Error, ErrorKind};
use crate::event::codec::invalid;
use crate::event::{Envelope, EventId, Message, Micros, check_size};

/// The deepest payload that serde_json reads.
const DEEPEST: usize = 127;

fn check_depth(payload: &str) -> Result<(), Error> {
    let (mut strings, mut depth) = (Strings::default(), 0_usize);
    for c in payload.bytes().map(char::from) {
        match c {
            _ if strings.contains(c) => {}
            '[' | '{' if depth == DEEPEST => {
                return Err(invalid(format!(
                    "the payload is nested more than {DEEPEST} levels deep"
                )));
            }
            '[' | '{' => depth += 1,
            ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

/// A misspelt `subscriber` must not be ignored: that would run every subscriber again.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with \"event\" and \"payload\"")]
pub(super) struct Fields<'a> {
    v: Option<u64>,
    id: Option<EventId>,
    event: String,
    subscriber: Option<String>,
    #[serde(default)]
    other_subscribers: Vec<String>,
    published_at: Option<String>,
    due_at: Option<String>,
    #[serde(rename = "bytes")]
    _bytes: Option<u64>,
    key: Option<String>,
    #[serde(rename = "attempts")]
    _attempts: Option<u64>,
    #[serde(rename = "error", borrow)]
    _error: Option<&'a RawValue>,
    #[serde(default, borrow, deserialize_with = "present")]
    payload: Option<&'a RawValue>,
}

/// `null` is the payload of a unit struct, and not an absent one.
fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}

pub(super) fn read_fields(json: &str) -> Result<Fields<'_>, Error> {
    serde_json::from_str(json)
        .map_err(|error| Error::wrap(ErrorKind::Invalid, "not valid JSON for a record", error))
}

/// Gives the message to publish, and the further subscribers that are to get it.
///
/// `max_payload` does not limit a full failure record, since publishing in memory accepts an event
/// of any size.
pub(crate) fn read_record(text: &str, max_payload: usize) -> Result<(Message, Vec<String>), Error> {
    let is_record = ["{\"v\":1,\"id\":", "{\\\"v\\\":1,"].iter().any(|start| text.contains(start));
    let max_input = if is_record { LARGEST_PAYLOAD } else { max_payload };
    // The JSON log escapes a record once more, which can double it.
    let longest = 2 * max_input + (1 << 20);
    if text.len() > longest {
        let size = text.len();
        return Err(invalid(format!(
            "the input has {size} bytes, over the limit of {longest} (from bus.max_payload)"
        )));
    }
    let text = text.trim_start_matches('\u{feff}').trim();
    let json = match log_line::read(text) {
        LogLine::Record(record) => record,
        LogLine::Refused(why) => return Err(invalid(why)),
        // The message of a JSON log line, still in its quotes.
        LogLine::Other => serde_json::from_str(text).map_or(Cow::Borrowed(text), Cow::Owned),
    };
    if json.contains('\n') && !json.starts_with(['{', '[']) {
        return Err(invalid(
            "not valid JSON for one record; publish the lines of a log one at a time",
        ));
    }
    if json.starts_with('[') {
        return Err(invalid("not a valid record: expected one JSON object, found an array"));
    }
    let fields = read_fields(&json)?;
    if let Some(version) = fields.v.filter(|&version| version != 1) {
        return Err(invalid(format!(
            "the record has format {version}; this release reads format 1"
        )));
    }
    let payload = fields.payload.map(RawValue::get).ok_or_else(|| {
        invalid(
            "the record has no \"payload\"; if it was left out of the log, replay the dead letter",
        )
    })?;
    check_size(payload, if fields.v.is_some() { max_input } else { max_payload })?;
    check_depth(payload)?;
    let time = |name: &str, text: Option<String>| {
        let time = text.map(|text| text.parse::<jiff::Timestamp>()).transpose();
        let time = time.map_err(|error| {
            Error::wrap(ErrorKind::Invalid, format!("{name:?} is not RFC 3339"), error)
        })?;
        Ok::<_, Error>(time.map(|time| Micros(time.as_microsecond())))
    };
    if fields.subscriber.is_none() && !fields.other_subscribers.is_empty() {
        return Err(invalid("the record has \"other_subscribers\", and no \"subscriber\""));
    }
    let published_at = time("published_at", fields.published_at)?.unwrap_or_else(Micros::now);
    let due_at = time("due_at", fields.due_at)?;
    let id = fields.id.unwrap_or_else(|| EventId::new(published_at));
    let envelope = Envelope { id, published_at, options: None }.with(|options| {
        options.placement.due = replay_due(due_at.map(Into::into));
        options.placement.key = fields.key.map(Arc::from);
    });
    let message = Message::new(envelope, fields.event, fields.subscriber, payload.to_owned());
    Ok((message, fields.other_subscribers))
}
