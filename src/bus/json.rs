//! JSON as it goes into log lines, and as it comes back from them.

use std::borrow::Cow;
use std::fmt::{self, Write};

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::EventId;
use super::event::Micros;
use super::log_line::{self, LogLine};
use crate::config::LARGEST_PAYLOAD;
use crate::error::{Error, ErrorKind};

/// The deepest payload that serde_json reads.
const DEEPEST: usize = 127;

/// Writes valid JSON on one line, in a form that no log formatter rewrites.
pub(super) fn write_line(json: &str, out: &mut impl Write) -> fmt::Result {
    // Compact ASCII, as nearly all JSON from serde is, needs no second look.
    let is_plain =
        |bytes: &[u8]| bytes.iter().fold(true, |all, byte| all & (b' '..=b'~').contains(byte));
    let has_gaps =
        || [": ", ", ", " }", " ]"].iter().any(|gap| json.contains(gap)) || json.trim() != json;
    if is_plain(json.as_bytes()) && !has_gaps() {
        return out.write_str(json);
    }
    let mut strings = Strings::default();
    let mut copied = 0;
    for (at, c) in json.char_indices() {
        let in_string = strings.contains(c);
        let is_unsafe = c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
        if is_unsafe || (c == ' ' && !in_string) {
            out.write_str(&json[copied..at])?;
            copied = at + c.len_utf8();
            if in_string {
                write!(out, "\\u{:04x}", u32::from(c))?;
            }
        }
    }
    out.write_str(&json[copied..])
}

/// Follows JSON text to tell what lies inside its strings.
#[derive(Default)]
struct Strings {
    inside: bool,
    escaped: bool,
}

impl Strings {
    fn contains(&mut self, next: char) -> bool {
        let is_literal = std::mem::take(&mut self.escaped);
        match next {
            '"' if !is_literal => self.inside = !self.inside,
            '\\' if !is_literal => self.escaped = true,
            _ => {}
        }
        self.inside
    }
}

pub(crate) fn check_size(payload: &str, max_payload: usize) -> Result<(), Error> {
    if payload.len() <= max_payload {
        return Ok(());
    }
    let size = payload.len();
    Err(invalid(format!(
        "the payload has {size} bytes, over the limit of {max_payload} (bus.max_payload)"
    )))
}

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

/// What `publish_json` was asked to publish.
#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) id: Option<EventId>,
    pub(crate) event: String,
    pub(crate) subscriber: Option<String>,
    pub(crate) other_subscribers: Vec<String>,
    pub(crate) published_at: Option<Micros>,
    pub(crate) due_at: Option<Micros>,
    pub(crate) key: Option<String>,
    pub(crate) payload: String,
}

/// A misspelt `subscriber` must not be ignored: that would run every subscriber again.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with \"event\" and \"payload\"")]
struct Fields<'a> {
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

impl Request {
    /// `max_payload` does not bind a whole failure record, since publishing in memory accepts an
    /// event of any size.
    pub(crate) fn parse(text: &str, max_payload: usize) -> Result<Self, Error> {
        let is_record =
            ["{\"v\":1,\"id\":", "{\\\"v\\\":1,"].iter().any(|start| text.contains(start));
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
        let fields: Fields<'_> = serde_json::from_str(&json)
            .map_err(|error| invalid(format!("not valid JSON for a record: {error}")))?;
        if let Some(version) = fields.v.filter(|&version| version != 1) {
            return Err(invalid(format!(
                "the record has format {version}; this release reads format 1"
            )));
        }
        let payload = fields.payload.map(RawValue::get).ok_or_else(|| {
            invalid("the record has no \"payload\"; if it was left out of the log, replay the dead letter")
        })?;
        check_size(payload, if fields.v.is_some() { max_input } else { max_payload })?;
        check_depth(payload)?;
        let time = |name: &str, text: Option<String>| {
            let time = text.map(|text| text.parse::<jiff::Timestamp>()).transpose();
            let time =
                time.map_err(|error| invalid(format!("{name:?} is not RFC 3339: {error}")))?;
            Ok::<_, Error>(time.map(|time| Micros(time.as_microsecond())))
        };
        if fields.subscriber.is_none() && !fields.other_subscribers.is_empty() {
            return Err(invalid("the record has \"other_subscribers\", and no \"subscriber\""));
        }
        Ok(Self {
            id: fields.id,
            event: fields.event,
            subscriber: fields.subscriber,
            other_subscribers: fields.other_subscribers,
            published_at: time("published_at", fields.published_at)?,
            due_at: time("due_at", fields.due_at)?,
            key: fields.key,
            payload: payload.to_owned(),
        })
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
