//! Where deliveries wait: in memory, in a SQL store or on RabbitMQ.
//!
//! Each [`Backend`] has three roles, one trait for each. It hands deliveries to subscribers through
//! their [`Inbox`], and names no other backend. The [`Router`] alone picks and loops over backends.
//! Outside a backend's folder, only this file, `setup` and `transaction` know which are built in.

mod failing;
mod fleet;
mod inbox;
#[cfg(any(feature = "postgres", feature = "rabbitmq", feature = "sqlite"))]
mod leased;
pub(crate) mod memory;
mod mixed;
#[cfg(any(feature = "postgres", feature = "rabbitmq", feature = "sqlite"))]
mod monitor;
pub(crate) mod outbox;
#[cfg(feature = "rabbitmq")]
pub(crate) mod rabbitmq;
#[cfg(feature = "testing")]
pub(crate) mod recording;
mod router;
mod setup;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) mod sql;
mod transaction;

use async_trait::async_trait;

use crate::error::{Error, ErrorKind, Result};
use crate::event::{ErrorGroup, FailureRecord, Filter, Message};
use crate::health::Health;
use crate::work::Priority;
pub use fleet::Backlog;
pub(crate) use fleet::{Command, Fire, Fleet, TickState};
pub(crate) use inbox::{CallHandler, Inbox};
pub(crate) use router::{Remotes, Router};
pub(crate) use setup::Setup;
pub use transaction::Connection;
pub(crate) use transaction::Transaction;

pub(crate) trait Backend: Lifecycle + Records + Fleet {}

impl<B: Lifecycle + Records + Fleet> Backend for B {}

/// Taking events in, and handing their deliveries to the inboxes.
#[async_trait]
pub(crate) trait Lifecycle: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Returns once the messages are as safe as this backend can make them.
    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<PublishResult>>;

    async fn publish_in(&self, transaction: Transaction<'_>, _: Message) -> Result<PublishResult> {
        Err(transaction.needs_store())
    }

    fn enter(&self, _: Phase) {}

    /// At shutdown, once nothing runs: records the last results, and gives back what is unfinished.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Adds its problems and warnings.
    fn report(&self, _: &mut Health) {}
}

/// Finding and changing dead letters.
#[async_trait]
pub(crate) trait Records: Sync {
    /// Newest first.
    async fn find(&self, filter: &Filter, limit: usize) -> Result<Vec<FailureRecord>>;

    /// At least the `limit` largest groups.
    async fn count_groups(&self, filter: &Filter, limit: usize) -> Result<Vec<ErrorGroup>>;

    /// By subscriber, as far as that is known without reading any.
    async fn count_all(&self) -> Result<Vec<(Option<String>, u64)>>;

    /// How many lie beyond the reach of `find` and `count_groups`.
    async fn count_unlisted(&self) -> Result<u64> {
        Ok(0)
    }

    async fn apply(&self, filter: &Filter, action: Action) -> Result<Applied>;

    /// Publishes a failure record, and takes it off the dead letters.
    async fn resend(&self, message: Message) -> Result<PublishResult>;
}

/// What a backend can do. The router refuses other options, by name.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    pub(crate) name: &'static str,
    /// Delays, keys, unique keys and priorities.
    pub(crate) placement: bool,
    pub(crate) longest_topic: usize,
    pub(crate) transactions: bool,
    /// It wants [`Message::value`].
    pub(crate) keeps_values: bool,
    /// It hands deliveries to this process.
    pub(crate) consumes: bool,
}

impl Capabilities {
    const MEMORY: Self = Self {
        name: "memory",
        placement: true,
        longest_topic: usize::MAX,
        transactions: false,
        keeps_values: true,
        consumes: true,
    };

    fn check(&self, message: &Message) -> Result<()> {
        let (placement, topic) = (message.placement(), &message.envelope.options().topic);
        let controls = [
            ("`delay` or `at`", placement.due.is_some()),
            ("`key`", placement.key.is_some()),
            ("`unique`", placement.unique.is_some()),
            ("`priority`", placement.priority != Priority::Normal),
        ];
        let refused = match controls.into_iter().find(|(_, is_set)| *is_set && !self.placement) {
            Some((control, _)) => control.to_owned(),
            None if topic.as_ref().is_none_or(|it| it.len() <= self.longest_topic) => return Ok(()),
            None => format!("a topic of more than {} bytes", self.longest_topic),
        };
        let (event, name) = (&message.event, self.name);
        let message =
            format!("event {event:?} travels through {name}, which cannot honour {refused}");
        Err(Error::new(ErrorKind::Invalid, message))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PublishResult {
    Accepted,
    /// It has no subscriber.
    Unheard,
    Duplicate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It feeds the inboxes.
    Running,
    /// It takes no more deliveries, and gives back those that have not started.
    Draining,
    /// Its tasks end at once.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Replay,
    Discard,
}

/// How many dead letters an [`Action`] took, and how many that matched it had to keep.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Applied {
    pub(crate) done: u64,
    pub(crate) skipped: u64,
}
