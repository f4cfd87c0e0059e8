//! An interval, a cron line, and a service that restarts after it fails.
//!
//! `cargo run --example schedules --features cron`

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use sidework::{Config, Host, Retry, Schedule};

#[tokio::main]
async fn main() -> Result<(), sidework::Error> {
    Config::default().log.init()?;
    let restarts = Retry::attempts(5).backoff(Duration::from_millis(50), Duration::from_secs(1));
    let starts = AtomicU32::new(0);

    let host = Host::builder()
        .schedule("heartbeat", Schedule::every(Duration::from_millis(200)), |_cx| async {
            println!("heartbeat: tick");
        })
        .schedule("cleanup", Schedule::cron("30 2 * * *", "Europe/Berlin"), |_cx| async {
            println!("cleanup: removing old files");
        })
        .restarting_service("feed", restarts, move |cx| {
            let start = starts.fetch_add(1, Ordering::Relaxed) + 1;
            async move {
                if start < 3 {
                    return Err("connection refused".into());
                }
                println!("feed: connected on start {start}");
                cx.token().cancelled().await;
                Ok(())
            }
        })
        .start()
        .await?;

    for (name, schedule, next) in host.schedules() {
        println!("{name}: {schedule}, next at {}", humantime::format_rfc3339_seconds(next));
    }
    tokio::time::sleep(Duration::from_millis(1100)).await;
    println!("report: {}", host.shutdown().await.deliveries);
    Ok(())
}
