//! The other side of the wire: an AMQP client that shares no code with sidework's.

use amqprs::channel::{
    BasicConsumeArguments, BasicGetArguments, BasicPublishArguments, Channel,
    ExchangeDeclareArguments, ExchangeDeleteArguments, QueueBindArguments, QueueDeclareArguments,
    QueueDeleteArguments,
};
use amqprs::connection::{Connection, OpenConnectionArguments};
use amqprs::{BasicProperties, FieldTable};
use lapin::uri::AMQPUri;
use serde_json::Value;

/// A refusal by the broker fails the test.
pub(crate) struct Peer {
    channel: Channel,
    connection: Connection,
}

#[derive(Debug)]
pub(crate) struct Taken {
    pub(crate) exchange: String,
    pub(crate) routing_key: String,
    pub(crate) properties: BasicProperties,
    pub(crate) body: Vec<u8>,
}

impl Taken {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

impl Peer {
    pub(crate) async fn connect(url: &str) -> Self {
        Self::try_connect(url).await.expect("the broker does not answer")
    }

    pub(crate) async fn try_connect(url: &str) -> Option<Self> {
        let AMQPUri { authority, vhost, .. } = url.parse().unwrap();
        let (user, password) = (&authority.userinfo.username, &authority.userinfo.password);
        let mut login =
            OpenConnectionArguments::new(&authority.host, authority.port, user, password);
        let connection = Connection::open(login.virtual_host(&vhost)).await.ok()?;
        Some(Self { channel: connection.open_channel(None).await.ok()?, connection })
    }

    pub(crate) async fn close(self) {
        self.channel.close().await.unwrap();
        self.connection.close().await.unwrap();
    }

    pub(crate) async fn declare_exchange(&self, name: &str, kind: &str) {
        let exchange = ExchangeDeclareArguments::new(name, kind).durable(true).finish();
        self.channel.exchange_declare(exchange).await.unwrap();
    }

    /// Declares a durable queue. If it exists, it must have just these arguments.
    pub(crate) async fn declare_queue(&self, name: &str, arguments: FieldTable) {
        let queue = QueueDeclareArguments::durable_client_named(name).arguments(arguments).finish();
        self.channel.queue_declare(queue).await.unwrap();
    }

    pub(crate) async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        self.channel.queue_bind(QueueBindArguments::new(queue, exchange, key)).await.unwrap();
    }

    pub(crate) async fn delete_queue(&self, name: &str) {
        self.channel.queue_delete(QueueDeleteArguments::new(name)).await.unwrap();
    }

    pub(crate) async fn delete_exchange(&self, name: &str) {
        self.channel.exchange_delete(ExchangeDeleteArguments::new(name)).await.unwrap();
    }

    pub(crate) async fn consume_exclusively(&self, queue: &str) {
        let alone = BasicConsumeArguments::new(queue, "").exclusive(true).finish();
        self.channel.basic_consume_rx(alone).await.unwrap();
    }

    /// Waits for a message, and leaves it unacknowledged.
    pub(crate) async fn consume(&self, queue: &str) {
        let consumer = self.channel.basic_consume_rx(BasicConsumeArguments::new(queue, "")).await;
        consumer.unwrap().1.recv().await.unwrap();
    }

    pub(crate) async fn send(
        &self,
        exchange: &str,
        key: &str,
        properties: BasicProperties,
        body: impl Into<Vec<u8>>,
    ) {
        let to = BasicPublishArguments::new(exchange, key);
        self.channel.basic_publish(properties, body.into(), to).await.unwrap();
    }

    /// The queue's ready messages and its consumers, if it exists.
    pub(crate) async fn inspect(&self, queue: &str) -> Option<(u32, u32)> {
        // Asking for a queue that is missing costs the channel.
        let peer = self.connection.open_channel(None).await.unwrap();
        peer.register_callback(amqprs::callbacks::DefaultChannelCallback).await.unwrap();
        let passive = QueueDeclareArguments::new(queue).passive(true).finish();
        let (_, ready, consumers) = peer.queue_declare(passive).await.ok()??;
        peer.close().await.unwrap();
        Some((ready, consumers))
    }

    pub(crate) async fn ready(&self, queue: &str) -> u32 {
        self.inspect(queue).await.map_or(0, |(ready, _)| ready)
    }

    pub(crate) async fn has_ready(&self, queue: &str, count: u32) {
        eventually!(self.ready(queue).await == count, "{count} ready in {queue}");
    }

    pub(crate) async fn has_consumers(&self, queue: &str, count: u32) {
        let has = |(_, found)| found == count;
        eventually!(self.inspect(queue).await.is_some_and(has), "{count} consumers of {queue}");
    }

    /// Removes the next message, once there is one.
    pub(crate) async fn take(&self, queue: &str) -> Taken {
        eventually!(self.ready(queue).await > 0, "a message in {queue}");
        self.try_take(queue).await.unwrap()
    }

    pub(crate) async fn take_all(&self, queue: &str) -> Vec<Taken> {
        let mut all = Vec::new();
        while let Some(taken) = self.try_take(queue).await {
            all.push(taken);
        }
        all
    }

    async fn try_take(&self, queue: &str) -> Option<Taken> {
        let get = BasicGetArguments::new(queue).no_ack(true).finish();
        let (from, properties, body) = self.channel.basic_get(get).await.unwrap()?;
        let (exchange, routing_key) = (from.exchange().clone(), from.routing_key().clone());
        Some(Taken { exchange, routing_key, properties, body })
    }
}

pub(crate) fn table<const N: usize>(entries: [(&str, amqprs::FieldValue); N]) -> FieldTable {
    let mut table = FieldTable::new();
    for (name, value) in entries {
        table.insert(name.try_into().unwrap(), value);
    }
    table
}
