//! Listing, replaying and discarding dead letters, wherever they are kept.

use std::collections::BTreeMap;

use super::Bus;
use crate::backend::{Action, Applied, PublishResult};
use crate::error::{Error, ErrorKind};
use crate::event::{ErrorGroup, EventId, FailureRecord, Filter, Message, Replayed, read_record};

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
            let (message, other_subscribers) = read_record(json, self.0.config.max_payload)?;
            // One subscriber that is gone must not keep the record from the others.
            let (mut first_error, mut is_any_sent) = (None, false);
            for subscriber in other_subscribers.into_iter().map(Some) {
                let sent = self.resend(Message { subscriber, ..message.clone() }).await;
                is_any_sent |= sent.as_ref().map_or_else(Error::may_have_been_stored, |_| true);
                first_error = first_error.or(sent.err());
            }
            let id = self.resend(message).await.map_err(|error| error.maybe_stored(is_any_sent))?;
            first_error.map_or(Ok(id), |error| Err(error.maybe_stored(true)))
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
        self.0.router.find(filter, limit).await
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
        self.0.router.count_groups(filter, limit).await
    }

    /// How many dead letters each subscriber has. It reads no message, so it suits metrics and
    /// alerts.
    ///
    /// Under `None` are the events that had no subscriber, and all that RabbitMQ's error queue
    /// holds.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn dead_letter_counts(&self) -> Result<BTreeMap<Option<String>, u64>, Error> {
        self.0.router.count_all().await
    }

    /// How many dead letters lie beyond the reach of listing and counting, which read only the
    /// first 100,000 messages of RabbitMQ's error queue. Replaying and discarding do reach them.
    ///
    /// # Errors
    ///
    /// If the broker fails.
    pub async fn unlisted_dead_letters(&self) -> Result<u64, Error> {
        self.0.router.count_unlisted().await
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
        self.0.check_open()?;
        let Applied { done, skipped } = self.0.router.apply(filter, Action::Replay).await?;
        Ok(Replayed { replayed: done, skipped })
    }

    /// Deletes the dead letters that match, and gives their number.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn discard(&self, filter: &Filter) -> Result<u64, Error> {
        Ok(self.0.router.apply(filter, Action::Discard).await?.done)
    }

    async fn resend(&self, mut message: Message) -> Result<EventId, Error> {
        self.0.check_open()?;
        // A payload that is known not to fit is refused here, and does not fail later.
        if let Some(event_type) = self.0.event_types.get(&*message.event) {
            message.value = Some(((event_type.decode)(&message.payload)?, event_type.decode));
        }
        let (id, event, subscriber) =
            (message.envelope.id, message.event.clone(), message.subscriber.clone());
        match self.0.router.resend(message, self.0.config.max_payload).await? {
            PublishResult::Accepted => Ok(id),
            _ => Err(self.no_subscriber(&event, subscriber.as_deref())),
        }
    }

    fn no_subscriber(&self, event: &str, subscriber: Option<&str>) -> Error {
        match subscriber {
            _ if self.0.router.remote_for(event).is_some() => {
                let named = subscriber.map(|name| format!(" {name:?}")).unwrap_or_default();
                let message = format!(
                    "unknown event or subscriber: event {event:?} has no subscriber{named}"
                );
                Error::new(ErrorKind::NotFound, message)
            }
            Some(name) if self.0.event_types.contains_key(event) => {
                let known = self.0.router.memory.inboxes(event).iter().map(|inbox| inbox.name());
                Error::unknown(&format!("subscriber of {event:?}:"), name, known)
            }
            _ => Error::unknown("event", event, self.0.event_types.keys()),
        }
    }
}
