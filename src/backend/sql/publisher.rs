//! Publishing: concurrent calls share one statement and one commit.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::Common;
use super::batch::{self, BatchLimit, LARGEST_BATCH, weight};
use super::connections::{Access, Connections, UNIQUE_LOCK, timed_out};
use super::driver::{Driver, ErrorClass};
use super::insert::Insert;
use crate::backend::PublishResult;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Message;

/// How often `run` yields, so that the callers of the last commit can join the next.
const MOST_YIELDS: usize = 8;
/// How many calls may each have a connection, beside the shared commits.
const MOST_CALLS: usize = 4;
/// How long a call keeps its connection while another transaction holds its unique key.
const LONGEST_LOCK_WAIT: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) type Requests = mpsc::UnboundedReceiver<PublishRequest>;

pub(super) struct Publisher {
    common: Arc<Common>,
    /// For the application's own connections: see [`Insert`].
    table_prefix: String,
    /// For the shared commits.
    connections: Connections,
    requests: mpsc::UnboundedSender<PublishRequest>,
    /// The weight that may wait for a shared commit or be in one. Later callers keep their message
    /// themselves, so it is freed as soon as they give up.
    budget: Arc<Semaphore>,
    /// For calls that commit alone.
    calls: Connections,
    /// For calls that have found their unique key held, so that they hold up only each other.
    contended: Connections,
}

pub(super) struct PublishRequest {
    message: Message,
    reply: oneshot::Sender<Result<PublishResult>>,
    _budget: OwnedSemaphorePermit,
}

/// Why messages were not stored, or not for certain.
struct InsertError {
    cause: sqlx::Error,
    may_have_committed: bool,
}

type Inserted = Result<Vec<PublishResult>, InsertError>;

impl From<sqlx::Error> for InsertError {
    fn from(cause: sqlx::Error) -> Self {
        Self { cause, may_have_committed: false }
    }
}

impl Publisher {
    pub(super) fn new(
        common: Arc<Common>,
        connections: &Connections,
        table_prefix: String,
    ) -> (Self, Requests) {
        let (requests, received) = mpsc::unbounded_channel();
        let publisher = Self {
            common,
            table_prefix,
            connections: connections.clone(),
            requests,
            budget: Arc::new(Semaphore::new(LARGEST_BATCH)),
            calls: connections.at_most(MOST_CALLS),
            contended: connections.at_most(2),
        };
        (publisher, received)
    }

    pub(super) async fn publish(&self, mut messages: Vec<Message>) -> Result<Vec<PublishResult>> {
        // A unique key may have to wait for someone's open transaction, and must not hold others
        // up.
        let shares_commit = messages.len() == 1 && messages[0].placement().unique.is_none();
        if let Some(message) = messages.pop_if(|_| shares_commit) {
            return Ok(vec![self.publish_shared(message).await?]);
        }
        let stored = self.publish_alone(&messages.iter().collect::<Vec<_>>()).await;
        stored.map_err(|error| self.error(error))
    }

    /// Stores a message in the application's transaction.
    pub(super) async fn publish_in(
        &self,
        driver: &mut dyn Driver,
        message: &Message,
    ) -> Result<PublishResult> {
        let stored = Insert::new(&[message], &self.table_prefix).run_uncommitted(driver).await;
        // The connection may be in no transaction, and then has committed.
        let result = stored.map_err(|cause| {
            let may_have_committed = self.connections.dialect.leaves_in_doubt(&cause);
            self.error(InsertError { cause, may_have_committed })
        })?;
        // A duplicate may become a delivery at the commit.
        if result != PublishResult::Unheard {
            self.common.wakes.wake_later_for(message);
        }
        Ok(result)
    }

    fn error(&self, InsertError { cause, may_have_committed }: InsertError) -> Error {
        self.connections.error(cause).maybe_stored(may_have_committed)
    }

    fn is(&self, class: ErrorClass, stored: &Inserted) -> bool {
        stored.as_ref().is_err_and(|error| self.connections.dialect.class(&error.cause) == class)
    }

    async fn publish_shared(&self, message: Message) -> Result<PublishResult> {
        let (Self { requests, budget, .. }, mut is_sent) = (self, false);
        let shared_commit = async {
            let weight = weight(message.payload.len()).min(LARGEST_BATCH) as u32;
            let _budget = Arc::clone(budget).acquire_many_owned(weight).await.ok()?;
            let (reply, result) = oneshot::channel();
            requests.send(PublishRequest { message, reply, _budget }).ok()?;
            is_sent = true;
            result.await.ok()
        };
        let error = match tokio::time::timeout(self.common.config.timeout, shared_commit).await {
            Ok(Some(result)) => return result,
            Ok(None) => {
                Error::new(ErrorKind::Closed, "the store is closed: the host has shut down")
            }
            Err(_) => self.connections.error(timed_out()),
        };
        Err(error.maybe_stored(is_sent))
    }

    async fn publish_alone(&self, messages: &[&Message]) -> Inserted {
        let Self { calls, contended, .. } = self;
        if messages.iter().all(|message| message.placement().unique.is_none()) {
            return self.commit(calls, messages).await;
        }
        let deadline = Instant::now() + self.common.config.timeout;
        let (mut connections, mut pause) = (calls, LONGEST_LOCK_WAIT / 4);
        loop {
            let stored =
                self.commit(&connections.with_lock_timeout(LONGEST_LOCK_WAIT), messages).await;
            if !self.is(ErrorClass::Locked, &stored) {
                return stored;
            } else if Instant::now() + pause >= deadline {
                let cause = "another transaction held its unique key, or a lock on the table, for \
                    longer than store.timeout";
                return Err(sqlx::Error::from(std::io::Error::other(cause)).into());
            }
            sleep(pause).await;
            (connections, pause) = (contended, (pause * 2).min(LONGEST_PAUSE));
        }
    }

    /// Stores all the messages or none.
    async fn commit(&self, connections: &Connections, messages: &[&Message]) -> Inserted {
        const TASK: &str = "publish";
        let stored = self.insert_all(connections, messages).await;
        match &stored {
            Ok(_) => {
                self.common.health.succeeded(TASK);
                self.common.wakes.wake_for(messages.iter().copied());
            }
            Err(_) if self.is(ErrorClass::Locked, &stored) => {}
            Err(error) => self.common.health.failed(TASK, &error.cause),
        }
        stored
    }

    async fn insert_all(&self, connections: &Connections, messages: &[&Message]) -> Inserted {
        // A call cannot be tried again in smaller parts, so its statements start small.
        let batches = batch::split(messages, LARGEST_BATCH / 4, |message| message.payload.len());
        let inserts: Vec<_> = batches.into_iter().map(|batch| Insert::new(batch, "")).collect();
        let is_atomic = matches!(&inserts[..], [only] if only.is_atomic());
        let mut connection =
            connections.open(if is_atomic { Access::Write } else { Access::Transaction }).await?;
        if messages.iter().filter(|message| message.placement().unique.is_some()).nth(1).is_some() {
            // Two transactions that took the same unique keys in another order would deadlock.
            connection.lock(&[UNIQUE_LOCK]).await?;
        }
        let mut results = Vec::with_capacity(messages.len());
        for insert in inserts {
            let inserted = insert.run(&mut connection).await;
            let may_have_committed = is_atomic && connection.has_lost_answer;
            results.extend(inserted.map_err(|cause| InsertError { cause, may_have_committed })?);
        }
        let committed = connection.commit().await;
        committed.map_err(|cause| InsertError {
            cause,
            may_have_committed: connection.has_lost_answer,
        })?;
        Ok(results)
    }

    /// Makes the shared commits.
    pub(super) async fn run(self: Arc<Self>, mut requests: Requests) {
        let mut limit = BatchLimit::new(self.common.config.timeout);
        let mut waiting = Vec::new();
        let mut last_size = 0;
        while requests.recv_many(&mut waiting, usize::MAX).await > 0 {
            // Without this, callers in a loop split into two groups that take turns, each with a
            // commit of its own.
            for _ in 0..MOST_YIELDS {
                if waiting.len() >= last_size {
                    break;
                }
                tokio::task::yield_now().await;
                waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()));
            }
            last_size = waiting.len();
            self.commit_shared(&mut waiting, &mut limit).await;
        }
    }

    async fn commit_shared(&self, waiting: &mut Vec<PublishRequest>, limit: &mut BatchLimit) {
        let mut most = usize::MAX;
        loop {
            // A caller that has given up was told of no success, so its message need not be stored.
            waiting.retain(|request| !request.reply.is_closed());
            let weights = waiting.iter().map(|request| weight(request.message.payload.len()));
            let count = batch::fitting(weights.clone().take(most), limit.get());
            if count == 0 {
                return;
            }
            let messages: Vec<_> =
                waiting[..count].iter().map(|request| &request.message).collect();
            let began = Instant::now();
            let results = self.commit(&self.connections, &messages).await;
            limit.observe(weights.take(count).sum(), began);
            if count > 1 && self.is(ErrorClass::Refused, &results) {
                // The database may refuse just one of them, whose caller alone should fail.
                most = count / 2;
                continue;
            }
            most = most.saturating_mul(2);
            let results = results.map_err(|error| self.error(error));
            for (index, request) in waiting.drain(..count).enumerate() {
                let _ =
                    request.reply.send(results.as_ref().map(|it| it[index]).map_err(Error::clone));
            }
        }
    }
}
