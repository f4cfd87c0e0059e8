//! Events for the broker that wait in the store until their transaction has committed.
//!
//! The relay is an ordinary stored subscriber that retries for ever, so leases, backoff and
//! at-least-once delivery come from the store.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::PublishResult;
use super::failing::FailingTasks;
use crate::config::{RabbitMqConfig, Retry, Settings};
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Envelope, Event, Message};
use crate::health::Health;

/// Part of the stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct OutboxEvent {
    pub(crate) event: String,
    topic: Option<String>,
    keep_unheard: bool,
    payload: Box<RawValue>,
}

impl Event for OutboxEvent {
    const NAME: &'static str = "sidework.outbox";
    /// The event inside may be sensitive.
    const SENSITIVE: bool = true;
}

impl OutboxEvent {
    pub(super) fn to_message(&self, envelope: Envelope) -> Message {
        let envelope = envelope.with(|it| it.topic = self.topic.as_deref().map(Arc::from));
        let message = Message::new(envelope, self.event.clone(), None, self.payload.to_string());
        Message { keep_unheard: self.keep_unheard, ..message }
    }
}

/// The name and settings of the relay. It is named for the service, since several may share a
/// database and not their routes.
pub(crate) fn relay(config: &RabbitMqConfig) -> (String, Settings) {
    let for_ever =
        Retry::attempts(u32::MAX).backoff(Duration::from_millis(200), Duration::from_secs(5));
    (
        format!("sidework.outbox.{}", config.service()),
        Settings::new().concurrency(256).retry(for_ever),
    )
}

pub(super) struct Outbox {
    relay: String,
    failing: Mutex<FailingTasks>,
}

impl Outbox {
    pub(super) fn new(config: &RabbitMqConfig) -> Self {
        Self { relay: relay(config).0, failing: FailingTasks::new(config.timeout).into() }
    }

    /// The message to store in place of one for the broker.
    pub(super) fn wrap(&self, message: Message) -> Result<Message> {
        let invalid = |error: serde_json::Error| Error::new(ErrorKind::Invalid, error.to_string());
        let event = OutboxEvent {
            event: message.event.into_owned(),
            topic: message.envelope.options().topic.as_deref().map(str::to_owned),
            keep_unheard: message.keep_unheard,
            payload: RawValue::from_string(message.payload).map_err(invalid)?,
        };
        let (relay, json) =
            (Some(self.relay.clone()), serde_json::to_string(&event).map_err(invalid)?);
        Ok(Message {
            keep_unheard: true,
            ..Message::new(message.envelope, OutboxEvent::NAME, relay, json)
        })
    }

    pub(super) fn note_forwarding(&self, result: &Result<PublishResult>) {
        const TASK: &str = "pass an event on from the outbox";
        let Err(error) = result else { return self.failing.lock().succeeded(TASK) };
        if self.failing.lock().failed(TASK, error.to_string(), false) {
            tracing::warn!(target: "sidework", error = error.to_string(), "cannot {TASK}");
        }
    }

    pub(super) fn report(&self, health: &mut Health) {
        self.failing.lock().report("the broker", health);
    }
}
