//! A small document that a service's processes share, kept in a queue.
//!
//! Its messages together are the document. A writer replaces only the messages that it holds, so
//! none undoes another's work. But while one process holds them, another finds none.

use std::time::Duration;

use lapin::options::{BasicAckOptions, BasicGetOptions, BasicNackOptions, BasicPublishOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::connection::BrokerConnection;
use super::message::PERSISTENT;
use super::queues::{Arguments, Rejection, is_near_return_limit};
use super::{failure, topology};
use crate::config::RabbitMqConfig;
use crate::error::{Error, Result};

const LONGEST_REWRITE: Duration = Duration::from_secs(1);

/// The messages of a document, unacknowledged.
pub(super) struct Document<'a> {
    connections: ConnectionPair<'a>,
    channel: Channel,
    queue: ShortString,
    held: usize,
    must_rewrite: bool,
}

#[derive(Clone, Copy)]
pub(super) struct ConnectionPair<'a> {
    pub(super) consuming: &'a BrokerConnection,
    pub(super) publishing: &'a BrokerConnection,
    pub(super) config: &'a RabbitMqConfig,
}

impl<'a> Document<'a> {
    /// Also gives the parts of the document, oldest first.
    pub(super) async fn hold<T: DeserializeOwned>(
        connections: ConnectionPair<'a>,
        name: &str,
    ) -> Result<(Self, Vec<T>)> {
        let (connection, queue) =
            (connections.consuming, topology::own_name(connections.config, name));
        let channel = connection.channel().await?;
        let mut held = Self { connections, channel, queue, held: 0, must_rewrite: false };
        let mut parts = Vec::new();
        loop {
            let get = held.channel.basic_get(held.queue.clone(), BasicGetOptions::default());
            match Rejection::Missing.allow(connection.ask_queue(&held.queue, get).await)? {
                Some(Some(got)) => {
                    parts.extend(serde_json::from_slice(&got.delivery.data).ok());
                    held.held += 1;
                    held.must_rewrite |= is_near_return_limit(&got.delivery.properties);
                }
                Some(None) => return Ok((held, parts)),
                None => {
                    connection
                        .ensure_queue(&held.queue, Arguments::own(connections.config.queue_type))
                        .await?;
                    held.channel = connection.channel().await?;
                    return Ok((Self { held: 0, ..held }, parts));
                }
            }
        }
    }

    /// Leaves the document as it was found, which is `document`.
    pub(super) async fn give_back(self, document: &impl Serialize) -> Result<()> {
        // With a timeout, since a broker's alarm must not block reading.
        if self.must_rewrite
            && let Ok(Ok(())) = timeout(LONGEST_REWRITE, self.write(document)).await
        {
            return self.remove().await;
        }
        // Closing the channel would return them too, but only after it has answered.
        if self.held > 0 {
            let all = BasicNackOptions { multiple: true, requeue: true };
            self.connections.consuming.in_time(self.channel.basic_nack(0, all)).await?;
        }
        self.connections.consuming.close(self.channel).await;
        Ok(())
    }

    pub(super) async fn replace(self, document: &impl Serialize) -> Result<()> {
        self.write(document).await?;
        self.remove().await
    }

    async fn write(&self, document: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(document).map_err(failure)?;
        put(self.connections.publishing, self.queue.clone(), &json).await
    }

    async fn remove(self) -> Result<()> {
        if self.held > 0 {
            let all = BasicAckOptions { multiple: true };
            self.connections.consuming.in_time(self.channel.basic_ack(0, all)).await?;
        }
        self.connections.consuming.close(self.channel).await;
        Ok(())
    }
}

/// Adds one message to a queue, on a channel of its own.
pub(super) async fn put(
    connection: &BrokerConnection,
    queue: ShortString,
    body: &[u8],
) -> Result<()> {
    if let Some(alarm) = connection.problem().filter(|_| connection.is_blocked()) {
        return Err(Error::new(crate::ErrorKind::Store, alarm));
    }
    let channel = connection.channel().await?;
    let publish = async {
        channel.confirm_select(Default::default()).await?;
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        channel.basic_publish("".into(), queue.clone(), mandatory, body, properties).await?.await
    };
    let confirmation = connection.in_time(publish).await?;
    connection.close(channel).await;
    match confirmation {
        Confirmation::Ack(None) => Ok(()),
        _ => Err(failure(format!("the queue {:?} did not take a message", queue.as_str()))),
    }
}
