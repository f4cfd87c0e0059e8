//! JSON text that is safe in a log line.

use std::fmt::{self, Write};

/// Writes valid JSON on one line, in a form that no log formatter rewrites.
pub(super) fn write_line(json: &str, out: &mut impl Write) -> fmt::Result {
    // Compact ASCII, as nearly all JSON from serde is, needs no second look.
    let is_plain =
        |bytes: &[u8]| bytes.iter().fold(true, |all, byte| all & (b' '..=b'~').contains(byte));
    let has_gaps =
        || [": ", ", ", " }", " ]"].iter().any(|gap| json.contains(gap)) || json.trim() != json;
    if is_plain(json.as_bytes()) && !has_gaps() {
        return out.write_str(json);
    }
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
pub(super) struct Strings {
    inside: bool,
    escaped: bool,
}

impl Strings {
    pub(super) fn contains(&mut self, next: char) -> bool {
        let is_literal = std::mem::take(&mut self.escaped);
        match next {
            '"' if !is_literal => self.inside = !self.inside,
            '\\' if !is_literal => self.escaped = true,
            _ => {}
        }
        self.inside
    }
}
