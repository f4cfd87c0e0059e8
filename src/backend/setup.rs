//! Opening the store and the broker that the builder and the configuration name.

use std::collections::BTreeSet;

use super::outbox::Outbox;
use super::{Backend, Inbox, Remotes};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::work::HostId;

type Opened<T> = Result<Option<T>>;
type AnyBackend = std::sync::Arc<dyn Backend>;

/// What the builder was told.
#[derive(Default)]
pub(crate) struct Setup {
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) pool: Option<super::sql::FromPool>,
    #[cfg(feature = "rabbitmq")]
    pub(crate) routes: std::collections::BTreeMap<String, super::rabbitmq::Route>,
    /// The names of the events that travel through the broker.
    pub(crate) brokered: Vec<&'static str>,
}

impl Setup {
    pub(crate) fn has_store(&self, config: &Config) -> bool {
        #[cfg(any(feature = "postgres", feature = "sqlite"))]
        if self.pool.is_some() {
            return true;
        }
        config.store.url.is_some()
    }

    pub(crate) fn has_outbox(&self, config: &Config) -> bool {
        self.has_store(config) && !self.brokered.is_empty()
    }

    pub(crate) fn check(&self, config: &Config) -> Result<()> {
        let mut seen = BTreeSet::new();
        for event in &self.brokered {
            if config.rabbitmq.url.is_none() {
                let message = format!(
                    "rabbitmq.url: not set, though event {event:?} is to travel through RabbitMQ"
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
            if !seen.insert(event) {
                return Err(Error::new(
                    ErrorKind::Setup,
                    format!("event {event:?} has two routes"),
                ));
            }
        }
        Ok(())
    }

    pub(crate) async fn open(
        mut self,
        config: &Config,
        host: HostId,
        inboxes: Vec<Inbox>,
    ) -> Result<Remotes> {
        // A tool has none of a service's code, and takes its routes from the broker.
        let is_tool = self.brokered.is_empty() && inboxes.is_empty();
        let leased = inboxes.into_iter().filter(Inbox::is_leased);
        let (brokered, stored) =
            leased.partition(|it| self.brokered.contains(&it.event_type().name));
        let store = self.open_store(config, host, stored).await?;
        let broker = self.open_broker(config, brokered, is_tool).await?;
        let outbox = (store.is_some() && broker.is_some()).then(|| Outbox::new(&config.rabbitmq));
        Ok(Remotes { store, broker, outbox })
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    async fn open_store(
        &mut self,
        config: &Config,
        host: HostId,
        inboxes: Vec<Inbox>,
    ) -> Opened<AnyBackend> {
        use super::sql::{self, SqlStore};
        let database = match (self.pool.take(), &config.store.url) {
            (Some(from_pool), _) => from_pool(&config.store)?,
            (None, Some(url)) => sql::database(url, &config.store)?,
            (None, None) => return Ok(None),
        };
        Ok(Some(std::sync::Arc::new(SqlStore::open(database, &config.store, host, inboxes).await?)))
    }

    #[cfg(feature = "rabbitmq")]
    async fn open_broker(
        self,
        config: &Config,
        inboxes: Vec<Inbox>,
        is_tool: bool,
    ) -> Opened<(BTreeSet<String>, AnyBackend)> {
        if config.rabbitmq.url.is_none() {
            return Ok(None);
        }
        let broker =
            super::rabbitmq::RabbitMq::open(&config.rabbitmq, self.routes, inboxes, is_tool)
                .await?;
        Ok(Some((broker.events().collect(), std::sync::Arc::new(broker))))
    }

    // Without its feature, the URL of a store or broker has failed validation.

    #[cfg(not(any(feature = "postgres", feature = "sqlite")))]
    async fn open_store(&mut self, _: &Config, _: HostId, _: Vec<Inbox>) -> Opened<AnyBackend> {
        Ok(None)
    }

    #[cfg(not(feature = "rabbitmq"))]
    async fn open_broker(
        self,
        _: &Config,
        _: Vec<Inbox>,
        _: bool,
    ) -> Opened<(BTreeSet<String>, AnyBackend)> {
        Ok(None)
    }
}
