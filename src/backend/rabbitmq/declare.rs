//! Declaring at start what would otherwise fail later.

use futures_util::{FutureExt, StreamExt};
use lapin::types::ShortString;

use super::queues::{Arguments, Rejection};
use super::route::Route;
use super::topology::{self, Destination};
use super::{Broker, crashes, lock, registry};
use crate::error::Result;

impl Broker {
    /// A queue whose node is down is left to whatever needs it.
    pub(super) async fn declare_all(&self) -> Result<()> {
        let (connection, config) = (&self.consuming, &self.config);
        let exchange = |it: &Route| Destination::Exchange(it.exchange.as_str().into(), it.kind);
        let failures = [Destination::Errors(ShortString::default()), Destination::Parked];
        let destinations = self.routes.values().map(exchange).chain(failures);
        let mut steps: Vec<_> = destinations
            .map(|it| async move { it.declare(connection, config).await }.boxed())
            .collect();
        steps.push(lock::Lock::declare(self).boxed());
        let crashes = self.consumed_feeds().next().map(|_| crashes::NAME);
        for name in crashes.into_iter().chain([registry::NAME]) {
            let (queue, own) =
                (topology::own_name(config, name), Arguments::own(config.queue_type));
            steps.push(async move { connection.ensure_queue(&queue, own).await.map(drop) }.boxed());
        }
        for feed in &self.feeds {
            steps.push(self.declare_marker(feed.inbox.name()).boxed());
            steps.push(feed.subscription.declare_first(connection).boxed());
        }
        // Side by side, since each queue that is down takes the whole timeout.
        let mut results = futures_util::stream::iter(steps).buffer_unordered(32);
        while let Some(result) = results.next().await {
            Rejection::Unavailable.allow(result)?;
        }
        Ok(())
    }
}
