//! Settings from files, the environment and code.

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod environment;
mod files;
mod in_code;
#[cfg(all(feature = "postgres", feature = "sqlite", feature = "rabbitmq"))]
mod urls;

use sidework::{Config, Error};

/// Loads these bytes from a file with this name.
fn load(name: &str, content: impl AsRef<[u8]>) -> Result<Config, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, content).unwrap();
    Config::load(path)
}
