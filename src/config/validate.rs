//! The range of every setting.

use std::time::Duration;

use super::{Config, Policy, Retry};
use crate::error::{Error, ErrorKind};

/// The longest wait. Longer ones would overflow an `Instant` on some platforms.
pub(crate) const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const MOST_ITEMS: usize = 100_000_000;
const MOST_WORKERS: usize = 100_000;
pub(crate) const LARGEST_PAYLOAD: usize = 256 << 20;
const LONGEST_NAME: usize = 200;
const SQLITE_PARAMETERS: &[&str] = &["mode", "cache", "immutable", "vfs"];
const AMQP_PARAMETERS: &[&str] =
    &["auth_mechanism", "channel_max", "connection_timeout", "frame_max", "heartbeat"];

/// A setting that is out of range.
pub(crate) struct Mistake {
    pub(super) key: String,
    pub(super) allowed: String,
}

impl From<Mistake> for Error {
    fn from(Mistake { key, allowed }: Mistake) -> Self {
        Self::new(ErrorKind::Config, format!("{key}: {allowed}"))
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<(), Mistake> {
        count("queue.capacity", self.queue.capacity, MOST_ITEMS)?;
        count("queue.workers", self.queue.workers, MOST_WORKERS)?;
        count("queue.max_deferred", self.queue.max_deferred, MOST_ITEMS)?;
        count("bus.capacity", self.bus.capacity, MOST_ITEMS)?;
        count("bus.concurrency", self.bus.concurrency, MOST_WORKERS)?;
        count("bus.max_deferred", self.bus.max_deferred, MOST_ITEMS)?;
        count("bus.max_dead_letters", self.bus.max_dead_letters, MOST_ITEMS)?;
        count("bus.max_payload", self.bus.max_payload, LARGEST_PAYLOAD)?;
        period("bus.stall_timeout", self.bus.stall_timeout)?;
        wait("shutdown.drain_timeout", self.shutdown.drain_timeout)?;
        wait("shutdown.cancel_timeout", self.shutdown.cancel_timeout)?;
        for (table, entries) in [("queues", &self.queues), ("subscribers", &self.subscribers)] {
            for (name, settings) in entries {
                check_policy(&settings.resolve(1, 1, 1)).map_err(|Mistake { key, allowed }| {
                    Mistake { key: format!("{table}.{name}.{key}"), allowed }
                })?;
            }
        }
        self.log.filter()?;
        self.rabbitmq.validate()?;
        self.check_store()
    }

    fn check_store(&self) -> Result<(), Mistake> {
        period("store.timeout", self.store.timeout)?;
        wait("store.lease", self.store.lease)?;
        require(
            self.store.lease >= Duration::from_millis(500),
            "store.lease",
            "expected at least 500ms",
        )?;
        let Some(url) = &self.store.url else { return self.check_urls().map(drop) };
        let (feature, is_built) = match url.trim().split_once(':') {
            Some(("sqlite", _)) => ("sqlite", cfg!(feature = "sqlite")),
            Some(("postgres" | "postgresql", _)) => ("postgres", cfg!(feature = "postgres")),
            _ => return require(false, "store.url", "expected sqlite://PATH or postgres://…"),
        };
        require(is_built, "store.url", &format!("this URL needs sidework's `{feature}` feature"))?;
        self.check_urls().map(drop)
    }

    /// Gives a warning for each parameter that is ignored.
    pub(super) fn check_urls(&self) -> Result<Vec<String>, Mistake> {
        let urls = [
            ("store.url", &self.store.url),
            ("store.listen_url", &self.store.listen_url),
            ("rabbitmq.url", &self.rabbitmq.url),
        ];
        let mut warnings = Vec::new();
        for (key, url) in urls {
            let Some(url) = url.as_deref().map(str::trim) else { continue };
            let mistake = |allowed| Mistake { key: key.to_owned(), allowed };
            require(
                !url.contains(char::is_control),
                key,
                "expected one line, with no control characters",
            )?;
            let ignored = match url.split(':').next() {
                Some("amqp" | "amqps") if key == "rabbitmq.url" => {
                    other_parameters(url, AMQP_PARAMETERS)
                }
                Some("sqlite") if key == "store.url" => {
                    let unknown = other_parameters(url, SQLITE_PARAMETERS);
                    let rule = format!(
                        "SQLite takes the parameters {SQLITE_PARAMETERS:?}, not {unknown:?}"
                    );
                    require(unknown.is_empty(), key, &rule).map(|()| unknown)?
                }
                #[cfg(feature = "postgres")]
                Some("postgres" | "postgresql") => {
                    super::PostgresUrl::parse(url).map_err(mistake)?.ignored
                }
                _ => {
                    return Err(mistake(
                        "expected postgres://…, with sidework's `postgres` feature".to_owned(),
                    ));
                }
            };
            warnings.extend(
                ignored.iter().map(|name| format!("{key}: the parameter {name:?} is ignored")),
            );
        }
        Ok(warnings)
    }
}

/// The names of a URL's parameters that are not among those known.
fn other_parameters(url: &str, known: &[&str]) -> Vec<String> {
    // After the last `@`, so that no part of a password with a `?` in it passes for one.
    let after_user = url.rsplit('@').next().unwrap_or_default();
    let pairs = after_user.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
    let names = pairs.filter_map(|pair| pair.split('=').next());
    names.filter(|name| !name.is_empty() && !known.contains(name)).map(str::to_owned).collect()
}

pub(super) fn check_policy(policy: &Policy) -> Result<(), Mistake> {
    count("capacity", policy.capacity, MOST_ITEMS)?;
    count("concurrency", policy.concurrency, MOST_WORKERS)?;
    count("max_deferred", policy.max_deferred, MOST_ITEMS)?;
    policy.timeout.map_or(Ok(()), |timeout| period("timeout", timeout))?;
    wait("timeout_grace", policy.timeout_grace)?;
    period("slow_after", policy.slow_after)?;
    if let Some(limit) = policy.rate_limit {
        count("rate_limit.count", limit.count, MOST_ITEMS)?;
        period("rate_limit.per", limit.per)?;
    }
    policy.retry.validate()
}

impl Retry {
    pub(crate) fn validate(&self) -> Result<(), Mistake> {
        require(self.attempts > 0, "attempts", "expected 1 or more: the first attempt counts")?;
        wait("backoff", self.backoff)?;
        require(self.backoff <= self.max_backoff, "max_backoff", "expected no less than backoff")
    }
}

/// Names go into logs, tables and broker queues, so they are short and printable.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    if name.trim().is_empty() || name.len() > LONGEST_NAME || name.contains(char::is_control) {
        let rule = format!("1 to {LONGEST_NAME} bytes with no control characters");
        let name: String = name.chars().take(LONGEST_NAME).collect();
        return Err(Error::new(
            ErrorKind::Setup,
            format!("the {what} name {name:?} must be {rule}"),
        ));
    }
    Ok(())
}

fn count(key: &str, value: usize, most: usize) -> Result<(), Mistake> {
    require((1..=most).contains(&value), key, &format!("expected 1 to {most}, found {value}"))
}

fn wait(key: &str, value: Duration) -> Result<(), Mistake> {
    require(value <= LONGEST, key, "expected at most 100 years")
}

pub(super) fn period(key: &str, value: Duration) -> Result<(), Mistake> {
    require(!value.is_zero(), key, "expected a duration above zero")?;
    wait(key, value)
}

pub(super) fn require(holds: bool, key: &str, allowed: &str) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err(Mistake { key: key.to_owned(), allowed: allowed.to_owned() }) }
}
