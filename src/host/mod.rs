//! The wiring: what starts queues, subscribers and services, and shuts them down in order.

mod backends;
mod builder;
mod handle;
mod inner;
mod report;
mod service;
mod shutdown;
mod signal;
mod start;

use std::fmt;
use std::ops::Deref;

use tokio::sync::oneshot;

pub use builder::Builder;
pub use handle::Handle;
pub use report::{HostStats, ShutdownReport};
pub use service::ServiceContext;
pub use signal::shutdown_signal;

/// Owns the queues, subscribers and services. It dereferences to a [`Handle`].
///
/// End it with [`shutdown`](Self::shutdown). Dropping it aborts what runs at once, and logs all
/// that is left undone.
#[must_use = "dropping a host aborts its work"]
pub struct Host {
    handle: Handle,
    finished: oneshot::Receiver<ShutdownReport>,
}

impl Host {
    /// Starts putting a host together.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A handle that can outlive this borrow.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Stops services, drains accepted work within the `[shutdown]` timeouts, and accounts for all
    /// of it. It returns as soon as nothing is left.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the host.
    pub async fn shutdown(mut self) -> ShutdownReport {
        self.request_shutdown();
        self.finished().await
    }

    async fn finished(&mut self) -> ShutdownReport {
        // Only the end of the runtime that started the host takes its shutdown task away.
        (&mut self.finished).await.unwrap_or_else(|_| {
            self.handle.inner.halt();
            self.handle.inner.escalate(shutdown::Stage::Abort);
            self.handle.inner.report()
        })
    }
}

impl Deref for Host {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.handle.inner.halt();
        self.handle.inner.escalate(shutdown::Stage::Done);
        if !self.handle.inner.has_started() {
            // No shutdown task will come to close them.
            self.handle.inner.bus.0.router.enter(crate::backend::Phase::Closed);
        }
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}
