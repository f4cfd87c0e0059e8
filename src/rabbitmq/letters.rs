//! Dead letters in the error queue, which other services share.
//!
//! AMQP can only read a queue by taking from it. A scan holds the messages unacknowledged, and
//! closing its channel puts those that it did not acknowledge back in their places.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicGetOptions};
use lapin::types::ShortString;
use tokio::sync::MutexGuard;

use super::parked::Parked;
use super::sender::Confirmed;
use super::topology::inspect_queue;
use super::wire::{self, Letter};
use super::{Shared, publish};
use crate::bus::{Cursor, ErrorGroup, FailureRecord, Fate, Filter, Message, Replayed};
use crate::error::{Error, ErrorKind};

/// How far a listing reads, and the most that it keeps.
const MOST_LISTED: u32 = 10_000;
const MOST_BYTES: usize = 64 << 20;

struct Scan<'a> {
    shared: &'a Shared,
    channel: Channel,
    /// What comes later, such as a replay that failed again, is left alone.
    left: u32,
    /// Two scans would each miss what the other holds.
    _alone: MutexGuard<'a, ()>,
}

struct Found {
    tag: u64,
    parked: Parked,
    record: FailureRecord,
    is_ours: bool,
}

impl<'a> Scan<'a> {
    async fn begin(shared: &'a Shared, most: u32) -> Result<Self, Error> {
        let _alone = shared.scanning.lock().await;
        let channel = shared.channel().await?;
        let queue =
            shared.consuming.in_time(inspect_queue(&channel, &shared.config.error_queue)).await?;
        Ok(Self {
            shared,
            channel,
            left: queue.map_or(0, |queue| queue.message_count().min(most)),
            _alone,
        })
    }

    async fn next(&mut self, filter: &Filter) -> Result<Option<Found>, Error> {
        while self.left > 0 {
            self.left -= 1;
            let get = self.channel.basic_get(
                self.shared.config.error_queue.as_str().into(),
                BasicGetOptions::default(),
            );
            let Some(message) = self.shared.consuming.in_time(get).await? else { break };
            let found = Parked::read(&message.delivery)
                .map(|parked| self.shared.describe(&message.delivery, parked));
            if let Some(found) = found.filter(|found| filter.matches(&found.record)) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    async fn remove(&self, found: &Found) -> Result<(), Error> {
        self.shared
            .consuming
            .in_time(self.channel.basic_ack(found.tag, BasicAckOptions::default()))
            .await
    }

    async fn end(self) -> Result<(), Error> {
        if !self.channel.status().connected() {
            return Ok(());
        }
        // The broker answers a close before it has put the messages back. It takes this in turn
        // with the count that follows, so the next scan finds them all.
        let give_back = async {
            self.channel
                .basic_nack(0, lapin::options::BasicNackOptions { multiple: true, requeue: true })
                .await?;
            inspect_queue(&self.channel, &self.shared.config.error_queue).await?;
            self.channel.close(200, "done".into()).await
        };
        self.shared.consuming.in_time(give_back).await
    }
}

impl Shared {
    /// The newest that match.
    pub(super) async fn list_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error> {
        let mut scan = Scan::begin(self, MOST_LISTED).await?;
        let (mut records, mut bytes) = (BTreeMap::new(), 0);
        while let Some(Found { tag, record, .. }) = scan.next(filter).await? {
            bytes += record.payload_size();
            records.insert((record.cursor, tag), record);
            while (records.len() > limit || bytes > MOST_BYTES && records.len() > 1)
                && let Some((_, oldest)) = records.pop_first()
            {
                bytes -= oldest.payload_size();
            }
        }
        scan.end().await.map(|()| records.into_values().rev().collect())
    }

    pub(super) async fn group_letters(&self, filter: &Filter) -> Result<Vec<ErrorGroup>, Error> {
        let (mut scan, mut records) = (Scan::begin(self, MOST_LISTED).await?, Vec::new());
        while let Some(Found { record, .. }) = scan.next(filter).await? {
            records.push(FailureRecord { payload: None, ..record });
        }
        scan.end().await.map(|()| ErrorGroup::count(&records))
    }

    pub(super) async fn unlisted_letters(&self) -> Result<u64, Error> {
        let scan = Scan::begin(self, u32::MAX).await?;
        let unlisted = scan.left.saturating_sub(MOST_LISTED);
        scan.end().await.map(|()| unlisted.into())
    }

    /// Sends a failure record again, and removes the dead letters that it stands for.
    pub(super) async fn resend(&self, message: Message) -> Result<Fate, Error> {
        publish::check(&message)?;
        let (id, subscriber) = (Some(message.id), message.subscriber.clone());
        let filter = Filter { id, subscriber, ..Filter::all().event(&*message.event) };
        let (mut scan, mut earlier) = (Scan::begin(self, MOST_LISTED).await?, Vec::new());
        while let Some(found) = scan.next(&filter).await? {
            earlier.push(found);
        }
        // An id that comes from a correlation id may be shared by other events. A payload that
        // matches no letter has been corrected, and replaces them only if they are all the same.
        let value = |json: &str| serde_json::from_str::<serde_json::Value>(json).ok();
        let sent = value(&message.payload);
        if earlier.iter().any(|found| found.record.payload != earlier[0].record.payload) {
            earlier.retain(|found| found.record.payload.as_deref().and_then(value) == sent);
        }
        // One run stands for one dead letter of each subscriber.
        let mut subscribers = BTreeSet::new();
        earlier.retain(|found| subscribers.insert(found.record.subscriber.clone()));
        let fate = async {
            let fate = self.send_record(message, earlier.last().map(|found| &found.parked)).await?;
            for found in earlier.iter().filter(|_| fate == Fate::Accepted) {
                scan.remove(found).await?;
            }
            Ok(fate)
        };
        let fate = fate.await;
        scan.end().await.and(fate)
    }

    async fn send_record(&self, message: Message, parked: Option<&Parked>) -> Result<Fate, Error> {
        let Some(subscriber) = &message.subscriber else {
            return Ok(self.publish(vec![message]).await?[0]);
        };
        let binding = self.binding_of(subscriber).await?;
        let queue = binding.filter(|each| each.event == message.event).map(|each| each.queue);
        let Some(queue) = queue.or_else(|| Some(parked?.queue.clone())) else {
            return Ok(Fate::Unheard);
        };
        let letter = match parked {
            // A record has neither the headers nor the .NET subtype.
            Some(parked) => Letter { body: message.payload.into(), ..parked.letter.clone() },
            None => {
                let route = &self.routes[&*message.event];
                Letter::of(message, route)
            }
        };
        let copy = letter.to_queue(ShortString::truncated(&queue), 0, Duration::ZERO);
        match self.send(&self.copies, copy).await? {
            Confirmed::Queued => Ok(Fate::Accepted),
            Confirmed::Returned => {
                Err(Error::new(ErrorKind::NotFound, format!("the queue {queue:?} is gone")))
            }
        }
    }

    /// Replays or discards what matches.
    pub(super) async fn clear_letters(
        &self,
        filter: &Filter,
        replays: bool,
    ) -> Result<Replayed, Error> {
        // "All" must not mean the failures of other services.
        let is_aimed = filter.subscriber.is_some() || filter.id.is_some() || filter.at.is_some();
        let mut scan = Scan::begin(self, u32::MAX).await?;
        let (mut done, mut lost_queue) = (Replayed::default(), None);
        while let Some(found) = scan.next(filter).await? {
            if !found.is_ours && !is_aimed {
                done.skipped += 1;
            } else if replays && self.send_again(&found.parked).await? == Confirmed::Returned {
                done.skipped += 1;
                lost_queue =
                    Some(found.parked.queue).filter(|queue| !queue.is_empty()).or(lost_queue);
            } else {
                scan.remove(&found).await?;
                done.replayed += 1;
                // Messages that are the same to the byte have the same cursor.
                if filter.at.is_some() {
                    break;
                }
            }
        }
        scan.end().await?;
        match lost_queue {
            None => Ok(done),
            Some(queue) => {
                let Replayed { replayed, skipped } = done;
                let message = format!(
                    "the queue {queue:?} is gone; {skipped} dead letters were kept, and {replayed} replayed"
                );
                Err(Error::new(ErrorKind::NotFound, message))
            }
        }
    }

    /// Goes by the default exchange, as Hosepipe does, so that only the queue that failed gets it.
    async fn send_again(&self, parked: &Parked) -> Result<Confirmed, Error> {
        let Parked { letter, queue, origin, .. } = parked;
        let route = origin.as_ref().and_then(|origin| self.routes.get(&origin.event));
        let message = match route {
            _ if !queue.is_empty() => {
                letter.to_queue(ShortString::truncated(queue), 0, Duration::ZERO)
            }
            Some(route) => letter.to_exchange(route),
            None => return Ok(Confirmed::Returned),
        };
        self.send(&self.copies, message).await
    }

    fn describe(&self, delivery: &lapin::message::Delivery, parked: Parked) -> Found {
        let Parked { letter, queue, origin, failed_at, .. } = &parked;
        let ours = origin.as_ref().filter(|origin| origin.service == self.config.service());
        let type_name =
            letter.properties.kind().as_ref().map(ShortString::as_str).unwrap_or_default();
        let known_event = self
            .routes
            .iter()
            .find(|(_, route)| route.type_name == type_name)
            .map(|(event, _)| event);
        // A record's payload is JSON, so a body that is not stands there as a string.
        let payload = wire::payload_of(&letter.body);
        let is_json = serde_json::from_str::<&serde_json::value::RawValue>(payload).is_ok();
        let record = FailureRecord {
            id: letter.id,
            event: ours
                .map(|origin| &origin.event)
                .or(known_event)
                .map_or(type_name, String::as_str)
                .to_owned(),
            subscriber: match ours {
                Some(origin) => origin.subscriber.clone(),
                None => Some(queue.clone()).filter(|queue| !queue.is_empty()),
            },
            other_subscribers: Vec::new(),
            published_at: letter.published_at().unwrap_or(*failed_at).into(),
            due_at: None,
            attempts: origin.as_ref().map_or(1, |origin| origin.attempts),
            error: parked.error.clone(),
            key: None,
            payload: Some(if is_json {
                payload.to_owned()
            } else {
                serde_json::Value::from(payload).to_string()
            }),
            // The same at every scan, and different for failures of the same instant.
            cursor: Cursor {
                time: *failed_at,
                serial: (wire::id_from(&delivery.data).0.as_u64_pair().1 >> 2) as i64,
            },
        };
        Found { tag: delivery.delivery_tag, is_ours: ours.is_some(), record, parked }
    }
}
