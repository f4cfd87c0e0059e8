//! Merges a file and the environment, remembering where each value came from.

use std::io::Read;
use std::path::Path;

use config::{FileFormat, Format};
use serde_json::{Map, Value};

use super::Config;
use super::validate::Mistake;
use crate::error::{Error, ErrorKind};

const PREFIX: &str = "SIDEWORK__";
const VARIABLE: &str = "environment variable";
const LARGEST_FILE: u64 = 1 << 20;

pub(super) fn load(file: Option<&Path>) -> Result<Config, Error> {
    let mut merged = Merged::default();
    if let Some(path) = file {
        let source = path.display().to_string();
        let tree = read(path).map_err(|cause| problem(&source, &cause))?;
        merged.add(&source, Vec::new(), tree)?;
    }
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        let Some(key) = name.to_ascii_uppercase().strip_prefix(PREFIX).map(str::to_lowercase)
        else {
            continue;
        };
        let source = format!("{VARIABLE} {name}");
        let value = value.into_string().map_err(|_| problem(&source, "its value is not UTF-8"))?;
        merged.add(&source, key.split("__").map(str::to_owned).collect(), value.into())?;
    }
    merged.into_config()
}

fn read(path: &Path) -> Result<Value, String> {
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text))
        .map_err(|error| format!("cannot read the file: {error}"))?;
    if text.len() as u64 > LARGEST_FILE {
        return Err("the file is larger than 1 MiB".to_owned());
    }
    // Without a byte order mark, UTF-16 passes for UTF-8 that is full of NULs.
    if text.contains('\0') {
        return Err("the file holds NUL bytes, as UTF-16 does; save it as UTF-8".to_owned());
    }
    let text = text.trim_start_matches('\u{feff}');
    let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    // The parser would quote any other value, and that may be a password.
    if is_json && !text.trim_start().starts_with('{') {
        return Err("expected a JSON object".to_owned());
    }
    let format = if is_json { FileFormat::Json } else { FileFormat::Toml };
    let table = format.parse(None, text).map_err(|error| {
        // TOML errors quote the line, behind a `|`, and that line may hold a password.
        let error = error.to_string();
        error.lines().filter(|line| !line.contains('|')).collect::<Vec<_>>().join(": ")
    })?;
    config::Value::from(table).try_deserialize().map_err(|_| "a number is too large".to_owned())
}

#[derive(Default)]
struct Merged {
    tree: Map<String, Value>,
    /// Dotted keys and their sources, later ones overriding earlier ones.
    sources: Vec<(String, String)>,
}

impl Merged {
    fn add(&mut self, source: &str, path: Vec<String>, value: Value) -> Result<(), Error> {
        match value {
            Value::Object(table) if path.is_empty() || !table.is_empty() => {
                table.into_iter().try_for_each(|(key, value)| {
                    self.add(source, [path.as_slice(), &[key]].concat(), value)
                })
            }
            // serde would take a list for a table, and fill in its keys by position.
            Value::Array(_)
                if !path.last().is_some_and(|key| key.eq_ignore_ascii_case("topics")) =>
            {
                let key = path.join(".");
                let allowed = "expected a single value or a table, not a list";
                Err(problem(source, &format!("{}: {allowed}", key.escape_debug())))
            }
            leaf => self.set(source, &path, leaf),
        }
    }

    fn set(&mut self, source: &str, path: &[String], leaf: Value) -> Result<(), Error> {
        let mut keys: Vec<String> = Vec::new();
        let mut table = &mut self.tree;
        for (depth, written) in path.iter().enumerate() {
            let key = spelling(&keys, written, table, source.starts_with(VARIABLE));
            keys.push(key.clone());
            let slot = table.entry(key).or_insert(Value::Null);
            if depth + 1 == path.len() {
                if !(slot.is_object() && leaf.is_object()) {
                    *slot = leaf;
                }
                break;
            }
            if slot.is_null() {
                *slot = Map::new().into();
            }
            let not_a_table = || problem(source, &format!("{}: not a table", keys.join(".")));
            table = slot.as_object_mut().ok_or_else(not_a_table)?;
        }
        let entry = (keys.join("."), source.to_owned());
        if self.sources.contains(&entry) {
            return Err(problem(source, &format!("{}: set twice, in two spellings", entry.0)));
        }
        self.sources.push(entry);
        Ok(())
    }

    fn into_config(self) -> Result<Config, Error> {
        let blame = |Mistake { key, allowed }| {
            let is_under = |set: &str| set == key || set.starts_with(&format!("{key}."));
            let source = self.sources.iter().rev().find(|(set, _)| is_under(set));
            let source = source.map_or("configuration", |(_, source)| source);
            problem(source, &format!("{}: {allowed}", key.escape_debug()))
        };
        let config: Config = serde_path_to_error::deserialize(&self.tree).map_err(|error| {
            blame(Mistake { key: error.path().to_string(), allowed: allowed(error.inner()) })
        })?;
        config.validate().map_err(blame)?;
        Ok(config)
    }
}

/// The one spelling of a key. Names of queues and subscribers keep the first one that they had.
fn spelling(
    parents: &[String],
    written: &str,
    siblings: &Map<String, Value>,
    is_variable: bool,
) -> String {
    let in_names = parents.first().is_some_and(|table| table == "queues" || table == "subscribers");
    if in_names && parents.len() == 1 {
        let known = Config::find_name(written, siblings.keys().map(String::as_str));
        // In a file, `ab-c` and `a-bc` are different names. A variable matches either.
        let known = known.filter(|known| is_variable || Config::same_name(known, written));
        return known.unwrap_or(written).to_owned();
    }
    match written.to_lowercase().replace('-', "_") {
        key if in_names && key == "workers" => "concurrency".to_owned(),
        key => key,
    }
}

/// serde's message without the value that it quotes, which may be a password.
fn allowed(error: &serde_json::Error) -> String {
    let message = error.to_string();
    match message.rsplit_once(", expected") {
        Some((found, allowed)) if found.starts_with("unknown field") => {
            format!("unknown key, expected{allowed}")
        }
        Some((_, allowed)) => format!("expected{allowed}"),
        None => message,
    }
}

fn problem(source: &str, cause: &str) -> Error {
    Error::new(ErrorKind::Config, format!("{source}: {cause}"))
}
