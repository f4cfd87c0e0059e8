//! One channel's share of [counting crashes](super::crashes): its marks, and its suspects.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::Broker;
use super::crashes::{Fingerprint, MARKS_TO_GIVE_UP};
use super::feed::LeasedMessage;

pub(super) struct Redeliveries<'a> {
    broker: &'a Broker,
    /// Tells this channel's marks from those of others.
    consumer: u64,
    /// By delivery tag: the messages that have marks, of this channel or of earlier ones.
    marked: HashMap<u64, (Fingerprint, Arc<LeasedMessage>)>,
    suspects: VecDeque<(Fingerprint, Arc<LeasedMessage>)>,
    /// The tag of the suspect that is in the inbox.
    running: Option<(u64, OwnedSemaphorePermit)>,
    has_returned: bool,
}

/// What may be done with a message that has been delivered before.
pub(super) enum Redelivery {
    Run,
    /// It waits for its turn as a suspect.
    Wait,
    GiveUp,
}

impl<'a> Redeliveries<'a> {
    pub(super) fn new(broker: &'a Broker) -> Self {
        let consumer = uuid::Uuid::new_v4().as_u64_pair().1;
        let (marked, suspects) = Default::default();
        Self { broker, consumer, marked, suspects, running: None, has_returned: false }
    }

    /// Gives a decision for each, by its tag.
    pub(super) async fn decide(
        &mut self,
        subscriber: &str,
        messages: Vec<Arc<LeasedMessage>>,
    ) -> HashMap<u64, Redelivery> {
        let mut decisions = HashMap::new();
        if messages.is_empty() {
            return decisions;
        }
        let fingerprints: Vec<_> =
            messages.iter().map(|it| Fingerprint::of(subscriber, &it.amqp)).collect();
        let counts = self.broker.mark(self.consumer, &fingerprints, 0).await;
        for (fingerprint, message) in fingerprints.into_iter().zip(messages) {
            let redelivery = match counts.get(&fingerprint).copied().unwrap_or(0) {
                0 => Redelivery::Run,
                MARKS_TO_GIVE_UP.. => Redelivery::GiveUp,
                _ => Redelivery::Wait,
            };
            let tag = message.tag;
            match redelivery {
                Redelivery::Wait => self.suspects.push_back((fingerprint, message)),
                _ => drop(self.marked.insert(tag, (fingerprint, message))),
            }
            decisions.insert(tag, redelivery);
        }
        decisions
    }

    pub(super) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Marks the next suspect, which the permit lets run.
    pub(super) async fn next_suspect(
        &mut self,
        permit: OwnedSemaphorePermit,
    ) -> Option<Arc<LeasedMessage>> {
        let (fingerprint, message) = self.suspects.pop_front()?;
        self.broker.mark(self.consumer, &[fingerprint], usize::MAX).await;
        self.running = Some((message.tag, permit));
        self.marked.insert(message.tag, (fingerprint, Arc::clone(&message)));
        Some(message)
    }

    /// Gives up the suspects that wait, and tells their tags.
    pub(super) fn release_suspects(&mut self) -> impl Iterator<Item = u64> {
        self.suspects.drain(..).map(|(_, message)| message.tag)
    }

    /// A message that goes back to its queue keeps the marks of earlier channels.
    pub(super) fn settled(&mut self, tag: u64, is_returned: bool) {
        if self.marked.is_empty() {
            return;
        }
        self.running.take_if(|(running, _)| *running == tag);
        if let Some((fingerprint, _)) = self.marked.remove(&tag) {
            self.broker.crashes.remove((fingerprint, is_returned.then_some(self.consumer)));
            self.has_returned |= is_returned;
        }
    }

    /// Comes before messages are returned, or their next consumer would take the marks for crashes.
    pub(super) async fn unmark_returned(&mut self) {
        if std::mem::take(&mut self.has_returned) {
            self.broker.remove_marks().await;
        }
    }

    /// A lost channel is no crash. But handlers that ran into the broker's consumer timeout would
    /// do so again and again, so their marks stay.
    pub(super) fn channel_lost(&mut self, has_timed_out: bool) {
        for (_, (fingerprint, message)) in self.marked.drain() {
            if !(has_timed_out && message.has_started()) {
                self.broker.crashes.remove((fingerprint, Some(self.consumer)));
            }
        }
    }
}
