//! Events, their subscribers, and the failures of their deliveries.

mod context;
mod dead_letters;
mod delivery;
mod event;
mod fan_out;
mod filter;
mod finite;
mod json;
mod log_line;
mod memory;
mod mixed;
mod publish;
mod record;
mod remote;
mod routes;
mod subscriber;
mod undone;

use std::fmt;
use std::sync::Arc;

pub use context::Context;
pub(crate) use delivery::{Delivery, Payload, Wiring};
pub(crate) use event::{AnyEvent, EventType, Micros};
pub use event::{Event, EventId, Publication};
pub(crate) use fan_out::{SubscriberLine, WhenFull};
#[cfg(any(feature = "sqlite", feature = "postgres", feature = "rabbitmq"))]
pub(crate) use filter::error_group;
pub use filter::{Cursor, ErrorGroup, Filter, Replayed};
pub use record::FailureRecord;
pub use remote::Backlog;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) use remote::TickState;
pub(crate) use remote::{Calendar, Fate, Message, Parcel, Store, TickChange, Verdict};
pub(crate) use routes::Routes;
pub(crate) use subscriber::Subscription;
pub use subscriber::{Dependencies, Registration, Subscriber};
#[cfg(feature = "testing")]
pub(crate) use {context::Desk, event::check_round_trip};

/// Publishes events to isolated subscribers, and replays their failures. Clones are cheap.
///
/// Each subscriber has its own line and workers. One that fails, panics or hangs affects no other,
/// and not the publisher. A delivery that does not succeed leaves a [`FailureRecord`].
///
/// ```
/// use std::sync::Arc;
/// use sidework::{Context, Event, Host};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct UserRegistered { email: String }
/// impl Event for UserRegistered { const NAME: &'static str = "user.registered"; }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), sidework::Error> {
/// let host = Host::builder()
///     .subscribe("welcome-email", |event: Arc<UserRegistered>, _cx: Context| async move {
///         println!("welcome, {}", event.email);
///     })
///     .start()
///     .await?;
/// host.bus().publish(UserRegistered { email: "a@example.com".into() }).await?;
/// assert_eq!(host.shutdown().await.deliveries.succeeded, 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Bus {
    pub(crate) routes: Arc<Routes>,
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bus").finish_non_exhaustive()
    }
}
