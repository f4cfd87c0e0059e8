//! Events for the broker that wait in the SQL store until their transaction has committed.
//!
//! The relay is an ordinary stored subscriber that retries for ever, so leases, backoff and
//! at-least-once delivery come from the store.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Broker;
use crate::bus::{Context, Event, Fate, Message, Subscription};
use crate::config::{RabbitMqConfig, Retry, Settings};
use crate::error::{Error, ErrorKind};
use crate::queue::line::Placement;
use crate::work::JobResult;

/// Part of the stored format.
#[derive(Serialize, Deserialize)]
struct Envelope {
    event: String,
    topic: Option<String>,
    keep_unheard: bool,
    payload: Box<RawValue>,
}

impl Event for Envelope {
    const NAME: &'static str = "sidework.outbox";
    /// The event inside may be.
    const SENSITIVE: bool = true;
}

/// Named for the service, since several may share a database and not their routes.
fn relay_name(config: &RabbitMqConfig) -> String {
    format!("sidework.outbox.{}", config.service())
}

pub(crate) fn relay(config: &RabbitMqConfig) -> Subscription {
    let for_ever =
        Retry::attempts(u32::MAX).backoff(Duration::from_millis(200), Duration::from_secs(5));
    Subscription::of_closure(
        relay_name(config),
        Settings::new().concurrency(256).retry(for_ever),
        forward,
    )
}

async fn forward(envelope: Arc<Envelope>, cx: Context) -> JobResult {
    let bus = cx.bus();
    let sent = send(&envelope, &cx).await;
    let broker = bus.routes.broker.get().map(|(_, broker)| &**broker as &dyn Any);
    broker.and_then(<dyn Any>::downcast_ref).inspect(|it| Broker::note_forwarding(it, &sent));
    Ok(bus.report_fate(&envelope.event, sent?)?)
}

/// It does not ask for its token, so that an event which the broker has confirmed is not sent again
/// because of a shutdown.
async fn send(envelope: &Envelope, cx: &Context) -> Result<Fate, Error> {
    let bus = cx.bus();
    // In a rolling deploy, another build may have it.
    let broker = bus.routes.broker_for(&envelope.event).ok_or_else(|| {
        let message = format!("this build has no route for event {:?}", envelope.event);
        Error::new(ErrorKind::Setup, message)
    })?;
    let message = Message {
        id: cx.event_id(),
        event: envelope.event.clone().into(),
        subscriber: None,
        published_at: cx.published_at().into(),
        payload: envelope.payload.get().to_owned(),
        placement: Placement {
            topic: envelope.topic.as_deref().map(Arc::from),
            ..Placement::default()
        },
        keep_unheard: envelope.keep_unheard,
    };
    Ok(broker.publish(vec![message]).await?[0])
}

/// The message to store in place of one for the broker.
pub(super) fn wrap(message: Message, config: &RabbitMqConfig) -> Result<Message, Error> {
    let invalid = |error: serde_json::Error| Error::new(ErrorKind::Invalid, error.to_string());
    let envelope = Envelope {
        event: message.event.into_owned(),
        topic: message.placement.topic.as_deref().map(str::to_owned),
        keep_unheard: message.keep_unheard,
        payload: RawValue::from_string(message.payload).map_err(invalid)?,
    };
    Ok(Message {
        event: Envelope::NAME.into(),
        subscriber: Some(relay_name(config)),
        payload: serde_json::to_string(&envelope).map_err(invalid)?,
        placement: Placement::default(),
        keep_unheard: true,
        ..message
    })
}
