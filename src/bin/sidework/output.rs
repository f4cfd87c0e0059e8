//! All that is printed. Text from a store must not drive the terminal, and no password is echoed.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use crate::args::Consent;
use crate::exit::{CliResult, Code};

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    /// Prints a result, as JSON or as these lines.
    pub(crate) fn print(self, json: &Value, text: impl IntoIterator<Item = String>) -> CliResult {
        let mut stdout = io::stdout().lock();
        if self.json {
            writeln!(stdout, "{}", inert(&json.to_string()))?;
        } else {
            text.into_iter().try_for_each(|line| writeln!(stdout, "{}", inert(&line)))?;
        }
        Ok(Code::Done)
    }
}

/// Prints a line to standard error.
pub(crate) fn note(line: &str) {
    // A URL typed in the wrong place comes back in the complaint about it.
    let arguments = std::env::args_os().filter_map(|argument| argument.into_string().ok());
    let line = arguments.fold(line.to_owned(), |line, argument| match argument.split_once("://") {
        Some((_, rest)) if rest.contains(['@', '=']) => line.replace(rest, "<hidden>"),
        _ => line,
    });
    let _ = writeln!(io::stderr(), "{}", inert(&line));
}

/// Escapes control characters and those that reorder text. JSON stays valid, and means the same.
pub(crate) fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// A JSON value as people read it.
pub(crate) fn plain(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        _ => {
            value.as_u64().map_or_else(|| value.to_string(), |count| HumanCount(count).to_string())
        }
    }
}

/// An RFC 3339 time, without its fraction.
pub(crate) fn time(value: &Value) -> String {
    let text = plain(value);
    text.split_once('.').map_or_else(|| text.clone(), |(seconds, _)| format!("{seconds}Z"))
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The lines of a table. A heading that starts with `>` is that of a column of numbers.
pub(crate) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(headings.map(|it| it.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| inert(&cell))));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

/// Drawn on standard error if that is a terminal, and cleared when dropped.
pub(crate) fn progress(verb: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{spinner} {msg} {wide_bar} {percent}% {elapsed}"),
        None => (ProgressBar::no_length(), "{spinner} {msg} {human_pos} {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = bar.with_style(style).with_message(verb).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

/// Returns only if the user agrees to `action`, such as "discard 3 dead letters".
pub(crate) fn confirm(consent: Consent, action: &str) -> CliResult<()> {
    if consent.yes {
        return Ok(());
    }
    if !io::stdin().is_terminal() {
        return Err(Code::Unconfirmed.because(format!("this would {action}; pass --yes to do so")));
    }
    write!(io::stderr(), "This will {}. Go on? [y/N] ", inert(action))?;
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Code::Unconfirmed.because("nothing was changed")),
    }
}
