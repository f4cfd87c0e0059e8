//! Publishing events.

use std::collections::VecDeque;
use std::sync::Arc;

use super::failed::FailedMessage;
use super::message::AmqpMessage;
use super::sender::{Confirmed, Outgoing, Progress, Sender, WINDOW};
use super::{Broker, timed_out};
use crate::backend::PublishResult;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Message;

impl Broker {
    pub(super) async fn publish(&self, messages: Vec<Message>) -> Result<Vec<PublishResult>> {
        let progress = Arc::default();
        self.send_all(messages, &progress).await.map_err(|error| error.maybe_stored(progress.end()))
    }

    async fn send_all(
        &self,
        messages: Vec<Message>,
        progress: &Arc<Progress>,
    ) -> Result<Vec<PublishResult>> {
        let mut results = Vec::with_capacity(messages.len());
        let (mut unsent, mut unconfirmed) = (messages.into_iter(), VecDeque::new());
        loop {
            while unconfirmed.len() < WINDOW
                && let Some(message) = unsent.next()
            {
                let (event, keeps) = (message.event.clone(), message.keep_unheard);
                let route = &self.routes[&*event];
                let amqp = AmqpMessage::of(message, route);
                let begin = self.events.begin(amqp.to_exchange(route), Some(Arc::clone(progress)));
                let confirm = self.in_time(async { Ok(begin.await) }).await?;
                unconfirmed.push_back((confirm, amqp, event, keeps));
            }
            let Some((confirm, amqp, event, keeps)) = unconfirmed.pop_front() else {
                return Ok(results);
            };
            if self.in_time(confirm).await? == Confirmed::Queued {
                results.push(PublishResult::Accepted);
                continue;
            }
            if keeps {
                let (exchange, origin) =
                    (&self.routes[&*event].exchange, self.origin(&event, None, 0));
                let error = "no subscriber".to_owned();
                self.park(&FailedMessage::new(amqp, exchange, "", error, origin)).await?;
            }
            results.push(PublishResult::Unheard);
        }
    }

    pub(super) async fn send(&self, sender: &Sender, message: Outgoing) -> Result<Confirmed> {
        self.in_time(sender.send(message)).await
    }

    /// While the broker blocks publishers, what is handed to lapin piles up in memory. So that is
    /// refused at once.
    pub(super) async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let cause = || {
            self.publishing
                .problem()
                .map_or_else(timed_out, |problem| Error::new(ErrorKind::Store, problem))
        };
        if self.publishing.is_blocked() {
            return Err(cause());
        }
        tokio::time::timeout(self.config.timeout, step).await.unwrap_or_else(|_| Err(cause()))
    }
}
