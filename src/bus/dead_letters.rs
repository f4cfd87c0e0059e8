//! Listing, replaying and discarding dead letters, wherever they are kept.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::event::Micros;
use super::json::{Request, check_size};
use super::{
    Bus, Delivery, ErrorGroup, EventId, FailureRecord, Fate, Filter, Message, Payload, Replayed,
    SubscriberLine, WhenFull,
};
use crate::error::{Error, ErrorKind};
use crate::queue::line::{Due, Placement};
use crate::work::wall_time;

impl Bus {
    /// Publishes an event from JSON: a failure record, or a whole log line that holds one.
    ///
    /// Only `event` and `payload` are needed. With `subscriber` it runs that one; without, all of
    /// them. A replay keeps `id` and `published_at`, waits for `due_at`, and takes the record off
    /// the dead letters.
    ///
    /// # Errors
    ///
    /// Bad JSON, an unknown event or subscriber, or a payload that does not fit its type, is larger
    /// than `bus.max_payload` or is nested more than 127 levels deep. The error is logged too.
    /// A record that stays in memory may be larger, as its event could.
    pub async fn publish_json(&self, json: &str) -> Result<EventId, Error> {
        let published = async {
            let mut request = Request::parse(json, self.routes.config.max_payload)?;
            // One subscriber that is gone must not keep the record from the others.
            let mut first_error = None;
            for subscriber in std::mem::take(&mut request.other_subscribers) {
                let own = Request { subscriber: Some(subscriber), ..request.clone() };
                first_error = first_error.or(self.send_json(own).await.err());
            }
            let id = self.send_json(request).await?;
            first_error.map_or(Ok(id), Err)
        };
        published.await.inspect_err(|error| {
            tracing::error!(target: "sidework", error = error.to_string(), "cannot publish from JSON");
        })
    }

    /// The newest dead letters, newest first.
    ///
    /// A store or broker keeps them until they are replayed or discarded. In memory, at most
    /// `bus.max_dead_letters` are kept, in at most 64 MiB. Older ones are pushed out; each has been
    /// logged, and is counted in the host's statistics.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn dead_letters(&self, limit: usize) -> Result<Vec<FailureRecord>, Error> {
        self.find_dead_letters(&Filter::all(), limit).await
    }

    /// A page of the dead letters that match, newest first. For the next page, pass the last
    /// record's cursor to [`Filter::before`].
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn find_dead_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error> {
        let mut records = self.routes.letters.list(filter, limit);
        for store in self.routes.remotes() {
            records.extend(store.dead_letters(filter, limit).await?);
        }
        records.sort_by_key(|record| Reverse(record.cursor));
        let mut bytes = 0;
        let has_room = |record: &&FailureRecord| {
            let before = bytes;
            bytes += record.payload_size();
            filter.page_bytes.is_none_or(|most| before < most)
        };
        records.truncate(records.iter().take(limit).take_while(has_room).count());
        Ok(records)
    }

    /// The dead letters that match, counted by subscriber and error, the largest groups first.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn dead_letter_groups(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<ErrorGroup>, Error> {
        let mut groups = self.routes.letters.groups(filter);
        for store in self.routes.remotes() {
            groups.extend(store.dead_letter_groups(filter, limit).await?);
        }
        groups.sort_by_key(|group| Reverse(group.count));
        groups.truncate(limit);
        Ok(groups)
    }

    /// How many dead letters each subscriber has. It reads no message, so it suits metrics and alerts.
    ///
    /// Under `None` are the events that had no subscriber, and all that RabbitMQ's error queue holds.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn dead_letter_counts(&self) -> Result<BTreeMap<Option<String>, u64>, Error> {
        let in_memory = self.routes.letters.groups(&Filter::all()).into_iter();
        let mut parts: Vec<_> = in_memory.map(|group| (group.subscriber, group.count)).collect();
        for store in self.routes.remotes() {
            parts.extend(store.dead_letter_counts().await?);
        }
        let mut counts = BTreeMap::new();
        for (subscriber, count) in parts {
            *counts.entry(subscriber).or_default() += count;
        }
        Ok(counts)
    }

    /// How many dead letters lie beyond the reach of listing and counting, which read only the first
    /// 100,000 messages of RabbitMQ's error queue. Replaying and discarding do reach them.
    ///
    /// # Errors
    ///
    /// If the broker fails.
    pub async fn unlisted_dead_letters(&self) -> Result<u64, Error> {
        let mut unlisted = 0;
        for store in self.routes.remotes() {
            unlisted += store.unlisted_dead_letters().await?;
        }
        Ok(unlisted)
    }

    /// Sends each dead letter that matches to its subscriber again, oldest first. One that had no
    /// subscriber goes to those that its event has now.
    ///
    /// One that fails again becomes a new dead letter, which this call leaves alone.
    ///
    /// # Errors
    ///
    /// If the host is shutting down, or the store or broker fails. What was not sent is kept.
    pub async fn replay(&self, filter: &Filter) -> Result<Replayed, Error> {
        self.routes.check_open()?;
        let mut done = self.replay_from_memory(filter).await?;
        for store in self.routes.remotes() {
            let Replayed { replayed, skipped } = store.replay(filter).await?;
            done.replayed += replayed;
            done.skipped += skipped;
        }
        Ok(done)
    }

    /// Deletes the dead letters that match, and gives their number.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn discard(&self, filter: &Filter) -> Result<u64, Error> {
        let mut discarded = self.routes.letters.discard(filter);
        for store in self.routes.remotes() {
            discarded += store.discard(filter).await?;
        }
        Ok(discarded)
    }

    async fn replay_from_memory(&self, filter: &Filter) -> Result<Replayed, Error> {
        let letters = &self.routes.letters;
        let mut done = Replayed::default();
        for cursor in letters.cursors(filter) {
            tokio::task::coop::consume_budget().await;
            let Some(record) = letters.get(cursor) else { continue };
            let message = request_of(record).map(message_of);
            let Some((Ok((lines, Some(delivery))), message)) =
                message.map(|message| (self.resolve(&message), message))
            else {
                done.skipped += 1;
                continue;
            };
            let reservation = self.reserve(lines, &message.placement, WhenFull::Wait).await?;
            // Of two replays at once, only the one that removes the record sends it.
            if letters.remove(cursor) {
                reservation.deliver(delivery, &message.placement);
                done.replayed += 1;
            }
        }
        Ok(done)
    }

    async fn send_json(&self, request: Request) -> Result<EventId, Error> {
        self.routes.check_open()?;
        let message = message_of(request);
        let (lines, delivery) = self.resolve(&message)?;
        let (id, placement) = (message.id, message.placement.clone());
        let (event, subscriber) = (message.event.to_string(), message.subscriber.clone());
        let payload =
            delivery.as_ref().filter(|_| !lines.is_empty()).map(|_| message.payload.clone());
        let reservation = self.reserve(lines, &placement, WhenFull::Wait).await?;
        let store =
            self.routes.remote_for(&event).filter(|_| subscriber.is_none() || lines.is_empty());
        let is_stored = match store {
            Some(store) => {
                check_size(&message.payload, self.routes.config.max_payload)?;
                store.resend(message).await? == Fate::Accepted
            }
            None => false,
        };
        if lines.is_empty() && !is_stored {
            return Err(self.nobody_for(&event, subscriber.as_deref()));
        }
        if let Some((delivery, payload)) = delivery.zip(payload) {
            // Before delivering: the replay may fail into a new record at once.
            self.routes
                .letters
                .forget(&Filter { subscriber, ..Filter::all().id(id).event(event) }, &payload);
            reservation.deliver(delivery, &placement);
        }
        Ok(id)
    }

    /// The lines in memory that a message is for, and its delivery if this process knows its type.
    fn resolve(&self, message: &Message) -> Result<(&[SubscriberLine], Option<Delivery>), Error> {
        let Some(topic) = self.routes.topics.get(&*message.event) else { return Ok((&[], None)) };
        let lines = match &message.subscriber {
            None => &topic.local,
            Some(name) => topic
                .local
                .iter()
                .find(|line| *line.name == **name)
                .map_or(&[][..], std::slice::from_ref),
        };
        let payload = Payload::Shared((topic.event.decode)(&message.payload)?);
        Ok((lines, Some(Delivery { id: message.id, published_at: message.published_at, payload })))
    }

    fn nobody_for(&self, event: &str, subscriber: Option<&str>) -> Error {
        let routes = &self.routes;
        match subscriber {
            _ if routes.remote_for(event).is_some() => {
                let named = subscriber.map(|name| format!(" {name:?}")).unwrap_or_default();
                Error::new(
                    ErrorKind::NotFound,
                    format!(
                        "unknown event or subscriber: event {event:?} has no subscriber{named}"
                    ),
                )
            }
            Some(name) if routes.topics.contains_key(event) => {
                let of_event =
                    routes.subscribers.values().filter(|line| line.source.event.name == event);
                Error::unknown(
                    &format!("subscriber of {event:?}:"),
                    name,
                    of_event.map(|line| &line.name),
                )
            }
            _ => Error::unknown("event", event, routes.topics.keys()),
        }
    }
}

fn request_of(record: FailureRecord) -> Option<Request> {
    Some(Request {
        id: Some(record.id),
        event: record.event,
        subscriber: record.subscriber,
        other_subscribers: Vec::new(),
        published_at: Some(record.published_at.into()),
        due_at: record.due_at.map(Micros::from),
        key: record.key,
        payload: record.payload?,
    })
}

fn message_of(request: Request) -> Message {
    let published_at = request.published_at.unwrap_or_else(Micros::now);
    let due = request.due_at.map(SystemTime::from).filter(|time| *time > wall_time());
    Message {
        id: request.id.unwrap_or_else(|| EventId::new(published_at)),
        event: request.event.into(),
        subscriber: request.subscriber,
        published_at,
        payload: request.payload,
        placement: Placement {
            key: request.key.map(Arc::from),
            due: due.map(Due::At),
            ..Placement::default()
        },
        keep_unheard: false,
    }
}
