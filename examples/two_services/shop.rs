//! Publishes three events that it does not subscribe to, and exits.

use sidework::{Config, Host};

use crate::contracts::{ORDER_PAID, OrderPaid};

pub(crate) async fn run(config: Config) -> Result<(), sidework::Error> {
    let host = Host::builder().config(config).rabbitmq::<OrderPaid>(ORDER_PAID).start().await?;
    for order_id in 1..=3 {
        let email = format!("customer{order_id}@example.com");
        host.bus().publish(OrderPaid { order_id, email }).await?;
        println!("shop: the broker has order {order_id}");
    }
    host.shutdown().await;
    Ok(())
}
