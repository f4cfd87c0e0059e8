//! Which work goes first: priorities, unique keys, ordering keys and delays.
//!
//! `cargo run --example ordering`

use std::time::Duration;

use sidework::{Host, Job, Priority, Settings};

fn say(text: &'static str) -> Job {
    Job::new(move |_token| async move { println!("{text}") })
}

#[tokio::main]
async fn main() -> Result<(), sidework::Error> {
    let host = Host::builder().queue("accounts", Settings::new().concurrency(4)).start().await?;

    // The default queue has one worker. It is paused here so that a backlog forms.
    let queue = host.queue();
    queue.pause();
    queue.submit(say("priority: low").priority(Priority::Low)).await?;
    queue.submit(say("priority: normal")).await?;
    queue.submit(say("priority: high").priority(Priority::High)).await?;

    queue.submit(say("unique: index rebuilt").unique("reindex")).await?;
    match queue.submit(say("unique: index rebuilt").unique("reindex")).await {
        Err(error) if error.is_duplicate() => println!("unique: a rebuild already waits"),
        other => other?,
    }
    queue.resume();

    // Four workers, but each account's steps run one at a time, although the first is the slowest.
    let accounts = host.named_queue("accounts")?;
    for (step, millis) in [("open", 60), ("deposit", 30), ("close", 0)] {
        for account in ["account-1", "account-2"] {
            let job = Job::new(move |_token| async move {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                println!("key: {account} {step}");
            });
            accounts.submit(job.key(account)).await?;
        }
    }

    // Shutdown does not wait for delayed work, so wait for it here.
    let (job, reminder) =
        say("delay: 300 ms later").delay(Duration::from_millis(300)).with_handle();
    queue.submit(job).await?;
    reminder.await?;

    println!("report: {}", host.shutdown().await.jobs);
    Ok(())
}
