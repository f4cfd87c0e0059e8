//! Dead letters in the error queue, which other services share.
//!
//! AMQP can only read a queue by taking from it. A scan holds the messages unacknowledged, and
//! closing its channel puts those that it did not acknowledge back in their places.

use std::time::Duration;

use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicGetOptions};
use lapin::types::ShortString;
use tokio::sync::MutexGuard;

use super::parked::Parked;
use super::sender::Confirmed;
use super::topology::inspect_queue;
use super::{Shared, wire};
use crate::bus::{Cursor, FailureRecord, Filter, Replayed};
use crate::error::{Error, ErrorKind};

/// How far a listing reads, and the most that it keeps.
pub(super) const MOST_LISTED: u32 = 1000;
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
    pub(super) async fn list_letters(&self, filter: &Filter) -> Result<Vec<FailureRecord>, Error> {
        let mut scan = Scan::begin(self, MOST_LISTED).await?;
        let (mut records, mut bytes) = (Vec::new(), 0);
        while bytes < MOST_BYTES
            && let Some(found) = scan.next(filter).await?
        {
            bytes += found.parked.letter.body.len();
            records.push(found.record);
        }
        scan.end().await.map(|()| records)
    }

    /// Replays or discards what matches among the first `most` messages.
    pub(super) async fn clear_letters(
        &self,
        filter: &Filter,
        replays: bool,
        most: u32,
    ) -> Result<Replayed, Error> {
        // "All" must not mean the failures of other services.
        let is_aimed = filter.subscriber.is_some() || filter.id.is_some();
        let mut scan = Scan::begin(self, most).await?;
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
            published_at: letter.published_at().unwrap_or(*failed_at).into(),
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
