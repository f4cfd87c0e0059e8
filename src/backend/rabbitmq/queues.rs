//! Declaring and counting queues, and what the broker's refusals mean.

use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::connection::BrokerConnection;
use super::{client_error, failure, message};
use crate::config::QueueType;
use crate::error::{Error, Result};

/// The header in which a quorum queue tells how often a message has been returned to it.
pub(super) const RETURNS: &str = "x-delivery-count";
/// From RabbitMQ 4, a quorum queue drops a message at its 21st return, unless it was declared with
/// another limit. So one that has been returned this often is replaced by a copy.
const MOST_RETURNS: i64 = 10;

const SILENT: &str = "gives no answer in time (rabbitmq.timeout); its node may be down";

/// Why the broker refused a call. It closes the channel for each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    Denied,
    /// The queue or exchange exists with other arguments.
    Differs,
    Missing,
    /// The queue exists, but its node is down.
    Unavailable,
}

impl Rejection {
    /// By the error's text, since `Missing` and `Unavailable` share one code.
    pub(super) fn of(error: &Error) -> Option<Self> {
        let words = [
            ("ACCESS_REFUSED - ", Self::Denied),
            ("PRECONDITION_FAILED - inequivalent", Self::Differs),
            ("NOT_FOUND - no ", Self::Missing),
            ("NOT_FOUND - ", Self::Unavailable),
            (SILENT, Self::Unavailable),
        ];
        let message = error.to_string();
        words.into_iter().find(|(words, _)| message.contains(words)).map(|(_, rejection)| rejection)
    }

    /// Gives `None` in place of this rejection.
    pub(super) fn allow<T>(self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if Self::of(&error) == Some(self) => Ok(None),
            result => result.map(Some),
        }
    }
}

/// The arguments with which a queue is declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arguments {
    /// None, as in EasyNetQ. The queue gets the default type of its virtual host.
    None,
    Classic,
    /// With the broker's limit on returns.
    Quorum,
    UnlimitedQuorum,
}

impl Arguments {
    /// For a queue that another program may declare too.
    pub(super) fn shared(queue_type: QueueType) -> Self {
        if queue_type == QueueType::Quorum { Self::Quorum } else { Self::None }
    }

    /// For a queue that only sidework declares, and whose messages are often returned.
    pub(super) fn own(queue_type: QueueType) -> Self {
        if queue_type == QueueType::Quorum { Self::UnlimitedQuorum } else { Self::Classic }
    }

    pub(super) fn table(self) -> FieldTable {
        let mut table = FieldTable::default();
        if self != Self::None {
            let kind = if self == Self::Classic { "classic" } else { "quorum" };
            table.insert("x-queue-type".into(), text(kind));
        }
        // Not -1, with which RabbitMQ 3.10 would drop a message at its first return.
        if self == Self::UnlimitedQuorum {
            table.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
        }
        table
    }
}

impl BrokerConnection {
    /// As [`BrokerConnection::in_time`]. RabbitMQ 4 takes a minute to refuse a call for a queue
    /// whose node has died.
    pub(super) async fn ask_queue<T>(
        &self,
        name: &ShortString,
        call: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T> {
        match self.in_time(async { Ok(call.await) }).await {
            Ok(answer) => answer.map_err(client_error),
            Err(_) => Err(failure(format!("the queue {:?} {SILENT}", name.as_str()))),
        }
    }

    /// Declares a durable queue, and tells whether it has these arguments. One that exists with
    /// others is left as it is.
    pub(super) async fn ensure_queue(
        &self,
        name: &ShortString,
        arguments: Arguments,
    ) -> Result<bool> {
        let channel = self.channel().await?;
        let declared = self.ask_queue(name, declare(&channel, name, arguments.table())).await;
        let has_them = Rejection::Differs.allow(declared)?.is_some();
        self.close(channel).await;
        Ok(has_them)
    }

    /// `None` if there is no such queue, in which case the broker closes the channel.
    pub(super) async fn inspect_queue(
        &self,
        channel: &Channel,
        name: &ShortString,
    ) -> Result<Option<lapin::Queue>> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let found = channel.queue_declare(name.clone(), passive, FieldTable::default());
        Rejection::Missing.allow(self.ask_queue(name, found).await)
    }
}

pub(super) async fn declare(
    channel: &Channel,
    name: &ShortString,
    arguments: FieldTable,
) -> lapin::Result<lapin::Queue> {
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(name.clone(), durable, arguments).await
}

/// Whether its queue may soon drop the message, if it is returned again.
pub(super) fn is_near_return_limit(properties: &lapin::BasicProperties) -> bool {
    let returns = message::header(properties, RETURNS);
    returns.and_then(AMQPValue::as_long_long_int).is_some_and(|count| count >= MOST_RETURNS)
}

pub(super) fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
