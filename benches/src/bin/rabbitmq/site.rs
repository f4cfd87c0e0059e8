//! The exchange and the queue of one measurement.

use anyhow::{Context, Result, ensure};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::{Channel, Connection, ExchangeKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Text(String);

impl sidework::Event for Text {
    const NAME: &'static str = "text";
}

#[derive(Clone, Copy)]
pub struct Load {
    /// Of a message's body.
    pub bytes: usize,
    pub messages: u64,
}

impl Load {
    pub fn event(self) -> Text {
        Text("x".repeat(self.bytes - r#""""#.len()))
    }

    pub fn events(self) -> Vec<Text> {
        vec![self.event(); self.messages as usize]
    }
}

pub struct Site {
    pub url: String,
    /// Of the service, the message type, the exchange and the queue.
    pub name: String,
    connection: Connection,
}

impl Site {
    /// Declares them, runs the measurement, and deletes all that it may have left.
    pub async fn with<T>(measurement: &impl AsyncFn(&Self) -> Result<T>) -> Result<T> {
        let url = std::env::var("SIDEWORK_TEST_AMQP_URL").context("SIDEWORK_TEST_AMQP_URL")?;
        let connection = Connection::connect(&url, Default::default()).await?;
        let site = Self { url, name: format!("bench{:016x}", fastrand::u64(..)), connection };
        let (channel, name) = (site.channel().await?, || site.name.as_str().into());
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel.exchange_declare(name(), ExchangeKind::Topic, durable, Default::default()).await?;
        site.holds(0).await?;
        let (options, arguments) = Default::default();
        channel.queue_bind(name(), name(), "#".into(), options, arguments).await?;

        let result = measurement(&site).await;
        channel.exchange_delete(name(), Default::default()).await?;
        let own = ["errors", "registry", "paused.reader", "parked", "crashes"];
        let lock = format!("sidework.lock.{}", site.own("errors")).into();
        for queue in own.map(|what| site.own(what).into()).into_iter().chain([name(), lock]) {
            channel.queue_delete(queue, Default::default()).await?;
        }
        site.connection.close(200, "done".into()).await?;
        result
    }

    pub fn own(&self, what: &str) -> String {
        format!("sidework.{}.{what}", self.name)
    }

    pub async fn channel(&self) -> Result<Channel> {
        Ok(self.connection.create_channel().await?)
    }

    pub async fn holds(&self, expected: u64) -> Result<()> {
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        let channel = self.channel().await?;
        let queue = channel.queue_declare(self.name.as_str().into(), durable, Default::default());
        let found = u64::from(queue.await?.message_count());
        ensure!(found == expected, "the queue holds {found} messages, not {expected}");
        Ok(())
    }
}
