//! The event bus: publishing, isolation, failure records and replay.

#[path = "../support/mod.rs"]
mod support;

mod dead_letters;
mod discovery;
mod isolation;
mod publish;
mod replay;
mod round_trip;
