//! The event bus: publishing, isolation, failure records and replay.

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod dead_letters;
mod discovery;
mod isolation;
mod logs;
mod publish;
mod replay;
mod round_trip;
mod undone;
