//! Publishing.

use std::any::{TypeId, type_name};
use std::sync::Arc;

use super::event::Micros;
use super::fan_out::Reservation;
use super::json::Request;
use super::{Bus, Delivery, Event, EventId, Filter, Publication, SubscriberLine, WhenFull};
use crate::error::{Error, ErrorKind};
use crate::queue::line::Placement;

impl Bus {
    /// Hands an event, or a [`Publication`], to all its subscribers. No handler runs on the
    /// caller's task.
    ///
    /// It waits only while a subscriber's line is full and moving. Once a full line has stood still
    /// for `bus.stall_timeout`, that subscriber's new deliveries become failure records until it
    /// moves again. On a job's or handler's own task it is admitted over capacity, as
    /// [`Queue::enqueue`](crate::Queue::enqueue) is.
    ///
    /// An event with no subscriber is accepted, counted, and warned about once.
    ///
    /// # Errors
    ///
    /// If the host is shutting down, or the event is a duplicate.
    ///
    /// # Cancel safety
    ///
    /// The event reaches all subscribers or none, even if the future is dropped.
    #[inline]
    pub async fn publish<E: Event>(
        &self,
        event: impl Into<Publication<E>>,
    ) -> Result<EventId, Error> {
        self.send(event.into(), WhenFull::Wait).await
    }

    /// As [`publish`](Self::publish), but never waits for room.
    ///
    /// # Errors
    ///
    /// Also if a subscriber's line [is full](Error::is_full). Then no subscriber gets the event.
    #[inline]
    pub async fn try_publish<E: Event>(
        &self,
        event: impl Into<Publication<E>>,
    ) -> Result<EventId, Error> {
        self.send(event.into(), WhenFull::Refuse).await
    }

    /// Publishes events in order, and gives the ids of those accepted. Duplicates are left out.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Self::publish). In memory the earlier events stay published, and the
    /// error says how many they are.
    pub async fn publish_all<E: Event>(
        &self,
        events: impl IntoIterator<Item: Into<Publication<E>>>,
    ) -> Result<Vec<EventId>, Error> {
        let mut ids = Vec::new();
        for event in events {
            match self.publish(event).await {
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

    /// Publishes an event from JSON: a failure record, or a whole log line that holds one.
    ///
    /// Only `event` and `payload` are needed. With `subscriber` it runs that one; without, all of
    /// them. A replay keeps `id` and `published_at`, and takes the record off the dead letters.
    ///
    /// # Errors
    ///
    /// Bad JSON, an unknown event or subscriber, or a payload that does not fit its type, is larger
    /// than `bus.max_payload` or is nested more than 127 levels deep. The error is logged too.
    pub async fn publish_json(&self, json: &str) -> Result<EventId, Error> {
        let published =
            async { self.send_json(Request::parse(json, self.routes.config.max_payload)?).await };
        published.await.inspect_err(|error| {
            tracing::error!(target: "sidework", error = error.to_string(), "cannot publish from JSON");
        })
    }

    #[inline]
    async fn send<E: Event>(
        &self,
        publication: Publication<E>,
        when_full: WhenFull,
    ) -> Result<EventId, Error> {
        // A publisher that never finds a line full must still let its thread run other tasks.
        tokio::task::coop::consume_budget().await;
        let Publication { event, placement } = publication;
        let routes = &self.routes;
        routes.check_open()?;
        let published_at = Micros::now();
        let delivery =
            Delivery { id: EventId::new(published_at), published_at, event: Arc::new(event) };
        let id = delivery.id;
        #[cfg(feature = "testing")]
        if let Some(recording) = &routes.recording {
            recording.lock().push((E::NAME, delivery.event));
            return Ok(id);
        }
        match routes.topics.get(E::NAME) {
            None => routes.note_unheard(E::NAME),
            Some(topic) if topic.event.id != TypeId::of::<E>() => {
                return Err(topic.event.clash(type_name::<E>()));
            }
            Some(topic) => {
                if self
                    .reserve(&topic.lines, &placement, when_full)
                    .await?
                    .deliver(delivery, &placement)
                    == 0
                {
                    return Err(duplicate(E::NAME));
                }
            }
        }
        Ok(id)
    }

    async fn send_json(&self, request: Request) -> Result<EventId, Error> {
        self.routes.check_open()?;
        let (lines, delivery, placement) = self.resolve(&request)?;
        let id = delivery.id;
        let reservation = self.reserve(lines, &placement, WhenFull::Wait).await?;
        // Before delivering: the replay may fail into a new record at once.
        self.routes.letters.discard(&Filter {
            id: Some(id),
            subscriber: request.subscriber,
            ..Filter::all()
        });
        reservation.deliver(delivery, &placement);
        Ok(id)
    }

    /// The lines in this process that a request means, and what to deliver to them.
    pub(super) fn resolve(
        &self,
        request: &Request,
    ) -> Result<(&[SubscriberLine], Delivery, Placement), Error> {
        let topics = &self.routes.topics;
        let topic = topics.get(request.event.as_str());
        let topic = topic.ok_or_else(|| Error::unknown("event", &request.event, topics.keys()))?;
        let lines = match &request.subscriber {
            None => &topic.lines,
            Some(name) => topic
                .lines
                .iter()
                .find(|line| *line.name == **name)
                .map(std::slice::from_ref)
                .ok_or_else(|| {
                    let what = format!("subscriber of {:?}:", request.event);
                    Error::unknown(&what, name, topic.lines.iter().map(|line| &line.name))
                })?,
        };
        let published_at = request.published_at.unwrap_or_else(Micros::now);
        let delivery = Delivery {
            id: request.id.unwrap_or_else(|| EventId::new(published_at)),
            published_at,
            event: (topic.event.decode)(&request.payload)?,
        };
        Ok((
            lines,
            delivery,
            Placement { key: request.key.as_deref().map(Arc::from), ..Placement::default() },
        ))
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

fn duplicate(event: &str) -> Error {
    Error::new(
        ErrorKind::Duplicate,
        format!("an event {event:?} with this unique key is already waiting"),
    )
}
