//! Whether memory stays flat.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, ensure};
use lapin::uri::AMQPUri;
use sidework_benches::contender::{Contender, Role};
use sidework_benches::options::Options;
use sidework_benches::process::{MEGABYTE, on_fresh_runtime, resident_bytes};
use sidework_benches::table::{Ratio, Table};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::site::{Load, Site};
use crate::{ours, raw};

const PERCENTS: [u64; 4] = [10, 40, 70, 100];
const OUTAGE: Duration = Duration::from_secs(60);

pub fn measure(options: &Options) -> Result<()> {
    let figures = PERCENTS.map(|percent| format!("at {percent}%"));
    let figures = figures.each_ref().map(String::as_str);
    let mut table = Table::new(options, "Resident memory (MB)", Ratio::Named(""))
        .figures(&figures)
        .default_rounds(1)
        .note(
            "`backlog` consumes a million messages of 200 bytes. In `outage` the broker is out of \
             reach for 60 s, while 1,000 tasks keep publishing 64 KB with a timeout of 0.5 s.",
        );
    let sidework = |run: fn() -> _| vec![Contender::new("sidework", Role::Subject, run)];
    table.measure("backlog", sidework(|| on_fresh_runtime(Site::with(&backlog))))?;
    table.measure("outage", sidework(|| on_fresh_runtime(Site::with(&outage))))?;
    table.print();
    Ok(())
}

fn megabytes() -> Result<f64> {
    Ok(resident_bytes()? / MEGABYTE)
}

async fn backlog(site: &Site) -> Result<Vec<f64>> {
    let (load, (reading, readings)) = (Load { bytes: 200, messages: 1_000_000 }, mpsc::channel());
    raw::fill(site, load).await?;
    let watch = move |count| {
        if PERCENTS.iter().any(|percent| count == load.messages * percent / 100) {
            let _ = reading.send(megabytes());
        }
    };
    ours::drain(site, load, watch).await?;
    readings.try_iter().collect()
}

async fn outage(site: &Site) -> Result<Vec<f64>> {
    let broker = site.url.parse::<AMQPUri>().map_err(anyhow::Error::msg)?.authority;
    let broker = format!("{}:{}", broker.host, broker.port);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = site.url.replace(&broker, &listener.local_addr()?.to_string());
    let relay = tokio::spawn(async move {
        let mut relays = JoinSet::new();
        while let Ok((mut client, _)) = listener.accept().await
            && let Ok(mut server) = TcpStream::connect(&broker).await
        {
            relays.spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    let builder = ours::builder(site, |config| {
        config.rabbitmq.url = Some(url);
        config.rabbitmq.timeout = Duration::from_millis(500);
    });
    let host = builder.start().await?;
    relay.abort();

    let mut publishers = JoinSet::new();
    for _ in 0..1000 {
        let (bus, load) = (host.bus(), Load { bytes: 65_536, messages: 1 });
        publishers.spawn(async move { while bus.publish(load.event()).await.is_err() {} });
    }
    let (started, mut readings) = (tokio::time::Instant::now(), Vec::new());
    for percent in PERCENTS {
        tokio::time::sleep_until(started + OUTAGE * percent as u32 / 100).await;
        readings.push(megabytes()?);
    }
    ensure!(publishers.try_join_next().is_none(), "a publish succeeded");
    drop(publishers);
    host.shutdown().await;
    Ok(readings)
}
