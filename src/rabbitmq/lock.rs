//! The right to read the error queue, among all processes and services.
//!
//! It belongs to whoever is the only consumer of an empty queue. Each first becomes one and then
//! counts, so two cannot both have it, and the broker takes it from a process that dies.

use std::time::Duration;

use lapin::{Channel, Consumer};
use tokio::time::{Instant, sleep};

use super::link::Link;
use super::queues::{Arguments, Refusal};
use super::{Shared, failure, topology};
use crate::error::Error;

/// How many times `rabbitmq.timeout` to wait for other processes.
const TIMEOUTS: u32 = 3;

pub(super) struct Lock<'a> {
    link: &'a Link,
    channel: Channel,
    consumer: Consumer,
}

impl<'a> Lock<'a> {
    pub(super) async fn take(shared: &'a Shared) -> Result<Self, Error> {
        let (link, queue) = (&shared.consuming, topology::lock_queue(&shared.config));
        let deadline = Instant::now() + shared.config.timeout * TIMEOUTS;
        let mut longest_wait = Duration::from_millis(4);
        while Instant::now() < deadline {
            let (channel, (options, arguments)) = (shared.channel().await?, Default::default());
            let consume = channel.basic_consume(queue.clone(), "".into(), options, arguments);
            let Some(consumer) = Refusal::Missing.allow(link.in_time(consume).await)? else {
                Self::declare(shared).await?;
                continue;
            };
            let counted = link.inspect_queue(&channel, &queue).await?;
            let lock = Self { link, channel, consumer };
            if counted.is_some_and(|queue| queue.consumer_count() == 1) {
                return Ok(lock);
            }
            lock.release().await;
            sleep(longest_wait.mul_f64(fastrand::f64())).await;
            longest_wait = (longest_wait * 2).min(Duration::from_millis(250));
        }
        Err(failure(format!(
            "another process is reading or changing the queue {:?}; try again later",
            shared.config.error_queue
        )))
    }

    /// Always a quorum queue, so that it is there whichever node is down.
    pub(super) async fn declare(shared: &Shared) -> Result<(), Error> {
        let queue = topology::lock_queue(&shared.config);
        shared.consuming.ensure_queue(&queue, Arguments::Quorum).await.map(drop)
    }

    pub(super) async fn release(self) {
        let cancel = self.channel.basic_cancel(self.consumer.tag(), Default::default());
        let _ = self.link.in_time(cancel).await;
        self.link.close(self.channel).await;
    }
}
