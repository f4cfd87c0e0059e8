//! Finding failure records in a JSON Lines file or a log.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde::de::IgnoredAny;
use sidework::{EventId, FailureRecord};

use crate::args::Format;

/// As much as the admin API takes.
const LONGEST_LINE: u64 = 32 << 20;

pub(crate) enum Line {
    Record(Record),
    Bad(String),
    /// A log line about something else.
    Other,
}

pub(crate) struct Record {
    pub(crate) json: String,
    pub(crate) id: Option<EventId>,
    pub(crate) subscriber: Option<String>,
    pub(crate) has_payload: bool,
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
        lines.format = format.map_or_else(|| lines.judge(), Ok)?;
        Ok(lines)
    }

    /// JSON Lines if a bare record comes before any log line that reports a failure.
    fn judge(&mut self) -> io::Result<Format> {
        const MOST_LINES: usize = 100;
        while self.ahead.len() < MOST_LINES
            && let Some((number, bytes)) = self.read()?
        {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            self.ahead.push_back((number, bytes));
            if FailureRecord::find_in_log_line(&text).is_some() {
                break;
            }
            if Record::parse(text.trim()).is_ok() {
                return Ok(Format::Jsonl);
            }
        }
        Ok(Format::Log)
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
        let found = FailureRecord::find_in_log_line(text);
        let parsed = Record::parse(found.as_deref().unwrap_or(text));
        // A record that is cut short or mangled must not pass for a line about something else.
        let is_meant = found.is_some()
            || self.format == Format::Jsonl
            || text.contains("sidework::failure")
            || (text.starts_with(['{', '[', '"']) && text.contains("\"payload\""));
        match parsed {
            Err(_) if !is_meant => Line::Other,
            _ if bytes.len() as u64 == LONGEST_LINE => Line::Bad("longer than 32 MiB".to_owned()),
            _ if str::from_utf8(bytes).is_err() => Line::Bad("not UTF-8".to_owned()),
            Ok(record) => Line::Record(record),
            Err(why) => Line::Bad(why),
        }
    }
}

impl Iterator for Lines {
    type Item = io::Result<(u64, Line)>;

    fn next(&mut self) -> Option<Self::Item> {
        let line = self.ahead.pop_front().map(Ok).or_else(|| self.read().transpose())?;
        Some(line.map(|(number, bytes)| (number, self.classify(&bytes))))
    }
}

impl Record {
    /// Checks the shape only. Whether the event is known and its payload fits is the target's to say.
    fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        #[allow(dead_code, reason = "a dry run should refuse the keys that a real one would")]
        struct Fields {
            v: Option<u64>,
            id: Option<EventId>,
            event: String,
            subscriber: Option<String>,
            published_at: Option<String>,
            attempts: Option<u64>,
            error: Option<IgnoredAny>,
            key: Option<String>,
            #[serde(default, deserialize_with = "present")]
            payload: bool,
        }

        /// `null` is a payload too.
        fn present<'de, D: serde::Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
            IgnoredAny::deserialize(input).map(|_| true)
        }

        if !json.starts_with('{') {
            return Err("not a record: expected one JSON object on the line".to_owned());
        }
        let Fields { id, subscriber, payload, .. } =
            serde_json::from_str(json).map_err(|error| {
                format!(
                    "not a record: {}",
                    error.to_string().replace(" at line 1 column", " at column")
                )
            })?;
        if !payload && id.is_none() {
            return Err("the record has no \"payload\"".to_owned());
        }
        Ok(Self { json: json.to_owned(), id, subscriber, has_payload: payload })
    }
}
