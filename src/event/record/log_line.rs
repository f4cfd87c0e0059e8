//! Finding failure records in a log.
//!
//! A log also holds users' text, which may imitate a record. So a line is read from its start, as
//! tracing-subscriber's formatters write it, and counts only if its own level and target are ours.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::work::FAILURE_TARGET;

const LEVELS: [&str; 5] = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR"];
/// How every record that is logged begins.
const RECORD_START: &str = "{\"v\":";

pub(super) enum LogLine<'a> {
    Record(Cow<'a, str>),
    /// It seems to hold a record, which cannot be taken for this reason.
    Refused(String),
    Other,
}

impl LogLine<'_> {
    fn into_owned(self) -> LogLine<'static> {
        match self {
            Self::Record(record) => LogLine::Record(Cow::Owned(record.into_owned())),
            Self::Refused(why) => LogLine::Refused(why),
            Self::Other => LogLine::Other,
        }
    }
}

pub(super) fn read(line: &str) -> LogLine<'_> {
    // Of several lines, only one would be found, and the others passed over in silence.
    if line.contains('\n') && !line.starts_with('{') {
        return LogLine::Other;
    }
    if line.contains('\r') && line.contains(FAILURE_TARGET) && !line.starts_with('{') {
        let why = "a carriage return stands inside the line; if that is how the log's lines end, \
            convert them first, with `tr '\\r' '\\n'`";
        return LogLine::Refused(why.to_owned());
    }
    let read = if line.contains('\x1b') {
        read_plain(&without_colours(line)).into_owned()
    } else {
        read_plain(line)
    };
    match read {
        LogLine::Record(record) if has_changed(&record) || is_split_by_docker(line) => {
            LogLine::Refused(
                "the record is not as it was logged: something, such as the timestamp that \
                 `docker logs -t` puts into a long line, has been added or cut. If the change is \
                 meant, put the record on a line of its own, in a file that is not a log"
                    .to_owned(),
            )
        }
        read => read,
    }
}

fn read_plain(line: &str) -> LogLine<'_> {
    let event = without_prefix(line);
    if event.starts_with('{') {
        return read_json(event);
    }
    match event.split_once(' ') {
        Some(("ERROR", rest)) => read_text(rest.trim_start()),
        Some((level, _)) if LEVELS.contains(&level) => LogLine::Other,
        _ if line.contains(FAILURE_TARGET) && line.contains(RECORD_START) => cannot_tell(),
        _ => LogLine::Other,
    }
}

fn cannot_tell() -> LogLine<'static> {
    LogLine::Refused(
        "in this format, sidework's failure records cannot be told from other text that looks like \
         one. Log with levels and targets, or as JSON. If the records are real, put each on a line \
         of its own, in a file that is not a log"
            .to_owned(),
    )
}

/// Skips the time, and what `docker compose logs`, `kubectl logs` or syslog put before a line.
fn without_prefix(line: &str) -> &str {
    let words: Vec<_> = line.split_whitespace().take(12).collect();
    let has_digit = |word: &str| word.contains(|c: char| c.is_ascii_digit());
    let is_start = |word: &str| word.starts_with('{') || LEVELS.iter().any(|it| word.contains(it));
    let words = &words[..words.iter().position(|word| is_start(word)).unwrap_or(0)];
    let syslog = words.iter().take(5).position(|word| word.ends_with("]:"));
    let syslog = syslog.filter(|_| words.iter().take(2).any(|word| has_digit(word)));
    let compose = (words.get(1) == Some(&"|")).then_some(1);
    let named = syslog.or(compose).map_or(0, |last| last + 1);
    let is_known = |word: &&str| {
        has_digit(word)
            || (word.starts_with('[') && word.ends_with(']'))
            || ["stdout", "stderr", "F"].contains(word)
    };
    if !words[named..].iter().all(is_known) {
        return line;
    }
    words.iter().fold(line, |rest, word| rest.trim_start()[word.len()..].trim_start())
}

/// What follows the level: the thread, the spans, the target, the place in the code, the message.
fn read_text(text: &str) -> LogLine<'_> {
    let Some((head, rest)) = split_head(text) else {
        return if text.starts_with(RECORD_START) { cannot_tell() } else { LogLine::Other };
    };
    let is_thread = |words: &str| {
        words.split_whitespace().filter(|word| !word.starts_with("ThreadId(")).count() <= 1
    };
    let has_fields = head.contains('{');
    let head = without_place(head);
    let last_word = head.rsplit(' ').next().unwrap_or_default();
    let after_target = rest.split_once(": ").filter(|(it, _)| without_place(it) == FAILURE_TARGET);
    let after_target = after_target.map(|(_, message)| message);
    let message = match (head.strip_suffix(FAILURE_TARGET), after_target) {
        (Some(thread), _) if last_word == FAILURE_TARGET && is_thread(thread) => rest,
        // A lone name could as well be another target, whose message is all users' text.
        (_, Some(message)) if has_fields || last_word.replace("::", "").contains(':') => message,
        (_, Some(message)) if last_word == "delivery" && message.contains("} subscriber=") => {
            message
        }
        _ if last_word.contains("::") && !has_fields => return LogLine::Other,
        (_, Some(_)) => return cannot_tell(),
        // Either targets are left out, or a span's field has hidden where the spans end.
        _ if text.starts_with(RECORD_START)
            || rest.starts_with(RECORD_START)
            || (has_fields && rest.contains(&format!("}}: {FAILURE_TARGET}: "))) =>
        {
            return cannot_tell();
        }
        _ => return LogLine::Other,
    };
    let message = match message.split_once(": ") {
        Some((place, record)) if !place.contains([' ', '{']) => record.trim_start(),
        _ => message,
    };
    // The compact format puts the spans' fields last. Elsewhere the record ends the line.
    let mut values = serde_json::Deserializer::from_str(message).into_iter::<IgnoredAny>();
    let is_whole = values.next().is_some_and(|value| value.is_ok());
    let end = if is_whole { values.byte_offset() } else { message.len() };
    if has_fields && !message[end..].trim().is_empty() {
        return cannot_tell();
    }
    LogLine::Record(Cow::Borrowed(&message[..end]))
}

/// The compact format joins the file and the line to the target, each with a colon.
fn without_place(target: &str) -> &str {
    let is_line = |(_, line): &(&str, &str)| line.parse::<u32>().is_ok();
    let target = target.rsplit_once(':').filter(is_line).map_or(target, |(start, _)| start);
    let is_file = |(_, file): &(&str, &str)| file.ends_with(".rs");
    target.rsplit_once(':').filter(is_file).map_or(target, |(start, _)| start)
}

/// Splits at the first `: ` that is not among a span's fields.
fn split_head(text: &str) -> Option<(&str, &str)> {
    let (mut in_fields, mut in_quotes) = (false, false);
    let bytes = text.as_bytes();
    let mut at = 0;
    while at < bytes.len() {
        match &bytes[at..] {
            [b'\\', ..] if in_quotes => at += 1,
            [b'"', ..] if in_quotes => in_quotes = false,
            _ if in_quotes => {}
            [b'=', b'"', ..] if in_fields => (in_quotes, at) = (true, at + 1),
            [b'{', ..] => in_fields = true,
            [b'}', b':', ..] => in_fields = false,
            [b':', b' ', ..] if !in_fields => return Some((&text[..at], &text[at + 2..])),
            _ => {}
        }
        at += 1;
    }
    None
}

fn read_json(json: &str) -> LogLine<'static> {
    // A record on its own is no log line, whatever its payload holds.
    if json.starts_with(RECORD_START) || !json.contains("\\\"v\\") {
        return LogLine::Other;
    }
    match serde_json::from_str::<Value>(json) {
        Ok(line) if line.get("payload").is_some() && line.get("event").is_some() => LogLine::Other,
        Ok(line) => read_event(&line).unwrap_or_else(|| read_wrapped(&line, "")),
        Err(error) if json.contains(FAILURE_TARGET) => {
            LogLine::Refused(format!("the log line is not valid JSON: {error}"))
        }
        Err(_) => LogLine::Other,
    }
}

/// `None` unless it is an event of tracing-subscriber's JSON format, flattened or not.
fn read_event(line: &Value) -> Option<LogLine<'static>> {
    let fields = line.get("fields").unwrap_or(line);
    let message = fields["message"].as_str()?;
    let target = line["target"].as_str().or(fields["log.target"].as_str());
    // With no target, only the span of the very delivery shows whose event it is.
    let span_id = line["span"]["id"].as_str().filter(|_| line["span"]["name"] == "delivery");
    let is_in_own_span =
        span_id.is_some_and(|id| message.starts_with(&format!("{RECORD_START}1,\"id\":\"{id}\"")));
    Some(match target {
        Some(FAILURE_TARGET) => LogLine::Record(Cow::Owned(message.to_owned())),
        Some(_) => LogLine::Other,
        None if line["level"] == "ERROR" && is_in_own_span => {
            LogLine::Record(Cow::Owned(message.to_owned()))
        }
        None if line["level"] == "ERROR" && message.starts_with(RECORD_START) => cannot_tell(),
        None if line.get("fields").is_some() => LogLine::Other,
        None => return None,
    })
}

/// Looks for a log line that a collector has put inside its own JSON, at this jq path.
fn read_wrapped(value: &Value, path: &str) -> LogLine<'static> {
    let inner = |(key, value): (&String, &Value)| {
        let is_word = key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let path = if is_word { format!("{path}.{key}") } else { format!("{path}.FIELD") };
        let command = match value {
            // Docker ends each line itself, and cuts a long one into parts.
            Value::String(line) if path == ".log" && holds_record(line) => "jq -j",
            Value::String(line) if holds_record(line) => "jq -r",
            Value::Object(_) if matches!(read_event(value), Some(LogLine::Record(_))) => "jq -c",
            _ => {
                return Some(read_wrapped(value, &path)).filter(|it| !matches!(it, LogLine::Other));
            }
        };
        Some(LogLine::Refused(format!(
            "the log is wrapped in a collector's JSON; unwrap it first, with `{command} {path}`"
        )))
    };
    value.as_object().into_iter().flatten().find_map(inner).unwrap_or(LogLine::Other)
}

fn holds_record(line: &str) -> bool {
    line.contains(FAILURE_TARGET) && !matches!(read(line.trim()), LogLine::Other)
}

/// A long record ends with its own length.
fn has_changed(record: &str) -> bool {
    let length = record.strip_suffix('}').and_then(|open| open.rsplit_once(",\"bytes\":"));
    length.is_some_and(|(before, length)| length.parse().is_ok_and(|it: usize| it != before.len()))
}

/// For a record with no length. Docker puts a timestamp before every 16 KiB of a line.
fn is_split_by_docker(line: &str) -> bool {
    const STAMP: usize = "2027-01-02T03:04:05.123456789Z ".len();
    let is_stamp = |at: usize| {
        line.get(at..at + STAMP - 1).is_some_and(|text| text.parse::<jiff::Timestamp>().is_ok())
    };
    is_stamp(0) && is_stamp(STAMP + (16 << 10))
}

fn without_colours(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let rest = parts.map(|part| part.split_once('m').map_or(part, |(_, text)| text));
    std::iter::once(first).chain(rest).collect()
}
