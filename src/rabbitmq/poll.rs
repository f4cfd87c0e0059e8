//! What nothing tells a consumer of: a pause in another replica, and a deleted exchange or binding.
//!
//! It has a task and a channel of its own, so that a marker which cannot be read stops no consumer.

use std::sync::Arc;
use std::time::Duration;

use lapin::Channel;
use tokio::time::{Instant, timeout};

use super::Shared;
use super::feed::Feed;
use super::queues::Refusal;
use crate::error::Error;
use crate::health::Severity;

const POLL_EVERY: Duration = Duration::from_secs(1);
const DECLARE_EVERY: Duration = Duration::from_secs(10);

pub(super) async fn run(shared: Arc<Shared>, feed: Arc<Feed>) {
    let task = format!("tell whether subscriber {:?} is paused and bound", feed.line.name);
    let (mut channel, mut declared_at) = (None, Instant::now());
    let poll_for_ever = async {
        loop {
            let mut wait = POLL_EVERY;
            match poll(&shared, &feed, &mut channel, &mut declared_at).await {
                Ok(()) => shared.tasks.succeeded(&task),
                Err(error) => {
                    channel = None;
                    // The client library logs each refusal as an error.
                    if Refusal::of(&error).is_some() {
                        shared.tasks.failed(&task, Severity::Warning, &error);
                        feed.paused.send_modify(|paused| _ = paused.get_or_insert(false));
                        wait = DECLARE_EVERY;
                    }
                }
            }
            let _ = timeout(wait, feed.poll_now.notified()).await;
        }
    };
    shared.stopping.run_until_cancelled(poll_for_ever).await;
    if let Some(channel) = channel {
        shared.consuming.close(channel).await;
    }
}

async fn poll(
    shared: &Shared,
    feed: &Feed,
    channel: &mut Option<Channel>,
    declared_at: &mut Instant,
) -> Result<(), Error> {
    let channel = match channel.take().filter(|it| it.status().connected()) {
        Some(open) => channel.insert(open),
        None => channel.insert(shared.consuming.channel().await?),
    };
    if declared_at.elapsed() >= DECLARE_EVERY {
        *declared_at = Instant::now();
        feed.subscription.declare(&shared.consuming, channel).await?;
    }
    let (changes, makes_sure) = (feed.pause_changes(), *feed.paused.borrow() != Some(false));
    let paused = shared.is_paused(channel, &feed.line.name, makes_sure).await?;
    feed.polled(paused, changes);
    Ok(())
}
