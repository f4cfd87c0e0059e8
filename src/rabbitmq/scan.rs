//! Reading the queues of failures, and leaving them as they were.
//!
//! AMQP can read a queue only by taking from it. A scan holds the messages unacknowledged, and then
//! returns those that it has not removed.
//!
//! # Invariants
//!
//! 1. A scan holds the [`Lock`] until its messages are back in their queue. So no other scan, in any
//!    process, misses them.
//! 2. Nothing is returned to a quorum queue that has the broker's limit on returns, since that would
//!    drop it in the end. Each message is replaced by a copy at the back, which keeps their order.

use std::collections::VecDeque;

use lapin::types::ShortString;

use super::lock::Lock;
use super::parked::Parked;
use super::pass::Pass;
use super::topology::parked_queue;
use super::{Shared, wire};
use crate::bus::EventId;
use crate::error::Error;

pub(super) struct Scan<'a> {
    shared: &'a Shared,
    lock: Lock<'a>,
    /// The most messages to read of each queue.
    most: u32,
    queues: VecDeque<ShortString>,
    /// The last one is being read.
    passes: Vec<Pass<'a>>,
}

/// A failure that a scan holds.
pub(super) struct Held {
    pub(super) place: Place,
    pub(super) parked: Parked,
    pub(super) is_in_own_queue: bool,
    /// The same at every scan.
    pub(super) hash: EventId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pass: usize,
    tag: u64,
}

impl<'a> Scan<'a> {
    pub(super) async fn begin(shared: &'a Shared, most: u32) -> Result<Self, Error> {
        let queues = [shared.config.error_queue.as_str().into(), parked_queue(&shared.config)];
        let lock = Lock::take(shared).await?;
        Ok(Self { shared, lock, most, queues: queues.into(), passes: Vec::new() })
    }

    /// How many messages each queue has. It reads none.
    pub(super) async fn depths(self) -> Result<Vec<u32>, Error> {
        let (link, mut depths) = (&self.shared.consuming, Vec::new());
        for queue in &self.queues {
            let channel = link.channel().await?;
            depths.extend(link.inspect_queue(&channel, queue).await?.map(|it| it.message_count()));
            link.close(channel).await;
        }
        self.end().await.map(|()| depths)
    }

    /// Each must be kept or removed before the scan goes on, or else is kept at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Held>, Error> {
        loop {
            let count = self.passes.len();
            let Some(pass) = self.passes.last_mut().filter(|pass| pass.has_more()) else {
                let Some(queue) = self.queues.pop_front() else { return Ok(None) };
                self.passes.extend(Pass::begin(self.shared, queue, self.most).await?);
                continue;
            };
            let Some(delivery) = pass.next().await? else { continue };
            let place = Place { pass: count - 1, tag: delivery.delivery_tag };
            let is_in_own_queue = pass.queue.as_str() != self.shared.config.error_queue;
            let parked = if is_in_own_queue {
                Some(Parked::read_own(&delivery))
            } else {
                Parked::read(&delivery)
            };
            let hash = wire::id_from(&delivery.data);
            pass.hold(delivery);
            match parked {
                Some(parked) => return Ok(Some(Held { place, parked, is_in_own_queue, hash })),
                None => self.keep(place).await?,
            }
        }
    }

    pub(super) async fn keep(&mut self, place: Place) -> Result<(), Error> {
        self.passes[place.pass].keep(place.tag).await
    }

    pub(super) async fn remove(&mut self, place: Place) -> Result<(), Error> {
        self.passes[place.pass].remove(place.tag).await
    }

    pub(super) async fn end(self) -> Result<(), Error> {
        let mut ended = Ok(());
        for pass in self.passes {
            ended = ended.and(pass.end().await);
        }
        self.lock.release().await;
        ended
    }
}
