//! Publishing, subscribers, settling their deliveries, and finding and changing dead letters.

mod build;
mod context;
mod dead_letters;
mod publish;
mod settle;
mod subscriber;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::backend::{Inbox, Router};
use crate::config::BusConfig;
use crate::error::{Error, ErrorKind};
use crate::event::EventType;
use crate::work::{HostId, Scope};
pub use context::Context;
pub(crate) use context::ContextInner;
pub(crate) use subscriber::Subscription;
pub use subscriber::{Dependencies, Registration, Subscriber};

/// Publishes events to isolated subscribers, and replays their failures. Clones are cheap.
///
/// Each subscriber has its own backlog and workers. One that fails, panics or hangs affects no
/// other, and not the publisher. A delivery that does not succeed leaves a
/// [`FailureRecord`](crate::FailureRecord).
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
pub struct Bus(pub(crate) Arc<BusInner>);

pub(crate) struct BusInner {
    pub(crate) config: BusConfig,
    /// By the name of their subscriber.
    pub(crate) inboxes: BTreeMap<String, Inbox>,
    /// Those that have a subscriber in this process, by name.
    event_types: BTreeMap<&'static str, EventType>,
    pub(crate) router: Router,
    host: HostId,
    closed: AtomicBool,
    halted: AtomicBool,
    pub(crate) unheard: AtomicU64,
    warned_of: Mutex<BTreeSet<String>>,
}

impl BusInner {
    /// Refuses all but the follow-ups of running work.
    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub(crate) fn halt(&self) {
        self.close();
        self.halted.store(true, Ordering::Release);
    }

    /// Refuses events at shutdown. Executors check too, and without a race, but some events reach
    /// none.
    #[inline]
    fn check_open(&self) -> Result<(), Error> {
        let is_follow_up = || Scope::current().is_some_and(|scope| scope.host == self.host);
        if self.closed.load(Ordering::Acquire)
            && (self.halted.load(Ordering::Acquire) || !is_follow_up())
        {
            return Err(Error::new(
                ErrorKind::Closed,
                "the bus is closed: the host is shutting down",
            ));
        }
        Ok(())
    }

    fn note_unheard(&self, event: &str) {
        self.unheard.fetch_add(1, Ordering::Relaxed);
        let mut warned_of = self.warned_of.lock();
        if !warned_of.contains(event) && warned_of.insert(event.to_owned()) {
            drop(warned_of);
            tracing::warn!(target: "sidework", event, "an event was published that has no subscriber");
        }
    }
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bus").finish_non_exhaustive()
    }
}
