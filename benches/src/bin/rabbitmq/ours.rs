//! sidework.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sidework::{Builder, Config, Filter, Host, Settings};
use sidework_benches::contender::Timing;
use tokio::sync::Notify;

use crate::raw;
use crate::site::{Load, Site, Text};

pub fn builder(site: &Site, change: impl FnOnce(&mut Config)) -> Builder {
    let mut config = Config::default();
    config.rabbitmq.url = Some(site.url.clone());
    config.rabbitmq.service = Some(site.name.clone());
    config.rabbitmq.error_queue = site.own("errors");
    change(&mut config);
    Host::builder().config(config).rabbitmq::<Text>(site.name.as_str())
}

pub async fn publish(site: &Site, load: Load) -> Result<Timing> {
    let (host, events) = (builder(site, |_| ()).start().await?, load.events());
    let started = Instant::now();
    host.bus().publish_all::<Text>(events).await?;
    let elapsed = started.elapsed();
    host.shutdown().await;
    site.holds(load.messages).await.map(|()| Timing { items: load.messages, elapsed })
}

pub async fn consume(site: &Site, load: Load) -> Result<Timing> {
    raw::fill(site, load).await?;
    drain(site, load, |_| ()).await
}

/// From the first message until the host has shut down. `watch` gets the count after each.
pub async fn drain(
    site: &Site,
    load: Load,
    watch: impl Fn(u64) + Send + Sync + 'static,
) -> Result<Timing> {
    let progress = Arc::new((OnceLock::new(), AtomicU64::new(0), Notify::new()));
    let shared = Arc::clone(&progress);
    let handler = move |_: Arc<Text>, _| {
        let (started, count, finished) = &*shared;
        started.get_or_init(Instant::now);
        let count = count.fetch_add(1, Ordering::Relaxed) + 1;
        watch(count);
        if count == load.messages {
            finished.notify_one();
        }
        async {}
    };
    let settings = Settings::new().queue_name(&site.name);
    let host = builder(site, |_| ()).subscribe_with("reader", settings, handler).start().await?;
    tokio::time::timeout(Duration::from_secs(600), progress.2.notified()).await?;
    let report = host.shutdown().await;
    let elapsed = progress.0.get().context("no messages")?.elapsed();
    ensure!(report.deliveries.succeeded == load.messages, "{report}");
    site.holds(0).await.map(|()| Timing { items: load.messages, elapsed })
}

/// Discards this many of 10,000 dead letters. With none, it times their listing.
pub async fn pass(site: &Site, selected: usize) -> Result<Timing> {
    let load = Load { bytes: 200, messages: 10_000 };
    // With no queue to take them, they become dead letters.
    let (name, channel) = (|| site.name.as_str().into(), site.channel().await?);
    channel.queue_unbind(name(), name(), "#".into(), Default::default()).await?;
    let host = builder(site, |_| ()).start().await?;
    host.bus().publish_all::<Text>(load.events()).await?;

    let mut started = Instant::now();
    let all = host.bus().dead_letters(usize::MAX).await?;
    ensure!(all.len() as u64 == load.messages, "{} were listed", all.len());
    if let Some(step) = all.len().checked_div(selected) {
        let selection = all.iter().step_by(step);
        let selection = Filter::any(selection.map(|record| Filter::all().at(record.cursor)));
        started = Instant::now();
        ensure!(host.bus().discard(&selection).await? == selected as u64, "some were missed");
    }
    let elapsed = started.elapsed();
    host.shutdown().await;
    Ok(Timing { items: load.messages, elapsed })
}
