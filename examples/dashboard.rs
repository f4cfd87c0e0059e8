//! A busy little shop, with its dashboard on loopback.
//!
//! `cargo run --example dashboard --features admin`

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sidework::{
    Config, Context, Event, Host, Job, JobResult, Retry, Schedule, ServiceContext, Settings,
};
use tokio::time::sleep;

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    order: u32,
    email: String,
    cents: u32,
    items: Vec<String>,
}

impl Event for OrderPlaced {
    const NAME: &'static str = "order.placed";
}

#[tokio::main]
async fn main() -> Result<(), sidework::Error> {
    let mut config = Config::from_env()?;
    config.log.level = "off,sidework::failure=error".to_owned();
    config.log.init()?;
    let retry = Retry::attempts(3).backoff(Duration::from_secs(2), Duration::from_secs(10));

    Host::builder()
        .config(config)
        .queue("thumbnails", Settings::new().concurrency(4).capacity(500))
        .subscribe_with("charge-card", Settings::new().concurrency(8), charge_card)
        .subscribe_with("send-receipt", Settings::new().concurrency(4).retry(retry), send_receipt)
        .subscribe("update-search", async |_: Arc<OrderPlaced>, _| work(10..40).await)
        .schedule("sync-stock", Schedule::every(Duration::from_secs(15)), |_| work(500..3000))
        .schedule("sales-report", Schedule::every(Duration::from_secs(3600)), |_| work(500..900))
        .service("customers", customers)
        .service("web", web)
        .run()
        .await?;
    Ok(())
}

async fn web(cx: ServiceContext) -> JobResult {
    let token = std::env::var("SIDEWORK_ADMIN_TOKEN").unwrap_or_else(|_| {
        let token = uuid::Uuid::new_v4().simple().to_string();
        println!("token: {token}");
        token
    });
    let app = axum::Router::new()
        .nest_service("/jobs", sidework::admin::with_token(cx.handle(), &token)?);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("dashboard: http://{}/jobs", listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(cx.token().clone().cancelled_owned()).await?;
    Ok(())
}

/// Orders come in waves, so that backlogs grow and drain.
async fn customers(cx: ServiceContext) -> JobResult {
    let export = Job::new(async |token| token.cancelled().await);
    sidework::BackgroundTaskQueue::submit(&cx.queue(), export.name("export-ledger")).await?;
    let (thumbnails, opened) = (cx.handle().named_queue("thumbnails")?, Instant::now());
    for order in (48_000..).take_while(|_| !cx.token().is_cancelled()) {
        let name = ["ada", "grace", "alan", "edsger", "barbara"][fastrand::usize(..5)];
        let items = ["teapot", "kettle", "mug"][fastrand::usize(..3)..].iter();
        let items = items.map(|&item| item.to_owned()).collect();
        let email = format!("{name}@example.com");
        cx.bus()
            .publish(OrderPlaced { order, email, cents: fastrand::u32(900..20_000), items })
            .await?;
        if order % 2 == 0 {
            thumbnails.enqueue(|_| work(80..260)).await?;
        }
        let per_second = 42.0 + 26.0 * (opened.elapsed().as_secs_f64() / 11.0).sin();
        sleep(Duration::from_secs_f64(1.0 / per_second)).await;
    }
    Ok(())
}

async fn charge_card(event: Arc<OrderPlaced>, _: Context) -> JobResult {
    work(60..220).await;
    match fastrand::u32(..200) {
        0..4 => Err(format!("card declined for order {}: insufficient funds", event.order).into()),
        4 => Err("payment gateway: 503 Service Unavailable".into()),
        _ => Ok(()),
    }
}

async fn send_receipt(event: Arc<OrderPlaced>, _: Context) -> JobResult {
    work(30..110).await;
    match event.order % 90 {
        0 => Err(format!("smtp: mailbox of customer {} is full", event.order / 7).into()),
        _ if fastrand::u32(..14) == 0 => Err("smtp: timed out after 30s".into()),
        _ => Ok(()),
    }
}

async fn work(millis: std::ops::Range<u64>) {
    sleep(Duration::from_millis(fastrand::u64(millis))).await;
}
