//! Polling for what the broker does not tell a consumer: a pause in another replica, and a deleted
//! exchange or binding.
//!
//! It has a task and a channel of its own, so that a marker which cannot be read stops no consumer.

use std::sync::Arc;
use std::time::Duration;

use lapin::Channel;
use tokio::time::{Instant, timeout};

use super::Broker;
use super::feed::Feed;
use super::queues::Rejection;
use crate::backend::monitor::Severity;
use crate::error::Result;

const POLL_EVERY: Duration = Duration::from_secs(1);
const DECLARE_EVERY: Duration = Duration::from_secs(10);

pub(super) async fn run(broker: Arc<Broker>, feed: Arc<Feed>) {
    let task = format!("tell whether subscriber {:?} is paused and bound", feed.inbox.name());
    let (mut channel, mut declared_at) = (None, Instant::now());
    let poll_for_ever = async {
        loop {
            let mut wait = POLL_EVERY;
            match poll(&broker, &feed, &mut channel, &mut declared_at).await {
                Ok(()) => broker.monitor.succeeded(&task),
                Err(error) => {
                    channel = None;
                    // The client library logs each rejection as an error.
                    if Rejection::of(&error).is_some() {
                        broker.monitor.failed(&task, Severity::Warning, &error);
                        feed.paused.send_modify(|paused| _ = paused.get_or_insert(false));
                        wait = DECLARE_EVERY;
                    }
                }
            }
            let _ = timeout(wait, feed.poll_now.notified()).await;
        }
    };
    broker.stopping.run_until_cancelled(poll_for_ever).await;
    if let Some(channel) = channel {
        broker.consuming.close(channel).await;
    }
}

async fn poll(
    broker: &Broker,
    feed: &Feed,
    channel: &mut Option<Channel>,
    declared_at: &mut Instant,
) -> Result<()> {
    let channel = match channel.take().filter(|it| it.status().connected()) {
        Some(open) => channel.insert(open),
        None => channel.insert(broker.consuming.channel().await?),
    };
    if declared_at.elapsed() >= DECLARE_EVERY {
        *declared_at = Instant::now();
        feed.subscription.declare(&broker.consuming, channel).await?;
    }
    let (changes, takes_marker) = (feed.pause_changes(), *feed.paused.borrow() != Some(false));
    let paused = broker.is_paused(channel, feed.inbox.name(), takes_marker).await?;
    feed.polled(paused, changes);
    Ok(())
}
