//! The right to read the error queue, among all processes and services.
//!
//! It belongs to whoever has been handed a token from a queue with a single active consumer. So the
//! broker keeps those who wait in order, and passes the right on when a process or its node dies.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use lapin::types::AMQPValue;
use lapin::{Channel, Consumer};
use tokio::time::{Instant, timeout};

use super::connection::BrokerConnection;
use super::queues::{self, Arguments, Rejection};
use super::{Broker, client_error, document, failure, topology};
use crate::error::Result;

/// How many times `rabbitmq.timeout` to wait for other processes.
const TIMEOUTS: u32 = 3;
/// After this, a process cannot tell a token that is held from one that is missing, and adds one.
const FIRST_WAIT: Duration = Duration::from_millis(50);
const LATER_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Lock<'a> {
    connection: &'a BrokerConnection,
    channel: Channel,
    /// Dropping it would cancel it, and pass the right on.
    tokens: Consumer,
}

impl<'a> Lock<'a> {
    pub(super) async fn take(broker: &'a Broker) -> Result<Self> {
        let (connection, queue) = (&broker.consuming, topology::lock_queue(&broker.config));
        let deadline = Instant::now() + broker.config.timeout * TIMEOUTS;
        let join = async || {
            let (channel, (options, arguments)) = (broker.channel().await?, Default::default());
            let consume = channel.basic_consume(queue.clone(), "".into(), options, arguments);
            Ok((connection.ask_queue(&queue, consume).await?, channel))
        };
        let (tokens, channel) = match Rejection::Missing.allow(join().await)? {
            Some(joined) => joined,
            None => Self::declare(broker).await.and(join().await)?,
        };
        let (mut lock, mut wait, mut added) =
            (Self { connection, channel, tokens }, FIRST_WAIT, Ok(()));
        while Instant::now() < deadline {
            let Ok(token) = timeout(wait.min(deadline - Instant::now()), lock.tokens.next()).await
            else {
                added = document::put(&broker.publishing, queue.clone(), b"").await;
                wait = LATER_WAIT;
                continue;
            };
            token
                .ok_or_else(|| failure("the queue of the lock was deleted"))?
                .map_err(client_error)?;
            while let Some(Some(Ok(spare))) = lock.tokens.next().now_or_never() {
                connection
                    .in_time(lock.channel.basic_ack(spare.delivery_tag, Default::default()))
                    .await?;
            }
            return Ok(lock);
        }
        lock.release().await;
        added?;
        Err(failure(format!(
            "another process is reading or changing the queue {:?}; try again later",
            broker.config.error_queue
        )))
    }

    /// Always a quorum queue, so that it is there whichever node is down.
    pub(super) async fn declare(broker: &Broker) -> Result<()> {
        let (connection, queue) = (&broker.consuming, topology::lock_queue(&broker.config));
        let mut arguments = Arguments::Quorum.table();
        arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
        // The queue's log grows for as long as one message lives.
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(1000));
        let channel = connection.channel().await?;
        let found =
            connection.ask_queue(&queue, queues::declare(&channel, &queue, arguments)).await?;
        connection.close(channel).await;
        if (found.message_count(), found.consumer_count()) == (0, 0) {
            // The token is added now, since none can be during an alarm, when dead letters may have
            // to be discarded.
            let _ = timeout(Duration::from_secs(1), document::put(&broker.publishing, queue, b""))
                .await;
        }
        Ok(())
    }

    /// The token goes back with the channel.
    pub(super) async fn release(self) {
        self.connection.close(self.channel).await;
    }
}
