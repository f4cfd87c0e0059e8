//! Deliveries in memory. They wait in their subscribers' executors, and end with the process.

mod failures;
mod letters;
mod reservation;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{
    Action, Applied, Capabilities, Fire, Fleet, Inbox, Lifecycle, PublishResult, Records, TickState,
};
use crate::error::Result;
use crate::event::{Delivery, ErrorGroup, FailureRecord, Filter, Message};
use crate::work::Placement;
pub(crate) use failures::{FailedDelivery, Failures};
use reservation::Reservation;
pub(crate) use reservation::WhenFull;

pub(crate) struct Memory {
    /// By the name of their event.
    inboxes: BTreeMap<&'static str, Vec<Inbox>>,
    pub(crate) failures: Arc<Failures>,
    stall_timeout: Duration,
}

impl Memory {
    pub(crate) fn new(all: Vec<Inbox>, failures: Arc<Failures>, stall_timeout: Duration) -> Self {
        let mut inboxes = BTreeMap::<_, Vec<_>>::new();
        for inbox in all.into_iter().filter(|inbox| !inbox.is_leased()) {
            inboxes.entry(inbox.event_type().name).or_default().push(inbox);
        }
        Self { inboxes, failures, stall_timeout }
    }

    #[inline]
    pub(crate) fn inboxes(&self, event: &str) -> &[Inbox] {
        self.inboxes.get(event).map_or(&[], Vec::as_slice)
    }

    /// The first half of publishing a value, which needs no JSON and no call through a trait.
    #[inline]
    pub(crate) fn reserve<'a>(
        &self,
        inboxes: &'a [Inbox],
        placement: &Placement,
        when_full: WhenFull,
    ) -> impl Future<Output = Result<Reservation<'a>>> {
        Reservation::make(inboxes, placement, when_full, self.stall_timeout)
    }

    pub(super) fn recipients(&self, message: &Message) -> &[Inbox] {
        let all = self.inboxes(&message.event);
        let Some(name) = &message.subscriber else { return all };
        all.iter().find(|inbox| inbox.name() == name).map_or(&[], std::slice::from_ref)
    }

    /// The first half of publishing a message, which must have recipients.
    pub(super) async fn prepare(
        &self,
        message: &mut Message,
        when_full: WhenFull,
    ) -> Result<(Reservation<'_>, Delivery)> {
        let inboxes = self.recipients(message);
        let payload = match message.value.take() {
            Some((value, _)) => value,
            None => (inboxes[0].event_type().decode)(&message.payload)?,
        };
        let reservation = self.reserve(inboxes, message.placement(), when_full).await?;
        Ok((reservation, Delivery { envelope: message.envelope.clone(), payload }))
    }

    /// Removes the dead letters that a record stands for. It comes before the record is delivered,
    /// since that may fail into a new one at once.
    pub(super) fn forget(&self, message: &Message) {
        self.failures.letters.forget(&Filter::of_resend(message), &message.payload);
    }

    async fn replay(&self, filter: &Filter) -> Result<Applied> {
        let (letters, mut applied) = (&self.failures.letters, Applied::default());
        for cursor in letters.cursors(filter) {
            tokio::task::coop::consume_budget().await;
            let Some(record) = letters.get(cursor) else { continue };
            let Some(mut message) = record.into_message() else {
                applied.skipped += 1;
                continue;
            };
            match self.prepare(&mut message, WhenFull::Wait).await {
                // Of two replays at once, only the one that removes the record sends it.
                Ok((reservation, delivery)) if letters.remove(cursor) => {
                    reservation.deliver(delivery);
                    applied.done += 1;
                }
                Ok(_) => {}
                Err(error) if error.kind() == crate::ErrorKind::Invalid => applied.skipped += 1,
                Err(error) => return Err(error),
            }
        }
        Ok(applied)
    }
}

#[async_trait]
impl Lifecycle for Memory {
    fn capabilities(&self) -> Capabilities {
        Capabilities::MEMORY
    }

    /// It refuses a message for which there is no permit now.
    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<PublishResult>> {
        let mut results = Vec::new();
        for mut message in messages {
            results.push(if self.recipients(&message).is_empty() {
                PublishResult::Unheard
            } else {
                let (reservation, delivery) = self.prepare(&mut message, WhenFull::Refuse).await?;
                reservation.deliver(delivery)
            });
        }
        Ok(results)
    }
}

#[async_trait]
impl Records for Memory {
    async fn find(&self, filter: &Filter, limit: usize) -> Result<Vec<FailureRecord>> {
        Ok(self.failures.letters.list(filter, limit))
    }

    async fn count_groups(&self, filter: &Filter, _: usize) -> Result<Vec<ErrorGroup>> {
        Ok(self.failures.letters.groups(filter))
    }

    async fn count_all(&self) -> Result<Vec<(Option<String>, u64)>> {
        let groups = self.failures.letters.groups(&Filter::all());
        Ok(groups.into_iter().map(|group| (group.subscriber, group.count)).collect())
    }

    async fn apply(&self, filter: &Filter, action: Action) -> Result<Applied> {
        match action {
            Action::Replay => self.replay(filter).await,
            Action::Discard => {
                Ok(Applied { done: self.failures.letters.discard(filter), skipped: 0 })
            }
        }
    }

    async fn resend(&self, mut message: Message) -> Result<PublishResult> {
        if self.recipients(&message).is_empty() {
            return Ok(PublishResult::Unheard);
        }
        let (reservation, delivery) = self.prepare(&mut message, WhenFull::Wait).await?;
        self.forget(&message);
        Ok(reservation.deliver(delivery))
    }
}

/// Only ticks: in memory, the host pauses and cancels work in the executors directly.
#[async_trait]
impl Fleet for Memory {
    async fn read_tick(&self, tick: &Message, own: TickState) -> Result<TickState> {
        let is_paused = self.recipients(tick).iter().any(|inbox| inbox.executor().stats().paused);
        Ok(TickState { paused_until: is_paused.then_some(own.now), ..own })
    }

    async fn change_tick(
        &self,
        tick: Message,
        _: &TickState,
        _: &TickState,
        fire: Fire,
    ) -> Result<()> {
        let [inbox] = self.recipients(&tick) else { return Ok(()) };
        let (schedule, stats) = (inbox.name(), inbox.executor().stats());
        if fire == Fire::IfIdle && stats.waiting + stats.deferred + stats.running > 0 {
            tracing::info!(target: "sidework", schedule, "tick skipped: the last run has not ended");
        } else if fire != Fire::No
            && let Err(error) = self.publish(vec![tick]).await
        {
            tracing::warn!(target: "sidework", schedule, %error, "tick skipped");
        }
        Ok(())
    }
}
