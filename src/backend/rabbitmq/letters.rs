//! Dead letters: in the error queue, which other services share, and in the service's own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use lapin::types::ShortString;

use super::failed::FailedMessage;
use super::message::{self, AmqpMessage};
use super::scan::{Position, Scan, Scanned};
use super::sender::Confirmed;
use super::{Broker, RabbitMq, failure};
use crate::backend::{Action, Applied, PublishResult, Records};
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Cursor, ErrorGroup, FailureRecord, Filter, GroupCounter, Message};

/// How far a listing reads, and the most that it keeps.
const MOST_LISTED: u32 = 100_000;
const MOST_BYTES: usize = 64 << 20;

struct DeadLetter {
    position: Position,
    parked: FailedMessage,
    record: FailureRecord,
    is_ours: bool,
}

#[async_trait]
impl Records for RabbitMq {
    async fn find(&self, filter: &Filter, limit: usize) -> Result<Vec<FailureRecord>> {
        let filter = filter.clone();
        self.scan(|broker| async move { broker.list_letters(&filter, limit).await }).await
    }

    async fn count_groups(&self, filter: &Filter, _: usize) -> Result<Vec<ErrorGroup>> {
        let (filter, mut groups) = (filter.clone(), GroupCounter::default());
        self.scan(|broker| async move {
            broker.for_each_match(&filter, |found| groups.add(&found.record)).await?;
            Ok(groups.into_groups())
        })
        .await
    }

    async fn count_all(&self) -> Result<Vec<(Option<String>, u64)>> {
        Ok(vec![(None, self.count_beyond(0).await?)])
    }

    async fn count_unlisted(&self) -> Result<u64> {
        self.count_beyond(MOST_LISTED).await
    }

    async fn apply(&self, filter: &Filter, action: Action) -> Result<Applied> {
        let filter = filter.clone();
        self.scan(|broker| async move { broker.apply(filter, action).await }).await
    }

    async fn resend(&self, message: Message) -> Result<PublishResult> {
        self.scan(|broker| async move { broker.resend(message).await }).await
    }
}

impl RabbitMq {
    /// Runs a scan on a task of its own. If it ended with its caller, it could not leave the
    /// messages as it found them.
    async fn scan<T: Send + 'static, Task>(
        &self,
        scan: impl FnOnce(Arc<Broker>) -> Task,
    ) -> Result<T>
    where
        Task: Future<Output = Result<T>> + Send + 'static,
    {
        let guard = Arc::clone(&self.0.scanning).lock_owned().await;
        let scan =
            self.0.monitor.closed.clone().run_until_cancelled_owned(scan(Arc::clone(&self.0)));
        let scanned = self.0.consumers.spawn(async move { (scan.await, guard).0 }).await;
        scanned
            .ok()
            .flatten()
            .unwrap_or_else(|| Err(failure("the host has shut down").maybe_stored(true)))
    }

    /// How many messages lie behind the first `skipped` of each queue.
    async fn count_beyond(&self, skipped: u32) -> Result<u64> {
        let depths =
            self.scan(|broker| async move { Scan::begin(&broker, 0).await?.depths().await });
        Ok(depths.await?.iter().map(|depth| u64::from(depth.saturating_sub(skipped))).sum())
    }
}

impl Broker {
    /// The next dead letter that matches. The caller must keep or remove it.
    async fn find(&self, scan: &mut Scan<'_>, filter: &Filter) -> Result<Option<DeadLetter>> {
        while let Some(held) = scan.next().await? {
            let found = self.describe(held);
            if filter.matches(&found.record) {
                return Ok(Some(found));
            }
            scan.keep(found.position).await?;
        }
        Ok(None)
    }

    async fn for_each_match(&self, filter: &Filter, mut see: impl FnMut(DeadLetter)) -> Result<()> {
        let mut scan = Scan::begin(self, MOST_LISTED).await?;
        let looked = async {
            while let Some(found) = self.find(&mut scan, filter).await? {
                scan.keep(found.position).await?;
                see(found);
            }
            Ok(())
        };
        looked.await.and(scan.end().await)
    }

    /// The newest that match.
    async fn list_letters(&self, filter: &Filter, limit: usize) -> Result<Vec<FailureRecord>> {
        let (mut records, mut bytes) = (BTreeMap::new(), 0);
        let keep_newest = |DeadLetter { position, record, .. }| {
            bytes += record.payload_size();
            records.insert((record.cursor, position), record);
            while (records.len() > limit || bytes > MOST_BYTES && records.len() > 1)
                && let Some((_, oldest)) = records.pop_first()
            {
                bytes -= oldest.payload_size();
            }
        };
        self.for_each_match(filter, keep_newest).await?;
        Ok(records.into_values().rev().collect())
    }

    /// Sends a failure record again, and removes the dead letters that it stands for.
    async fn resend(&self, message: Message) -> Result<PublishResult> {
        let mut scan = Scan::begin(self, MOST_LISTED).await?;
        let result = self.resend_during(&mut scan, message).await;
        let ended = scan.end().await;
        result.and_then(|result| {
            ended.map(|()| result).map_err(|it| it.maybe_stored(result == PublishResult::Accepted))
        })
    }

    async fn resend_during(&self, scan: &mut Scan<'_>, message: Message) -> Result<PublishResult> {
        let filter = Filter::of_resend(&message);
        let mut earlier = Vec::new();
        while let Some(found) = self.find(scan, &filter).await? {
            earlier.push(found);
        }
        // An id that comes from a correlation id may be shared by other events. A payload that
        // matches no dead letter has been corrected, and replaces them only if they are all the
        // same.
        let value = |json: &str| serde_json::from_str::<serde_json::Value>(json).ok();
        let sent = value(&message.payload);
        if earlier.iter().any(|found| found.record.payload != earlier[0].record.payload) {
            earlier.retain(|found| found.record.payload.as_deref().and_then(value) == sent);
        }
        // One run stands for one dead letter of each subscriber.
        let mut subscribers = BTreeSet::new();
        earlier.retain(|found| subscribers.insert(found.record.subscriber.clone()));
        let result = self.send_record(message, earlier.last().map(|found| &found.parked)).await?;
        for found in earlier.iter().filter(|_| result == PublishResult::Accepted) {
            scan.remove(found.position).await.map_err(|error| error.maybe_stored(true))?;
        }
        Ok(result)
    }

    async fn send_record(
        &self,
        message: Message,
        parked: Option<&FailedMessage>,
    ) -> Result<PublishResult> {
        let Some(subscriber) = &message.subscriber else {
            return Ok(self.publish(vec![message]).await?[0]);
        };
        let binding = self.binding_of(subscriber).await?;
        let queue = binding.filter(|each| each.event == message.event).map(|each| each.queue);
        let Some(queue) = queue.or_else(|| Some(parked?.queue.clone())) else {
            return Ok(PublishResult::Unheard);
        };
        let amqp = match parked {
            // A record has neither the headers nor the .NET subtype.
            Some(parked) => AmqpMessage { body: message.payload.into(), ..parked.original.clone() },
            None => {
                let route = &self.routes[&*message.event];
                AmqpMessage::of(message, route)
            }
        };
        let copy = amqp.to_queue(ShortString::truncated(&queue), 0);
        match self.send(&self.copies, copy).await.map_err(|error| error.maybe_stored(true))? {
            Confirmed::Queued => Ok(PublishResult::Accepted),
            Confirmed::Returned => {
                Err(Error::new(ErrorKind::NotFound, format!("the queue {queue:?} is gone")))
            }
        }
    }

    /// Replays or discards what matches, in one pass.
    async fn apply(&self, mut filter: Filter, action: Action) -> Result<Applied> {
        let mut scan = Scan::begin(self, u32::MAX).await?;
        let (mut applied, mut lost_queue) = (Applied::default(), None);
        let cleared = async {
            while let Some(found) = self.find(&mut scan, &filter).await? {
                // "All" must not mean the failures of other services.
                let may_go = is_named_by(&mut filter, &found.record) || found.is_ours;
                if may_go
                    && (action == Action::Discard
                        || self.send_again(&found).await? == Confirmed::Queued)
                {
                    scan.remove(found.position).await?;
                    applied.done += 1;
                    continue;
                }
                scan.keep(found.position).await?;
                applied.skipped += 1;
                if may_go && !found.parked.queue.is_empty() {
                    lost_queue = Some(found.parked.queue);
                }
            }
            Ok(())
        };
        cleared.await.and(scan.end().await)?;
        match lost_queue {
            None => Ok(applied),
            Some(queue) => {
                let Applied { done: replayed, skipped } = applied;
                let message = format!(
                    "the queue {queue:?} is gone; {skipped} dead letters were kept, and {replayed} replayed"
                );
                Err(Error::new(ErrorKind::NotFound, message))
            }
        }
    }

    /// Goes by the default exchange, as Hosepipe does, so that only the queue that failed gets it.
    async fn send_again(&self, found: &DeadLetter) -> Result<Confirmed> {
        let FailedMessage { original: amqp, queue, .. } = &found.parked;
        let message = match self.routes.get(&found.record.event) {
            _ if !queue.is_empty() => amqp.to_queue(ShortString::truncated(queue), 0),
            Some(route) => amqp.to_exchange(route),
            None => return Ok(Confirmed::Returned),
        };
        self.send(&self.copies, message).await
    }

    fn describe(&self, Scanned { position, parked, is_in_own_queue, hash }: Scanned) -> DeadLetter {
        let FailedMessage { original: amqp, queue, origin, failed_at, .. } = &parked;
        let ours = origin.as_ref().filter(|origin| origin.service == self.config.service());
        let type_name =
            amqp.properties.kind().as_ref().map(ShortString::as_str).unwrap_or_default();
        let known_event = self
            .routes
            .iter()
            .find(|(_, route)| route.type_name == type_name)
            .map(|(event, _)| event);
        // A record's payload is JSON, so a body that is not stands there as a string.
        let payload = message::payload_of(&amqp.body);
        let is_json = serde_json::from_str::<&serde_json::value::RawValue>(payload).is_ok();
        let event =
            ours.map(|origin| &origin.event).or(known_event).map_or(type_name, String::as_str);
        let subscriber = match ours {
            Some(origin) => origin.subscriber.clone(),
            None => Some(queue.clone()).filter(|queue| !queue.is_empty()),
        };
        let (envelope, attempts) =
            (amqp.envelope(|| *failed_at), origin.as_ref().map_or(1, |it| it.attempts));
        let mut record = FailureRecord::new(
            envelope,
            event.to_owned(),
            subscriber,
            attempts,
            parked.error.clone(),
        );
        record.payload = Some(if is_json {
            payload.to_owned()
        } else {
            serde_json::Value::from(payload).to_string()
        });
        // The same at every scan, and different for failures of the same instant.
        record.cursor = Cursor { time: *failed_at, serial: (hash.0.as_u64_pair().1 >> 2) as i64 };
        DeadLetter { position, is_ours: ours.is_some() || is_in_own_queue, record, parked }
    }
}

/// Tells whether a filter that matches the record names it or its subscriber. A cursor is then used
/// up: messages that are the same to the byte share one, and it stands for only one of them.
fn is_named_by(filter: &mut Filter, record: &FailureRecord) -> bool {
    let alternative = filter.any.iter_mut().flatten().find(|each| each.matches(record));
    let is_named = alternative.is_some_and(|each| is_named_by(each, record));
    if filter.at.is_some() {
        filter.any = Some(Vec::new());
    }
    is_named || filter.subscriber.is_some() || filter.id.is_some() || filter.at.is_some()
}
