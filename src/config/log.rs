//! The `[log]` table, and the tracing set-up that it describes.

use std::io::{self, IsTerminal, Write};

use serde::Deserialize;
use tracing::Metadata;
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::fmt::MakeWriter;

use super::validate::{Mistake, require};
use crate::error::{Error, ErrorKind};
use crate::work::FAILURE_TARGET;

/// The `[log]` table, for applications that have no tracing set-up of their own.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct LogConfig {
    /// A level, optionally with levels for single targets: `"warn,my_crate=debug"`.
    /// Default: `"info"`.
    pub level: String,
    /// Default: text.
    pub format: LogFormat,
}

/// How log lines are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// One JSON object on each line.
    Json,
}

impl TryFrom<String> for LogFormat {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        match text.trim().to_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(Error::new(ErrorKind::Config, "expected \"text\" or \"json\"")),
        }
    }
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { level: "info".to_owned(), format: LogFormat::Text }
    }
}

impl LogConfig {
    /// Installs a global tracing subscriber that writes to standard output, one line for each
    /// event: a line break in a message or field is written as `\n`.
    ///
    /// # Errors
    ///
    /// If `level` is not valid, or the process already has a global subscriber.
    pub fn init(&self) -> Result<(), Error> {
        let builder = tracing_subscriber::fmt().with_env_filter(self.filter()?);
        let builder =
            if std::io::stdout().is_terminal() { builder } else { builder.with_ansi(false) };
        match self.format {
            LogFormat::Text => builder.with_writer(TextLog).try_init(),
            LogFormat::Json => builder.json().try_init(),
        }
        .map_err(|error| Error::new(ErrorKind::Setup, format!("cannot set up logging: {error}")))
    }

    pub(super) fn filter(&self) -> Result<EnvFilter, Mistake> {
        const ALLOWED: &str = "expected off, error, warn, info, debug or trace, \
            optionally followed by targets as in \"warn,my_crate=debug\"";
        let directives: Vec<&str> = self.level.split(',').map(str::trim).collect();
        // `EnvFilter` takes a misspelt level for a target, which would silence the whole log.
        let is_valid = |part: &&str| {
            part.contains('=') || (!part.is_empty() && part.parse::<LevelFilter>().is_ok())
        };
        require(directives.iter().all(is_valid), "log.level", ALLOWED)?;
        EnvFilter::try_new(directives.join(","))
            .map_err(|_| Mistake { key: "log.level".to_owned(), allowed: ALLOWED.to_owned() })
    }
}

/// Keeps users' text from starting a line of its own, or passing for a failure record.
struct TextLog;

/// The formatter writes each event in one piece.
struct EventWriter {
    is_failure_record: bool,
}

impl MakeWriter<'_> for TextLog {
    type Writer = EventWriter;

    fn make_writer(&self) -> EventWriter {
        EventWriter { is_failure_record: false }
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> EventWriter {
        EventWriter { is_failure_record: event.target() == FAILURE_TARGET }
    }
}

impl Write for EventWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let mut line = text.trim_end_matches('\n').replace('\n', "\\n").replace('\r', "\\r");
        if !self.is_failure_record && line.contains(FAILURE_TARGET) {
            line = line.replace(FAILURE_TARGET, "sidework:\\u{3a}failure");
        }
        line.push('\n');
        io::stdout().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
