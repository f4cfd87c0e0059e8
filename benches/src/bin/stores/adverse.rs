//! sidework alone, where production differs from a laptop: a slow network, mass failure, an open
//! transaction, large payloads and a stall.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use sidework::{Config, Context, Host, JobResult};
use sidework_benches::process::{MEGABYTE, peak_resident_bytes};
use sqlx::{Connection, PgConnection};
use url::Url;

use crate::database::{Database, Pool};
use crate::ours::{Shape, Sidework, start_host};
use crate::proxy::Proxy;
use crate::work::{Body, Work};
use crate::workload::{Message, SMALL_TEXT, Store, all_acknowledged, fill};

/// Holds the name of a [`peak`] workload and a URL, in a process that is to run it.
pub const PEAK_VARIABLE: &str = "BENCH_PEAK";

const BACKLOG: u64 = 100_000;

async fn through_proxy(url: &str, round_trip: Duration) -> Result<(Proxy, String)> {
    let mut url = Url::parse(url)?;
    let server = (url.host_str().context("no host")?.to_owned(), url.port().unwrap_or(5432));
    let proxy = Proxy::start(server).await;
    proxy.delay(round_trip);
    url.set_host(Some("127.0.0.1"))?;
    ensure!(url.set_port(Some(proxy.port)).is_ok(), "the URL can have no port");
    Ok((proxy, url.into()))
}

/// Deliveries per second, from before the host starts until the database shows none.
async fn drain(
    store: &Arc<dyn Store>,
    start: impl AsyncFnOnce(&'static Work) -> Result<Host>,
) -> Result<Vec<f64>> {
    let deliveries = fill(store, SMALL_TEXT, BACKLOG, Duration::MAX).await?;
    let (work, started) = (Work::new(Body::Empty), Instant::now());
    let host = start(work).await?;
    work.block_until(deliveries, started)?;
    let elapsed = all_acknowledged(&**store).await? - started;
    host.shutdown().await;
    store.close().await?;
    work.ensure_ran(deliveries)?;
    Ok(vec![deliveries as f64 / elapsed.as_secs_f64()])
}

/// With no round trip, there is no proxy either.
pub async fn drain_at(
    database: &Database,
    subscribers: u64,
    round_trip: Duration,
) -> Result<Vec<f64>> {
    let store = Sidework::open(database, Shape { subscribers, ..Shape::PLAIN }).await?;
    let proxied = match round_trip {
        Duration::ZERO => None,
        _ => Some(through_proxy(&database.url(), round_trip).await?),
    };
    let url = proxied.as_ref().map_or(database.url(), |(_, url)| url.clone());
    drain(&store, async |work| start_host(&url, subscribers, Some(work)).await).await
}

/// Every delivery fails with a message of its own, and becomes a dead letter.
pub async fn drain_failing(database: &Database) -> Result<Vec<f64>> {
    let store = Sidework::open(database, Shape::PLAIN).await?;
    let start = async |work: &'static Work| {
        let orders = AtomicU64::new(0);
        let handler = move |_: Arc<Message>, _: Context| {
            let order = orders.fetch_add(1, Relaxed);
            async move {
                work.run().await;
                JobResult::Err(format!("order {order} not found").into())
            }
        };
        let builder = Host::builder().config(config(&database.url()));
        Ok(builder.subscribe("subscriber-0", handler).start().await?)
    };
    let rate = drain(&store, start).await?;
    let dead =
        Pool::open(database).await?.count("select count(*) from sidework_dead_letters").await?;
    ensure!(dead == BACKLOG, "{dead} dead letters");
    Ok(rate)
}

pub const ONE_KEY_FIGURES: &[&str] = &["first 2,000", "last 2,000"];

/// 20,000 deliveries of one key. An open transaction keeps PostgreSQL from clearing finished rows.
pub async fn one_key(database: &Database, has_open_transaction: bool) -> Result<Vec<f64>> {
    const PART: u64 = 2_000;
    let store = Sidework::open(database, Shape { keys: Some(1), ..Shape::PLAIN }).await?;
    let deliveries = fill(&store, SMALL_TEXT, 10 * PART, Duration::MAX).await?;
    let mut old = PgConnection::connect(&database.url()).await?;
    if has_open_transaction {
        let begin = "begin isolation level repeatable read; select txid_current()";
        sqlx::raw_sql(begin).execute(&mut old).await?;
    }
    let work = Work::new(Body::Empty);
    let stop = store.start_workers(work).await?;
    let mut rates = Vec::new();
    for milestone in (PART..=deliveries).step_by(PART as usize) {
        let (began, before) = (Instant::now(), work.finished());
        work.block_until(milestone, began)?;
        rates.push((work.finished() - before) as f64 / began.elapsed().as_secs_f64());
    }
    stop.await?;
    store.close().await?;
    Ok(vec![rates[0], rates[rates.len() - 1]])
}

pub const PEAK_FIGURES: &[&str] = &["peak resident memory (MB)", "seconds"];

/// Runs a workload in a new process, so that no earlier one counts toward its memory.
pub fn peak(workload: &str, url: &str) -> Result<Vec<f64>> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.env(PEAK_VARIABLE, format!("{workload} {url}")).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The other side of [`peak`].
pub async fn serve_peak(order: &str) -> Result<()> {
    let (workload, url) = order.split_once(' ').context("no URL")?;
    tracing_subscriber::fmt().with_writer(std::io::sink).init();
    let took = match workload {
        "fan-out" => large_fan_out(url).await?,
        "stall" => publish_into_stall(url).await?,
        _ => leave_undone().await?,
    };
    println!("[{}, {}]", peak_resident_bytes()? / MEGABYTE, took.as_secs_f64());
    Ok(())
}

/// 20 events of 1 MB, for 50 subscribers.
async fn large_fan_out(url: &str) -> Result<Duration> {
    let work = Work::new(Body::Empty);
    let host = start_host(url, 50, Some(work)).await?;
    let began = Instant::now();
    host.bus().publish_all(vec![Message::with_text_of(1_000_000); 20]).await?;
    work.block_until(20 * 50, began)?;
    host.shutdown().await;
    Ok(began.elapsed())
}

/// For 9 s of a stall, 50 callers publish 250 kB each and give up after 200 ms.
async fn publish_into_stall(url: &str) -> Result<Duration> {
    const STALL: Duration = Duration::from_secs(9);
    let (proxy, url) = through_proxy(url, Duration::ZERO).await?;
    let host = start_host(&url, 1, None).await?;
    let (message, began) = (Message::with_text_of(250_000), Instant::now());
    proxy.freeze_for(STALL);
    let caller = async |_| {
        while began.elapsed() < STALL {
            let bus = host.bus();
            let _ = tokio::time::timeout(Duration::from_millis(200), bus.publish(message.clone()))
                .await;
        }
    };
    futures::future::join_all((0..50).map(caller)).await;
    host.shutdown().await;
    Ok(began.elapsed())
}

/// In memory, 10,000 events of 5 kB wait for 20 paused subscribers. It times the shutdown.
async fn leave_undone() -> Result<Duration> {
    let names = || (0..20).map(|number| format!("subscriber-{number}"));
    let builder = Host::builder().config(Config::default());
    let builder =
        names().fold(builder, |it, name| it.subscribe(name, async |_: Arc<Message>, _| ()));
    let host = builder.start().await?;
    for name in names() {
        host.pause(&name).await?;
    }
    host.bus().publish_all(vec![Message::with_text_of(5_000); 10_000]).await?;
    let began = Instant::now();
    let report = host.shutdown().await;
    ensure!(report.deliveries.never_started == 200_000, "{report}");
    Ok(began.elapsed())
}

fn config(url: &str) -> Config {
    let mut config = Config::default();
    config.store.url = Some(url.to_owned());
    config
}
