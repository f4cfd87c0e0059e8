//! Events through RabbitMQ. Most of these need the broker that `SIDEWORK_TEST_AMQP_URL` names.

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod cluster;
mod controls;
mod crashes;
mod delivery;
mod dotnet;
mod easynetq;
mod errors;
mod faults;
mod listing;
mod node;
#[path = "../support/nodes.rs"]
mod nodes;
#[cfg(feature = "sqlite")]
mod outbox;
mod permissions;
mod refusals;
mod upgrades;
