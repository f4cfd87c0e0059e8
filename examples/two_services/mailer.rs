//! Sends a receipt for each paid order, until Ctrl-C or SIGTERM.

use std::sync::Arc;
use std::time::Duration;

use sidework::{Config, Context, Host, JobResult, Retry, Settings};

use crate::contracts::{ORDER_PAID, OrderPaid};

pub(crate) async fn run(config: Config) -> Result<(), sidework::Error> {
    let second = Duration::from_secs(1);
    let settings = Settings::new().retry(Retry::attempts(5).backoff(second, second));
    let report = Host::builder()
        .config(config)
        .rabbitmq::<OrderPaid>(ORDER_PAID)
        .subscribe_with("receipt", settings, send_receipt)
        .service("greeting", |_| async { println!("mailer: waiting for orders") })
        .run()
        .await?;
    println!("mailer: {}", report.deliveries);
    Ok(())
}

async fn send_receipt(order: Arc<OrderPaid>, cx: Context) -> JobResult {
    let (OrderPaid { order_id, email }, attempt) = (&*order, cx.attempt());
    // The broker holds the retry, so it would outlive this process.
    if *order_id == 2 && attempt == 1 {
        return Err("smtp: timed out".into());
    }
    println!("mailer: sent receipt {order_id} to {email} on attempt {attempt}");
    Ok(())
}
