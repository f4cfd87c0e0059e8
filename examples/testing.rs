//! Three ways to test background work. In an application, each would be a `#[tokio::test]`.
//!
//! `cargo run --example testing --features testing`

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidework::testing::Recorder;
use sidework::{Bus, Context, Error, Event, Host, Job, JobResult};

#[derive(Serialize, Deserialize)]
struct UserRegistered {
    email: String,
}

impl Event for UserRegistered {
    const NAME: &'static str = "user.registered";
}

async fn register(bus: &Bus, email: &str) -> Result<(), Error> {
    bus.publish(UserRegistered { email: email.to_lowercase() }).await?;
    Ok(())
}

async fn plan_reminder(event: Arc<UserRegistered>, cx: Context) -> JobResult {
    let remind = Job::new(|_token| async move { println!("reminded {}", event.email) });
    Ok(cx.queue().submit(remind.name("reminder").delay(Duration::from_secs(24 * 3600))).await?)
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> JobResult {
    // What does the code hand off? A recorder keeps it, and runs nothing.
    let recorder = Recorder::new();
    register(&recorder.bus(), "A@example.com").await?;
    recorder.assert_published(|event: &UserRegistered| event.email == "a@example.com");
    println!("ok: registering publishes an event");

    // What does one subscriber do? Run it inline.
    recorder.deliver(UserRegistered { email: "a@example.com".into() }, plan_reminder).await?;
    recorder.assert_enqueued("reminder");
    println!("ok: the subscriber plans a reminder");

    // Does it all work together? On the paused clock, a day passes at once.
    let host = Host::builder().subscribe("plan-reminder", plan_reminder).start().await?;
    register(&host.bus(), "b@example.com").await?;
    host.idle().await;
    assert_eq!(host.shutdown().await.jobs.succeeded, 1);
    println!("ok: the reminder runs a day later");
    Ok(())
}
