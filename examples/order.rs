//! An order and its event commit together, the process is killed, and the mail still goes out.
//!
//! `cargo run --example order --features sqlite`

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidework::{Builder, Config, Event, Host};
use sqlx::SqlitePool;
use sqlx::sqlite::SqliteConnectOptions;

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    order: i64,
}

impl Event for OrderPlaced {
    const NAME: &'static str = "order.placed";
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    Config::default().log.init()?;
    if let Some(file) = std::env::args_os().nth(1) {
        return first_run(file.as_ref()).await;
    }

    // The first run is a process of its own, so that it can be killed half way through the mail.
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("shop.db");
    let mut first =
        Command::new(std::env::current_exe()?).arg(&file).stdout(Stdio::piped()).spawn()?;
    for line in BufReader::new(first.stdout.take().expect("it is piped")).lines() {
        let line = line?;
        println!("first run: {line}");
        if line.starts_with("mail:") {
            first.kill()?;
        }
    }
    println!("first run: ended by {}", first.wait()?);
    second_run(&file).await
}

async fn shop(file: &Path) -> anyhow::Result<(SqlitePool, Builder)> {
    let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
    let pool = SqlitePool::connect_with(options).await?;
    let create = "CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT)";
    sqlx::query(create).execute(&pool).await?;
    let mut config = Config::default();
    // A dead process keeps its deliveries until its lease runs out: 10 s by default.
    config.store.lease = Duration::from_secs(1);
    Ok((pool.clone(), Host::builder().config(config).sqlite_pool(pool)))
}

async fn first_run(file: &Path) -> anyhow::Result<()> {
    let (pool, builder) = shop(file).await?;
    let host = builder
        .subscribe("confirmation", |event: Arc<OrderPlaced>, _| async move {
            println!("mail: connecting, to confirm order {}", event.order);
            std::future::pending::<()>().await;
        })
        .start()
        .await?;

    let mut transaction = pool.begin().await?;
    let insert = sqlx::query("INSERT INTO orders (item) VALUES ('teapot')");
    let order = insert.execute(&mut *transaction).await?.last_insert_rowid();
    host.bus().publish_in(&mut transaction, OrderPlaced { order }).await?;
    transaction.commit().await?;
    std::future::pending().await
}

async fn second_run(file: &Path) -> anyhow::Result<()> {
    let (pool, builder) = shop(file).await?;
    let (sent, mut was_sent) = tokio::sync::mpsc::unbounded_channel();
    let host = builder
        .subscribe("confirmation", move |event: Arc<OrderPlaced>, _| {
            let (pool, sent) = (pool.clone(), sent.clone());
            async move {
                let find = sqlx::query_scalar("SELECT item FROM orders WHERE id = $1");
                let item: String = find.bind(event.order).fetch_one(&pool).await?;
                println!("second run: mail: confirmed order {}, a {item}", event.order);
                Ok(sent.send(())?)
            }
        })
        .start()
        .await?;
    was_sent.recv().await;
    println!("second run: {}", host.shutdown().await.deliveries);
    Ok(())
}
