//! Opening and closing the store and the broker.

use std::time::Duration;

use super::handle::Parts;
use crate::config::Config;
use crate::error::Error;

/// How long a store or broker has to take the last results.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// What the builder was told about them.
#[derive(Default)]
pub(super) struct Remotes {
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub(super) pool: Option<PoolDatabase>,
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

    #[cfg_attr(
        not(any(feature = "sqlite", feature = "postgres")),
        allow(unused_variables, reason = "validation has refused every URL")
    )]
    pub(super) async fn open(self, config: &Config, parts: &Parts) -> Result<(), Error> {
        #[cfg(any(feature = "sqlite", feature = "postgres"))]
        {
            use crate::store::{self, SqlStore};
            let routes = &parts.bus.routes;
            let from_url = || Some(store::database(config.store.url.as_deref()?, &config.store));
            if let Some(database) = self.pool.map(|open| open(&config.store)).or_else(from_url) {
                let store = SqlStore::open(database?, &config.store, routes.stored_lines()).await?;
                routes.store.get_or_init(|| std::sync::Arc::new(store));
            }
        }
        Ok(())
    }
}

/// The last step of shutdown.
pub(super) async fn close(parts: &Parts) {
    let closing = parts.bus.routes.remotes().map(|remote| async move {
        let error = match tokio::time::timeout(LAST_WORDS, remote.close()).await {
            Ok(closed) => closed.err().map(|error| error.to_string()),
            Err(_) => Some(format!("no answer within {LAST_WORDS:?}")),
        };
        if let Some(error) = error {
            crate::work::must_log!(
                WARN,
                "sidework",
                "cannot hand back unfinished deliveries, so they run again later: {error:?}"
            );
        }
        remote.abandon();
    });
    futures_util::future::join_all(closing.collect::<Vec<_>>()).await;
}
