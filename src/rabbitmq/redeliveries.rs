//! One channel's share of [counting crashes](super::crashes): its marks, and its suspects.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::Shared;
use super::crashes::{Fingerprint, MARKS_TO_GIVE_UP};
use super::feed::Lent;

pub(super) struct Redeliveries<'a> {
    shared: &'a Shared,
    /// Tells this channel's marks from those of others.
    consumer: u64,
    /// By delivery tag: the messages that have marks, of this channel or of earlier ones.
    marked: HashMap<u64, (Fingerprint, Arc<Lent>)>,
    suspects: VecDeque<(Fingerprint, Arc<Lent>)>,
    /// The tag of the suspect that is in the line.
    running: Option<(u64, OwnedSemaphorePermit)>,
    has_returned: bool,
}

/// What may be done with a message that has been delivered before.
pub(super) enum Judgement {
    Run,
    /// It waits for its turn as a suspect.
    Wait,
    GiveUp,
}

impl<'a> Redeliveries<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        let consumer = uuid::Uuid::new_v4().as_u64_pair().1;
        let (marked, suspects) = Default::default();
        Self { shared, consumer, marked, suspects, running: None, has_returned: false }
    }

    /// Gives the judgement of each, by its tag.
    pub(super) async fn judge(
        &mut self,
        subscriber: &str,
        messages: Vec<Arc<Lent>>,
    ) -> HashMap<u64, Judgement> {
        let mut judgements = HashMap::new();
        if messages.is_empty() {
            return judgements;
        }
        let prints: Vec<_> =
            messages.iter().map(|it| Fingerprint::of(subscriber, &it.letter)).collect();
        let counts = self.shared.mark(self.consumer, &prints, 0).await;
        for (print, message) in prints.into_iter().zip(messages) {
            let judgement = match counts.get(&print).copied().unwrap_or(0) {
                0 => Judgement::Run,
                MARKS_TO_GIVE_UP.. => Judgement::GiveUp,
                _ => Judgement::Wait,
            };
            let tag = message.tag;
            match judgement {
                Judgement::Wait => self.suspects.push_back((print, message)),
                _ => drop(self.marked.insert(tag, (print, message))),
            }
            judgements.insert(tag, judgement);
        }
        judgements
    }

    pub(super) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Marks the next suspect, which the permit lets run.
    pub(super) async fn next_suspect(&mut self, permit: OwnedSemaphorePermit) -> Option<Arc<Lent>> {
        let (print, message) = self.suspects.pop_front()?;
        self.shared.mark(self.consumer, &[print], usize::MAX).await;
        self.running = Some((message.tag, permit));
        self.marked.insert(message.tag, (print, Arc::clone(&message)));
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
        if let Some((print, _)) = self.marked.remove(&tag) {
            self.shared.crashes.remove((print, is_returned.then_some(self.consumer)));
            self.has_returned |= is_returned;
        }
    }

    /// Comes before messages are returned, or their next consumer would take the marks for crashes.
    pub(super) async fn unmark_returned(&mut self) {
        if std::mem::take(&mut self.has_returned) {
            self.shared.remove_marks().await;
        }
    }

    /// A lost channel is no crash. But handlers that ran into the broker's consumer timeout would do
    /// so again and again, so their marks stay.
    pub(super) fn channel_lost(&mut self, has_timed_out: bool) {
        for (_, (print, message)) in self.marked.drain() {
            if !(has_timed_out && message.has_started()) {
                self.shared.crashes.remove((print, Some(self.consumer)));
            }
        }
    }
}
