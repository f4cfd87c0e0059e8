//! The stores: one conformance suite for all three, and what only a durable one can promise.
//!
//! PostgreSQL's tests are ignored. `.ci/postgres` readies what they need, and prints the value of
//! `SIDEWORK_TEST_POSTGRES_URL`.
#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;

#[macro_use]
mod harness;

mod connecting;
mod controls;
mod crashes;
mod dead_letters;
mod deliveries;
mod fleet;
mod format;
mod leases;
mod order;
mod outages;
mod property;
mod recording;
mod repeats;
mod restarts;
mod rights;
mod schedules;
mod servers;
mod stalls;
mod transactions;
mod unique;
