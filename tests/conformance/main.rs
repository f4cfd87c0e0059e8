//! What every backend must do alike. Each test names the capability that it needs, and runs on every
//! backend that `support/backend.rs` declares to have it.
#![cfg(unix)]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod capabilities;
mod controls;
mod counts;
mod dead_letters;
mod deliveries;
mod host;
mod property;
