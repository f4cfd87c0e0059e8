//! The failure record, and its one writer.

mod json;
mod log_line;
mod read;

use std::borrow::Cow;
use std::fmt;
use std::time::SystemTime;

use serde_json::Value;
use tracing::Span;

use super::{Cursor, Envelope, EventId, Message, Micros};
use crate::error::{Error, ErrorKind};
use crate::work::{Due, FAILURE_TARGET, TrackedMessage, wall_time};
use log_line::LogLine;
pub(crate) use read::read_record;

/// Log collectors split long lines, so a longer record is logged with its length.
const LONGEST_UNMEASURED: usize = 1024;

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
    /// Further subscribers that the record stands for. Only a shutdown that leaves much undone
    /// writes such records; a dead letter has none.
    pub other_subscribers: Vec<String>,
    /// When the event was first published.
    pub published_at: SystemTime,
    /// When its delay ends, if that had not come when it became a record. A replay waits until
    /// then.
    pub due_at: Option<SystemTime>,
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
    envelope: Envelope,
}

impl FailureRecord {
    /// The record's JSON in a line of a text or JSON log, if that line is sidework's own report of
    /// a failure. Other lines give `None`, also where users' text in them imitates one.
    pub fn find_in_log_line(line: &str) -> Option<Cow<'_, str>> {
        match log_line::read(line.trim()) {
            LogLine::Record(record) => Some(record),
            LogLine::Refused(_) | LogLine::Other => None,
        }
    }

    /// Tells why [`find_in_log_line`](Self::find_in_log_line) passes over a line that seems to hold
    /// a record.
    ///
    /// # Errors
    ///
    /// If the record is damaged, the log is wrapped in a collector's JSON, or its format does not
    /// show whose line this is.
    pub fn check_log_line(line: &str) -> Result<(), Error> {
        match log_line::read(line.trim()) {
            LogLine::Refused(why) => Err(Error::new(ErrorKind::Invalid, why)),
            LogLine::Record(_) | LogLine::Other => Ok(()),
        }
    }

    /// Checks that JSON has the fields of a record and no others, without publishing it.
    ///
    /// # Errors
    ///
    /// The one that [`Bus::publish_json`](crate::Bus::publish_json) would give for its fields.
    pub fn check_json(json: &str) -> Result<(), Error> {
        read::read_fields(json).map(drop)
    }

    /// When it became a dead letter.
    pub fn failed_at(&self) -> SystemTime {
        self.cursor.time.into()
    }

    /// It has no payload and no due time, and has failed just now.
    pub(crate) fn new(
        envelope: Envelope,
        event: String,
        subscriber: Option<String>,
        attempts: u32,
        error: String,
    ) -> Self {
        Self {
            id: envelope.id,
            event,
            subscriber,
            other_subscribers: Vec::new(),
            published_at: envelope.published_at.into(),
            due_at: None,
            attempts,
            error,
            key: envelope.placement().key.as_deref().map(str::to_owned),
            payload: None,
            cursor: Cursor::now(),
            envelope,
        }
    }

    /// Its replay. `None` if it has no payload.
    pub(crate) fn into_message(self) -> Option<Message> {
        let envelope = self.envelope.with(|options| {
            options.placement.due = replay_due(self.due_at);
            options.placement.unique = None;
        });
        Some(Message::new(envelope, self.event, self.subscriber, self.payload?))
    }

    pub(crate) fn payload_size(&self) -> usize {
        self.payload.as_ref().map_or(0, String::len)
    }

    /// The record of one of its subscribers.
    pub(crate) fn of_subscriber(&self, name: &str) -> Self {
        Self { subscriber: Some(name.to_owned()), other_subscribers: Vec::new(), ..self.clone() }
    }

    /// `whole` adds the key and the payload, for a record whose only lasting copy is the log.
    pub(crate) fn log(&self, whole: bool) {
        let mut json = JsonLine { record: self, whole }.to_string();
        if json.len() > LONGEST_UNMEASURED {
            json.pop();
            json = format!("{json},\"bytes\":{}}}", json.len());
        }
        let message = TrackedMessage::new(json);
        // Outside its delivery's span it stands in none, since a span's bare name would look like
        // another target. The text formats hide `log.target`; JSON with no targets keeps it.
        let span = Span::current();
        let parent = span.id().filter(|_| {
            span.metadata().is_some_and(|it| it.target() == "sidework" && it.name() == "delivery")
        });
        tracing::error!(target: FAILURE_TARGET, parent: parent, { log.target = FAILURE_TARGET }, "{message}");
        message.write_if_unseen("ERROR", FAILURE_TARGET);
    }
}

/// A replay waits only for a delay that has not ended.
fn replay_due(due_at: Option<SystemTime>) -> Option<Due> {
    due_at.filter(|time| *time > wall_time()).map(Due::At)
}

struct JsonLine<'a> {
    record: &'a FailureRecord,
    whole: bool,
}

impl fmt::Display for JsonLine<'_> {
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
        if !record.other_subscribers.is_empty() {
            field("other_subscribers", &Value::from(&*record.other_subscribers).to_string())?;
        }
        field("published_at", &text(&Micros::from(record.published_at).to_string()))?;
        if let Some(due_at) = record.due_at {
            field("due_at", &text(&Micros::from(due_at).to_string()))?;
        }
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
        JsonLine { record: self, whole: true }.fmt(f)
    }
}

impl fmt::Debug for FailureRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FailureRecord({})", JsonLine { record: self, whole: false })
    }
}
