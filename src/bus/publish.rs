//! Publishing.

use std::any::{TypeId, type_name};
use std::sync::Arc;

use super::Bus;
use crate::backend::memory::WhenFull;
use crate::backend::{Backend, Connection, Inbox, PublishResult};
use crate::error::{Error, ErrorKind};
use crate::event::{
    Delivery, Envelope, Event, EventId, EventType, Message, Micros, Publication, check_size, encode,
};

impl Bus {
    /// Hands an event, or a [`Publication`], to all its subscribers. No handler runs on the
    /// caller's task.
    ///
    /// With a store or broker, `Ok` means that the event would survive a power cut.
    ///
    /// In memory it waits while a subscriber's backlog is full. A subscriber is stalled when that
    /// lasts and nothing has started for `bus.stall_timeout`, not counting its rate limit; its new
    /// deliveries then become failure records, until it starts one again. On a job's or handler's
    /// own task it is admitted over capacity, as [`Queue::enqueue`](crate::Queue::enqueue) is.
    ///
    /// An event with no subscriber is accepted, counted, and warned about once.
    ///
    /// # Errors
    ///
    /// If the host is shutting down, or the event is a duplicate. With a store or broker, also if
    /// the event cannot be serialized, is larger than `bus.max_payload`, or is not confirmed in
    /// time. [`Error::may_have_been_stored`] tells whether it was refused for certain.
    ///
    /// # Cancel safety
    ///
    /// The event reaches all subscribers or none, even if the future is dropped.
    #[inline]
    pub fn publish<E: Event>(
        &self,
        event: impl Into<Publication<E>>,
    ) -> impl Future<Output = Result<EventId, Error>> + Send {
        self.send(event.into(), WhenFull::Wait)
    }

    /// As [`publish`](Self::publish), but never waits for room.
    ///
    /// # Errors
    ///
    /// Also if a subscriber's backlog [is full](Error::is_full). Then no subscriber gets the event.
    #[inline]
    pub fn try_publish<E: Event>(
        &self,
        event: impl Into<Publication<E>>,
    ) -> impl Future<Output = Result<EventId, Error>> + Send {
        self.send(event.into(), WhenFull::Refuse)
    }

    /// Publishes events in order, and gives the ids of those accepted. Duplicates are left out.
    ///
    /// A SQL store takes them in one transaction, unless the event has a `local` subscriber.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Self::publish). In memory the earlier events stay published, and the
    /// error says how many they are.
    pub fn publish_all<E: Event>(
        &self,
        events: impl IntoIterator<Item: Into<Publication<E>>>,
    ) -> impl Future<Output = Result<Vec<EventId>, Error>> + Send {
        // Collected, so that the future does not hold an iterator that may not be `Send`.
        self.send_all(events.into_iter().map(Into::into).collect())
    }

    /// Publishes an event as part of the caller's transaction: it is delivered only if that
    /// commits.
    ///
    /// The transaction must be on the store's database. For an event that travels through RabbitMQ
    /// this is an outbox: after the commit it reaches the broker at least once.
    ///
    /// # Errors
    ///
    /// Those of [`publish`](Self::publish); also if the host has no store of this kind, or the
    /// event has a `local` subscriber, which cannot learn of the commit.
    pub async fn publish_in<E: Event>(
        &self,
        transaction: &mut impl Connection,
        event: impl Into<Publication<E>>,
    ) -> Result<EventId, Error> {
        let (router, transaction) = (&self.0.router, transaction.as_transaction());
        let store = router.store_for(&transaction)?;
        self.0.check_open()?;
        if let Some(inbox) = self.local_inboxes::<E>()?.first() {
            let name = inbox.name();
            let message = format!(
                "subscriber {name:?} is local, and cannot take an event from a transaction"
            );
            return Err(Error::new(ErrorKind::Setup, message));
        }
        let message =
            self.message(event.into(), Micros::now(), store.capabilities().keeps_values)?;
        let id = message.envelope.id;
        let result = router.publish_in(transaction, message).await?;
        // A duplicate is stored after all, if the event that it repeats starts before the commit.
        self.check_result(E::NAME, result).map(|()| id).map_err(|error| error.maybe_stored(true))
    }

    #[inline]
    async fn send<E: Event>(
        &self,
        publication: Publication<E>,
        when_full: WhenFull,
    ) -> Result<EventId, Error> {
        // A publisher that never has to wait must still let its thread run other tasks.
        tokio::task::coop::consume_budget().await;
        self.0.check_open()?;
        let (router, local) = (&self.0.router, self.local_inboxes::<E>()?);
        if let Some(remote) = router.remote_for(E::NAME) {
            // Boxed, so that publishing in memory does not carry its state.
            return Box::pin(self.send_remote(remote, publication, !local.is_empty(), when_full))
                .await;
        }
        let envelope = Envelope::new(Micros::now(), publication.options);
        let id = envelope.id;
        let result = if local.is_empty() {
            PublishResult::Unheard
        } else {
            let reservation = router.memory.reserve(local, envelope.placement(), when_full).await?;
            reservation.deliver(Delivery { envelope, payload: Arc::new(publication.event) })
        };
        self.check_result(E::NAME, result).map(|()| id)
    }

    async fn send_remote<E: Event>(
        &self,
        remote: &Arc<dyn Backend>,
        publication: Publication<E>,
        has_local: bool,
        when_full: WhenFull,
    ) -> Result<EventId, Error> {
        let keeps_value = has_local || remote.capabilities().keeps_values;
        let message = self.message(publication, Micros::now(), keeps_value)?;
        let (id, router) = (message.envelope.id, &self.0.router);
        let result = if has_local {
            router
                .publish_mixed(remote, Message { keep_unheard: false, ..message }, when_full)
                .await?
        } else {
            router.publish(&**remote, vec![message]).await?[0]
        };
        self.check_result(E::NAME, result).map(|()| id)
    }

    async fn send_all<E: Event>(&self, events: Vec<Publication<E>>) -> Result<Vec<EventId>, Error> {
        let mut ids = Vec::with_capacity(events.len());
        if let Some(remote) = self.0.router.remote_for(E::NAME)
            && self.local_inboxes::<E>()?.is_empty()
            && !events.is_empty()
        {
            self.0.check_open()?;
            let (now, keeps_values) = (Micros::now(), remote.capabilities().keeps_values);
            let messages = events.into_iter().map(|each| self.message(each, now, keeps_values));
            let messages = messages.collect::<Result<Vec<_>, _>>()?;
            ids.extend(messages.iter().map(|message| message.envelope.id));
            let mut results = self.0.router.publish(&**remote, messages).await?.into_iter();
            ids.retain(|_| results.next().is_some_and(|it| self.check_result(E::NAME, it).is_ok()));
            return Ok(ids);
        }
        for event in events {
            match self.send(event, WhenFull::Wait).await {
                Ok(id) => ids.push(id),
                Err(error) if error.is_duplicate() => {}
                Err(error) => {
                    let count =
                        |cause: &str| format!("{cause}, after {} events were published", ids.len());
                    return Err(error.reworded(count).maybe_stored(!ids.is_empty()));
                }
            }
        }
        Ok(ids)
    }

    /// The subscribers that this event reaches in memory.
    #[inline]
    fn local_inboxes<E: Event>(&self) -> Result<&[Inbox], Error> {
        let local = self.0.router.memory.inboxes(E::NAME);
        match local.first().map(Inbox::event_type).or_else(|| self.0.event_types.get(E::NAME)) {
            Some(known) if known.id != TypeId::of::<E>() => Err(known.clash(type_name::<E>())),
            _ => Ok(local),
        }
    }

    fn message<E: Event>(
        &self,
        Publication { event, options }: Publication<E>,
        now: Micros,
        keeps_value: bool,
    ) -> Result<Message, Error> {
        let payload = encode(&event)?;
        check_size(&payload, self.0.config.max_payload)?;
        Ok(Message {
            keep_unheard: E::KEEP_UNHEARD,
            value: keeps_value.then(|| (Arc::new(event) as _, EventType::of::<E>().decode)),
            ..Message::new(Envelope::new(now, options), E::NAME, None, payload)
        })
    }

    /// Counts an event with no subscriber, and makes an error of a duplicate.
    #[inline]
    pub(super) fn check_result(&self, event: &str, result: PublishResult) -> Result<(), Error> {
        match result {
            PublishResult::Accepted => {}
            PublishResult::Unheard => self.0.note_unheard(event),
            PublishResult::Duplicate => {
                let message = format!("an event {event:?} with this unique key is already waiting");
                return Err(Error::new(ErrorKind::Duplicate, message));
            }
        }
        Ok(())
    }
}
