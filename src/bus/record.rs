//! The failure record.

use std::borrow::Cow;
use std::fmt;
use std::time::SystemTime;

use serde_json::Value;

use super::event::Micros;
use super::{Cursor, EventId, json};
use crate::work::must_log;

/// A delivery that did not succeed, with all that is needed to replay it.
///
/// `Display` gives one line of JSON, which [`Bus::publish_json`](crate::Bus::publish_json) takes.
/// It includes the payload of a [sensitive](crate::Event::SENSITIVE) event; `Debug` includes none.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailureRecord {
    /// The event's id.
    pub id: EventId,
    /// The event's name.
    pub event: String,
    /// `None` for an event that had no subscriber.
    pub subscriber: Option<String>,
    /// When the event was first published.
    pub published_at: SystemTime,
    /// How many attempts were started.
    pub attempts: u32,
    /// The last error with its causes, cut to 16 KiB.
    pub error: String,
    /// The event's ordering key, if it had one.
    pub key: Option<String>,
    /// The event as JSON text. `None` if it could not be serialized.
    pub payload: Option<String>,
    /// Its place among the dead letters, for paging. It is not part of the JSON line.
    pub cursor: Cursor,
}

impl FailureRecord {
    /// The record's JSON in a line of the text log or the JSON log, if that line reports a failure.
    pub fn find_in_log_line(line: &str) -> Option<Cow<'_, str>> {
        json::record_in_log_line(line.trim())
    }

    /// When it became a dead letter.
    pub fn failed_at(&self) -> SystemTime {
        self.cursor.time.into()
    }

    /// `whole` is for a record whose only lasting copy is the log.
    pub(crate) fn log(&self, whole: bool) {
        must_log!(ERROR, "sidework::failure", "{}", Line { record: self, whole });
    }
}

struct Line<'a> {
    record: &'a FailureRecord,
    whole: bool,
}

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let record = self.record;
        let mut field = |name: &str, json: &str| {
            write!(f, "{}\"{name}\":", if name == "v" { '{' } else { ',' })?;
            json::write_line(json, f)
        };
        let text = |text: &str| Value::from(text).to_string();
        field("v", "1")?;
        field("id", &text(&record.id.to_string()))?;
        field("event", &text(&record.event))?;
        if let Some(subscriber) = &record.subscriber {
            field("subscriber", &text(subscriber))?;
        }
        field("published_at", &text(&Micros::from(record.published_at).to_string()))?;
        field("attempts", &record.attempts.to_string())?;
        field("error", &text(&record.error))?;
        if let Some(key) = record.key.as_ref().filter(|_| self.whole) {
            field("key", &text(key))?;
        }
        if let Some(payload) = record.payload.as_ref().filter(|_| self.whole) {
            field("payload", payload)?;
        }
        f.write_str("}")
    }
}

impl fmt::Display for FailureRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Line { record: self, whole: true }.fmt(f)
    }
}

impl fmt::Debug for FailureRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FailureRecord({})", Line { record: self, whole: false })
    }
}
