//! Which spellings mean the same queue or subscriber.
//!
//! An environment variable can spell neither letter case nor punctuation.

use std::collections::BTreeMap;

use super::{Config, Settings};

impl Config {
    /// Whether two names differ only in letter case, and in which punctuation they have.
    pub(crate) fn same_name(one: &str, other: &str) -> bool {
        let fold = |c: char| if c.is_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
        one.chars().map(fold).eq(other.chars().map(fold))
    }

    /// The closest of `names`: the very name, the [same](Self::same_name), or one with the same
    /// letters and digits, as `ImageResize` is to `IMAGE_RESIZE`.
    pub(crate) fn find_name<'a>(
        written: &str,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Option<&'a str> {
        let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let distance = |name: &str| match name {
            _ if name == written => Some(0),
            _ if Self::same_name(name, written) => Some(1),
            _ => (letters(name) == letters(written)).then_some(2),
        };
        let close = names.into_iter().filter_map(|name| Some((distance(name)?, name)));
        close.min().map(|(_, name)| name)
    }

    /// Renames the tables of queues and subscribers to the names that the code has for them.
    pub(crate) fn adopt_spellings(&mut self, queues: &[&str], subscribers: &[&str]) {
        respell(&mut self.queues, queues);
        respell(&mut self.subscribers, subscribers);
    }
}

fn respell(tables: &mut BTreeMap<String, Settings>, names: &[&str]) {
    let written: Vec<_> = tables.keys().cloned().collect();
    for key in &written {
        let Some(name) = Config::find_name(key, names.iter().copied()) else { continue };
        // If another table has the exact name, this one means another queue.
        if !written.iter().any(|other| Config::same_name(other, name)) {
            let settings = tables.remove(key).unwrap_or_default();
            let merged = tables.get(name).map_or(settings.clone(), |other| settings.or(other));
            tables.insert(name.to_owned(), merged);
        }
    }
}
