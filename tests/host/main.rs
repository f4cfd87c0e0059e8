//! The host: services, shutdown, signals and what it tells about itself.

#[path = "../support/mod.rs"]
mod support;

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
