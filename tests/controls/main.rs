//! The controls of jobs and subscribers, and schedules.

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod combinations;
#[cfg(feature = "cron")]
mod cron;
mod delays;
mod handles;
mod limits;
mod ordering;
mod retries;
mod schedules;
mod timeouts;
