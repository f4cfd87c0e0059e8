//! Publishing: concurrent calls share one statement and one commit.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::Shared;
use super::batch::{self, BatchLimit, LARGEST_BATCH, weight};
use super::connections::{Access, Connections, UNIQUE_LOCK, timed_out};
use super::driver::{Fault, SqlResult};
use super::insert::Insert;
use crate::bus::{Fate, Message};
use crate::error::{Error, ErrorKind};

/// How often the batcher yields for the callers of its last commit to come back.
const MOST_YIELDS: usize = 8;
/// How many calls may each have a connection, beside the shared commits.
const MOST_CALLS: usize = 4;
/// How long a call keeps its connection while another transaction holds its unique key.
const LONGEST_LOCK_WAIT: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) type Requests = mpsc::UnboundedReceiver<Request>;

pub(super) struct Publisher {
    requests: mpsc::UnboundedSender<Request>,
    /// The weight that may wait for a shared commit or be in one. Later callers keep their message
    /// themselves, so it is freed as soon as they give up.
    room: Arc<Semaphore>,
    /// For calls that commit alone.
    calls: Connections,
    /// For calls that have found their unique key held, so that they hold up only each other.
    contended: Connections,
}

pub(super) struct Request {
    message: Message,
    reply: oneshot::Sender<Result<Fate, Error>>,
    _room: OwnedSemaphorePermit,
}

impl Publisher {
    pub(super) fn new(connections: &Connections) -> (Self, Requests) {
        let (requests, received) = mpsc::unbounded_channel();
        let publisher = Self {
            requests,
            room: Arc::new(Semaphore::new(LARGEST_BATCH)),
            calls: connections.at_most(MOST_CALLS),
            contended: connections.at_most(2),
        };
        (publisher, received)
    }
}

impl Shared {
    pub(super) async fn publish(&self, mut messages: Vec<Message>) -> Result<Vec<Fate>, Error> {
        // A unique key may have to wait for someone's open transaction, and must not hold others up.
        let shares_commit = messages.len() == 1 && messages[0].placement.unique.is_none();
        if let Some(message) = messages.pop_if(|_| shares_commit) {
            return Ok(vec![self.publish_shared(message).await?]);
        }
        let stored = self.publish_alone(&messages.iter().collect::<Vec<_>>()).await;
        stored.map_err(|error| self.connections.error(&error))
    }

    async fn publish_shared(&self, message: Message) -> Result<Fate, Error> {
        let Publisher { requests, room, .. } = &self.publisher;
        let shared_commit = async {
            let weight = weight(message.payload.len()).min(LARGEST_BATCH) as u32;
            let _room = Arc::clone(room).acquire_many_owned(weight).await.ok()?;
            let (reply, fate) = oneshot::channel();
            requests.send(Request { message, reply, _room }).ok()?;
            fate.await.ok()
        };
        match tokio::time::timeout(self.config.timeout, shared_commit).await {
            Ok(Some(fate)) => fate,
            Ok(None) => {
                Err(Error::new(ErrorKind::Closed, "the store is closed: the host has shut down"))
            }
            Err(_) => Err(self.connections.error(&timed_out())),
        }
    }

    async fn publish_alone(&self, messages: &[&Message]) -> SqlResult<Vec<Fate>> {
        let Publisher { calls, contended, .. } = &self.publisher;
        if messages.iter().all(|message| message.placement.unique.is_none()) {
            return self.commit(calls, messages).await;
        }
        let deadline = Instant::now() + self.config.timeout;
        let (mut connections, mut pause) = (calls, LONGEST_LOCK_WAIT / 4);
        loop {
            match self.commit(&connections.with_lock_timeout(LONGEST_LOCK_WAIT), messages).await {
                Err(error) if connections.dialect.fault(&error) == Fault::Locked => {
                    if Instant::now() + pause >= deadline {
                        let cause = "another transaction held its unique key, or a lock on the \
                            table, for longer than store.timeout";
                        return Err(std::io::Error::other(cause).into());
                    }
                    sleep(pause).await;
                    (connections, pause) = (contended, (pause * 2).min(LONGEST_PAUSE));
                }
                stored => return stored,
            }
        }
    }

    /// Stores all the messages or none.
    async fn commit(
        &self,
        connections: &Connections,
        messages: &[&Message],
    ) -> SqlResult<Vec<Fate>> {
        const TASK: &str = "publish";
        let stored = self.insert_all(connections, messages).await;
        match &stored {
            Ok(_) => {
                self.tasks.succeeded(TASK);
                self.wake_for(messages.iter().copied());
            }
            Err(error) if connections.dialect.fault(error) == Fault::Locked => {}
            Err(error) => self.note_failure(TASK, error),
        }
        stored
    }

    async fn insert_all(
        &self,
        connections: &Connections,
        messages: &[&Message],
    ) -> SqlResult<Vec<Fate>> {
        // A call cannot be tried again in smaller parts, so its statements start small.
        let batches = batch::split(messages, LARGEST_BATCH / 4, |message| message.payload.len());
        let inserts: Vec<_> = batches.into_iter().map(|batch| Insert::new(batch, "")).collect();
        let is_atomic = matches!(&inserts[..], [only] if only.is_atomic());
        let mut session =
            connections.open(if is_atomic { Access::Write } else { Access::Transaction }).await?;
        if messages.iter().filter(|message| message.placement.unique.is_some()).nth(1).is_some() {
            // Two transactions that took the same unique keys in another order would deadlock.
            session.lock(&[UNIQUE_LOCK]).await?;
        }
        let mut fates = Vec::with_capacity(messages.len());
        for insert in inserts {
            fates.extend(insert.run(&mut session).await?);
        }
        session.end().await.map(|()| fates)
    }
}

pub(super) async fn run(shared: Arc<Shared>, mut requests: Requests) {
    let mut limit = BatchLimit::new(shared.config.timeout);
    let mut waiting = Vec::new();
    let mut last_size = 0;
    while requests.recv_many(&mut waiting, usize::MAX).await > 0 {
        // Without this, callers in a loop split into two groups that take turns, each with a commit
        // of its own.
        for _ in 0..MOST_YIELDS {
            if waiting.len() >= last_size {
                break;
            }
            tokio::task::yield_now().await;
            waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()));
        }
        last_size = waiting.len();
        commit_shared(&shared, &mut waiting, &mut limit).await;
    }
}

async fn commit_shared(shared: &Shared, waiting: &mut Vec<Request>, limit: &mut BatchLimit) {
    let mut most = usize::MAX;
    loop {
        // A caller that has given up was told of no success, so its message need not be stored.
        waiting.retain(|request| !request.reply.is_closed());
        let weights = waiting.iter().map(|request| weight(request.message.payload.len()));
        let count = batch::fitting(weights.clone().take(most), limit.get());
        if count == 0 {
            return;
        }
        let messages: Vec<_> = waiting[..count].iter().map(|request| &request.message).collect();
        let began = Instant::now();
        let fates = shared.commit(&shared.application, &messages).await;
        limit.observe(weights.take(count).sum(), began);
        let dialect = shared.connections.dialect;
        if count > 1 && fates.as_ref().is_err_and(|error| dialect.fault(error) == Fault::Refused) {
            // The database may refuse just one of them, whose caller alone should fail.
            most = count / 2;
            continue;
        }
        most = most.saturating_mul(2);
        let fates = fates.map_err(|error| shared.connections.error(&error));
        for (index, request) in waiting.drain(..count).enumerate() {
            let _ = request.reply.send(fates.as_ref().map(|it| it[index]).map_err(Error::clone));
        }
    }
}
