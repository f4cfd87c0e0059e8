//! What only the SQL stores can promise.
//!
//! PostgreSQL's tests are ignored. `.ci/postgres` readies what they need, and prints the value of
//! `SIDEWORK_TEST_POSTGRES_URL`.
#![cfg(unix)]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod connecting;
mod crashes;
mod errors;
mod fleet;
mod format;
mod leases;
mod order;
mod outages;
mod recording;
mod repeats;
mod restarts;
mod rights;
mod schedules;
mod servers;
mod stalls;
mod transactions;
mod unique;
