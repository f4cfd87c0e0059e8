//! Picks the backend for a call, or makes it on all of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::memory::{Memory, WhenFull};
use super::outbox::{Outbox, OutboxEvent};
use super::{
    Action, Applied, Backend, Backlog, Command, Inbox, Phase, PublishResult, Records, Transaction,
    mixed,
};
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Envelope, ErrorGroup, FailureRecord, Filter, Message, check_size};
use crate::health::Health;
use crate::work::must_log;

pub(crate) struct Router {
    pub(crate) memory: Arc<Memory>,
    /// Set before anything can publish.
    pub(crate) remotes: OnceLock<Remotes>,
}

/// The backends beside memory.
pub(crate) struct Remotes {
    pub(super) store: Option<Arc<dyn Backend>>,
    /// With the names of the events that it carries.
    pub(super) broker: Option<(BTreeSet<String>, Arc<dyn Backend>)>,
    pub(super) outbox: Option<Outbox>,
}

impl Router {
    /// The backend of an event's subscribers, but for the `local` ones. `None` if that is memory.
    #[inline]
    pub(crate) fn remote_for(&self, event: &str) -> Option<&Arc<dyn Backend>> {
        self.broker_for(event).or_else(|| self.store())
    }

    pub(crate) fn backend_of(&self, inbox: &Inbox) -> &dyn Backend {
        let remote = self.remote_for(inbox.event_type().name).filter(|_| inbox.is_leased());
        remote.map_or(&*self.memory, |remote| &**remote)
    }

    #[inline]
    fn store(&self) -> Option<&Arc<dyn Backend>> {
        self.remotes.get()?.store.as_ref()
    }

    #[inline]
    fn broker_for(&self, event: &str) -> Option<&Arc<dyn Backend>> {
        let (events, broker) = self.remotes.get()?.broker.as_ref()?;
        events.contains(event).then_some(broker)
    }

    fn outbox(&self) -> Option<&Outbox> {
        self.remotes.get()?.outbox.as_ref()
    }

    pub(super) fn backends(&self) -> Vec<&dyn Backend> {
        let broker = self.remotes.get().and_then(|it| it.broker.as_ref()).map(|(_, broker)| broker);
        let remotes = self.store().into_iter().chain(broker).map(|remote| &**remote);
        [&*self.memory as &dyn Backend].into_iter().chain(remotes).collect()
    }

    /// Asks every backend in turn, and joins their answers.
    async fn collect<'a, T>(
        &'a self,
        ask: impl Fn(&'a dyn Backend) -> BoxFuture<'a, Result<Vec<T>>>,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        for backend in self.backends() {
            all.extend(ask(backend).await?);
        }
        Ok(all)
    }

    /// Publishes to `remote`, which [`Self::remote_for`] gave, and to no subscriber in memory.
    pub(crate) async fn publish(
        &self,
        remote: &dyn Backend,
        messages: Vec<Message>,
    ) -> Result<Vec<PublishResult>> {
        let capabilities = remote.capabilities();
        messages.iter().try_for_each(|message| capabilities.check(message))?;
        remote.publish(messages).await
    }

    /// Publishes to `remote` and to the subscribers in memory: to all of them, or to none.
    pub(crate) async fn publish_mixed(
        &self,
        remote: &Arc<dyn Backend>,
        message: Message,
        when_full: WhenFull,
    ) -> Result<PublishResult> {
        remote.capabilities().check(&message)?;
        mixed::publish(Arc::clone(&self.memory), Arc::clone(remote), message, when_full).await
    }

    /// The backend that a transaction must be on.
    pub(crate) fn store_for(&self, transaction: &Transaction<'_>) -> Result<&dyn Backend> {
        let store = self.store().filter(|store| store.capabilities().transactions);
        store.map(|store| &**store).ok_or_else(|| transaction.needs_store())
    }

    pub(crate) async fn publish_in(
        &self,
        transaction: Transaction<'_>,
        mut message: Message,
    ) -> Result<PublishResult> {
        if let Some((broker, outbox)) = self.broker_for(&message.event).zip(self.outbox()) {
            broker.capabilities().check(&message)?;
            message = outbox.wrap(message)?;
        }
        self.store_for(&transaction)?.publish_in(transaction, message).await
    }

    /// Passes an event on from the outbox to the broker.
    pub(crate) async fn forward(
        &self,
        event: &OutboxEvent,
        envelope: Envelope,
    ) -> Result<PublishResult> {
        let result = match self.broker_for(&event.event) {
            Some(broker) => broker.publish(vec![event.to_message(envelope)]).await.map(|it| it[0]),
            // In a rolling deploy, another build may have it.
            None => {
                let message = format!("this build has no route for event {:?}", event.event);
                Err(Error::new(ErrorKind::Setup, message))
            }
        };
        self.outbox().inspect(|outbox| outbox.note_forwarding(&result));
        result
    }

    /// `max_payload` applies only to a store or broker.
    pub(crate) async fn resend(
        &self,
        mut message: Message,
        max_payload: usize,
    ) -> Result<PublishResult> {
        let is_local = !self.memory.recipients(&message).is_empty();
        let remote = self.remote_for(&message.event);
        let Some(remote) = remote.filter(|_| message.subscriber.is_none() || !is_local) else {
            return self.memory.resend(message).await;
        };
        check_size(&message.payload, max_payload)?;
        remote.capabilities().check(&message)?;
        if is_local {
            return mixed::resend(&self.memory, &**remote, message).await;
        }
        message.value = None;
        remote.resend(message).await
    }

    pub(crate) async fn find(&self, filter: &Filter, limit: usize) -> Result<Vec<FailureRecord>> {
        let mut records = self.collect(|backend| backend.find(filter, limit)).await?;
        records.sort_by_key(|record| Reverse(record.cursor));
        let mut bytes = 0;
        let fits = |record: &&FailureRecord| {
            let before = bytes;
            bytes += record.payload_size();
            filter.page_bytes.is_none_or(|most| before < most)
        };
        records.truncate(records.iter().take(limit).take_while(fits).count());
        Ok(records)
    }

    pub(crate) async fn count_groups(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<ErrorGroup>> {
        let mut groups = self.collect(|backend| backend.count_groups(filter, limit)).await?;
        groups.sort_by_key(|group| Reverse(group.count));
        groups.truncate(limit);
        Ok(groups)
    }

    pub(crate) async fn count_all(&self) -> Result<BTreeMap<Option<String>, u64>> {
        let mut counts = BTreeMap::new();
        for (subscriber, count) in self.collect(|backend| backend.count_all()).await? {
            *counts.entry(subscriber).or_default() += count;
        }
        Ok(counts)
    }

    pub(crate) async fn count_unlisted(&self) -> Result<u64> {
        let mut unlisted = 0;
        for backend in self.backends() {
            unlisted += backend.count_unlisted().await?;
        }
        Ok(unlisted)
    }

    pub(crate) async fn apply(&self, filter: &Filter, action: Action) -> Result<Applied> {
        let mut all = Applied::default();
        for backend in self.backends() {
            let Applied { done, skipped } = backend.apply(filter, action).await?;
            all = Applied { done: all.done + done, skipped: all.skipped + skipped };
        }
        Ok(all)
    }

    pub(crate) async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.collect(|backend| backend.backlogs()).await
    }

    /// The answer of the first backend that the command applies to.
    pub(crate) async fn command(&self, subscriber: &str, command: Command) -> Result<Option<u64>> {
        for backend in self.backends() {
            if let Some(count) = backend.command(subscriber, command).await? {
                return Ok(Some(count));
            }
        }
        Ok(None)
    }

    pub(crate) fn report(&self, health: &mut Health) {
        self.backends().iter().for_each(|backend| backend.report(health));
        self.outbox().inspect(|outbox| outbox.report(health));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.backends().iter().for_each(|backend| backend.enter(phase));
    }

    /// The last step of shutdown.
    pub(crate) async fn close(&self, time_is_up: impl Future<Output = ()>) {
        let mut flushing: FuturesUnordered<_> =
            self.backends().iter().map(|it| it.flush()).collect();
        let mut time_is_up = std::pin::pin!(time_is_up);
        while !flushing.is_empty() {
            let error = tokio::select! {
                biased;
                flushed = flushing.next() => flushed.and_then(Result::err).map(|it| it.to_string()),
                () = &mut time_is_up => {
                    flushing.clear();
                    Some("no answer before the time for shutdown was up".to_owned())
                }
            };
            if let Some(error) = error {
                must_log!(
                    WARN,
                    "sidework",
                    "cannot hand back unfinished deliveries, so they run again later: {error:?}"
                );
            }
        }
        self.enter(Phase::Closed);
    }
}
