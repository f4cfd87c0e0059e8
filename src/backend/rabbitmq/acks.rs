//! Acknowledging many messages at once, but never one that is still being handled.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};

/// A channel has at most 32 commands under way to a quorum queue. The broker holds further
/// acknowledgements back, and drops those if the channel closes.
pub(super) const MOST_UNDER_WAY: u64 = 24;

/// The delivery tags of one channel. They die with it, so none is ever stale.
#[derive(Default)]
pub(super) struct Acks {
    newest: u64,
    open: BTreeSet<u64>,
    done: Vec<u64>,
    returned: Vec<u64>,
}

impl Acks {
    pub(super) fn open(&mut self, tag: u64) {
        // lapin drops what reaches it for a consumer that has ended, and acknowledging up to a
        // later tag would cover that.
        self.returned.extend(self.newest + 1..tag);
        self.newest = tag;
        self.open.insert(tag);
    }

    pub(super) fn done(&mut self, tag: u64) {
        self.open.remove(&tag);
        self.done.push(tag);
    }

    pub(super) fn give_back(&mut self, tag: u64) {
        self.open.remove(&tag);
        self.returned.push(tag);
    }

    pub(super) fn received(&self) -> u64 {
        self.newest
    }

    pub(super) fn unsent(&self) -> usize {
        self.done.len() + self.returned.len()
    }

    pub(super) async fn send(&mut self, channel: &Channel) -> lapin::Result<()> {
        // First, or the acknowledgement of everything up to a later tag would cover these too.
        let requeue = BasicNackOptions { multiple: false, requeue: true };
        try_join_all(self.returned.drain(..).map(|tag| channel.basic_nack(tag, requeue))).await?;

        let ack = |(tag, multiple)| channel.basic_ack(tag, BasicAckOptions { multiple });
        try_join_all(self.take_acks().map(ack)).await.map(drop)
    }

    /// Each tag to acknowledge, and whether it stands for all lower ones too.
    fn take_acks(&mut self) -> impl Iterator<Item = (u64, bool)> {
        let oldest_open = self.open.first().copied().unwrap_or(u64::MAX);
        let up_to = self.done.iter().copied().filter(|&tag| tag < oldest_open).max();
        let single = self.done.drain(..).filter(move |&tag| tag > oldest_open);
        up_to.map(|tag| (tag, true)).into_iter().chain(single.map(|tag| (tag, false)))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_acknowledgement_covers_a_tag_that_is_open_or_was_never_seen() {
        let mut acks = super::Acks::default();
        [1, 3, 4, 5].into_iter().for_each(|tag| acks.open(tag));
        [5, 3, 1].into_iter().for_each(|tag| acks.done(tag));
        assert_eq!(Vec::from_iter(acks.take_acks()), [(3, true), (5, false)]);
        assert_eq!(acks.returned, [2]);
    }
}
