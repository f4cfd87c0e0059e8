//! Settings: their shape, defaults, loading and validation.

mod load;
mod log;
mod names;
#[cfg(feature = "postgres")]
mod postgres_url;
mod rabbitmq;
mod settings;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;

use crate::error::Error;
pub use log::{LogConfig, LogFormat};
#[cfg(feature = "postgres")]
pub(crate) use postgres_url::PostgresUrl;
pub use rabbitmq::{QueueType, RabbitMqConfig};
pub(crate) use settings::Policy;
pub use settings::{RateLimit, Retry, Settings};
pub(crate) use validate::{LARGEST_PAYLOAD, LONGEST, check_name};

/// Every setting of a host. `config.example.toml` shows them all, with their defaults.
///
/// Load it with [`Config::load`], set its fields in code, or nest it in the application's own
/// `Deserialize` settings. However it was made, the host validates it at start.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Config {
    /// The default queue, and the defaults of named queues.
    pub queue: QueueConfig,
    /// Named queues. Each entry creates a queue, or overrides what the code sets for it.
    pub queues: BTreeMap<String, Settings>,
    /// The event bus, and the defaults of subscribers.
    pub bus: BusConfig,
    /// Overrides for single subscribers. A name that matches no subscriber is an error.
    pub subscribers: BTreeMap<String, Settings>,
    /// How long shutdown waits.
    pub shutdown: ShutdownConfig,
    /// Where deliveries wait.
    pub store: StoreConfig,
    /// The broker that events between services travel through.
    pub rabbitmq: RabbitMqConfig,
    /// What [`LogConfig::init`] sets up.
    pub log: LogConfig,
}

impl Config {
    /// Reads a TOML file (JSON if its name ends in `.json`), then applies `SIDEWORK__*`
    /// environment variables such as `SIDEWORK__QUEUE__CAPACITY`.
    ///
    /// # Errors
    ///
    /// A missing file, an unknown key or a wrong value is an error that names the file or
    /// variable, the key, and what is allowed.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        load::load(Some(path.as_ref()))
    }

    /// The defaults, overridden by `SIDEWORK__*` environment variables.
    ///
    /// # Errors
    ///
    /// As for [`Config::load`].
    pub fn from_env() -> Result<Self, Error> {
        load::load(None)
    }

    /// What is valid, and has no effect: the parameters of a URL that are ignored. The host logs
    /// these at start.
    pub fn warnings(&self) -> Vec<String> {
        self.check_urls().unwrap_or_default()
    }
}

/// The `[queue]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct QueueConfig {
    /// How many jobs may wait, not counting those that run. Default: 100.
    #[serde(deserialize_with = "values::whole")]
    pub capacity: usize,
    /// How many jobs may run at once. Default: 1, which runs them in the order accepted.
    #[serde(deserialize_with = "values::whole")]
    pub workers: usize,
    /// How many delayed jobs and pending retries there may be. Default: 100,000.
    #[serde(deserialize_with = "values::whole")]
    pub max_deferred: usize,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self { capacity: 100, workers: 1, max_deferred: 100_000 }
    }
}

/// The `[bus]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct BusConfig {
    /// How many deliveries may wait in memory for each subscriber. Default: 10,000.
    #[serde(deserialize_with = "values::whole")]
    pub capacity: usize,
    /// How many deliveries each subscriber may run at once. Default: 16.
    #[serde(deserialize_with = "values::whole")]
    pub concurrency: usize,
    /// How many delayed deliveries and pending retries each subscriber may have in memory.
    /// Default: 100,000.
    #[serde(deserialize_with = "values::whole")]
    pub max_deferred: usize,
    /// A subscriber is stalled when its backlog is full and nothing has started for this long. Its
    /// new deliveries then become failure records. Default: 1 minute.
    #[serde(deserialize_with = "values::duration")]
    pub stall_timeout: Duration,
    /// How many dead letters are kept in memory. Default: 10,000.
    #[serde(deserialize_with = "values::whole")]
    pub max_dead_letters: usize,
    /// The most bytes of JSON that a stored or replayed event may have. Default: 8 MiB.
    #[serde(deserialize_with = "values::whole")]
    pub max_payload: usize,
}

impl Default for BusConfig {
    fn default() -> Self {
        Self {
            capacity: 10_000,
            concurrency: 16,
            max_deferred: 100_000,
            stall_timeout: Duration::from_secs(60),
            max_dead_letters: 10_000,
            max_payload: 8 << 20,
        }
    }
}

/// The `[shutdown]` table. The defaults fit inside Docker's 10 s.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct ShutdownConfig {
    /// How long services and accepted work have to finish. Default: 7 s.
    #[serde(deserialize_with = "values::duration")]
    pub drain_timeout: Duration,
    /// How long running work then has to return once its token is cancelled. Default: 2 s.
    #[serde(deserialize_with = "values::duration")]
    pub cancel_timeout: Duration,
}

impl Default for ShutdownConfig {
    fn default() -> Self {
        Self { drain_timeout: Duration::from_secs(7), cancel_timeout: Duration::from_secs(2) }
    }
}

/// The `[store]` table.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct StoreConfig {
    /// `sqlite://path` or `postgres://…`. Deliveries wait in memory if it is left out.
    pub url: Option<String>,
    /// Whether this process runs stored deliveries and schedules. Turn it off in a process that
    /// only publishes. Default: true.
    #[serde(deserialize_with = "values::flag")]
    pub consume: bool,
    /// Whether to create or migrate the tables at start. Default: true.
    #[serde(deserialize_with = "values::flag")]
    pub migrate: bool,
    /// How long a process may be silent before others take over its deliveries. Default: 10 s.
    #[serde(deserialize_with = "values::duration")]
    pub lease: Duration,
    /// How long the database may take to answer, or to come up at start. Default: 10 s.
    #[serde(deserialize_with = "values::duration")]
    pub timeout: Duration,
    /// A direct way to PostgreSQL for `LISTEN`, where `url` goes through a transaction pooler.
    pub listen_url: Option<String>,
}

impl Default for StoreConfig {
    fn default() -> Self {
        let (lease, timeout) = (Duration::from_secs(10), Duration::from_secs(10));
        Self { url: None, consume: true, migrate: true, lease, timeout, listen_url: None }
    }
}

impl fmt::Debug for StoreConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreConfig")
            .field("url", &hidden(&self.url))
            .field("consume", &self.consume)
            .field("migrate", &self.migrate)
            .field("lease", &self.lease)
            .field("timeout", &self.timeout)
            .field("listen_url", &hidden(&self.listen_url))
            .finish()
    }
}

/// A malformed URL can hold its password anywhere, so none of it is shown.
fn hidden(url: &Option<String>) -> Option<&'static str> {
    url.as_ref().map(|_| "<hidden>")
}
