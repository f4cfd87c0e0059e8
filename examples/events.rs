//! A user registers and three subscribers run. The mail subscriber fails. After a restart, its line
//! in the log file is replayed, and only the mail is sent.
//!
//! `cargo run --example events`

use std::sync::Arc;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use sidework::{Context, Dependencies, Error, Event, FailureRecord, Host, JobResult, Subscriber};

#[derive(Serialize, Deserialize)]
struct UserRegistered {
    email: String,
}

impl Event for UserRegistered {
    const NAME: &'static str = "user.registered";
}

#[derive(Clone)]
struct Mailer {
    reachable: bool,
}

struct WelcomeEmail {
    mailer: Mailer,
}

impl Subscriber for WelcomeEmail {
    type Event = UserRegistered;
    const NAME: &'static str = "welcome-email";

    fn build(dependencies: &Dependencies) -> Result<Self, Error> {
        Ok(Self { mailer: dependencies.get()? })
    }

    async fn handle(&self, event: Arc<UserRegistered>, _cx: Context) -> JobResult {
        if !self.mailer.reachable {
            return Err("smtp: timed out".into());
        }
        println!("mail: welcomed {}", event.email);
        Ok(())
    }
}

sidework::register!(WelcomeEmail);

async fn start(mailer: Mailer) -> Result<Host, Error> {
    Host::builder()
        .subscribe("account", |event: Arc<UserRegistered>, _cx| async move {
            println!("account: opened for {}", event.email);
        })
        .subscribe("audit", |_event: Arc<UserRegistered>, cx| async move {
            println!("audit: recorded event {}", cx.event_id());
        })
        .provide(mailer)
        .discover(module_path!())
        .start()
        .await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let log_file = tempfile::NamedTempFile::new()?;
    tracing_subscriber::fmt().with_ansi(false).with_writer(log_file.reopen()?).init();

    println!("-- a user registers while the mail server is down");
    let host = start(Mailer { reachable: false }).await?;
    host.bus().publish(UserRegistered { email: "a@example.com".into() }).await?;
    println!("first run: {}", host.shutdown().await.deliveries);

    println!("-- the log holds the failure");
    let log = std::fs::read_to_string(log_file.path())?;
    let line = log.lines().find(|line| FailureRecord::find_in_log_line(line).is_some());
    let line = line.context("no failure was logged")?;
    println!("{line}");

    println!("-- the mail server is back, and that line is replayed");
    let host = start(Mailer { reachable: true }).await?;
    host.bus().publish_json(line).await?;
    println!("second run: {}", host.shutdown().await.deliveries);
    Ok(())
}
