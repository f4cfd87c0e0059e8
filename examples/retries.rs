//! Retries with backoff, a failure that is not worth retrying, and a timeout.
//!
//! `cargo run --example retries`

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidework::{Config, Event, Host, Job, JobError, Retry, Settings};

#[derive(Serialize, Deserialize)]
struct OrderPaid;

impl Event for OrderPaid {
    const NAME: &'static str = "order.paid";
}

#[tokio::main]
async fn main() -> Result<(), sidework::Error> {
    Config::default().log.init()?;
    let retry = Retry::attempts(5).backoff(Duration::from_millis(20), Duration::from_secs(1));

    // A handler can choose the wait itself, for example from a Retry-After header.
    let host = Host::builder()
        .subscribe_with(
            "webhook",
            Settings::new().retry(retry),
            |_: Arc<OrderPaid>, cx| async move {
                if cx.attempt() == 1 {
                    return Err(JobError::retry_after(
                        Duration::from_millis(10),
                        "too many requests",
                    ));
                }
                println!("webhook: delivered on attempt {}", cx.attempt());
                Ok(())
            },
        )
        .start()
        .await?;
    host.bus().publish(OrderPaid).await?;
    let queue = host.queue();

    // A job that is retried is an `Fn` closure, called once for each attempt.
    let calls = AtomicU32::new(0);
    let (job, flaky) = Job::retrying(retry, move |_token| {
        let call = calls.fetch_add(1, Ordering::Relaxed) + 1;
        async move { if call < 3 { Err("connection reset".into()) } else { Ok(call) } }
    })
    .name("flaky")
    .with_handle();
    queue.submit(job).await?;
    println!("flaky: succeeded on attempt {}", flaky.await?);

    let (job, hopeless) =
        Job::<()>::retrying(retry, |_token| async { Err(JobError::permanent("no such account")) })
            .name("hopeless")
            .with_handle();
    queue.submit(job).await?;
    println!("hopeless: {:?}", hopeless.await);

    let (job, slow) = Job::new(|token| async move { token.cancelled().await })
        .name("slow")
        .timeout(Duration::from_millis(100))
        .with_handle();
    queue.submit(job).await?;
    println!("slow: {:?}", slow.await);

    println!("report: {}", host.shutdown().await);
    Ok(())
}
