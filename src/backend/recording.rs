//! The test kit's backend: it keeps what is published, and delivers nothing.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    Action, Applied, Backlog, Capabilities, Fleet, Inbox, Lifecycle, PublishResult, Records,
    Remotes, Router, Transaction,
};
use crate::error::Result;
use crate::event::{Decode, ErrorGroup, FailureRecord, Filter, Message};

#[derive(Default)]
pub(crate) struct Recording(pub(crate) Mutex<Vec<Message>>);

impl Recording {
    /// It takes the place of a store.
    pub(crate) fn as_remotes(self: &Arc<Self>) -> Remotes {
        Remotes { store: Some(Arc::clone(self) as _), broker: None, outbox: None }
    }
}

/// Fails for JSON that a store could not hand back to its subscribers.
pub(crate) fn check_round_trip(json: &str, decode: Decode) -> Result<()> {
    let explain = |message: &str| format!("its own JSON does not read back: {message}");
    decode(json).map(drop).map_err(|error| error.reworded(explain))
}

#[async_trait]
impl Lifecycle for Recording {
    fn capabilities(&self) -> Capabilities {
        Capabilities { transactions: true, ..Capabilities::MEMORY }
    }

    async fn publish(&self, messages: Vec<Message>) -> Result<Vec<PublishResult>> {
        for Message { payload, value, .. } in &messages {
            value.iter().try_for_each(|(_, decode)| check_round_trip(payload, *decode))?;
        }
        let results = vec![PublishResult::Accepted; messages.len()];
        self.0.lock().extend(messages);
        Ok(results)
    }

    async fn publish_in(&self, _: Transaction<'_>, message: Message) -> Result<PublishResult> {
        Ok(self.publish(vec![message]).await?[0])
    }
}

/// Nothing runs, so nothing fails.
#[async_trait]
impl Records for Recording {
    async fn find(&self, _: &Filter, _: usize) -> Result<Vec<FailureRecord>> {
        Ok(Vec::new())
    }

    async fn count_groups(&self, _: &Filter, _: usize) -> Result<Vec<ErrorGroup>> {
        Ok(Vec::new())
    }

    async fn count_all(&self) -> Result<Vec<(Option<String>, u64)>> {
        Ok(Vec::new())
    }

    async fn apply(&self, _: &Filter, _: Action) -> Result<Applied> {
        Ok(Applied::default())
    }

    async fn resend(&self, _: Message) -> Result<PublishResult> {
        Ok(PublishResult::Unheard)
    }
}

impl Fleet for Recording {}

impl Router {
    /// Whether no backend holds a delivery that one of these inboxes is to run.
    pub(crate) async fn is_drained(&self, inboxes: &[&Inbox]) -> bool {
        for backend in self.backends().into_iter().filter(|it| it.capabilities().consumes) {
            let is_drained = |backlog: &Backlog| {
                let runs_it = |inbox: &&Inbox| {
                    (inbox.name(), inbox.event_type().name) == (&backlog.subscriber, &backlog.event)
                        && std::ptr::addr_eq(self.backend_of(inbox), backend)
                };
                backlog.paused
                    || backlog.waiting + backlog.deferred + backlog.claimed == 0
                    || !inboxes.iter().any(runs_it)
            };
            if !backend.backlogs().await.is_ok_and(|backlogs| backlogs.iter().all(is_drained)) {
                return false;
            }
        }
        true
    }
}
