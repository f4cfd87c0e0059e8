//! How an event type is named on the broker.

use serde::{Deserialize, Serialize};

use crate::event::{Event, Publication};

/// How an event type travels through RabbitMQ. A string converts into one, as its type name.
///
/// The defaults are EasyNetQ's: a durable topic exchange with the type's name, and queues whose
/// names start with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub(super) type_name: String,
    pub(super) exchange: String,
    pub(super) kind: ExchangeKind,
    pub(super) queue_prefix: String,
}

/// How an exchange matches a message's topic with those of its subscribers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ExchangeKind {
    /// By pattern: `*` stands for one word, and `#` for any number.
    Topic,
    /// By equality.
    Direct,
    /// Every subscriber gets every message.
    Fanout,
}

impl Route {
    /// `type_name` goes into each message's `type` property. For .NET it is
    /// `"Namespace.Type, Assembly"`; between Rust services any agreed name will do.
    pub fn new(type_name: impl Into<String>) -> Self {
        let type_name = type_name.into();
        Self {
            exchange: type_name.clone(),
            kind: ExchangeKind::Topic,
            queue_prefix: type_name.clone(),
            type_name,
        }
    }

    /// Matches an `[Exchange]` attribute on the .NET type.
    #[must_use]
    pub fn exchange(self, name: impl Into<String>, kind: ExchangeKind) -> Self {
        Self { exchange: name.into(), kind, ..self }
    }

    /// Matches a `[Queue]` attribute on the .NET type: what comes before the `_` in queue names.
    #[must_use]
    pub fn queue_prefix(self, prefix: impl Into<String>) -> Self {
        Self { queue_prefix: prefix.into(), ..self }
    }
}

impl From<&str> for Route {
    fn from(type_name: &str) -> Self {
        Self::new(type_name)
    }
}

impl From<String> for Route {
    fn from(type_name: String) -> Self {
        Self::new(type_name)
    }
}

impl<E: Event> Publication<E> {
    /// On RabbitMQ: the routing key, which subscribers' [topics](crate::Settings::topics()) are
    /// matched against.
    #[must_use]
    pub fn topic(mut self, topic: impl AsRef<str>) -> Self {
        self.options_mut().topic = Some(topic.as_ref().into());
        self
    }
}
