//! Two processes that share an event through RabbitMQ. Start the mailer, and then the shop:
//!
//! ```sh
//! export SIDEWORK__RABBITMQ__URL=$(.ci/rabbitmq)
//! SIDEWORK__RABBITMQ__SERVICE=mailer cargo run --features rabbitmq --example two_services mailer
//! SIDEWORK__RABBITMQ__SERVICE=shop cargo run --features rabbitmq --example two_services shop
//! ```
//!
//! Once the mailer has run, its queue keeps the orders that are paid while it is down.

mod contracts;
mod mailer;
mod shop;

use sidework::Config;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let role = std::env::args().nth(1).unwrap_or_default();
    let config = Config::from_env()?;
    config.log.init()?;
    match role.as_str() {
        "shop" => Ok(shop::run(config).await?),
        "mailer" => Ok(mailer::run(config).await?),
        _ => anyhow::bail!("expected `shop` or `mailer`"),
    }
}
