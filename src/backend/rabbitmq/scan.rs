//! Reading the queues of failures, and leaving them as they were.
//!
//! AMQP can read a queue only by taking from it. A scan holds the messages unacknowledged, and then
//! returns those that it has not removed.
//!
//! # Invariants
//!
//! 1. A scan holds the [`Lock`] until its messages are back in their queue. So no other scan, in
//!    any process, misses them.
//! 2. Nothing is returned to a quorum queue that has the broker's limit on returns, since that
//!    would drop it in the end. Each message is replaced by a copy at the back, which keeps their
//!    order.

use std::collections::VecDeque;

use lapin::types::ShortString;

use super::failed::FailedMessage;
use super::lock::Lock;
use super::pass::Pass;
use super::topology::parked_queue;
use super::{Broker, message};
use crate::error::Result;
use crate::event::EventId;

pub(super) struct Scan<'a> {
    broker: &'a Broker,
    lock: Lock<'a>,
    /// The most messages to read of each queue.
    most: u32,
    queues: VecDeque<ShortString>,
    /// The last one is being read.
    passes: Vec<Pass<'a>>,
}

/// A failure that a scan holds.
pub(super) struct Scanned {
    pub(super) position: Position,
    pub(super) parked: FailedMessage,
    pub(super) is_in_own_queue: bool,
    /// The same at every scan.
    pub(super) hash: EventId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pass: usize,
    tag: u64,
}

impl<'a> Scan<'a> {
    pub(super) async fn begin(broker: &'a Broker, most: u32) -> Result<Self> {
        let queues = [broker.config.error_queue.as_str().into(), parked_queue(&broker.config)];
        let lock = Lock::take(broker).await?;
        Ok(Self { broker, lock, most, queues: queues.into(), passes: Vec::new() })
    }

    /// How many messages each queue has. It reads none.
    pub(super) async fn depths(self) -> Result<Vec<u32>> {
        let (connection, mut depths) = (&self.broker.consuming, Vec::new());
        for queue in &self.queues {
            let channel = connection.channel().await?;
            depths.extend(
                connection.inspect_queue(&channel, queue).await?.map(|it| it.message_count()),
            );
            connection.close(channel).await;
        }
        self.end().await.map(|()| depths)
    }

    /// Each must be kept or removed before the scan goes on, or else is kept at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Scanned>> {
        loop {
            let count = self.passes.len();
            let Some(pass) = self.passes.last_mut().filter(|pass| pass.has_more()) else {
                let Some(queue) = self.queues.pop_front() else { return Ok(None) };
                self.passes.extend(Pass::begin(self.broker, queue, self.most).await?);
                continue;
            };
            let Some(delivery) = pass.next().await? else { continue };
            let position = Position { pass: count - 1, tag: delivery.delivery_tag };
            let is_in_own_queue = pass.queue.as_str() != self.broker.config.error_queue;
            let parked = if is_in_own_queue {
                Some(FailedMessage::read_own(&delivery))
            } else {
                FailedMessage::read(&delivery)
            };
            let hash = message::id_from(&delivery.data);
            pass.hold(delivery);
            match parked {
                Some(parked) => {
                    return Ok(Some(Scanned { position, parked, is_in_own_queue, hash }));
                }
                None => self.keep(position).await?,
            }
        }
    }

    pub(super) async fn keep(&mut self, position: Position) -> Result<()> {
        self.passes[position.pass].keep(position.tag).await
    }

    pub(super) async fn remove(&mut self, position: Position) -> Result<()> {
        self.passes[position.pass].remove(position.tag).await
    }

    pub(super) async fn end(self) -> Result<()> {
        let mut ended = Ok(());
        for pass in self.passes {
            ended = ended.and(pass.end().await);
        }
        self.lock.release().await;
        ended
    }
}
