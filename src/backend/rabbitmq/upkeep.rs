//! The task that keeps the connections, the registry and the marks of crashes up to date.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Broker;
use crate::backend::monitor::Severity;

const WATCH_EVERY: Duration = Duration::from_millis(500);
const REGISTER_EVERY: Duration = Duration::from_secs(10);

/// Reconnects even while nothing needs the broker, so that the health check tells the truth.
pub(super) async fn run(broker: Arc<Broker>) {
    let mut was_out = false;
    loop {
        let outage = broker.outage();
        match (&outage, was_out) {
            (Some(error), false) => {
                tracing::error!(target: "sidework", error, "the broker is out of reach")
            }
            (None, true) => broker.monitor.outage_ended(),
            _ => {}
        }
        was_out = outage.is_some();
        if !was_out {
            broker.register_if_due().await;
            broker.remove_marks().await;
        } else if !broker.is_tool {
            // The broker may come back empty.
            let mut registration = broker.registration.lock();
            *registration =
                Some((Instant::now(), registration.is_some_and(|(_, is_first)| is_first)));
        }
        let _ = tokio::join!(
            broker.publishing.connect(),
            broker.consuming.connect(),
            tokio::time::sleep(WATCH_EVERY)
        );
    }
}

impl Broker {
    pub(super) async fn register_if_due(&self) {
        const TASK: &str = "register its subscribers";
        let due = self.registration.lock().filter(|(time, _)| *time <= Instant::now());
        let Some((_, is_first)) = due else { return };
        let later = Instant::now() + REGISTER_EVERY;
        *self.registration.lock() = match self.register(is_first).await {
            Ok(again) => {
                self.monitor.succeeded(TASK);
                again.then_some((later, false))
            }
            Err(error) => {
                self.monitor.failed(TASK, Severity::Warning, &error);
                Some((later, is_first))
            }
        };
    }
}
