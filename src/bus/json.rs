//! JSON as it goes into log lines, and as it comes back from them.

use std::borrow::Cow;
use std::fmt::{self, Write};

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::EventId;
use super::event::Micros;
use crate::error::{Error, ErrorKind};

/// The deepest payload that serde_json reads.
const DEEPEST: usize = 127;
/// The target of the log lines that hold failure records.
const TARGET: &str = "sidework::failure";

/// Writes valid JSON on one line, in a form that no log formatter rewrites.
pub(super) fn write_line(json: &str, out: &mut impl Write) -> fmt::Result {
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
pub(crate) struct Request {
    pub(crate) id: Option<EventId>,
    pub(crate) event: String,
    pub(crate) subscriber: Option<String>,
    pub(crate) published_at: Option<Micros>,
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
    published_at: Option<String>,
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
    pub(crate) fn parse(text: &str, max_payload: usize) -> Result<Self, Error> {
        // The JSON log escapes a record once more, which can double it.
        let longest = 2 * max_payload + (1 << 20);
        if text.len() > longest {
            let size = text.len();
            return Err(invalid(format!(
                "the input has {size} bytes, over the limit of {longest} (from bus.max_payload)"
            )));
        }
        let text = text.trim_start_matches('\u{feff}').trim();
        let json = record_in_log_line(text).unwrap_or(Cow::Borrowed(text));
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
        check_size(payload, max_payload)?;
        check_depth(payload)?;
        let published_at =
            fields.published_at.map(|time| time.parse::<jiff::Timestamp>()).transpose();
        let published_at = published_at
            .map_err(|error| invalid(format!("\"published_at\" is not RFC 3339: {error}")))?;
        Ok(Self {
            id: fields.id,
            event: fields.event,
            subscriber: fields.subscriber,
            published_at: published_at.map(|time| Micros(time.as_microsecond())),
            key: fields.key,
            payload: payload.to_owned(),
        })
    }
}

/// The failure record in a whole line of the text log or the JSON log, or in a quoted message.
pub(super) fn record_in_log_line(line: &str) -> Option<Cow<'_, str>> {
    #[derive(Deserialize)]
    struct JsonLine {
        target: Option<String>,
        message: Option<String>,
        fields: Option<Box<JsonLine>>,
    }

    if line.starts_with('"') {
        return serde_json::from_str(line).ok().map(Cow::Owned);
    }
    let in_json_log = |json: &str| {
        let line: JsonLine = serde_json::from_str(json).ok()?;
        let message = line.fields.and_then(|fields| fields.message).or(line.message)?;
        (line.target? == TARGET).then_some(Cow::Owned(message))
    };
    if line.starts_with('{') {
        return in_json_log(line);
    }
    // Of several lines, only the last would be found, and the others passed over in silence.
    if line.contains('\n') {
        return None;
    }
    // `docker compose logs` and the like put a prefix before each line.
    if let Some(record) = line.find('{').and_then(|start| in_json_log(&line[start..])) {
        return Some(record);
    }
    // Span fields come first, and may quote anything. Only the real record reaches the line's end.
    const MOST_TRIES: usize = 8;
    let after_level = &line[line.find("ERROR")?..];
    let mut candidates =
        after_level.match_indices(TARGET).take(MOST_TRIES).filter_map(|(at, _)| {
            let rest = &after_level[at..];
            Some(&rest[rest.find("{\"v\":")?..])
        });
    let first = candidates.clone().next()?;
    let whole = candidates.find(|json| serde_json::from_str::<&RawValue>(json).is_ok());
    Some(Cow::Borrowed(whole.unwrap_or(first)))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
