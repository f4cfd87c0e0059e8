//! lapin on its own.

use std::hint::black_box;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation};
use sidework_benches::contender::Timing;

use crate::site::{Load, Site, Text};

/// With up to `window` messages awaiting their confirms.
pub async fn publish(site: &Site, load: Load, window: u16) -> Result<Timing> {
    let events = load.events();
    let timing = send_all(site, events, window).await?;
    site.holds(load.messages).await.map(|()| timing)
}

pub async fn fill(site: &Site, load: Load) -> Result<()> {
    let events = std::iter::repeat_n(load.event(), load.messages as usize);
    send_all(site, events, 1024).await.map(drop)
}

async fn send_all(
    site: &Site,
    events: impl IntoIterator<Item = Text, IntoIter: ExactSizeIterator>,
    window: u16,
) -> Result<Timing> {
    let (channel, events) = (site.channel().await?, events.into_iter());
    channel.confirm_select(Default::default()).await?;
    let (items, started) = (events.len() as u64, Instant::now());
    let sends = stream::iter(events).map(|event| send(&channel, &site.name, event));
    sends.buffer_unordered(window.into()).try_collect::<()>().await?;
    Ok(Timing { items, elapsed: started.elapsed() })
}

async fn send(channel: &Channel, name: &str, event: Text) -> Result<()> {
    let id = ShortString::from(uuid::Uuid::from_u128(fastrand::u128(..)).to_string());
    let properties = BasicProperties::default()
        .with_type(name.into())
        .with_delivery_mode(2)
        .with_correlation_id(id.clone())
        .with_message_id(id)
        .with_timestamp(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    let body = serde_json::to_vec(&event)?;
    let confirm =
        channel.basic_publish(name.into(), "".into(), mandatory, &body, properties).await?;
    drop((event, body));
    ensure!(confirm.await? == Confirmation::Ack(None), "the broker did not take a message");
    Ok(())
}

/// From the first message until the connection has closed. A prefetch of 0 is no limit.
pub async fn consume(site: &Site, load: Load, prefetch: u16, ack_every: u16) -> Result<Timing> {
    fill(site, load).await?;
    let connection = lapin::Connection::connect(&site.url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(prefetch, Default::default()).await?;
    let (queue, (options, arguments)) = (site.name.as_str().into(), Default::default());
    let mut consumer = channel.basic_consume(queue, "".into(), options, arguments).await?;
    let mut started = None;
    for count in 1..=load.messages {
        let delivery = consumer.next().await.context("the consumer ended")??;
        started.get_or_insert_with(Instant::now);
        black_box(serde_json::from_slice::<Text>(&delivery.data)?);
        if count.is_multiple_of(ack_every.into()) || count == load.messages {
            let options = BasicAckOptions { multiple: ack_every > 1 };
            channel.basic_ack(delivery.delivery_tag, options).await?;
        }
    }
    channel.close(200, "done".into()).await?;
    connection.close(200, "done".into()).await?;
    let elapsed = started.context("no messages")?.elapsed();
    site.holds(0).await.map(|()| Timing { items: load.messages, elapsed })
}
