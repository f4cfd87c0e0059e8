//! The host: services, shutdown, signals and what it tells about itself.

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod deadline;
#[cfg(feature = "metrics")]
mod metrics;
mod observability;
mod services;
mod shutdown;
#[cfg(unix)]
mod signals;
mod stderr;
#[cfg(feature = "testing")]
mod test_kit;
