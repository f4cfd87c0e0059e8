//! The store's own thread, with a runtime of its own.

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;
use tracing::subscriber::NoSubscriber;

use crate::error::{Error, ErrorKind, Result};

/// The thread ends, and drops its tasks, when `closed` is cancelled.
pub(super) async fn start(closed: CancellationToken) -> Result<Handle> {
    // The log goes where the starting thread's does, also if that has a subscriber of its own.
    let log = tracing::dispatcher::get_default(Clone::clone);
    let (started, handle) = tokio::sync::oneshot::channel();
    let serve = move || {
        let _log = (!log.is::<NoSubscriber>()).then(|| tracing::dispatcher::set_default(&log));
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                runtime.block_on(closed.cancelled());
            }
            Err(error) => drop(started.send(Err(error))),
        }
    };
    let failed = |error| Error::wrap(ErrorKind::Setup, "cannot start a thread", error);
    std::thread::Builder::new().name("sidework-store".to_owned()).spawn(serve).map_err(failed)?;
    handle.await.map_err(|_| ended())?.map_err(failed)
}

pub(super) fn ended() -> Error {
    Error::new(ErrorKind::Store, "the store's thread has ended")
}
