//! Finding failure records in a JSON Lines file or a log.

use std::collections::{HashMap, VecDeque};
use std::error::Error as _;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use sidework::{EventId, FailureRecord};

use crate::args::Format;

/// As much as the admin API takes.
const LONGEST_LINE: u64 = 513 << 20;

pub(crate) enum Line {
    Record(Record),
    Bad(String),
    /// It seems to hold a record, which is refused for a reason that many lines may share.
    Refused(String),
    /// A log line about something else.
    Other,
}

pub(crate) struct Record {
    pub(crate) json: String,
    pub(crate) id: Option<EventId>,
    pub(crate) subscriber: Option<String>,
    /// A hash of the payload, if it has one. Failures from a broker can share their id.
    pub(crate) payload: Option<u64>,
}

/// The lines of an input that are not blank, with their numbers.
pub(crate) struct Lines {
    input: Box<dyn BufRead>,
    number: u64,
    ahead: VecDeque<(u64, Vec<u8>)>,
    format: Format,
}

impl Lines {
    pub(crate) fn new(input: impl Read + 'static, format: Option<Format>) -> io::Result<Self> {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        let input = Box::new(BufReader::new(text));
        let mut lines = Self { input, number: 0, ahead: VecDeque::new(), format: Format::Log };
        lines.format = format.map_or_else(|| lines.detect_format(), Ok)?;
        Ok(lines)
    }

    /// JSON Lines if the first lines hold a record on its own, and none of them is from a log. In a
    /// log, such a record may be users' text with a line break before it.
    fn detect_format(&mut self) -> io::Result<Format> {
        const MOST_LINES: usize = 100;
        const MOST_BYTES: usize = 32 << 20;
        let (mut format, mut size) = (Format::Log, 0);
        while self.ahead.len() < MOST_LINES
            && size < MOST_BYTES
            && let Some((number, bytes)) = self.read()?
        {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            size += bytes.len();
            self.ahead.push_back((number, bytes));
            if Record::parse(text.trim()).is_ok() {
                format = Format::Jsonl;
            } else if is_from_log(text.trim()) {
                return Ok(Format::Log);
            }
        }
        Ok(format)
    }

    fn read(&mut self) -> io::Result<Option<(u64, Vec<u8>)>> {
        loop {
            let mut line = Vec::new();
            let length = self.input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)?;
            if length == 0 {
                return Ok(None);
            }
            if length as u64 == LONGEST_LINE && !line.ends_with(b"\n") {
                self.input.skip_until(b'\n')?;
            }
            self.number += 1;
            if !line.trim_ascii().is_empty() {
                return Ok(Some((self.number, line)));
            }
        }
    }

    fn classify(&self, bytes: &[u8]) -> Line {
        let text = String::from_utf8_lossy(bytes);
        let text = text.trim_start_matches('\u{feff}').trim();
        if let Err(why) = FailureRecord::check_log_line(text) {
            return Line::Refused(why.to_string());
        }
        let found = FailureRecord::find_in_log_line(text);
        let parsed = Record::parse(found.as_deref().unwrap_or(text));
        let is_meant = found.is_some() || self.format == Format::Jsonl;
        // A record that is cut short or mangled must not pass for a line about something else.
        let is_mangled =
            text.starts_with(['{', '[', '"']) && text.contains("\"payload\"") && !is_from_log(text);
        match parsed {
            Ok(_) if !is_meant => Line::Refused(
                "a record on a line of its own is not taken from a log, where it may be users' \
                 text; if it is real, put it in a file of its own"
                    .to_owned(),
            ),
            Err(_) if !is_meant && !is_mangled => Line::Other,
            _ if bytes.len() as u64 == LONGEST_LINE => Line::Bad("longer than 513 MiB".to_owned()),
            _ if str::from_utf8(bytes).is_err() => Line::Bad("not UTF-8".to_owned()),
            Ok(record) => Line::Record(record),
            Err(why) => Line::Bad(why),
        }
    }
}

/// Whether it has a level, as text or as JSON, or is a collector's wrapping of a line.
fn is_from_log(line: &str) -> bool {
    if line.starts_with(['{', '"']) {
        let object = serde_json::from_str::<HashMap<String, IgnoredAny>>(line).unwrap_or_default();
        let keys = ["level", "severity", "fields", "message", "target", "log", "timestamp"];
        return keys.iter().any(|key| object.contains_key(*key));
    }
    ["TRACE", "DEBUG", "INFO", "WARN", "ERROR"].iter().any(|level| line.contains(level))
}

impl Iterator for Lines {
    type Item = io::Result<(u64, Line)>;

    fn next(&mut self) -> Option<Self::Item> {
        let line = self.ahead.pop_front().map(Ok).or_else(|| self.read().transpose())?;
        Some(line.map(|(number, bytes)| (number, self.classify(&bytes))))
    }
}

impl Record {
    /// Checks the shape only. Whether the event is known and its payload fits is the target's to
    /// say.
    fn parse(json: &str) -> Result<Self, String> {
        // The message of a JSON log line, still in its quotes.
        if let Ok(unquoted) = serde_json::from_str::<String>(json) {
            return Self::parse(&unquoted);
        }
        if !json.starts_with('{') {
            return Err("not a record: expected one JSON object on the line".to_owned());
        }
        let describe = |error: &dyn std::error::Error| {
            format!(
                "not a record: {}",
                error.to_string().replace(" at line 1 column", " at column")
            )
        };
        FailureRecord::check_json(json)
            .map_err(|error| describe(error.source().unwrap_or(&error)))?;
        let fields: HashMap<String, &RawValue> =
            serde_json::from_str(json).map_err(|it| describe(&it))?;
        let field = |name| fields.get(name).map_or("null", |it| it.get());
        let id: Option<EventId> = serde_json::from_str(field("id")).unwrap_or_default();
        let (subscriber, payload) =
            (serde_json::from_str(field("subscriber")).ok(), fields.get("payload"));
        if payload.is_none() && id.is_none() {
            return Err("the record has no \"payload\"".to_owned());
        }
        let payload =
            payload.map(|it| BuildHasherDefault::<DefaultHasher>::new().hash_one(it.get()));
        Ok(Self { json: json.to_owned(), id, subscriber, payload })
    }
}
