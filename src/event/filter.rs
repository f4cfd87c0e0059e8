//! Picking, paging and grouping dead letters.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use super::{EventId, FailureRecord, Message, Micros};
use crate::error::{Error, ErrorKind};

/// Picks dead letters. Every condition that is set must hold; with none, all are picked.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub(crate) subscriber: Option<String>,
    pub(crate) event: Option<String>,
    pub(crate) id: Option<EventId>,
    pub(crate) error: Option<String>,
    pub(crate) text: Option<String>,
    pub(crate) before: Option<Cursor>,
    pub(crate) until: Option<Cursor>,
    pub(crate) at: Option<Cursor>,
    pub(crate) page_bytes: Option<usize>,
    pub(crate) any: Option<Vec<Filter>>,
}

impl Filter {
    /// Every dead letter.
    pub fn all() -> Self {
        Self::default()
    }

    /// Those that any of these filters picks, such as a selection of single records. On RabbitMQ
    /// that takes one pass over the error queue, where each filter alone would take one.
    pub fn any(filters: impl IntoIterator<Item = Self>) -> Self {
        Self { any: Some(filters.into_iter().collect()), ..Self::default() }
    }

    /// Those of this subscriber.
    #[must_use]
    pub fn subscriber(self, name: impl Into<String>) -> Self {
        Self { subscriber: Some(name.into()), ..self }
    }

    /// Those of the event type with this name.
    #[must_use]
    pub fn event(self, name: impl Into<String>) -> Self {
        Self { event: Some(name.into()), ..self }
    }

    /// Those of the event with this id.
    #[must_use]
    pub fn id(self, id: EventId) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Those of the [`ErrorGroup`] with this `error`.
    #[must_use]
    pub fn error_group(self, error: impl Into<String>) -> Self {
        Self { error: Some(error.into()), ..self }
    }

    /// Those whose error or payload contains this text, in this letter case.
    #[must_use]
    pub fn containing(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// Those older than the record with this cursor: the next page.
    #[must_use]
    pub fn before(self, cursor: Cursor) -> Self {
        Self { before: Some(cursor), ..self }
    }

    /// None newer than the record with this cursor. With that of the newest record shown, a change
    /// leaves alone what has failed since.
    #[must_use]
    pub fn until(self, cursor: Cursor) -> Self {
        Self { until: Some(self.until.map_or(cursor, |until| until.min(cursor))), ..self }
    }

    /// The one record with this cursor. An id and a subscriber can match several.
    #[must_use]
    pub fn at(self, cursor: Cursor) -> Self {
        Self { at: Some(cursor), ..self }
    }

    /// Ends a listed page early, with the record whose payload brings it to this many bytes. Only
    /// an empty page is then the last. It does not limit a count or a change.
    #[must_use]
    pub fn page_bytes(self, bytes: usize) -> Self {
        Self { page_bytes: Some(bytes.max(1)), ..self }
    }

    /// The dead letters that a failure record may stand for.
    pub(crate) fn of_resend(message: &Message) -> Self {
        let subscriber = message.subscriber.clone();
        Self { subscriber, ..Self::all().id(message.envelope.id).event(&*message.event) }
    }

    pub(crate) fn matches(&self, record: &FailureRecord) -> bool {
        let contains = |text: &String| {
            record.error.contains(text)
                || record.payload.as_ref().is_some_and(|json| json.contains(text))
        };
        self.before.is_none_or(|before| record.cursor < before)
            && self.until.is_none_or(|until| record.cursor <= until)
            && self.at.is_none_or(|at| record.cursor == at)
            && self.id.is_none_or(|id| id == record.id)
            && (self.subscriber.is_none() || self.subscriber == record.subscriber)
            && self.event.as_ref().is_none_or(|event| *event == record.event)
            && self.error.as_ref().is_none_or(|error| *error == ErrorGroup::of_error(&record.error))
            && self.text.as_ref().is_none_or(contains)
            && self.any.as_ref().is_none_or(|any| any.iter().any(|each| each.matches(record)))
    }
}

/// A dead letter's place in time. It survives a trip through `Display` and `FromStr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cursor {
    pub(crate) time: Micros,
    pub(crate) serial: i64,
}

impl Cursor {
    pub(crate) fn now() -> Self {
        Self { time: Micros::now(), serial: 0 }
    }
}

/// A place after every dead letter that was made until this time.
impl From<SystemTime> for Cursor {
    fn from(time: SystemTime) -> Self {
        Self { time: time.into(), serial: i64::MAX }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.time.0, self.serial)
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = |(time, serial): (&str, &str)| {
            Some(Self { time: Micros(time.parse().ok()?), serial: serial.parse().ok()? })
        };
        let invalid = || Error::new(ErrorKind::Invalid, "not the cursor of a dead letter");
        text.split_once('.').and_then(parse).ok_or_else(invalid)
    }
}

/// The dead letters of one subscriber whose errors differ only in their numbers and ids.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorGroup {
    /// `None` for events that had no subscriber.
    pub subscriber: Option<String>,
    /// The start of the error, with `#` for each word that holds a digit.
    pub error: String,
    /// How many dead letters it has.
    pub count: u64,
}

impl ErrorGroup {
    pub(crate) fn of_error(error: &str) -> String {
        const LONGEST: usize = 200;
        let start = &error[..error.floor_char_boundary(LONGEST)];
        let is_gap = |c: char| !c.is_alphanumeric() && c != '-';
        let mut group = String::new();
        for piece in start.split_inclusive(is_gap) {
            let word = piece.trim_end_matches(is_gap);
            group.push_str(if word.contains(|c: char| c.is_ascii_digit()) { "#" } else { word });
            group.push_str(&piece[word.len()..]);
        }
        group
    }
}

#[derive(Default)]
pub(crate) struct GroupCounter(BTreeMap<(Option<String>, String), u64>);

impl GroupCounter {
    pub(crate) fn add(&mut self, record: &FailureRecord) {
        let group = (record.subscriber.clone(), ErrorGroup::of_error(&record.error));
        *self.0.entry(group).or_default() += 1;
    }

    pub(crate) fn into_groups(self) -> Vec<ErrorGroup> {
        let group = |((subscriber, error), count)| ErrorGroup { subscriber, error, count };
        self.0.into_iter().map(group).collect()
    }
}

/// What a bulk replay did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replayed {
    /// Dead letters that were sent again.
    pub replayed: u64,
    /// Dead letters that were kept, because their subscriber or payload is gone.
    pub skipped: u64,
}
