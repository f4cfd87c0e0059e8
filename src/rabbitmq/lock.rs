//! The right to read the error queue, among all processes and services.
//!
//! It belongs to whoever has been handed a token from a queue with a single active consumer. So the
//! broker keeps the waiting line, and passes the right on when a process or its node dies.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use lapin::types::AMQPValue;
use lapin::{Channel, Consumer};
use tokio::time::{Instant, timeout};

use super::link::Link;
use super::queues::{self, Arguments, Refusal};
use super::{Shared, failure, notes, topology};
use crate::error::Error;

/// How many times `rabbitmq.timeout` to wait for other processes.
const TIMEOUTS: u32 = 3;
/// After this, a process cannot tell a token that is held from one that is missing, and adds one.
const FIRST_WAIT: Duration = Duration::from_millis(50);
const LATER_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Lock<'a> {
    link: &'a Link,
    channel: Channel,
    /// Dropping it would cancel it, and pass the right on.
    tokens: Consumer,
}

impl<'a> Lock<'a> {
    pub(super) async fn take(shared: &'a Shared) -> Result<Self, Error> {
        let (link, queue) = (&shared.consuming, topology::lock_queue(&shared.config));
        let deadline = Instant::now() + shared.config.timeout * TIMEOUTS;
        let join = async || {
            let (channel, (options, arguments)) = (shared.channel().await?, Default::default());
            let consume = channel.basic_consume(queue.clone(), "".into(), options, arguments);
            Ok((link.ask_queue(&queue, consume).await?, channel))
        };
        let (tokens, channel) = match Refusal::Missing.allow(join().await)? {
            Some(joined) => joined,
            None => Self::declare(shared).await.and(join().await)?,
        };
        let (mut lock, mut wait, mut added) = (Self { link, channel, tokens }, FIRST_WAIT, Ok(()));
        while Instant::now() < deadline {
            let Ok(token) = timeout(wait.min(deadline - Instant::now()), lock.tokens.next()).await
            else {
                added = notes::put(&shared.publishing, queue.clone(), b"").await;
                wait = LATER_WAIT;
                continue;
            };
            token.ok_or_else(|| failure("the queue of the lock was deleted"))?.map_err(failure)?;
            while let Some(Some(Ok(spare))) = lock.tokens.next().now_or_never() {
                link.in_time(lock.channel.basic_ack(spare.delivery_tag, Default::default()))
                    .await?;
            }
            return Ok(lock);
        }
        lock.release().await;
        added?;
        Err(failure(format!(
            "another process is reading or changing the queue {:?}; try again later",
            shared.config.error_queue
        )))
    }

    /// Always a quorum queue, so that it is there whichever node is down.
    pub(super) async fn declare(shared: &Shared) -> Result<(), Error> {
        let (link, queue) = (&shared.consuming, topology::lock_queue(&shared.config));
        let mut arguments = Arguments::Quorum.table();
        arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
        // The queue's log grows for as long as one message lives.
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(1000));
        let channel = link.channel().await?;
        let found = link.ask_queue(&queue, queues::declare(&channel, &queue, arguments)).await?;
        link.close(channel).await;
        if (found.message_count(), found.consumer_count()) == (0, 0) {
            // Now, since none can be added during an alarm, when dead letters may have to go.
            let _ =
                timeout(Duration::from_secs(1), notes::put(&shared.publishing, queue, b"")).await;
        }
        Ok(())
    }

    /// The token goes back with the channel.
    pub(super) async fn release(self) {
        self.link.close(self.channel).await;
    }
}
