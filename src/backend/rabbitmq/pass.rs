//! A [scan](super::scan)'s pass over one queue.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use lapin::Channel;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicGetOptions, BasicNackOptions};
use lapin::types::ShortString;
use tokio::time::{Instant, sleep, timeout};

use super::acks::MOST_UNDER_WAY;
use super::queues::{Arguments, RETURNS, Rejection};
use super::sender::{Confirmed, Outgoing};
use super::topology::Destination;
use super::{Broker, client_error, failure, message};
use crate::error::Result;
use crate::event::{EventId, Micros};

/// About how much is fetched at once.
const BATCH_BYTES: usize = 32 << 20;
const LARGEST_BATCH: usize = 2000;
const MOST_UNCONFIRMED: usize = 512;
/// A count that has not changed for this long is final: another program has taken the rest.
const QUIET_TIME: Duration = Duration::from_millis(500);
/// How long a channel stays open after many acknowledgements: see [`MOST_UNDER_WAY`].
const ACKNOWLEDGING: Duration = Duration::from_secs(2);

pub(super) struct Pass<'a> {
    broker: &'a Broker,
    channel: Channel,
    pub(super) queue: ShortString,
    /// With `Quorum`, messages are replaced and not returned: see invariant 2 of the scan.
    arguments: Arguments,
    /// How many acknowledgements it has sent.
    acknowledged: u64,
    /// Messages still to fetch. Those added since the start, such as failed replays, are not read.
    left: u32,
    /// How many messages the queue has once they are back.
    expected: u32,
    fetched: VecDeque<Delivery>,
    batch: usize,
    largest: usize,
    /// By tag: the copies of messages that may yet be removed.
    undecided: BTreeMap<u64, Outgoing>,
    unconfirmed: VecDeque<(u64, BoxFuture<'static, Result<Confirmed>>)>,
}

impl<'a> Pass<'a> {
    /// `None` if the queue is empty, or there is none.
    pub(super) async fn begin(
        broker: &'a Broker,
        queue: ShortString,
        most: u32,
    ) -> Result<Option<Self>> {
        let (connection, channel) = (&broker.consuming, broker.consuming.channel().await?);
        if connection.inspect_queue(&channel, &queue).await?.is_none() {
            return Ok(None);
        }
        let arguments = broker.arguments_of(&queue).await?;
        if arguments == Arguments::Quorum {
            // Nothing may be taken unless copies can be stored. No queue has this name.
            let properties =
                message::copy_of(&Default::default(), EventId::new(Micros::now()), BTreeMap::new());
            let (destination, body) = (Destination::Queue, Arc::new(""));
            let probe = Outgoing { destination, routing_key: "amq.none".into(), properties, body };
            broker.send(&broker.copies, probe).await?;
        }
        // The count of a `get` is exact, whereas declaring a slow quorum queue reports it as empty.
        let first =
            connection.in_time(channel.basic_get(queue.clone(), BasicGetOptions::default())).await;
        let Some(first) = Rejection::Missing.allow(first)?.flatten() else {
            connection.close(channel).await;
            return Ok(None);
        };
        Ok(Some(Self {
            broker,
            channel,
            queue,
            arguments,
            acknowledged: 0,
            left: first.message_count.min(most - 1),
            expected: first.message_count.saturating_add(1),
            batch: 16,
            largest: first.delivery.data.len(),
            fetched: [first.delivery].into(),
            undecided: BTreeMap::new(),
            unconfirmed: VecDeque::new(),
        }))
    }

    pub(super) fn has_more(&self) -> bool {
        self.left > 0 || !self.fetched.is_empty()
    }

    pub(super) async fn remove(&mut self, tag: u64) -> Result<()> {
        self.undecided.remove(&tag);
        self.expected = self.expected.saturating_sub(1);
        self.acknowledge(tag).await
    }

    pub(super) async fn next(&mut self) -> Result<Option<Delivery>> {
        if self.fetched.is_empty() {
            self.fetch().await?;
        }
        Ok(self.fetched.pop_front())
    }

    /// A consumer for each batch: held messages use its prefetch up, and no prefetch would mean no
    /// bound on memory.
    async fn fetch(&mut self) -> Result<()> {
        let (connection, channel) = (&self.broker.consuming, &self.channel);
        let count = self.batch.min(BATCH_BYTES / self.largest.max(1)).clamp(1, self.left as usize);
        self.batch = (self.batch * 8).min(LARGEST_BATCH);
        let start = async {
            channel.basic_qos(count as u16, Default::default()).await?;
            let (options, arguments) = Default::default();
            channel.basic_consume(self.queue.clone(), "".into(), options, arguments).await
        };
        let (mut consumer, mut heard_at) = (connection.in_time(start).await?, Instant::now());
        let mut has_run_out = false;
        while self.fetched.len() < count && !has_run_out {
            match timeout(QUIET_TIME, consumer.next()).await {
                Ok(delivery) => {
                    let ended =
                        || failure(format!("the queue {:?} is gone or down", self.queue.as_str()));
                    self.fetched.push_back(delivery.ok_or_else(ended)?.map_err(client_error)?);
                    heard_at = Instant::now();
                }
                Err(_) if heard_at.elapsed() > self.broker.config.timeout => {
                    return Err(super::timed_out());
                }
                Err(_) => {
                    let get = channel.basic_get(self.queue.clone(), BasicGetOptions::default());
                    let got = connection.in_time(get).await?;
                    has_run_out = got.is_none();
                    self.fetched.extend(got.map(|got| got.delivery));
                }
            }
        }
        let stop = async {
            channel.basic_cancel(consumer.tag(), Default::default()).await?;
            while let Some(delivery) = consumer.next().await {
                self.fetched.push_back(delivery?);
            }
            Ok(())
        };
        connection.in_time(stop).await?;
        let surplus = self.fetched.split_off(self.fetched.len().min(self.left as usize));
        surplus.into_iter().for_each(|delivery| self.hold(delivery));
        self.left =
            if has_run_out { 0 } else { self.left.saturating_sub(self.fetched.len() as u32) };
        self.largest = self.fetched.iter().map(|it| it.data.len()).fold(self.largest, usize::max);
        Ok(())
    }

    pub(super) fn hold(&mut self, delivery: Delivery) {
        // A broker can be set to let a quorum queue pass for a classic one. Its messages tell.
        if self.arguments == Arguments::Classic
            && message::header(&delivery.properties, RETURNS).is_some()
        {
            self.arguments = Arguments::Quorum;
        }
        if self.arguments != Arguments::Quorum {
            return;
        }
        let mut headers = delivery.properties.headers().clone().unwrap_or_default().inner().clone();
        // `CC` would send the copy to further queues.
        headers.retain(|name, _| ![RETURNS, "CC"].contains(&name.as_str()));
        let copy = Outgoing {
            destination: Destination::Queue,
            routing_key: self.queue.clone(),
            properties: message::copy_of(
                &delivery.properties,
                EventId::new(Micros::now()),
                headers,
            ),
            body: Arc::new(delivery.data),
        };
        self.undecided.insert(delivery.delivery_tag, copy);
    }

    pub(super) async fn keep(&mut self, tag: u64) -> Result<()> {
        let Some(copy) = self.undecided.remove(&tag) else { return Ok(()) };
        let sent = async { Ok(self.broker.copies.begin(copy, None).await.boxed()) };
        self.unconfirmed.push_back((tag, self.broker.in_time(sent).await?));
        // Acknowledge early, since a crash duplicates each message whose copy has been stored.
        self.acknowledge_confirmed(MOST_UNCONFIRMED).await
    }

    /// Acknowledges the originals whose copies are confirmed, and waits while more than `most_left`
    /// are not.
    async fn acknowledge_confirmed(&mut self, most_left: usize) -> Result<()> {
        while let Some((tag, mut confirm)) = self.unconfirmed.pop_front() {
            let confirmed = match (&mut confirm).now_or_never() {
                Some(confirmed) => confirmed,
                None if self.unconfirmed.len() >= most_left => self.broker.in_time(confirm).await,
                None => {
                    self.unconfirmed.push_front((tag, confirm));
                    break;
                }
            };
            if confirmed? == Confirmed::Queued {
                self.acknowledge(tag).await?;
            }
        }
        Ok(())
    }

    async fn acknowledge(&mut self, tag: u64) -> Result<()> {
        self.acknowledged += 1;
        self.broker.consuming.in_time(self.channel.basic_ack(tag, BasicAckOptions::default())).await
    }

    async fn replace_the_rest(&mut self) -> Result<()> {
        std::mem::take(&mut self.fetched).into_iter().for_each(|delivery| self.hold(delivery));
        while let Some(&tag) = self.undecided.keys().next() {
            self.keep(tag).await?;
        }
        self.acknowledge_confirmed(0).await
    }

    pub(super) async fn end(mut self) -> Result<()> {
        let connection = &self.broker.consuming;
        if !self.channel.status().connected() {
            return Ok(());
        }
        let replaced = self.replace_the_rest().await;
        // One copy that is refused must not leave the others beside their originals.
        let limit = self.broker.config.timeout;
        let _ =
            timeout(limit, async { while self.acknowledge_confirmed(0).await.is_err() {} }).await;
        let all = BasicNackOptions { multiple: true, requeue: true };
        connection.in_time(self.channel.basic_nack(0, all)).await?;
        // A nack has no reply, so poll until the messages are back (invariant 1 of the scan).
        let (mut seen, mut seen_at) = (0, Instant::now());
        while let Some(queue) = connection.inspect_queue(&self.channel, &self.queue).await? {
            if std::mem::replace(&mut seen, queue.message_count()) != seen {
                seen_at = Instant::now();
            }
            if seen >= self.expected || seen_at.elapsed() > 4 * QUIET_TIME {
                break;
            }
            sleep(Duration::from_millis(2)).await;
        }
        if self.arguments == Arguments::Classic || self.acknowledged <= MOST_UNDER_WAY {
            connection.close(self.channel).await;
        } else {
            self.broker.consumers.spawn(async move {
                sleep(ACKNOWLEDGING).await;
                let _ = self.channel.close(200, "done".into()).await;
            });
        }
        replaced
    }
}

impl Broker {
    /// Only a declaration tells what arguments a queue has: it fails if they are others.
    async fn arguments_of(&self, queue: &ShortString) -> Result<Arguments> {
        let known = self.queue_arguments.lock().get(queue).copied();
        let own = Arguments::own(self.config.queue_type);
        let guesses = [own, Arguments::Quorum, Arguments::Classic, Arguments::UnlimitedQuorum];
        for guess in known.into_iter().chain(guesses) {
            if self.consuming.ensure_queue(queue, guess).await? {
                self.queue_arguments.lock().insert(queue.clone(), guess);
                return Ok(guess);
            }
        }
        Err(failure(format!(
            "cannot read the queue {:?}: another program declared it, with arguments under which \
             reading could drop a message. Set rabbitmq.error_queue to a queue of sidework's own",
            queue.as_str()
        )))
    }
}
