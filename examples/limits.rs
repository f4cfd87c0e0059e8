//! Named queues, a rate limit, pausing, a deadline for enqueueing, blocking jobs and handles.
//!
//! `cargo run --example limits`

use std::time::{Duration, Instant};

use sidework::{Host, Job, Settings};

#[tokio::main]
async fn main() -> Result<(), sidework::Error> {
    let two_per_span = Settings::new().concurrency(4).rate_limit(2, Duration::from_millis(200));
    let host = Host::builder()
        .queue("api", two_per_span)
        .queue("exports", Settings::new().capacity(1))
        .start()
        .await?;

    // Six calls start in pairs, 200 ms apart.
    let (api, began) = (host.named_queue("api")?, Instant::now());
    for call in 1..=6 {
        api.enqueue(move |_token| async move {
            println!("rate limit: call {call} after {} ms", began.elapsed().as_millis());
        })
        .await?;
    }

    // A paused queue fills up. A producer with a deadline gets its job back.
    let exports = host.named_queue("exports")?;
    exports.pause();
    exports.enqueue(|_token| async { println!("export: first") }).await?;
    let second = Job::new(|_token| async { println!("export: second") });
    let refused = exports.submit_within(Duration::from_millis(50), second).await;
    exports.resume();
    if let Err(error) = refused {
        println!("deadline: {error}");
        exports.submit(error.into_job()).await?;
    }

    // Blocking code runs on tokio's blocking pool. A handle gives the job's result.
    let (job, sum) = Job::blocking(|_token| Ok((1..=1_000_000).sum::<u64>())).with_handle();
    host.queue().submit(job).await?;
    println!("blocking: the sum is {}", sum.await?);

    // A handle also cancels its job, whether that waits or runs.
    let (job, endless) = Job::new(|token| token.cancelled_owned()).with_handle();
    host.queue().submit(job).await?;
    endless.cancel();
    println!("handle: {:?}", endless.await);

    println!("report: {}", host.shutdown().await.jobs);
    Ok(())
}
