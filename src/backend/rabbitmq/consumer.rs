//! Feeding one subscriber from its queue, on a channel of its own.
//!
//! A message is acknowledged only after its handler has succeeded, or the broker has confirmed its
//! retry or error copy. So at every moment it is in at least one queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Consumer};
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio::time::{Instant, sleep};

use super::acks::{Acks, MOST_UNDER_WAY};
use super::connection::backoff;
use super::copies::MessageCopy;
use super::crashes::MARKS_TO_GIVE_UP;
use super::failed::FailedMessage;
use super::feed::{Feed, LeasedMessage, PendingAck};
use super::message::AmqpMessage;
use super::prefetch::Prefetch;
use super::queues::is_near_return_limit;
use super::redeliveries::{Redeliveries, Redelivery};
use super::{Broker, client_error};
use crate::error::{Error, Result};
use crate::event::Verdict;
use crate::work::Priority;

/// How often a consumer with nothing to do reviews its prefetch, and whether it is stalled.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// How long an acknowledgement may wait for others. Each one that is sent costs the broker as much
/// as one for many.
const ACK_WITHIN: Duration = Duration::from_millis(2);
const LARGEST_BATCH: usize = 256;

pub(super) async fn run(broker: Arc<Broker>, feed: Arc<Feed>) {
    let mut failures = 0;
    while !broker.stopping.is_cancelled() {
        let Some(opened) =
            broker.stopping.run_until_cancelled(ConsumerChannel::open(&broker, &feed)).await
        else {
            return;
        };
        let ended = match opened {
            Ok(mut channel) => {
                failures = 0;
                *feed.problem.lock() = None;
                let ended = channel.serve().await;
                let is_timeout = |error: &Error| error.to_string().contains("acknowledgement");
                channel.redeliveries.channel_lost(ended.as_ref().is_err_and(is_timeout));
                feed.is_stalled.store(false, Ordering::Relaxed);
                ended
            }
            Err(error) => Err(error),
        };
        let Err(error) = ended else { return };
        // The broker has taken back all that was unacknowledged, and may give it to another
        // replica.
        feed.inbox.revoke();
        let (subscriber, error) = (feed.inbox.name(), error.to_string());
        if feed
            .problem
            .lock()
            .replace(format!("subscriber {subscriber:?} is not consuming: {error}"))
            .is_none()
        {
            tracing::warn!(target: "sidework", subscriber, error, "lost the subscriber's channel; trying again");
        }
        failures += 1;
        broker.stopping.run_until_cancelled(sleep(backoff(failures))).await;
    }
}

struct ConsumerChannel<'a> {
    broker: &'a Broker,
    feed: &'a Feed,
    channel: Channel,
    /// With the prefetch that it was started with.
    consumer: Option<(Consumer, u16)>,
    prefetch: Prefetch,
    paused: watch::Receiver<Option<bool>>,
    acks: Acks,
    /// Bounded by the prefetch.
    results: mpsc::UnboundedSender<PendingAck>,
    settled: mpsc::UnboundedReceiver<PendingAck>,
    /// Each gives its message's tag once its copy is confirmed.
    copies: FuturesUnordered<BoxFuture<'a, u64>>,
    /// When a copy was last confirmed, or there was none to wait for.
    copied_at: Instant,
    redeliveries: Redeliveries<'a>,
}

impl<'a> ConsumerChannel<'a> {
    async fn open(broker: &'a Broker, feed: &'a Feed) -> Result<Self> {
        let channel = broker.consuming.channel().await?;
        feed.subscription.declare(&broker.consuming, &channel).await?;
        let (results, settled) = mpsc::unbounded_channel();
        let mut channel = Self {
            broker,
            feed,
            channel,
            consumer: None,
            prefetch: Prefetch::new(feed.inbox.policy().concurrency),
            paused: feed.paused.subscribe(),
            acks: Acks::default(),
            results,
            settled,
            copies: FuturesUnordered::new(),
            copied_at: Instant::now(),
            redeliveries: Redeliveries::new(broker),
        };
        feed.poll_now.notify_one();
        let _ = channel.paused.wait_for(Option::is_some).await;
        // Part of opening, so that a broker which refuses the consumer is retried with backoff.
        broker.consuming.in_time(channel.adjust()).await?;
        Ok(channel)
    }

    /// Returns `Ok` only at shutdown.
    async fn serve(&mut self) -> Result<()> {
        let Broker { stopping, closing, crashes, .. } = self.broker;
        let mut stopped = std::pin::pin!(stopping.cancelled().fuse());
        let mut closed = std::pin::pin!(closing.cancelled());
        let mut next_review = std::pin::pin!(sleep(REVIEW_EVERY));
        let next_permit = || Arc::clone(&crashes.suspect).acquire_owned();
        let (mut suspect_permit, mut were_suspects) = (std::pin::pin!(next_permit()), false);
        let mut results = Vec::new();
        let (mut acks_due, mut are_acks_waiting) = (std::pin::pin!(sleep(ACK_WITHIN)), false);
        loop {
            if self.acks.unsent() >= usize::from(self.prefetch.count() / 4).max(1) {
                self.send_acks().await?;
            }
            self.adjust().await.map_err(client_error)?;
            let were_waiting = std::mem::replace(&mut are_acks_waiting, self.acks.unsent() > 0);
            if are_acks_waiting && !were_waiting {
                acks_due.as_mut().reset(Instant::now() + ACK_WITHIN);
            }
            if !self.redeliveries.has_suspects() && were_suspects {
                // A wait for the semaphore that is not polled would keep the permit.
                suspect_permit.set(next_permit());
            }
            were_suspects = self.redeliveries.has_suspects();
            tokio::select! {
                biased;
                () = &mut closed => return self.close().await,
                () = &mut stopped => {}
                () = &mut acks_due, if are_acks_waiting => self.send_acks().await?,
                _ = self.paused.changed() => {}
                () = &mut next_review => {
                    let is_stalled = self.copies.len() >= self.prefetch.count().into()
                        && self.copied_at.elapsed() > self.broker.config.timeout;
                    self.feed.is_stalled.store(is_stalled, Ordering::Relaxed);
                    next_review.as_mut().reset(Instant::now() + REVIEW_EVERY);
                }
                _ = self.settled.recv_many(&mut results, usize::MAX) => {
                    results.drain(..).for_each(|settled| self.settle(settled));
                }
                Some(tag) = self.copies.next() => {
                    self.copied_at = Instant::now();
                    self.acks.done(tag);
                }
                Ok(permit) = &mut suspect_permit, if self.redeliveries.has_suspects() => {
                    suspect_permit.set(next_permit());
                    self.start_suspect(permit).await?;
                }
                delivery = next_of(&mut self.consumer) => self.receive(delivery).await?,
            }
        }
    }

    async fn send_acks(&mut self) -> Result<()> {
        self.redeliveries.unmark_returned().await;
        self.acks.send(&self.channel).await.map_err(client_error)
    }

    /// The broker has ended the consumer: its queue was deleted or is down, or the channel is
    /// closed.
    async fn declare_again(&mut self) -> Result<()> {
        self.consumer = None;
        self.feed.subscription.declare(&self.broker.consuming, &self.channel).await
    }

    /// Starts, stops or restarts the consumer. The prefetch of a running one cannot be changed.
    async fn adjust(&mut self) -> lapin::Result<()> {
        self.prefetch.review();
        let is_on = *self.paused.borrow() == Some(false) && !self.broker.stopping.is_cancelled();
        let wanted = is_on.then(|| self.prefetch.count());
        if let Some((mut consumer, prefetch)) =
            self.consumer.take_if(|(_, prefetch)| Some(*prefetch) != wanted)
        {
            self.channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await?;
            // Read to its end: acknowledging up to a later tag would cover what is left in it.
            let mut rest = Vec::new();
            while let Some(delivery) = consumer.next().await {
                rest.push(delivery?);
            }
            self.push_to_inbox(rest, wanted.is_some()).await;
            if wanted < Some(prefetch) {
                self.feed.inbox.return_waiting();
                self.redeliveries.release_suspects().for_each(|tag| self.acks.give_back(tag));
            }
        }
        if let (None, Some(prefetch)) = (&self.consumer, wanted) {
            self.channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
            let (queue, options) = (self.feed.subscription.queue(), BasicConsumeOptions::default());
            let consumer = self
                .channel
                .basic_consume(queue, "".into(), options, FieldTable::default())
                .await?;
            self.consumer = Some((consumer, prefetch));
        }
        Ok(())
    }

    async fn receive(
        &mut self,
        first: Option<lapin::Result<lapin::message::Delivery>>,
    ) -> Result<()> {
        let (Some(first), Some((consumer, _))) = (first, &mut self.consumer) else {
            return self.declare_again().await;
        };
        let ready = std::iter::from_fn(|| consumer.next().now_or_never().flatten());
        let batch =
            std::iter::once(first).chain(ready).take(LARGEST_BATCH).collect::<Result<_, _>>();
        self.push_to_inbox(batch.map_err(client_error)?, true).await;
        Ok(())
    }

    /// Without `are_to_run`, the messages are about to be returned, and need no crash marks.
    async fn push_to_inbox(&mut self, deliveries: Vec<lapin::message::Delivery>, are_to_run: bool) {
        let Feed { inbox, subscription, .. } = self.feed;
        // A queue that dies with its process brings nothing back after a crash.
        let counts_crashes = are_to_run && !subscription.every_replica;
        let (mut messages, mut redelivered) = (Vec::with_capacity(deliveries.len()), Vec::new());
        for delivery in deliveries {
            let (tag, is_redelivered) = (delivery.delivery_tag, delivery.redelivered);
            self.acks.open(tag);
            self.prefetch.note_body(delivery.data.len());
            let (amqp, defect) = AmqpMessage::received(delivery);
            if defect.is_none() && is_redelivered && is_near_return_limit(&amqp.properties) {
                let copy = amqp.to_queue(subscription.queue(), amqp.failed_attempts());
                self.copy(tag, MessageCopy::Queued(copy));
                continue;
            }
            let message = LeasedMessage::new(tag, amqp, self.results.clone());
            if let Some(defect) = defect {
                inbox.reject(message.into_leased(), Some(defect.to_owned()));
                continue;
            }
            redelivered.extend((is_redelivered && counts_crashes).then(|| Arc::clone(&message)));
            messages.push(message);
        }
        let decisions = self.redeliveries.decide(inbox.name(), redelivered).await;
        let mut to_run = Vec::with_capacity(messages.len());
        for message in messages {
            match decisions.get(&message.tag) {
                None | Some(Redelivery::Run) => to_run.push(message.into_leased()),
                Some(Redelivery::Wait) => {}
                Some(Redelivery::GiveUp) => {
                    let cause = format!(
                        "its process crashed, or the broker's consumer timeout passed, at least \
                         {MARKS_TO_GIVE_UP} times while it ran"
                    );
                    inbox.reject(message.into_leased(), Some(cause));
                }
            }
        }
        inbox.push(to_run, Priority::Normal);
    }

    async fn start_suspect(&mut self, permit: OwnedSemaphorePermit) -> Result<()> {
        // Acknowledge first, or a crash would make what has finished run again.
        self.send_acks().await?;
        let suspect = self.redeliveries.next_suspect(permit).await;
        self.feed.inbox.push(suspect.map(LeasedMessage::into_leased), Priority::High);
        Ok(())
    }

    fn settle(&mut self, (tag, verdict, amqp): PendingAck) {
        let subscription = &self.feed.subscription;
        self.redeliveries.settled(tag, verdict == Verdict::Return);
        match (verdict, amqp) {
            (Verdict::Done, _) => {
                self.prefetch.note_ended();
                self.acks.done(tag);
            }
            (Verdict::Retry { attempts, delay }, Some(amqp)) => {
                self.copy(tag, MessageCopy::Queued(amqp.to_retry(subscription, attempts, delay)));
            }
            (Verdict::Dead { attempts, error }, Some(amqp)) => {
                let (binding, exchange) = (&subscription.binding, &subscription.route.exchange);
                let origin =
                    self.broker.origin(&binding.event, Some(&binding.subscriber), attempts);
                let parked = FailedMessage::new(*amqp, exchange, &binding.queue, error, origin);
                self.copy(tag, MessageCopy::Parked(parked));
            }
            _ => self.acks.give_back(tag),
        }
    }

    fn copy(&mut self, tag: u64, copy: MessageCopy) {
        if self.copies.is_empty() {
            self.copied_at = Instant::now();
        }
        self.copies.push(self.broker.store_copy(copy).map(move |()| tag).boxed());
    }

    /// The broker answers no acknowledgement. But it answers the start and the end of a consumer
    /// only after the commands before them. The one message that this may take goes back with the
    /// channel.
    async fn await_acks(&mut self) -> lapin::Result<()> {
        self.channel.basic_qos(1, BasicQosOptions::default()).await?;
        let (queue, (options, arguments)) = (self.feed.subscription.queue(), Default::default());
        let consumer = self.channel.basic_consume(queue, "".into(), options, arguments).await?;
        self.channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await
    }

    async fn close(&mut self) -> Result<()> {
        self.adjust().await.map_err(client_error)?;
        while let Ok(settled) = self.settled.try_recv() {
            self.settle(settled);
        }
        self.send_acks().await?;
        while let Some(tag) = self.copies.next().await {
            self.acks.done(tag);
            self.send_acks().await?;
        }
        if self.acks.received() > MOST_UNDER_WAY {
            self.await_acks().await.map_err(client_error)?;
        }
        self.channel.close(200, "shutting down".into()).await.map_err(client_error)
    }
}

async fn next_of(
    consumer: &mut Option<(Consumer, u16)>,
) -> Option<lapin::Result<lapin::message::Delivery>> {
    match consumer {
        Some((consumer, _)) => consumer.next().await,
        None => std::future::pending().await,
    }
}
