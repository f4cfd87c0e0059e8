//! One process of the fleet: it publishes, and handles what any process has published.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sidework::{
    Builder, Config, Context, ErrorKind, Filter, Host, JobError, JobResult, Publication, Retry,
    ServiceContext, Settings,
};
use tokio::time::MissedTickBehavior;

use crate::ledger::{ACKNOWLEDGED, Pen};
use crate::ping::{BULK, Ping, key_of, lot};
use crate::place::{Kind, Place};

/// Holds the [`Role`] of a process that is to be a worker.
pub const ROLE_VARIABLE: &str = "SOAK_ROLE";
/// The exit code of a process whose store or broker failed during its start.
pub const CANNOT_START: i32 = 75;
/// Far below the default, so that many leases run out within one run.
pub const SHORT_LEASE: Duration = Duration::from_secs(1);
pub const SUBSCRIBERS: [&str; 2] = ["steady", "flaky"];

const PUBLISHERS: u64 = 8;

#[derive(Serialize, Deserialize)]
pub struct Role {
    pub kind: Kind,
    pub url: String,
    pub folder: PathBuf,
    /// Tells this process's events from those of all others.
    pub life: u64,
    /// Events per second.
    pub rate: f64,
    pub has_short_lease: bool,
}

pub async fn run(role: Role) -> Result<()> {
    // Its input closes if the soak command dies.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read_to_end(&mut Vec::new());
        std::process::exit(1);
    });
    // Faults are logged at length, and are expected. `SIDEWORK__LOG__LEVEL` shows them.
    match std::env::var_os("SIDEWORK__LOG__LEVEL") {
        Some(_) => Config::from_env()?.log.init()?,
        None => tracing_subscriber::fmt().with_writer(std::io::sink).init(),
    }

    let (pen, role) = (Arc::new(Pen::open(&role.folder)?), Arc::new(role));
    let mut builder = builder(role.kind, &role.url, true, role.has_short_lease);
    let retry = Retry::attempts(3).backoff(Duration::from_millis(50), Duration::from_millis(200));
    for (index, name) in (0..).zip(SUBSCRIBERS) {
        let pen = Arc::clone(&pen);
        builder = builder.subscribe_with(name, Settings::new().retry(retry), move |ping, cx| {
            handle(index, ping, cx, Arc::clone(&pen))
        });
    }
    for publisher in (0..PUBLISHERS).filter(|_| role.rate > 0.0) {
        let (role, pen) = (Arc::clone(&role), Arc::clone(&pen));
        builder = builder
            .service(format!("publisher-{publisher}"), move |cx| publish(publisher, role, cx, pen));
    }
    match builder.run().await {
        Err(error) if error.kind() == ErrorKind::Store => std::process::exit(CANNOT_START),
        report => Ok(report.map(drop)?),
    }
}

/// A host that only looks.
pub async fn observe(place: &Place) -> Result<Host> {
    Ok(builder(place.kind, place.urls[0].as_str(), false, false).start().await?)
}

pub async fn clean_up(observer: Host) -> Result<()> {
    for backlog in observer.backlogs().await? {
        observer.retire(&backlog.subscriber).await?;
    }
    observer.bus().discard(&Filter::all()).await?;
    observer.shutdown().await;
    Ok(())
}

fn builder(kind: Kind, url: &str, consumes: bool, has_short_lease: bool) -> Builder {
    let mut config = Config::default();
    if kind == Kind::Cluster {
        config.rabbitmq.queue_type = sidework::QueueType::Quorum;
    }
    if !kind.is_store() {
        config.rabbitmq.url = Some(url.to_owned());
        config.rabbitmq.service = Some("soak".to_owned());
        config.rabbitmq.error_queue = "sidework.soak.errors".to_owned();
        config.rabbitmq.consume = consumes;
        return Host::builder().config(config).rabbitmq::<Ping>("Soak.Ping, Soak");
    }
    config.store.url = Some(url.to_owned());
    if has_short_lease {
        config.store.lease = SHORT_LEASE;
    }
    config.store.consume = consumes;
    Host::builder().config(config)
}

/// `flaky` fails one first attempt in a hundred, and takes a while over one event in a thousand.
async fn handle(subscriber: u64, ping: Arc<Ping>, cx: Context, pen: Arc<Pen>) -> JobResult {
    let is_flaky = subscriber == 1;
    if is_flaky && ping.is_doomed {
        return Err(JobError::permanent(format!("order {} not found", ping.number)));
    }
    if is_flaky && lot(ping.number) % 100 == 1 && cx.attempt() == 1 {
        return Err("failing on purpose".into());
    }
    if is_flaky && lot(ping.number) % 1000 == 2 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(pen.note(ping.number, subscriber)?)
}

async fn publish(publisher: u64, role: Arc<Role>, cx: ServiceContext, pen: Arc<Pen>) -> JobResult {
    let mut pace = tokio::time::interval(Duration::from_secs_f64(
        ((1 + BULK) * PUBLISHERS) as f64 / role.rate,
    ));
    pace.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let (bus, mut next) = (cx.bus(), (role.life * PUBLISHERS + publisher) << 32);
    while cx.token().run_until_cancelled(pace.tick()).await.is_some() {
        // An error means that the event may or may not have been stored.
        let mut single = Publication::new(Ping::new(next));
        if let Some(key) = key_of(next).filter(|_| role.kind.is_store()) {
            single = single.key(key.to_string());
        }
        if bus.publish(single).await.is_ok() {
            pen.note(next, ACKNOWLEDGED)?;
        }
        let mut bulk = next + 1..=next + BULK;
        if bus.publish_all(bulk.clone().map(Ping::new)).await.is_ok() {
            bulk.try_for_each(|number| pen.note(number, ACKNOWLEDGED))?;
        }
        next += 1 + BULK;
    }
    Ok(())
}
