//! Publishing an event that has both stored and `local` subscribers: to all of them, or to none.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use super::{AnyEvent, Bus, Delivery, EventId, Fate, Message, Payload, Store, WhenFull};
use crate::error::Error;
use crate::work::must_log;

/// Once the event is on its way to the store, this goes on as a task of its own if it is dropped.
pub(super) struct MixedPublish {
    future: Option<BoxFuture<'static, Result<EventId, Error>>>,
    is_sent: Arc<AtomicBool>,
    id: EventId,
}

impl Bus {
    pub(super) fn send_to_both(
        &self,
        store: Arc<dyn Store>,
        message: Message,
        event: AnyEvent,
        when_full: WhenFull,
    ) -> MixedPublish {
        let (bus, id, is_sent) = (self.clone(), message.id, Arc::<AtomicBool>::default());
        let sent = Arc::clone(&is_sent);
        let future = Box::pin(async move {
            let (name, placement) = (message.event.clone(), message.placement.clone());
            let delivery = Delivery {
                id,
                published_at: message.published_at,
                payload: Payload::Shared(event),
            };
            let lines = &bus.routes.topics[&*name].local;
            let reservation = bus.reserve(lines, &placement, when_full).await?;
            sent.store(true, Ordering::Relaxed);
            let fate = store.publish(vec![message]).await?[0];
            match reservation.deliver(delivery, &placement) {
                0 if fate != Fate::Accepted => bus.report_fate(&name, Fate::Duplicate).map(|()| id),
                _ => Ok(id),
            }
        });
        MixedPublish { future: Some(future), is_sent, id }
    }
}

impl Future for MixedPublish {
    type Output = Result<EventId, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = self.future.as_mut().map_or(Poll::Pending, |future| future.as_mut().poll(cx));
        if result.is_ready() {
            self.future = None;
        }
        result
    }
}

impl Drop for MixedPublish {
    fn drop(&mut self) {
        let future = self.future.take().filter(|_| self.is_sent.load(Ordering::Relaxed));
        let (Some(future), Ok(runtime)) = (future, tokio::runtime::Handle::try_current()) else {
            return;
        };
        let id = self.id;
        runtime.spawn(async move {
            if let Some(error) = future.await.err().filter(|error| !error.is_duplicate()) {
                let error = error.to_string();
                must_log!(
                    WARN,
                    "sidework",
                    "event {id} was not published, after its publisher had stopped waiting: {error:?}"
                );
            }
        });
    }
}
