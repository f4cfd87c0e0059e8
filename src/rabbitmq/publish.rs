//! Publishing events.

use std::collections::VecDeque;

use super::parked::Parked;
use super::sender::{Confirmed, Outgoing, Sender, WINDOW};
use super::wire::Letter;
use super::{Shared, timed_out};
use crate::bus::{Fate, Message};
use crate::error::{Error, ErrorKind};
use crate::queue::line::Priority;

pub(super) fn check(message: &Message) -> Result<(), Error> {
    let placement = &message.placement;
    let controls = [
        ("`delay` or `at`", placement.due.is_some()),
        ("`key`", placement.key.is_some()),
        ("`unique`", placement.unique.is_some()),
        ("`priority`", placement.priority != Priority::Normal),
        (
            "a topic of more than 255 bytes",
            placement.topic.as_ref().is_some_and(|topic| topic.len() > 255),
        ),
    ];
    match controls.into_iter().find(|(_, is_set)| *is_set) {
        None => Ok(()),
        Some((control, _)) => {
            let message = format!(
                "event {:?} travels through RabbitMQ, which cannot honour {control}",
                message.event
            );
            Err(Error::new(ErrorKind::Invalid, message))
        }
    }
}

impl Shared {
    pub(super) async fn publish(&self, messages: Vec<Message>) -> Result<Vec<Fate>, Error> {
        messages.iter().try_for_each(check)?;
        let mut fates = Vec::with_capacity(messages.len());
        let (mut unsent, mut unconfirmed) = (messages.into_iter(), VecDeque::new());
        loop {
            while unconfirmed.len() < WINDOW
                && let Some(message) = unsent.next()
            {
                let (event, keeps) = (message.event.clone(), message.keep_unheard);
                let route = &self.routes[&*event];
                let letter = Letter::of(message, route);
                let confirm = self
                    .in_time(async { Ok(self.events.begin(letter.to_exchange(route)).await) })
                    .await?;
                unconfirmed.push_back((confirm, letter, event, keeps));
            }
            let Some((confirm, letter, event, keeps)) = unconfirmed.pop_front() else {
                return Ok(fates);
            };
            if self.in_time(confirm).await? == Confirmed::Queued {
                fates.push(Fate::Accepted);
                continue;
            }
            if keeps {
                let (exchange, origin) =
                    (&self.routes[&*event].exchange, self.origin(&event, None, 0));
                let error = "no subscriber".to_owned();
                self.park(&Parked::new(letter, exchange, "", error, origin)).await?;
            }
            fates.push(Fate::Unheard);
        }
    }

    pub(super) async fn send(
        &self,
        sender: &Sender,
        message: Outgoing,
    ) -> Result<Confirmed, Error> {
        self.in_time(sender.send(message)).await
    }

    /// While the broker blocks publishers, what is handed to lapin piles up in memory. So that is
    /// refused at once.
    pub(super) async fn in_time<T>(
        &self,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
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
