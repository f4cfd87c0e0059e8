//! An axum service that answers at once and sends a slow "email" in the background.
//!
//! ```text
//! cargo run --example web                      # or: cargo run --example web -- 127.0.0.1:8080
//! curl -i -d a@example.com http://127.0.0.1:3000/emails
//! ```
//!
//! It answers 202, or 503 while the queue is full. After SIGTERM or Ctrl-C it sends every email
//! that it accepted, and then exits.

use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use sidework::{Config, Handle, Host};
use tokio::net::TcpListener;

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/web/config.toml");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let config = Config::load(CONFIG)?;
    config.log.init()?;
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".to_owned());
    let listener =
        TcpListener::bind(&address).await.with_context(|| format!("cannot listen on {address}"))?;

    let report = Host::builder()
        .config(config)
        .service("web", |cx| async move {
            let app = Router::new()
                .route("/emails", post(accept_email))
                .route("/ready", get(ready))
                .with_state(cx.handle());
            println!("listening on {}", listener.local_addr()?);
            // The queue stays open until this returns, so requests in flight can still enqueue.
            axum::serve(listener, app)
                .with_graceful_shutdown(cx.token().clone().cancelled_owned())
                .await?;
            Ok(())
        })
        .run()
        .await?;
    println!("report: {}", report.jobs);
    Ok(())
}

async fn accept_email(State(host): State<Handle>, to: String) -> StatusCode {
    let queued = host.queue().try_enqueue(|token| async move {
        token.run_until_cancelled(send_email(&to)).await;
    });
    match queued {
        Ok(()) => StatusCode::ACCEPTED,
        Err(_full_or_closed) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn ready(State(host): State<Handle>) -> StatusCode {
    if host.health().is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn send_email(to: &str) {
    tokio::time::sleep(Duration::from_millis(200)).await;
    println!("sent email to {to:?}");
}
