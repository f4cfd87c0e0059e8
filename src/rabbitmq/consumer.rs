//! Feeding one subscriber from its queue, on a channel of its own.
//!
//! A message is acknowledged only after its handler has succeeded, or the broker has confirmed its
//! retry or error copy. So at every moment it is in at least one queue.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Consumer};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};

use super::acks::Acks;
use super::link::backoff;
use super::parked::{Origin, Parked};
use super::prefetch::Prefetch;
use super::sender::{Confirmed, Outgoing};
use super::topology::{self, Subscription};
use super::wire::{self, Letter};
use super::{Shared, failure};
use crate::bus::{AnyEvent, Delivery, EventType, Micros, Parcel, Payload, SubscriberLine, Verdict};
use crate::error::Error;
use crate::health::Severity;
use crate::queue::line::{Control, Entry};
use crate::work::{Failure, JobError, Outcome};

/// How soon a pause in another replica takes hold here.
const POLL_EVERY: Duration = Duration::from_secs(1);
/// Nothing tells a consumer that its exchange or a binding was deleted.
const DECLARE_EVERY: Duration = Duration::from_secs(10);
/// How long an acknowledgement may wait for others. Each one that is sent costs the broker as much
/// as one for many.
const ACK_WITHIN: Duration = Duration::from_millis(2);
const LARGEST_BATCH: usize = 256;

pub(super) struct Feed {
    pub(super) line: SubscriberLine,
    pub(super) subscription: Subscription,
    pub(super) problem: Mutex<Option<String>>,
    /// Asks for the pause marker to be read now.
    poll_now: Notify,
    /// How often this process has changed the marker. Held while the line is paused or resumed.
    pause_changes: Mutex<u64>,
}

impl Feed {
    pub(super) fn new(line: SubscriberLine, subscription: Subscription) -> Self {
        let (problem, poll_now, pause_changes) = Default::default();
        Self { line, subscription, problem, poll_now, pause_changes }
    }

    /// Follows a change that this process has made to the pause marker.
    pub(super) fn set_paused(&self, paused: bool) {
        let mut changes = self.pause_changes.lock();
        *changes += 1;
        self.line.set_paused(paused);
        self.poll_now.notify_one();
    }
}

pub(super) async fn run(shared: Arc<Shared>, feed: Arc<Feed>) {
    let mut failures = 0;
    while !shared.stopping.is_cancelled() {
        let Some(opened) = shared.stopping.run_until_cancelled(Session::open(&shared, &feed)).await
        else {
            return;
        };
        let ended = match opened {
            Ok(session) => {
                failures = 0;
                *feed.problem.lock() = None;
                session.serve().await.map_err(failure)
            }
            Err(error) => Err(error),
        };
        let Err(error) = ended else { return };
        // The broker has taken back all that was unacknowledged, and may give it to another replica.
        feed.line.return_waiting();
        feed.line.disown_running();
        let (subscriber, error) = (&*feed.line.name, error.to_string());
        if feed
            .problem
            .lock()
            .replace(format!("subscriber {subscriber:?} is not consuming: {error}"))
            .is_none()
        {
            tracing::warn!(target: "sidework", subscriber, error, "lost the subscriber's channel; trying again");
        }
        failures += 1;
        shared.stopping.run_until_cancelled(sleep(backoff(failures))).await;
    }
}

/// A message in a line.
struct Lent {
    tag: u64,
    letter: Letter,
    results: mpsc::UnboundedSender<Settled>,
}

/// The letter comes along if a copy must be made of it.
type Settled = (u64, Verdict, Option<Box<Letter>>);

impl Parcel for Lent {
    fn decode(&self, event: &EventType) -> Result<AnyEvent, Error> {
        (event.decode)(wire::payload_of(&self.letter.body))
    }

    fn settle(&self, verdict: Verdict) {
        let needs_copy = matches!(verdict, Verdict::Retry { .. } | Verdict::Dead { .. });
        // If the channel is gone, the broker delivers the message again.
        let _ = self.results.send((
            self.tag,
            verdict,
            needs_copy.then(|| Box::new(self.letter.clone())),
        ));
    }
}

struct Session<'a> {
    shared: &'a Shared,
    feed: &'a Feed,
    channel: Channel,
    /// With the prefetch that it was started with.
    consumer: Option<(Consumer, u16)>,
    prefetch: Prefetch,
    paused: bool,
    acks: Acks,
    /// Bounded by the prefetch.
    results: mpsc::UnboundedSender<Settled>,
    settled: mpsc::UnboundedReceiver<Settled>,
    /// Each gives its message's tag once its copy is confirmed.
    copies: FuturesUnordered<BoxFuture<'a, u64>>,
    declared_at: Instant,
}

impl<'a> Session<'a> {
    async fn open(shared: &'a Shared, feed: &'a Feed) -> Result<Self, Error> {
        let channel = shared.consuming.channel().await?;
        shared.consuming.in_time(feed.subscription.declare(&channel)).await?;
        let (results, settled) = mpsc::unbounded_channel();
        let mut session = Self {
            shared,
            feed,
            channel,
            consumer: None,
            prefetch: Prefetch::new(feed.line.policy.concurrency),
            paused: false,
            acks: Acks::default(),
            results,
            settled,
            copies: FuturesUnordered::new(),
            declared_at: Instant::now(),
        };
        // Part of opening, so that a broker which refuses the consumer is retried with backoff.
        shared.consuming.in_time(session.poll()).await?;
        shared.consuming.in_time(session.adjust()).await?;
        Ok(session)
    }

    /// Returns `Ok` only at shutdown.
    async fn serve(mut self) -> lapin::Result<()> {
        let Shared { stopping, closing, .. } = self.shared;
        let mut stopped = std::pin::pin!(stopping.cancelled().fuse());
        let mut closed = std::pin::pin!(closing.cancelled());
        let mut next_poll = std::pin::pin!(sleep(POLL_EVERY));
        let mut results = Vec::new();
        let (mut acks_due, mut are_acks_waiting) = (std::pin::pin!(sleep(ACK_WITHIN)), false);
        loop {
            if self.acks.unsent() >= usize::from(self.prefetch.count() / 4).max(1) {
                self.acks.send(&self.channel).await?;
            }
            self.adjust().await?;
            let were_waiting = std::mem::replace(&mut are_acks_waiting, self.acks.unsent() > 0);
            if are_acks_waiting && !were_waiting {
                acks_due.as_mut().reset(Instant::now() + ACK_WITHIN);
            }
            tokio::select! {
                biased;
                () = &mut closed => return self.close().await,
                () = &mut stopped => {}
                () = &mut acks_due, if are_acks_waiting => self.acks.send(&self.channel).await?,
                () = self.feed.poll_now.notified() => self.poll().await?,
                () = &mut next_poll => {
                    self.poll().await?;
                    next_poll.as_mut().reset(Instant::now() + POLL_EVERY);
                }
                _ = self.settled.recv_many(&mut results, usize::MAX) => {
                    results.drain(..).for_each(|settled| self.settle(settled));
                }
                Some(tag) = self.copies.next() => self.acks.done(tag),
                delivery = next_of(&mut self.consumer) => self.receive(delivery).await?,
            }
        }
    }

    async fn poll(&mut self) -> lapin::Result<()> {
        if self.declared_at.elapsed() >= DECLARE_EVERY {
            self.declare().await?;
        }
        let marker = topology::pause_marker(&self.shared.config, &self.feed.line.name);
        let changes_before = *self.feed.pause_changes.lock();
        self.paused = topology::is_paused(&self.channel, &marker).await?;
        // An answer from before a change must not undo it. Another poll follows.
        let changes = self.feed.pause_changes.lock();
        if *changes == changes_before {
            self.feed.line.set_paused(self.paused);
        }
        Ok(())
    }

    async fn declare(&mut self) -> lapin::Result<()> {
        self.declared_at = Instant::now();
        self.feed.subscription.declare(&self.channel).await
    }

    /// Starts, stops or restarts the consumer. The prefetch of a running one cannot be changed.
    async fn adjust(&mut self) -> lapin::Result<()> {
        self.prefetch.review();
        let wanted =
            (!self.paused && !self.shared.stopping.is_cancelled()).then(|| self.prefetch.count());
        if let Some((mut consumer, prefetch)) =
            self.consumer.take_if(|(_, prefetch)| Some(*prefetch) != wanted)
        {
            self.channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await?;
            // Read to its end: acknowledging up to a later tag would cover what is left in it.
            let mut rest = Vec::new();
            while let Some(delivery) = consumer.next().await {
                rest.push(delivery?);
            }
            self.lend(rest);
            if wanted < Some(prefetch) {
                self.feed.line.return_waiting();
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
    ) -> lapin::Result<()> {
        let (Some(first), Some((consumer, _))) = (first, &mut self.consumer) else {
            // The broker ended the consumer: its queue was deleted, or the channel is closed and this fails.
            self.consumer = None;
            return self.declare().await;
        };
        let ready = std::iter::from_fn(|| consumer.next().now_or_never().flatten());
        let batch =
            std::iter::once(first).chain(ready).take(LARGEST_BATCH).collect::<Result<_, _>>()?;
        self.lend(batch);
        Ok(())
    }

    fn lend(&mut self, deliveries: Vec<lapin::message::Delivery>) {
        let mut entries = Vec::with_capacity(deliveries.len());
        for delivery in deliveries {
            let tag = delivery.delivery_tag;
            self.acks.open(tag);
            self.prefetch.note_body(delivery.data.len());
            let (letter, defect) = Letter::received(delivery);
            let (id, attempts) = (letter.id, letter.failed_attempts());
            let published_at = letter.published_at().unwrap_or_else(Micros::now);
            let payload =
                Payload::Remote(Arc::new(Lent { tag, letter, results: self.results.clone() }));
            let mut entry = Entry::new(Delivery { id, published_at, payload }, None, None);
            entry.attempts = attempts;
            match defect {
                None => entries.push(entry),
                Some(defect) => {
                    let failure = Failure::error(JobError::permanent(defect));
                    self.feed.line.settle_unstarted(entry, &Outcome::Failed(failure));
                }
            }
        }
        self.feed.line.adopt(entries);
    }

    fn settle(&mut self, (tag, verdict, letter): Settled) {
        let subscription = &self.feed.subscription;
        let copy = match (verdict, letter) {
            (Verdict::Done, _) => {
                self.prefetch.note_ended();
                return self.acks.done(tag);
            }
            (Verdict::Retry { attempts, delay }, Some(letter)) => {
                letter.to_queue(subscription.queue(), attempts, delay)
            }
            (Verdict::Dead { attempts, error }, Some(letter)) => {
                let binding = &subscription.binding;
                let origin =
                    self.shared.origin(&binding.event, Some(&binding.subscriber), attempts);
                park(*letter, &subscription.route.exchange, &binding.queue, error, origin)
            }
            _ => return self.acks.give_back(tag),
        };
        self.copies.push(send_copy(self.shared, copy).map(move |()| tag).boxed());
    }

    async fn close(mut self) -> lapin::Result<()> {
        self.adjust().await?;
        while let Ok(settled) = self.settled.try_recv() {
            self.settle(settled);
        }
        self.acks.send(&self.channel).await?;
        while let Some(tag) = self.copies.next().await {
            self.acks.done(tag);
            self.acks.send(&self.channel).await?;
        }
        self.channel.close(200, "shutting down".into()).await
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

pub(super) fn park(
    letter: Letter,
    exchange: &str,
    queue: &str,
    error: String,
    origin: Origin,
) -> Outgoing {
    let (exchange, queue) = (exchange.to_owned(), queue.to_owned());
    Parked { letter, exchange, queue, error, failed_at: Micros::now(), origin: Some(origin) }
        .to_outgoing()
}

/// Tries until it succeeds. The original stays unacknowledged meanwhile.
async fn send_copy(shared: &Shared, copy: Outgoing) {
    const TASK: &str = "store a retry or an error";
    for failures in 1_u32.. {
        match shared.copies.send(copy.clone()).await {
            Ok(Confirmed::Queued) => return shared.tasks.succeeded(TASK),
            Ok(Confirmed::Returned) => {
                shared.tasks.failed(TASK, Severity::Warning, &failure("no queue takes it"));
            }
            Err(error) if error.to_string().contains("ACCESS_REFUSED") => {
                shared.tasks.failed(TASK, Severity::Problem, &error);
            }
            Err(error) => shared.tasks.failed(TASK, Severity::Warning, &error),
        }
        sleep(backoff(failures)).await;
    }
}
