//! Four jobs: one finishes, one fails, one panics and one is cancelled. The report counts them all.
//!
//! `cargo run --example minimal`

use std::time::Duration;

use sidework::{Config, Host};

#[tokio::main]
async fn main() -> Result<(), sidework::Error> {
    let mut config = Config::default();
    config.shutdown.drain_timeout = Duration::from_secs(1);
    config.log.init()?;
    let host = Host::builder().config(config).start().await?;
    let queue = host.queue();

    queue.enqueue(|_token| async { println!("this job finishes") }).await?;

    // An error or a panic is logged, and the worker goes on to the next job.
    queue
        .enqueue(|_token| async {
            let quantity: u32 = "twelve".parse()?;
            println!("ordered {quantity}");
            Ok(())
        })
        .await?;
    queue.enqueue(|_token| async { panic!("this job has a bug") }).await?;

    // Shutdown cancels the token of what still runs after `drain_timeout`.
    queue
        .enqueue(|token| async move {
            token.cancelled().await;
            println!("this job was told to stop");
        })
        .await?;

    let report = host.shutdown().await;
    println!("report: {}", report.jobs);
    Ok(())
}
