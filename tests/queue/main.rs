//! The queue: admission, workers, failures and accounting.

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod accounting;
mod blocked_thread;
mod capacity;
mod failures;
#[cfg(target_os = "linux")]
mod footprint;
mod shapes;
mod trace;
mod workers;
