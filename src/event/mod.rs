//! Events and their deliveries as data. Nothing here runs or stores anything.

mod codec;
mod delivery;
mod envelope;
mod filter;
mod finite;
mod id;
mod record;
mod time;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::work::{Placement, placement_methods};
pub(crate) use codec::{Decode, EventType, check_size, encode};
pub(crate) use delivery::{AnyEvent, Delivery, Payload, Verdict};
pub(crate) use envelope::{Envelope, Message, Options};
pub(crate) use filter::GroupCounter;
pub use filter::{Cursor, ErrorGroup, Filter, Replayed};
pub use id::EventId;
pub use record::FailureRecord;
pub(crate) use record::read_record;
pub(crate) use time::Micros;

/// A serializable value with a stable name.
///
/// In memory, subscribers share the published value, and it is serialized only if a delivery
/// fails. On a store or broker, they see what serde preserves.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct UserRegistered { email: String }
///
/// impl sidework::Event for UserRegistered {
///     const NAME: &'static str = "user.registered";
/// }
/// ```
pub trait Event: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Identifies the type in failure records and stores. Keep it when you rename the type.
    const NAME: &'static str;

    /// Keeps the payload out of every log line. Replay such events from the dead letters.
    const SENSITIVE: bool = false;

    /// Whether a store or broker keeps the event as a dead letter if it has no subscriber, since
    /// one may not be deployed yet.
    const KEEP_UNHEARD: bool = true;
}

/// An event with controls, for any of the bus's `publish` methods.
///
/// ```
/// # #[derive(serde::Serialize, serde::Deserialize)] struct OrderPaid;
/// # impl sidework::Event for OrderPaid { const NAME: &'static str = "order.paid"; }
/// # async fn example(bus: sidework::Bus) -> Result<(), sidework::Error> {
/// bus.publish(sidework::Publication::new(OrderPaid).key("order-17")).await?;
/// # Ok(()) }
/// ```
///
/// Each subscriber applies the controls to its own backlog. So a unique event goes to those that
/// have none waiting, and is refused as a duplicate only if all of them have.
#[derive(Debug)]
pub struct Publication<E> {
    pub(crate) event: E,
    pub(crate) options: Option<Arc<Options>>,
}

impl<E: Event> Publication<E> {
    /// The event, with no controls yet.
    pub fn new(event: E) -> Self {
        Self { event, options: None }
    }

    placement_methods!();

    pub(crate) fn options_mut(&mut self) -> &mut Options {
        Arc::make_mut(self.options.get_or_insert_default())
    }

    fn placement_mut(&mut self) -> &mut Placement {
        &mut self.options_mut().placement
    }
}

impl<E: Event> From<E> for Publication<E> {
    fn from(event: E) -> Self {
        Self::new(event)
    }
}
