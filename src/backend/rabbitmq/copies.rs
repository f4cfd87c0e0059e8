//! Storing the copy of a message, before its original is acknowledged.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::connection::backoff;
use super::failed::FailedMessage;
use super::queues::Rejection;
use super::sender::{Confirmed, Outgoing};
use super::topology::Destination;
use super::{Broker, failure};
use crate::backend::monitor::Severity;
use crate::error::Result;

/// RabbitMQ 4's default limit. A message that is refused also fails those that are sent beside it.
const LARGEST_ERROR_MESSAGE: usize = 16 << 20;

pub(super) enum MessageCopy {
    Queued(Outgoing),
    Parked(FailedMessage),
}

impl Broker {
    /// Stores a failure in the error queue. If that is down or refuses it, the service's own queue
    /// takes it, so that the subscriber goes on.
    pub(super) async fn park(&self, parked: &FailedMessage) -> Result<()> {
        let message =
            (!*self.is_error_queue_down.borrow()).then(|| parked.to_error_queue(&self.config));
        if let Some(message) =
            message.filter(|it| (*it.body).as_ref().len() <= LARGEST_ERROR_MESSAGE)
        {
            match self.store(message).await {
                // Waiting for the broker once more would be of no use.
                Err(error) if self.publishing.problem().is_some() => return Err(error),
                Err(_) => self.is_error_queue_down.send_replace(true),
                Ok(()) => return Ok(()),
            };
        }
        self.store(parked.to_own_queue(&self.config)).await
    }

    /// Tries twice: the first try may rest on a declaration that no longer holds, or share its
    /// channel with a message that the broker refuses.
    async fn store(&self, message: Outgoing) -> Result<()> {
        match self.send(&self.copies, message.clone()).await {
            Ok(Confirmed::Queued) => return Ok(()),
            Err(error) if self.publishing.problem().is_some() => return Err(error),
            _ => {}
        }
        queued(self.send(&self.copies, message).await?)
    }

    /// Tries until it succeeds. The original stays unacknowledged meanwhile.
    pub(super) async fn store_copy(&self, copy: MessageCopy) {
        const TASK: &str = "store a retry or an error";
        for failures in 1_u32.. {
            let stored = match &copy {
                // With no timeout, or each wait for a queue that is slow would add a copy.
                MessageCopy::Queued(message) => {
                    self.retries.send(message.clone()).await.and_then(queued)
                }
                MessageCopy::Parked(parked) => self.park(parked).await,
            };
            let Err(error) = stored else { return self.monitor.succeeded(TASK) };
            let is_denied = Rejection::of(&error) == Some(Rejection::Denied);
            let severity = if is_denied { Severity::Problem } else { Severity::Warning };
            self.monitor.failed(TASK, severity, &error);
            sleep(backoff(failures)).await;
        }
    }
}

fn queued(confirmed: Confirmed) -> Result<()> {
    (confirmed == Confirmed::Queued)
        .then_some(())
        .ok_or_else(|| failure("no queue takes the message"))
}

/// Finds out when the error queue is back, so that no failure has to wait for that answer.
pub(super) async fn await_error_queue(broker: Arc<Broker>) {
    const TASK: &str = "reach the error queue, so failures go to the service's own";
    let mut is_down = broker.is_error_queue_down.subscribe();
    while is_down.wait_for(|is_down| *is_down).await.is_ok() {
        let errors = Destination::Errors(Default::default());
        match errors.declare(&broker.consuming, &broker.config).await {
            Ok(()) => {
                broker.monitor.succeeded(TASK);
                broker.is_error_queue_down.send_replace(false);
            }
            Err(error) => {
                broker.monitor.failed(TASK, Severity::Warning, &error);
                sleep(Duration::from_secs(2)).await;
            }
        }
    }
}
