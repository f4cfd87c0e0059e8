//! The dashboard and the command, on a store with a million dead letters and a million waiting
//! deliveries.

#[allow(dead_code, reason = "the stores benchmark uses the rest")]
#[path = "stores/database.rs"]
mod database;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sidework::{Config, Event, Host};
use sidework_benches::options::Options;
use sidework_benches::process::MEGABYTE;
use sidework_benches::statistics::{median, percentile};
use sidework_benches::table::abbreviate;
use sqlx::AssertSqlSafe;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use database::{Database, Engine, Pool, SERVER_VARIABLE};

const SIZE: u64 = 1_000_000;
const TOKEN: &str = "a-token-for-the-benchmark";
/// How often an open page asks.
const POLL: Duration = Duration::from_secs(2);

/// The largest group is the older half of the dead letters; the rare text is in the oldest only.
const CALLS: [(&str, &str); 10] = [
    ("overview, schedules: status", "status"),
    ("overview: history", "history"),
    ("running", "running"),
    ("dead letters: groups", "dead-letters/groups"),
    ("dead letters: newest", "dead-letters"),
    ("dead letters: one subscriber", "dead-letters?subscriber=mail"),
    ("dead letters: a group of 500,000", "dead-letters?subscriber=mail&group=timed+out"),
    ("search, common text: list", "dead-letters?text=example.com"),
    ("search, rare text: list", "dead-letters?text=user1%40"),
    ("search, rare text: groups", "dead-letters/groups?text=user1%40"),
];

#[derive(Clone, Serialize, Deserialize)]
struct Mail(String);

impl Event for Mail {
    const NAME: &'static str = "mail";
}

#[derive(Clone, Serialize, Deserialize)]
struct Busy(String);

impl Event for Busy {
    const NAME: &'static str = "busy";
}

type Figures = Vec<(String, f64)>;

fn main() -> Result<()> {
    let options = Options::from_command_line()?;
    let command = build_command()?;
    let has_server = std::env::var_os(SERVER_VARIABLE).is_some();
    let engines = [Engine::Sqlite, Engine::Postgres].into_iter().filter(|&engine| {
        options.selects_contender(engine.name()) && (has_server || engine == Engine::Sqlite)
    });
    let (mut names, mut columns) = (Vec::new(), Vec::new());
    for engine in engines {
        eprintln!("measuring {}", engine.name());
        names.push(engine.name());
        columns.push(Database::scratch(engine, async |db| measure(db, &command, &options).await)?);
    }
    println!("### Operating a store of 1,000,000 dead letters and 1,000,000 waiting deliveries\n");
    println!("| | {} |\n|---|{}", names.join(" | "), "--:|".repeat(names.len()));
    for (row, (name, _)) in columns.first().into_iter().flatten().enumerate() {
        let cells: Vec<_> = columns.iter().map(|column| abbreviate(column[row].1)).collect();
        println!("| {name} | {} |", cells.join(" | "));
    }
    println!("\nTimes are medians of {} calls that no cache answers.", options.rounds_or(5));
    Ok(())
}

/// Builds `sidework` beside this program, from the dependencies that are built already.
fn build_command() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--all-features", "--bin", "sidework"]);
    cargo.args(["-p", "sidework", "-p", env!("CARGO_PKG_NAME")]);
    // Some build scripts watch these, and would run again.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    ensure!(cargo.current_dir(env!("CARGO_MANIFEST_DIR")).status()?.success(), "cannot build");
    Ok(std::env::current_exe()?.with_file_name("sidework"))
}

async fn measure(database: &Database, command: &Path, options: &Options) -> Result<Figures> {
    let mut config = Config::default();
    config.store.url = Some(database.url());
    let room = Arc::new(Semaphore::new(5_000));
    let freed = Arc::clone(&room);
    let host = Host::builder()
        .config(config)
        .subscribe("mail", async |_: Arc<Mail>, _| ())
        .subscribe("busy", move |_: Arc<Busy>, _| {
            freed.add_permits(1);
            async {}
        })
        .start()
        .await?;
    host.pause("mail").await?;
    fill(database, &host).await?;

    let (mut figures, rounds) = (Figures::new(), options.rounds_or(5));
    let run = |arguments: &[&str]| run(command, &database.url(), arguments);
    if options.selects_workload("pages") {
        for (name, path) in CALLS {
            let mut times = Vec::new();
            for _ in 0..rounds {
                let dashboard = Dashboard::serve(&host).await?;
                let started = Instant::now();
                dashboard.get(path)?;
                times.push(started.elapsed().as_secs_f64() * 1e3);
            }
            figures.push((format!("{name} (ms)"), median(&times)));
        }
        let times = (0..rounds).map(|_| Ok(run(&["status"])?.0 * 1e3));
        let times = times.collect::<Result<Vec<_>>>()?;
        figures.push(("`sidework status` (ms)".to_owned(), median(&times)));
    }
    if options.selects_workload("workers") {
        figures.extend(cost_to_workers(&host, room).await?);
    }
    if options.selects_workload("memory") {
        for arguments in [&["failed", "export"][..], &["failed", "replay", "--all", "--yes"]] {
            let (seconds, peak) = run(arguments)?;
            let name = arguments[..2].join(" ");
            figures.push((format!("`sidework {name}` (s)"), seconds));
            figures.push((format!("`sidework {name}`, peak memory (MB)"), peak / MEGABYTE));
        }
        let waiting: u64 = host.backlogs().await?.iter().map(|backlog| backlog.waiting).sum();
        ensure!(waiting >= 2 * SIZE, "only {waiting} deliveries wait after the replay");
    }
    host.shutdown().await;
    Ok(figures)
}

async fn fill(database: &Database, host: &Host) -> Result<()> {
    for _ in 0..SIZE / 10_000 {
        host.bus().publish_all(vec![Mail("x".repeat(100)); 10_000]).await?;
    }
    let insert = |id: &str| {
        let error = format!(
            "CASE WHEN i <= {SIZE} / 2 THEN 'timed out' ELSE 'refused: ' || substr('abcdefghijklmnopqrstuvwxyz', i % 20 + 1, 5) END"
        );
        AssertSqlSafe(format!(
            "WITH RECURSIVE numbers (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM numbers WHERE i < {SIZE})
             INSERT INTO sidework_dead_letters
                 (failed_at, published_at, attempts, event_id, priority, event, subscriber, error_group, error, payload)
             SELECT 1700000000000000 + i, 1700000000000000, 1, {id}, 1, 'mail', 'mail', {error}, {error},
                    '\"user' || i || '@example.com {}\"'
             FROM numbers",
            "x".repeat(80)
        ))
    };
    match Pool::open(database).await? {
        Pool::Sqlite(pool) => {
            sqlx::raw_sql(insert("unhex(printf('%032x', i))")).execute(&pool).await?;
            sqlx::raw_sql("PRAGMA wal_checkpoint(TRUNCATE)").execute(&pool).await?;
        }
        Pool::Postgres(pool) => {
            sqlx::raw_sql(insert("lpad(to_hex(i), 32, '0')::uuid")).execute(&pool).await?;
            // What autovacuum would have done while so many piled up.
            sqlx::raw_sql("VACUUM ANALYZE").execute(&pool).await?;
        }
    }
    Ok(())
}

/// A router with empty caches, on loopback.
struct Dashboard {
    api: String,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Dashboard {
    async fn serve(host: &Host) -> Result<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let api = format!("http://{}/api", listener.local_addr()?);
        let server = axum::serve(listener, sidework::admin::with_token(host.handle(), TOKEN)?);
        Ok(Self { api, _server: AbortOnDropHandle::new(tokio::spawn(server.into_future())) })
    }

    fn get(&self, path: &str) -> Result<()> {
        let request = ureq::get(format!("{}/{path}", self.api));
        let mut response = request.header("authorization", format!("Bearer {TOKEN}")).call()?;
        let answer: Value = serde_json::from_slice(&response.body_mut().read_to_vec()?)?;
        ensure!(answer["store_error"].is_null(), "{answer}");
        Ok(())
    }
}

/// Publishes and works flat out, while a page is opened and closed in turns.
///
/// The cache also runs out while the page is closed, so this overstates the cost, up to twofold.
async fn cost_to_workers(host: &Host, room: Arc<Semaphore>) -> Result<Figures> {
    const PAIRS: usize = 12;
    let bus = host.bus();
    let _publisher = AbortOnDropHandle::<Result<()>>::new(tokio::spawn(async move {
        loop {
            room.acquire_many(500).await?.forget();
            bus.publish_all(vec![Busy("x".repeat(100)); 500]).await?;
        }
    }));
    let dashboard = Dashboard::serve(host).await?;
    let done = || host.stats().get("busy").map_or(0, |stats| stats.counts.succeeded);
    let rate = |is_open: bool| -> Result<f64> {
        let (started, before) = (Instant::now(), done());
        if is_open {
            ["status", "history"].into_iter().try_for_each(|path| dashboard.get(path))?;
        }
        std::thread::sleep(POLL.saturating_sub(started.elapsed()));
        Ok((done() - before) as f64 / started.elapsed().as_secs_f64())
    };
    rate(true)?;
    let (mut closed, mut open) = (Vec::new(), Vec::new());
    for pair in 0..PAIRS {
        for is_open in [pair % 2 == 0, pair % 2 == 1] {
            if is_open { &mut open } else { &mut closed }.push(rate(is_open)?);
        }
    }
    let mean = |rates: &[f64]| rates.iter().sum::<f64>() / PAIRS as f64;
    let spread = (percentile(&closed, 0.75) - percentile(&closed, 0.25)) / median(&closed);
    Ok(vec![
        ("workers, page closed (deliveries/s)".to_owned(), mean(&closed)),
        ("workers, page open (deliveries/s)".to_owned(), mean(&open)),
        ("cost of an open page (%)".to_owned(), 100.0 * (1.0 - mean(&open) / mean(&closed))),
        ("noise: interquartile range with the page closed (%)".to_owned(), 100.0 * spread),
    ])
}

/// Gives the command's seconds, and its peak resident bytes, which only Linux tells.
fn run(command: &Path, url: &str, arguments: &[&str]) -> Result<(f64, f64)> {
    let started = Instant::now();
    let mut command = Command::new(command);
    let mut child =
        command.args(arguments).env("SIDEWORK_URL", url).stdout(Stdio::null()).spawn()?;
    let mut peak = f64::NAN;
    while child.try_wait()?.is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id()));
        if let Some((_, rest)) = status.unwrap_or_default().split_once("VmHWM:") {
            peak = rest.split_whitespace().next().context("VmHWM")?.parse::<f64>()? * 1024.0;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    ensure!(child.wait()?.success(), "sidework {arguments:?} failed");
    Ok((started.elapsed().as_secs_f64(), peak))
}
