//! Opening and closing the store and the broker.

use std::collections::BTreeSet;

use futures_util::stream::{FuturesUnordered, StreamExt};

use super::handle::Parts;
use crate::bus::{Routes, Subscription};
use crate::config::Config;
use crate::error::{Error, ErrorKind};

/// What the builder was told about them.
#[derive(Default)]
pub(super) struct Remotes {
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub(super) pool: Option<PoolDatabase>,
    #[cfg(feature = "rabbitmq")]
    pub(super) routes: Vec<(&'static str, crate::rabbitmq::Route)>,
}

#[cfg(any(feature = "sqlite", feature = "postgres"))]
type PoolDatabase = Box<
    dyn FnOnce(&crate::config::StoreConfig) -> Result<Box<dyn crate::store::Database>, Error>
        + Send,
>;

impl Remotes {
    pub(super) fn has_store(&self, config: &Config) -> bool {
        #[cfg(any(feature = "sqlite", feature = "postgres"))]
        if self.pool.is_some() {
            return true;
        }
        config.store.url.is_some()
    }

    /// The names of the events that travel through the broker.
    pub(super) fn brokered(&self, config: &Config) -> Result<BTreeSet<&'static str>, Error> {
        #[cfg(feature = "rabbitmq")]
        let events = self.routes.iter().map(|(event, _)| *event);
        #[cfg(not(feature = "rabbitmq"))]
        let events = std::iter::empty();
        let mut brokered = BTreeSet::new();
        for event in events {
            if config.rabbitmq.url.is_none() {
                let message = format!(
                    "rabbitmq.url: not set, though event {event:?} is to travel through RabbitMQ"
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
            if !brokered.insert(event) {
                return Err(Error::new(
                    ErrorKind::Setup,
                    format!("event {event:?} has two routes"),
                ));
            }
        }
        Ok(brokered)
    }

    /// The subscriber that takes events from committed transactions to the broker.
    #[allow(unused_variables, reason = "it needs a store and a broker")]
    pub(super) fn outbox_relay(&self, config: &Config) -> Option<Subscription> {
        #[cfg(all(feature = "rabbitmq", any(feature = "sqlite", feature = "postgres")))]
        if self.has_store(config) && !self.routes.is_empty() {
            return Some(crate::rabbitmq::outbox::relay(&config.rabbitmq));
        }
        None
    }

    #[allow(unused_variables, reason = "without a feature, validation has refused its URL")]
    pub(super) async fn open(self, config: &Config, routes: &Routes) -> Result<(), Error> {
        #[cfg(any(feature = "sqlite", feature = "postgres"))]
        {
            use crate::store::{self, SqlStore};
            let from_url = || Some(store::database(config.store.url.as_deref()?, &config.store));
            if let Some(database) = self.pool.map(|open| open(&config.store)).or_else(from_url) {
                let store = SqlStore::open(
                    database?,
                    &config.store,
                    routes.host,
                    routes.remote_lines(false),
                )
                .await?;
                routes.store.get_or_init(|| std::sync::Arc::new(store));
            }
        }
        #[cfg(feature = "rabbitmq")]
        if config.rabbitmq.url.is_some() {
            let is_tool = self.routes.is_empty() && routes.subscribers.is_empty();
            let by_event =
                self.routes.into_iter().map(|(event, route)| (event.to_owned(), route)).collect();
            let broker = crate::rabbitmq::Broker::open(
                &config.rabbitmq,
                by_event,
                routes.remote_lines(true),
                is_tool,
            )
            .await?;
            routes.broker.get_or_init(|| (broker.events().collect(), std::sync::Arc::new(broker)));
        }
        Ok(())
    }
}

/// The last step of shutdown.
pub(super) async fn close(parts: &Parts, time_is_up: impl Future<Output = ()>) {
    let remotes = || parts.bus.routes.remotes();
    let mut closing: FuturesUnordered<_> = remotes().map(|remote| remote.close()).collect();
    let mut time_is_up = std::pin::pin!(time_is_up);
    while !closing.is_empty() {
        let error = tokio::select! {
            biased;
            closed = closing.next() => closed.and_then(Result::err).map(|error| error.to_string()),
            () = &mut time_is_up => {
                closing.clear();
                Some("no answer before the time for shutdown was up".to_owned())
            }
        };
        if let Some(error) = error {
            crate::work::must_log!(
                WARN,
                "sidework",
                "cannot hand back unfinished deliveries, so they run again later: {error:?}"
            );
        }
    }
    remotes().for_each(|remote| remote.abandon());
}
