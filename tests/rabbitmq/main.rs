//! Events through RabbitMQ. Most of these need the broker that `SIDEWORK_TEST_AMQP_URL` names.

#[cfg(all(feature = "admin", feature = "postgres", feature = "sqlite"))]
#[path = "../support/shop.rs"]
mod shop;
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
mod peer;
mod permissions;
mod refusals;
mod site;
mod upgrades;
