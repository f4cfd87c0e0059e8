//! Publishing: concurrent calls share one statement and one commit.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::connections::{Access, UNIQUE_LOCK, timed_out};
use super::driver::SqlResult;
use super::{Shared, insert};
use crate::bus::{Fate, Message};
use crate::error::{Error, ErrorKind};

/// How many calls may wait for the next commit. Later ones wait to join them.
pub(super) const MOST_WAITING: usize = 4096;
/// How often the batcher yields for the callers of its last commit to come back.
const MOST_YIELDS: usize = 8;

pub(super) type Request = (Message, oneshot::Sender<Result<Fate, Error>>);

impl Shared {
    pub(super) async fn publish_one(&self, message: Message) -> Result<Fate, Error> {
        let shared_commit = async {
            let (reply, fate) = oneshot::channel();
            self.requests.send((message, reply)).await.ok()?;
            fate.await.ok()
        };
        match tokio::time::timeout(self.connections.timeout, shared_commit).await {
            Ok(Some(fate)) => fate,
            Ok(None) => {
                Err(Error::new(ErrorKind::Closed, "the store is closed: the host has shut down"))
            }
            Err(_) => Err(self.connections.error(&timed_out())),
        }
    }

    /// Stores all the messages or none.
    pub(super) async fn commit(&self, messages: &[&Message]) -> SqlResult<Vec<Fate>> {
        let runs = insert::runs(messages);
        let access = if runs.len() == 1 { Access::Write } else { Access::WriteTransaction };
        let mut session = self.connections.open(access).await?;
        if messages.iter().filter(|message| message.placement.unique.is_some()).nth(1).is_some() {
            // Two transactions that took the same unique keys in another order would deadlock.
            session.lock(UNIQUE_LOCK).await?;
        }
        let mut fates = vec![Fate::Accepted; messages.len()];
        for run in runs {
            let fate = session
                .store(&run.iter().map(|&index| messages[index]).collect::<Vec<_>>())
                .await?;
            run.into_iter().for_each(|index| fates[index] = fate);
        }
        session.end().await?;
        self.wake_for(messages.iter().copied());
        Ok(fates)
    }
}

pub(super) async fn run(shared: Arc<Shared>, mut requests: mpsc::Receiver<Request>) {
    let mut batch = Vec::new();
    let mut last_size = 0;
    while requests.recv_many(&mut batch, MOST_WAITING).await > 0 {
        // Without this, callers in a loop split into two groups that take turns, each with a commit
        // of its own.
        for _ in 0..MOST_YIELDS {
            if batch.len() >= last_size {
                break;
            }
            tokio::task::yield_now().await;
            batch.extend(std::iter::from_fn(|| requests.try_recv().ok()));
        }
        last_size = batch.len();
        // A caller that has given up was told of no success, so its message need not be stored.
        batch.retain(|(_, reply)| !reply.is_closed());
        if batch.is_empty() {
            continue;
        }
        let fates =
            shared.commit(&batch.iter().map(|(message, _)| message).collect::<Vec<_>>()).await;
        let fates = fates.map_err(|error| shared.connections.error(&error));
        for (index, (_, reply)) in batch.drain(..).enumerate() {
            let _ = reply.send(fates.as_ref().map(|fates| fates[index]).map_err(Error::clone));
        }
    }
}
