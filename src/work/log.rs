//! Log lines that must not be lost.

use std::cell::Cell;
use std::fmt;
use std::io::Write;

/// The target of the log events that hold failure records.
pub(crate) const FAILURE_TARGET: &str = "sidework::failure";

/// Logs a message through tracing, or writes it to stderr if tracing discards it.
macro_rules! must_log {
    ($level:ident, $target:literal, $($message:tt)+) => {{
        let message = $crate::work::TrackedMessage::new(format!($($message)+));
        tracing::event!(target: $target, tracing::Level::$level, "{message}");
        message.write_if_unseen(stringify!($level), $target);
    }};
}
pub(crate) use must_log;

/// A log message that records whether any subscriber has formatted it.
///
/// Asking tracing whether it is enabled would not do: a subscriber may say yes and then drop it.
pub(crate) struct TrackedMessage {
    message: String,
    seen: Cell<bool>,
}

impl TrackedMessage {
    pub(crate) fn new(message: String) -> Self {
        Self { message, seen: Cell::new(false) }
    }

    pub(crate) fn write_if_unseen(&self, level: &str, target: &str) {
        if !self.seen.get() {
            // One write, so that lines of several processes do not mix. If it fails there is
            // nowhere left to say so.
            let line = format!("{level} {target}: {}\n", self.message);
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

impl fmt::Display for TrackedMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.seen.set(true);
        f.write_str(&self.message)
    }
}
