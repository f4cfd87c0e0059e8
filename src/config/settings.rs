//! The controls of one queue or subscriber.

use std::time::Duration;

use serde::Deserialize;

use super::validate::{Mistake, check_policy};
use super::{Config, QueueType, values};
use crate::error::{Error, ErrorKind};

/// The controls of one queue or subscriber: the same words in code and in `[queues.NAME]` or
/// `[subscribers.NAME]`.
///
/// What the configuration sets wins over what the code sets, key by key. What neither sets comes
/// from `[queue]` or `[bus]`.
///
/// ```
/// # use std::time::Duration;
/// # use sidework::{Retry, Settings};
/// let mail = Settings::new()
///     .concurrency(4)
///     .timeout(Duration::from_secs(30))
///     .retry(Retry::attempts(5))
///     .rate_limit(10, Duration::from_secs(1));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Settings {
    /// See [`Settings::capacity()`].
    #[serde(deserialize_with = "values::some_whole")]
    pub capacity: Option<usize>,
    /// See [`Settings::concurrency()`]. A file may also call it `workers`.
    #[serde(alias = "workers", deserialize_with = "values::some_whole")]
    pub concurrency: Option<usize>,
    /// See [`Settings::max_deferred()`].
    #[serde(deserialize_with = "values::some_whole")]
    pub max_deferred: Option<usize>,
    /// See [`Settings::timeout()`].
    #[serde(deserialize_with = "values::some_duration")]
    pub timeout: Option<Duration>,
    /// See [`Settings::timeout_grace()`].
    #[serde(deserialize_with = "values::some_duration")]
    pub timeout_grace: Option<Duration>,
    /// See [`Retry::attempts`].
    #[serde(deserialize_with = "values::some_whole")]
    pub attempts: Option<u32>,
    /// The first wait of [`Retry::backoff`].
    #[serde(deserialize_with = "values::some_duration")]
    pub backoff: Option<Duration>,
    /// The longest wait of [`Retry::backoff`].
    #[serde(deserialize_with = "values::some_duration")]
    pub max_backoff: Option<Duration>,
    /// See [`Settings::rate_limit()`].
    pub rate_limit: Option<RateLimit>,
    /// See [`Settings::slow_after()`].
    #[serde(deserialize_with = "values::some_duration")]
    pub slow_after: Option<Duration>,
    /// See [`Settings::local()`].
    #[serde(deserialize_with = "values::some_flag")]
    pub local: Option<bool>,
    /// See [`Settings::topics()`].
    #[serde(deserialize_with = "values::some_list")]
    pub topics: Option<Vec<String>>,
    /// See [`Settings::every_replica()`].
    #[serde(deserialize_with = "values::some_flag")]
    pub every_replica: Option<bool>,
    /// See [`Settings::queue_name()`].
    pub queue_name: Option<String>,
    /// See [`Settings::queue_type()`].
    pub queue_type: Option<QueueType>,
}

impl Settings {
    /// Settings that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How much work may wait in memory, not counting what runs, is delayed or awaits a retry.
    #[must_use]
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity: Some(capacity), ..self }
    }

    /// How much work may run at once in this process: the number of workers.
    #[must_use]
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: Some(concurrency), ..self }
    }

    /// How much work may be delayed or await a retry in memory. Past it, delayed work waits or is
    /// refused as full, and a retry becomes a final failure.
    #[must_use]
    pub fn max_deferred(self, max_deferred: usize) -> Self {
        Self { max_deferred: Some(max_deferred), ..self }
    }

    /// How long one attempt may run before its token is cancelled and it counts as failed.
    /// Default: no limit.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long work that timed out has to return before it is aborted. Default: 2 s.
    #[must_use]
    pub fn timeout_grace(self, grace: Duration) -> Self {
        Self { timeout_grace: Some(grace), ..self }
    }

    /// Retries failed deliveries, or on a queue the jobs made with `Job::repeatable`.
    /// Default: one attempt.
    #[must_use]
    pub fn retry(self, retry: Retry) -> Self {
        Self {
            attempts: Some(retry.attempts),
            backoff: Some(retry.backoff),
            max_backoff: Some(retry.max_backoff),
            ..self
        }
    }

    /// Starts at most `count` attempts in any span of `per`, in this process.
    #[must_use]
    pub fn rate_limit(self, count: usize, per: Duration) -> Self {
        Self { rate_limit: Some(RateLimit { count, per }), ..self }
    }

    /// Logs a warning that names work which has run this long. Default: 1 minute.
    #[must_use]
    pub fn slow_after(self, slow_after: Duration) -> Self {
        Self { slow_after: Some(slow_after), ..self }
    }

    /// Keeps a subscriber in memory although a store or broker is set. It then sees the events of
    /// its own process only.
    #[must_use]
    pub fn local(self, local: bool) -> Self {
        Self { local: Some(local), ..self }
    }

    /// On RabbitMQ: takes only the events whose topic matches one of these patterns, in which `*`
    /// stands for one word and `#` for any number. Default: all.
    #[must_use]
    pub fn topics(self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { topics: Some(patterns.into_iter().map(Into::into).collect()), ..self }
    }

    /// On RabbitMQ: gives every running process a copy of each event, for example to clear a cache.
    #[must_use]
    pub fn every_replica(self, every_replica: bool) -> Self {
        Self { every_replica: Some(every_replica), ..self }
    }

    /// On RabbitMQ: the queue's whole name, for taking over one that another program declared.
    #[must_use]
    pub fn queue_name(self, name: impl Into<String>) -> Self {
        Self { queue_name: Some(name.into()), ..self }
    }

    /// On RabbitMQ: the queue's type, in place of `rabbitmq.queue_type`.
    #[must_use]
    pub fn queue_type(self, queue_type: QueueType) -> Self {
        Self { queue_type: Some(queue_type), ..self }
    }

    /// A key that is set, and means something only on a broker.
    pub(crate) fn broker_key(&self) -> Option<&'static str> {
        let keys = [
            ("topics", self.topics.is_some()),
            ("every_replica", self.every_replica == Some(true)),
            ("queue_name", self.queue_name.is_some()),
            ("queue_type", self.queue_type.is_some()),
        ];
        keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
    }

    pub(super) fn or(&self, other: &Self) -> Self {
        Self {
            capacity: self.capacity.or(other.capacity),
            concurrency: self.concurrency.or(other.concurrency),
            max_deferred: self.max_deferred.or(other.max_deferred),
            timeout: self.timeout.or(other.timeout),
            timeout_grace: self.timeout_grace.or(other.timeout_grace),
            attempts: self.attempts.or(other.attempts),
            backoff: self.backoff.or(other.backoff),
            max_backoff: self.max_backoff.or(other.max_backoff),
            rate_limit: self.rate_limit.or(other.rate_limit),
            slow_after: self.slow_after.or(other.slow_after),
            local: self.local.or(other.local),
            topics: self.topics.clone().or_else(|| other.topics.clone()),
            every_replica: self.every_replica.or(other.every_replica),
            queue_name: self.queue_name.clone().or_else(|| other.queue_name.clone()),
            queue_type: self.queue_type.or(other.queue_type),
        }
    }

    /// Fills the gaps with defaults, which never contradict what is set.
    pub(super) fn resolve(&self, capacity: usize, concurrency: usize, deferred: usize) -> Policy {
        let usual = Retry::attempts(self.attempts.unwrap_or(1));
        let backoff =
            self.backoff.unwrap_or(usual.backoff.min(self.max_backoff.unwrap_or(Duration::MAX)));
        Policy {
            capacity: self.capacity.unwrap_or(capacity),
            concurrency: self.concurrency.unwrap_or(concurrency),
            max_deferred: self.max_deferred.unwrap_or(deferred),
            timeout: self.timeout,
            timeout_grace: self.timeout_grace.unwrap_or(Duration::from_secs(2)),
            retry: usual
                .backoff(backoff, self.max_backoff.unwrap_or(usual.max_backoff.max(backoff))),
            rate_limit: self.rate_limit,
            slow_after: self.slow_after.unwrap_or(Duration::from_secs(60)),
            local: self.local.unwrap_or(false),
            settings: self.clone(),
        }
    }
}

/// At most `count` starts in any span of `per`. In a file: `{ count = 10, per = "1s" }`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { count = 10, per = \"1s\" }")]
#[non_exhaustive]
pub struct RateLimit {
    /// How many attempts may start.
    #[serde(deserialize_with = "values::whole")]
    pub count: usize,
    /// The span of time.
    #[serde(deserialize_with = "values::duration")]
    pub per: Duration,
}

/// How often failed work is tried, and how long it waits in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    pub(crate) attempts: u32,
    pub(crate) backoff: Duration,
    pub(crate) max_backoff: Duration,
}

impl Retry {
    /// Tries up to `attempts` times in all. The waits start at 1 s and double up to 1 hour.
    pub fn attempts(attempts: u32) -> Self {
        Self { attempts, backoff: Duration::from_secs(1), max_backoff: Duration::from_secs(3600) }
    }

    /// Waits `first` after the first failure, and twice as long after each further one, up to
    /// `longest`.
    #[must_use]
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { backoff: first, max_backoff: longest, ..self }
    }

    /// A wait to follow the failure of `attempt`, counted from 1.
    ///
    /// It varies at random by up to a quarter, so that work which failed together does not return
    /// together, and it never leaves the bounds of [`Retry::backoff`].
    pub fn delay_after(&self, attempt: u32) -> Duration {
        if self.backoff == self.max_backoff || self.backoff.is_zero() {
            return self.backoff;
        }
        let doublings = attempt.saturating_sub(1).min(128);
        let nominal = self.backoff.as_secs_f64() * 2f64.powi(doublings as i32);
        let nominal = nominal.min(self.max_backoff.as_secs_f64());
        let shortest = (nominal * 0.75).max(self.backoff.as_secs_f64());
        let longest = (nominal * 1.25).min(self.max_backoff.as_secs_f64());
        Duration::try_from_secs_f64(shortest + fastrand::f64() * (longest - shortest))
            .unwrap_or(self.max_backoff)
            .max(self.backoff)
            .min(self.max_backoff)
    }
}

/// [`Settings`] with every gap filled.
#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub(crate) capacity: usize,
    pub(crate) concurrency: usize,
    pub(crate) max_deferred: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) timeout_grace: Duration,
    pub(crate) retry: Retry,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) slow_after: Duration,
    pub(crate) local: bool,
    /// What was set, with the gaps still open.
    pub(crate) settings: Settings,
}

impl Config {
    pub(crate) fn queue_policy(&self, name: &str, in_code: &Settings) -> Result<Policy, Error> {
        let settings = overridden(self.queues.iter(), name, in_code);
        if let Some(key) = settings.broker_key().or(settings.local.map(|_| "local")) {
            return Err(Error::new(
                ErrorKind::Config,
                format!("queues.{name}.{key}: only a subscriber has this setting"),
            ));
        }
        let queue = &self.queue;
        checked("queues", name, settings.resolve(queue.capacity, queue.workers, queue.max_deferred))
    }

    pub(crate) fn subscriber_policy(
        &self,
        name: &str,
        in_code: &Settings,
    ) -> Result<Policy, Error> {
        let settings = overridden(self.subscribers.iter(), name, in_code);
        let bus = &self.bus;
        checked(
            "subscribers",
            name,
            settings.resolve(bus.capacity, bus.concurrency, bus.max_deferred),
        )
    }
}

fn overridden<'a>(
    tables: impl Iterator<Item = (&'a String, &'a Settings)>,
    name: &str,
    in_code: &Settings,
) -> Settings {
    tables
        .filter(|(key, _)| Config::same_name(key, name))
        .fold(in_code.clone(), |settings, (_, table)| table.or(&settings))
}

fn checked(table: &str, name: &str, policy: Policy) -> Result<Policy, Error> {
    match check_policy(&policy) {
        Ok(()) => Ok(policy),
        Err(Mistake { key, allowed }) => {
            Err(Error::new(ErrorKind::Config, format!("{table}.{name}.{key}: {allowed}")))
        }
    }
}
