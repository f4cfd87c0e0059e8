//! An event with subscribers both in memory and elsewhere. The permits in memory are taken first
//! and used last, so that it reaches all of them or none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;

use super::memory::{Memory, WhenFull};
use super::{Backend, PublishResult};
use crate::error::Result;
use crate::event::{EventId, Message};
use crate::work::must_log;

pub(super) async fn publish(
    memory: Arc<Memory>,
    remote: Arc<dyn Backend>,
    mut message: Message,
    when_full: WhenFull,
) -> Result<PublishResult> {
    let (id, is_sent) = (message.envelope.id, Arc::<AtomicBool>::default());
    let sent = Arc::clone(&is_sent);
    let publish = Box::pin(async move {
        let (reservation, delivery) = memory.prepare(&mut message, when_full).await?;
        sent.store(true, Ordering::Relaxed);
        let stored = remote.publish(vec![message]).await?[0];
        let delivered = reservation.deliver(delivery);
        Ok(if stored == PublishResult::Accepted { stored } else { delivered })
    });
    let mut guard = FinishOnDrop { publish: None, is_sent, id };
    let result = guard.publish.insert(publish).await;
    guard.publish = None;
    result
}

pub(super) async fn resend(
    memory: &Memory,
    remote: &dyn Backend,
    mut message: Message,
) -> Result<PublishResult> {
    let (reservation, delivery) = memory.prepare(&mut message, WhenFull::Wait).await?;
    remote.resend(message.clone()).await?;
    memory.forget(&message);
    Ok(reservation.deliver(delivery))
}

/// Once the event is on its way out of the process, a publish that is dropped goes on as a task.
struct FinishOnDrop {
    publish: Option<BoxFuture<'static, Result<PublishResult>>>,
    is_sent: Arc<AtomicBool>,
    id: EventId,
}

impl Drop for FinishOnDrop {
    fn drop(&mut self) {
        let publish = self.publish.take().filter(|_| self.is_sent.load(Ordering::Relaxed));
        let (Some(publish), Ok(runtime)) = (publish, tokio::runtime::Handle::try_current()) else {
            return;
        };
        let id = self.id;
        runtime.spawn(async move {
            if let Err(error) = publish.await.map_err(|error| error.to_string()) {
                must_log!(
                    WARN,
                    "sidework",
                    "event {id} was not published, after its publisher had stopped waiting: {error:?}"
                );
            }
        });
    }
}
