//! Dead letters: in the error queue, which other services share, and in the service's own.

use std::collections::{BTreeMap, BTreeSet};

use lapin::types::ShortString;

use super::parked::Parked;
use super::scan::{Held, Place, Scan};
use super::sender::Confirmed;
use super::wire::{self, Letter};
use super::{Shared, publish};
use crate::bus::{Cursor, ErrorGroup, FailureRecord, Fate, Filter, Message, Replayed, error_group};
use crate::error::{Error, ErrorKind};

/// How far a listing reads, and the most that it keeps.
const MOST_LISTED: u32 = 100_000;
const MOST_BYTES: usize = 64 << 20;

struct Found {
    place: Place,
    parked: Parked,
    record: FailureRecord,
    is_ours: bool,
}

impl Shared {
    /// The next that matches. It is the caller's to keep or remove.
    async fn find(&self, scan: &mut Scan<'_>, filter: &Filter) -> Result<Option<Found>, Error> {
        while let Some(held) = scan.next().await? {
            let found = self.describe(held);
            if filter.matches(&found.record) {
                return Ok(Some(found));
            }
            scan.keep(found.place).await?;
        }
        Ok(None)
    }

    async fn look(&self, filter: &Filter, mut see: impl FnMut(Found)) -> Result<(), Error> {
        let mut scan = Scan::begin(self, MOST_LISTED).await?;
        let looked = async {
            while let Some(found) = self.find(&mut scan, filter).await? {
                scan.keep(found.place).await?;
                see(found);
            }
            Ok(())
        };
        looked.await.and(scan.end().await)
    }

    /// The newest that match.
    pub(super) async fn list_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error> {
        let (mut records, mut bytes) = (BTreeMap::new(), 0);
        let keep_newest = |Found { place, record, .. }| {
            bytes += record.payload_size();
            records.insert((record.cursor, place), record);
            while (records.len() > limit || bytes > MOST_BYTES && records.len() > 1)
                && let Some((_, oldest)) = records.pop_first()
            {
                bytes -= oldest.payload_size();
            }
        };
        self.look(filter, keep_newest).await?;
        Ok(records.into_values().rev().collect())
    }

    pub(super) async fn group_letters(&self, filter: &Filter) -> Result<Vec<ErrorGroup>, Error> {
        let mut counts = BTreeMap::new();
        let count = |Found { record, .. }| {
            *counts.entry((record.subscriber, error_group(&record.error))).or_default() += 1;
        };
        self.look(filter, count).await?;
        let group = |((subscriber, error), count)| ErrorGroup { subscriber, error, count };
        Ok(counts.into_iter().map(group).collect())
    }

    /// How many messages there are, and how many of them a listing does not reach.
    pub(super) async fn count_letters(&self) -> Result<(u64, u64), Error> {
        let depths = Scan::begin(self, 0).await?.depths().await?;
        let beyond = |most| depths.iter().map(|depth| u64::from(depth.saturating_sub(most))).sum();
        Ok((beyond(0), beyond(MOST_LISTED)))
    }

    /// Sends a failure record again, and removes the dead letters that it stands for.
    pub(super) async fn resend(&self, message: Message) -> Result<Fate, Error> {
        publish::check(&message)?;
        let mut scan = Scan::begin(self, MOST_LISTED).await?;
        let fate = self.resend_during(&mut scan, message).await;
        scan.end().await.and(fate)
    }

    async fn resend_during(&self, scan: &mut Scan<'_>, message: Message) -> Result<Fate, Error> {
        let (id, subscriber) = (Some(message.id), message.subscriber.clone());
        let filter = Filter { id, subscriber, ..Filter::all().event(&*message.event) };
        let mut earlier = Vec::new();
        while let Some(found) = self.find(scan, &filter).await? {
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
        let fate = self.send_record(message, earlier.last().map(|found| &found.parked)).await?;
        for found in earlier.iter().filter(|_| fate == Fate::Accepted) {
            scan.remove(found.place).await?;
        }
        Ok(fate)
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
        let copy = letter.to_queue(ShortString::truncated(&queue), 0);
        match self.send(&self.copies, copy).await? {
            Confirmed::Queued => Ok(Fate::Accepted),
            Confirmed::Returned => {
                Err(Error::new(ErrorKind::NotFound, format!("the queue {queue:?} is gone")))
            }
        }
    }

    /// Replays or discards what matches, in one pass.
    pub(super) async fn clear_letters(
        &self,
        mut filter: Filter,
        replays: bool,
    ) -> Result<Replayed, Error> {
        let mut scan = Scan::begin(self, u32::MAX).await?;
        let (mut done, mut lost_queue) = (Replayed::default(), None);
        let cleared = async {
            while let Some(found) = self.find(&mut scan, &filter).await? {
                // "All" must not mean the failures of other services.
                let may_go = take_aim(&mut filter, &found.record) || found.is_ours;
                if may_go && (!replays || self.send_again(&found).await? == Confirmed::Queued) {
                    scan.remove(found.place).await?;
                    done.replayed += 1;
                    continue;
                }
                scan.keep(found.place).await?;
                done.skipped += 1;
                if may_go && !found.parked.queue.is_empty() {
                    lost_queue = Some(found.parked.queue);
                }
            }
            Ok(())
        };
        cleared.await.and(scan.end().await)?;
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
    async fn send_again(&self, found: &Found) -> Result<Confirmed, Error> {
        let Parked { letter, queue, .. } = &found.parked;
        let message = match self.routes.get(&found.record.event) {
            _ if !queue.is_empty() => letter.to_queue(ShortString::truncated(queue), 0),
            Some(route) => letter.to_exchange(route),
            None => return Ok(Confirmed::Returned),
        };
        self.send(&self.copies, message).await
    }

    fn describe(&self, Held { place, parked, is_in_own_queue, hash }: Held) -> Found {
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
            cursor: Cursor { time: *failed_at, serial: (hash.0.as_u64_pair().1 >> 2) as i64 },
        };
        Found { place, is_ours: ours.is_some() || is_in_own_queue, record, parked }
    }
}

/// Tells whether a filter that matches the record names it or its subscriber. A cursor is then used
/// up: messages that are the same to the byte share one, and it stands for only one of them.
fn take_aim(filter: &mut Filter, record: &FailureRecord) -> bool {
    let alternative = filter.any.iter_mut().flatten().find(|each| each.matches(record));
    let is_aimed = alternative.is_some_and(|each| take_aim(each, record));
    if filter.at.is_some() {
        filter.any = Some(Vec::new());
    }
    is_aimed || filter.subscriber.is_some() || filter.id.is_some() || filter.at.is_some()
}
