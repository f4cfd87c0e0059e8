//! Statistics, running work, the warning about slow work, and the health check.
//!
//! `cargo run --example observability`

use std::time::Duration;

use sidework::{Config, Host, Job, Settings};

#[tokio::main]
async fn main() -> Result<(), sidework::Error> {
    Config::default().log.init()?;
    let settings = Settings::new().slow_after(Duration::from_millis(100));
    let host = Host::builder().queue("reports", settings).start().await?;
    println!("ready: {}", host.health().is_ready());

    // One job hangs, and two wait behind it. The log names it after 100 ms.
    let reports = host.named_queue("reports")?;
    reports.submit(Job::new(|token| token.cancelled_owned()).name("yearly-report")).await?;
    for _ in 0..2 {
        reports.submit(Job::new(|_token| async {}).name("daily-report")).await?;
    }
    tokio::time::sleep(Duration::from_millis(500)).await;

    for stats in host.stats().queues {
        println!("{}: {} waiting, {} running", stats.name, stats.waiting, stats.running);
    }
    for work in host.running("reports")? {
        println!("cancelling {} after {:.1?}", work.name, work.running_for);
        host.cancel("reports", work.id)?;
    }

    let handle = host.handle();
    host.shutdown().await;
    let stats = reports.stats();
    println!("outcomes: {}", stats.counts);
    println!("mean wait: {:.1?}", stats.waiting_time.mean());
    println!("longest run: {:.1?}", stats.running_time.max);
    println!("problems: {:?}", handle.health().problems);
    Ok(())
}
