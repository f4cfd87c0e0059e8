//! sidework.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sidework::{Builder, Config, Host, Settings};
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
