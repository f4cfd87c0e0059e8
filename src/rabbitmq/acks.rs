//! Acknowledging many messages at once, but never one that is still being handled.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::time::Instant;

/// A quorum queue has 32 commands of a channel under way at most. The broker holds further
/// acknowledgements back, and drops those if the channel closes. Nothing tells when they are through.
pub(super) const MOST_UNDER_WAY: usize = 24;
const BURST_LASTS: Duration = Duration::from_millis(200);

/// The delivery tags of one channel. They die with it, so none is ever stale.
#[derive(Default)]
pub(super) struct Acks {
    newest: u64,
    open: BTreeSet<u64>,
    done: Vec<u64>,
    returned: Vec<u64>,
    /// The channel should stay open until then: see [`MOST_UNDER_WAY`].
    pub(super) under_way_until: Option<Instant>,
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

    pub(super) fn unsent(&self) -> usize {
        self.done.len() + self.returned.len()
    }

    pub(super) async fn send(&mut self, channel: &Channel) -> lapin::Result<()> {
        let returned = self.returned.len();
        // First, or the acknowledgement of everything up to a later tag would cover these too.
        let requeue = BasicNackOptions { multiple: false, requeue: true };
        try_join_all(self.returned.drain(..).map(|tag| channel.basic_nack(tag, requeue))).await?;

        let oldest_open = self.open.first().copied().unwrap_or(u64::MAX);
        let up_to = self.done.iter().copied().filter(|&tag| tag < oldest_open).max();
        let single = self.done.drain(..).filter(|&tag| tag > oldest_open).map(|tag| (tag, false));
        let acks: Vec<_> = up_to.map(|tag| (tag, true)).into_iter().chain(single).collect();
        if returned + acks.len() > MOST_UNDER_WAY {
            self.under_way_until = Some(Instant::now() + BURST_LASTS);
        }
        try_join_all(
            acks.into_iter()
                .map(|(tag, multiple)| channel.basic_ack(tag, BasicAckOptions { multiple })),
        )
        .await
        .map(drop)
    }
}
