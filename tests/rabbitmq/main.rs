//! Events through RabbitMQ. Most of these need the broker that `SIDEWORK_TEST_AMQP_URL` names.

#[cfg(all(feature = "admin", feature = "postgres", feature = "sqlite"))]
#[path = "../support/shop.rs"]
mod shop;
#[path = "../support/mod.rs"]
mod support;

mod controls;
mod delivery;
mod easynetq;
mod errors;
mod faults;
mod node;
#[cfg(feature = "sqlite")]
mod outbox;
mod peer;
mod refusals;
mod site;
