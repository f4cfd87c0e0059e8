//! Publishing.

use std::any::{TypeId, type_name};
use std::sync::Arc;

use super::event::{Micros, encode};
use super::fan_out::Reservation;
use super::json::check_size;
use super::{
    Bus, Delivery, Event, EventId, Fate, Message, Payload, Publication, SubscriberLine, WhenFull,
};
use crate::error::{Error, ErrorKind};
use crate::queue::line::Placement;

impl Bus {
    /// Hands an event, or a [`Publication`], to all its subscribers. No handler runs on the
    /// caller's task.
    ///
    /// With a store or broker, `Ok` means that the event would survive a power cut.
    ///
    /// In memory it waits only while a subscriber's line is full and moving. Once a full line has
    /// stood still for `bus.stall_timeout`, and not for its rate limit, that subscriber's new
    /// deliveries become failure records until it moves again. On a job's or handler's own task it is
    /// admitted over capacity, as [`Queue::enqueue`](crate::Queue::enqueue) is.
    ///
    /// An event with no subscriber is accepted, counted, and warned about once.
    ///
    /// # Errors
    ///
    /// If the host is shutting down, or the event is a duplicate. With a store or broker, also if the
    /// event cannot be serialized, is larger than `bus.max_payload`, or is not confirmed in time; in
    /// that last case it may have been stored all the same.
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
    /// Also if a subscriber's line [is full](Error::is_full). Then no subscriber gets the event.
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

    async fn send_all<E: Event>(&self, events: Vec<Publication<E>>) -> Result<Vec<EventId>, Error> {
        let mut ids = Vec::with_capacity(events.len());
        if let Some(store) = self.routes.remote_for(E::NAME)
            && self.local_lines::<E>()?.is_empty()
            && !events.is_empty()
        {
            self.routes.check_open()?;
            let now = Micros::now();
            let message =
                |each: Publication<E>| self.message(&each.event, each.placement, now, false);
            let messages = events.into_iter().map(message).collect::<Result<Vec<_>, _>>()?;
            ids.extend(messages.iter().map(|message| message.id));
            let mut fates = store.publish(messages).await?.into_iter();
            ids.retain(|_| {
                fates.next().is_some_and(|fate| self.report_fate(E::NAME, fate).is_ok())
            });
            return Ok(ids);
        }
        for event in events {
            match self.send(event, WhenFull::Wait).await {
                Ok(id) => ids.push(id),
                Err(error) if error.is_duplicate() => {}
                Err(error) => {
                    let message = format!("{error}, after {} events were published", ids.len());
                    return Err(Error::new(error.kind(), message));
                }
            }
        }
        Ok(ids)
    }

    #[inline]
    async fn send<E: Event>(
        &self,
        publication: Publication<E>,
        when_full: WhenFull,
    ) -> Result<EventId, Error> {
        // A publisher that never finds a line full must still let its thread run other tasks.
        tokio::task::coop::consume_budget().await;
        self.routes.check_open()?;
        let lines = self.local_lines::<E>()?;
        let Publication { event, placement } = publication;
        let published_at = Micros::now();
        if let Some(store) = self.routes.remote_for(E::NAME) {
            let message = self.message(&event, placement, published_at, !lines.is_empty())?;
            if !lines.is_empty() {
                return self
                    .send_to_both(Arc::clone(store), message, Arc::new(event), when_full)
                    .await;
            }
            let id = message.id;
            let fates = store.publish(vec![message]).await?;
            return self.report_fate(E::NAME, fates[0]).map(|()| id);
        }
        let id = EventId::new(published_at);
        #[cfg(feature = "testing")]
        if let Some(recording) = &self.routes.recording {
            super::check_round_trip(&event)?;
            recording.lock().push((E::NAME, Arc::new(event)));
            return Ok(id);
        }
        if lines.is_empty() {
            return self.report_fate(E::NAME, Fate::Unheard).map(|()| id);
        }
        let reservation = self.reserve(lines, &placement, when_full).await?;
        let delivery = Delivery { id, published_at, payload: Payload::Shared(Arc::new(event)) };
        match reservation.deliver(delivery, &placement) {
            0 => self.report_fate(E::NAME, Fate::Duplicate).map(|()| id),
            _ => Ok(id),
        }
    }

    /// The subscribers that this event reaches in memory.
    #[inline]
    fn local_lines<E: Event>(&self) -> Result<&[SubscriberLine], Error> {
        match self.routes.topics.get(E::NAME) {
            Some(topic) if topic.event.id != TypeId::of::<E>() => {
                Err(topic.event.clash(type_name::<E>()))
            }
            topic => Ok(topic.map_or(&[], |topic| &topic.local)),
        }
    }

    fn message<E: Event>(
        &self,
        event: &E,
        placement: Placement,
        now: Micros,
        is_heard: bool,
    ) -> Result<Message, Error> {
        let payload = encode(event)?;
        check_size(&payload, self.routes.config.max_payload)?;
        Ok(Message {
            id: EventId::new(now),
            event: E::NAME.into(),
            subscriber: None,
            published_at: now,
            payload,
            placement,
            keep_unheard: E::KEEP_UNHEARD && !is_heard,
        })
    }

    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub(crate) fn message_for_transaction<E: Event>(
        &self,
        event: &E,
        placement: Placement,
    ) -> Result<Message, Error> {
        self.routes.check_open()?;
        if let Some(line) = self.local_lines::<E>()?.first() {
            let message = format!(
                "subscriber {:?} is local, and cannot take an event from a transaction",
                line.name
            );
            return Err(Error::new(ErrorKind::Setup, message));
        }
        self.message(event, placement, Micros::now(), false)
    }

    pub(crate) fn report_fate(&self, event: &str, fate: Fate) -> Result<(), Error> {
        match fate {
            Fate::Accepted => {}
            Fate::Unheard => self.routes.note_unheard(event),
            Fate::Duplicate => {
                let message = format!("an event {event:?} with this unique key is already waiting");
                return Err(Error::new(ErrorKind::Duplicate, message));
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn reserve<'a>(
        &self,
        lines: &'a [SubscriberLine],
        placement: &Placement,
        when_full: WhenFull,
    ) -> impl Future<Output = Result<Reservation<'a>, Error>> {
        Reservation::make(lines, placement, when_full, self.routes.config.stall_timeout)
    }

    /// Delivers to one line, if it has room now.
    pub(crate) async fn deliver_to(
        &self,
        line: &SubscriberLine,
        delivery: Delivery,
    ) -> Result<(), Error> {
        let placement = Placement::default();
        self.reserve(std::slice::from_ref(line), &placement, WhenFull::Refuse)
            .await?
            .deliver(delivery, &placement);
        Ok(())
    }
}
