//! The `[rabbitmq]` table.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::validate::{Mistake, period, require};
use super::{hidden, values};
use crate::error::{Error, ErrorKind};

/// The `[rabbitmq]` table.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct RabbitMqConfig {
    /// `amqp://…`, or `amqps://…` for TLS. For a cluster, commas separate its hosts, or whole URLs.
    #[serde(deserialize_with = "values::some_joined")]
    pub url: Option<String>,
    /// Required with `url`, and part of every queue's name. Processes of one service share its
    /// deliveries; each service gets its own.
    pub service: Option<String>,
    /// Whether this process takes deliveries from the service's shared queues. Default: true.
    #[serde(deserialize_with = "values::flag")]
    pub consume: bool,
    /// The type of the service's queues. Default: classic.
    pub queue_type: QueueType,
    /// Where failures go. Default: EasyNetQ's, `EasyNetQ_Default_Error_Queue`.
    pub error_queue: String,
    /// How long the broker may take to answer or confirm, or to come up at start. Default: 10 s.
    #[serde(deserialize_with = "values::duration")]
    pub timeout: Duration,
    /// A PEM file of certificates to trust beside the system's.
    pub ca_file: Option<PathBuf>,
}

/// The kind of a RabbitMQ queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum QueueType {
    /// On one node. A subscriber's queue is declared with no type, as in EasyNetQ, so a virtual
    /// host with another default type has its way.
    #[default]
    Classic,
    /// Replicated across a cluster.
    Quorum,
}

impl QueueType {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
        }
    }
}

impl TryFrom<String> for QueueType {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let found = [Self::Classic, Self::Quorum]
            .into_iter()
            .find(|each| each.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| Error::new(ErrorKind::Config, "expected \"classic\" or \"quorum\""))
    }
}

impl Default for RabbitMqConfig {
    fn default() -> Self {
        Self {
            url: None,
            service: None,
            consume: true,
            queue_type: QueueType::Classic,
            error_queue: "EasyNetQ_Default_Error_Queue".to_owned(),
            timeout: Duration::from_secs(10),
            ca_file: None,
        }
    }
}

impl RabbitMqConfig {
    pub(crate) fn service(&self) -> &str {
        self.service.as_deref().unwrap_or_default().trim()
    }

    pub(super) fn validate(&self) -> Result<(), Mistake> {
        period("rabbitmq.timeout", self.timeout)?;
        require(
            (1..=255).contains(&self.error_queue.len()) && !self.error_queue.starts_with("amq."),
            "rabbitmq.error_queue",
            "expected 1 to 255 bytes, not starting with \"amq.\"",
        )?;
        let Some(url) = self.url.as_deref().map(str::trim) else { return Ok(()) };
        let is_tls = url.starts_with("amqps://");
        require(
            is_tls || url.starts_with("amqp://"),
            "rabbitmq.url",
            "expected amqp://… or amqps://…",
        )?;
        require(
            cfg!(feature = "rabbitmq"),
            "rabbitmq.url",
            "this URL needs sidework's `rabbitmq` feature",
        )?;
        require(
            is_tls || self.ca_file.is_none(),
            "rabbitmq.ca_file",
            "it is used only with an amqps:// URL",
        )?;
        // A dot ends the service's part of a queue's name.
        let is_plain =
            self.service().chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        let allowed = "required with rabbitmq.url: this service's name, in 1 to 64 letters, digits, hyphens and underscores";
        require(is_plain && (1..=64).contains(&self.service().len()), "rabbitmq.service", allowed)
    }
}

impl fmt::Debug for RabbitMqConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMqConfig")
            .field("url", &hidden(&self.url))
            .field("service", &self.service)
            .field("consume", &self.consume)
            .field("queue_type", &self.queue_type)
            .field("error_queue", &self.error_queue)
            .field("timeout", &self.timeout)
            .field("ca_file", &self.ca_file)
            .finish()
    }
}
