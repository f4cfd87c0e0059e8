//! The store's pool of connections, and the timeout on every statement.
//!
//! It is not `sqlx::Pool`, which pings each connection that comes back. docs/benchmarks.md has what
//! that costs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::driver::{
    Arg, Database, Dialect, Driver, ErrorClass, QueryResult, Row, SqlResult, Table,
};
use crate::error::{Error, ErrorKind};

const BUSY_PAUSE: Duration = Duration::from_millis(1);
/// A connection that has not been used for this long is closed, unless it is the only one.
const LONGEST_IDLE: Duration = Duration::from_secs(5);

// The locks of `PooledConnection::lock` that are not a subscriber's, whose ids begin at 1.
pub(super) const MIGRATION_LOCK: i64 = 0;
pub(super) const RECOVERY_LOCK: i64 = -1;
/// Held to add, revive or retire a subscriber, and to rely on none being retired.
pub(super) const REGISTRATION_LOCK: i64 = -2;
pub(super) const UNIQUE_LOCK: i64 = -3;

/// A pool, with timeouts and a limit of this handle's own. Clones share the pool.
#[derive(Clone)]
pub(super) struct Connections {
    pub(super) database: Arc<dyn Database>,
    pub(super) dialect: &'static Dialect,
    pub(super) timeout: Duration,
    lock_timeout: Duration,
    /// The last one is used first, so that the others go idle. `None` once the store has closed.
    idle: Arc<Mutex<Option<Vec<IdleConnection>>>>,
    /// SQLite's writers take turns here, in order, and not by polling its lock.
    writing: Arc<tokio::sync::Mutex<()>>,
    permits: Option<Arc<Semaphore>>,
}

/// A connection, and when it became idle.
type IdleConnection = (OpenConnection, Instant);

struct OpenConnection {
    driver: Box<dyn Driver>,
    /// A comment that starts its statements, by which one can be cancelled also through a pooler.
    tag: String,
}

/// What a connection begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    /// Single statements that only read.
    Read,
    /// Single statements, each of which commits.
    Write,
    /// As `Write`, but it gives up waiting for its turn, and then competes for SQLite's own lock.
    UrgentWrite,
    Transaction,
}

/// A connection in use. However it ends, nothing of it stays running or open on the server.
pub(super) struct PooledConnection {
    pub(super) dialect: &'static Dialect,
    connections: Connections,
    /// `None` once it is broken.
    open: Option<OpenConnection>,
    in_transaction: bool,
    /// The answer to one of its statements was lost, so that statement may have taken effect.
    pub(super) has_lost_answer: bool,
    /// It comes from the pool, and no statement has yet shown that it is still open.
    may_be_dead: bool,
    /// The wait for a connection and its first statement share this.
    first_deadline: Option<Instant>,
    /// The deadline of a statement that has been sent and not answered.
    unanswered: Option<Instant>,
    guards: (Option<OwnedSemaphorePermit>, Option<OwnedMutexGuard<()>>),
}

impl Connections {
    pub(super) fn new(database: Arc<dyn Database>, timeout: Duration) -> Self {
        Self {
            dialect: database.dialect(),
            database,
            timeout,
            lock_timeout: timeout,
            idle: Arc::new(Mutex::new(Some(Vec::new()))),
            writing: Arc::default(),
            permits: None,
        }
    }

    /// Another pool on the same database. A connection works only while the runtime that made it
    /// does, so each runtime has its own.
    pub(super) fn with_new_pool(&self) -> Self {
        Self { idle: Arc::new(Mutex::new(Some(Vec::new()))), ..self.clone() }
    }

    /// For one kind of call, so that its trouble holds up no other kind.
    pub(super) fn at_most(&self, count: usize) -> Self {
        Self { permits: Some(Arc::new(Semaphore::new(count))), ..self.clone() }
    }

    pub(super) fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, lock_timeout: timeout, ..self.clone() }
    }

    /// For the store's tasks, which must soon turn to other work if a lock is held.
    pub(super) fn with_short_lock_timeout(&self) -> Self {
        self.with_lock_timeout(Duration::from_secs(2))
    }

    pub(super) fn with_lock_timeout(&self, lock_timeout: Duration) -> Self {
        Self { lock_timeout: lock_timeout.min(self.timeout), ..self.clone() }
    }

    pub(super) async fn open(&self, access: Access) -> SqlResult<PooledConnection> {
        let deadline = Instant::now() + self.timeout;
        let permit = match self.permits.clone() {
            Some(permits) => in_time(deadline, permits.acquire_owned()).await?.ok(),
            None => None,
        };
        let write_lock = || Arc::clone(&self.writing).lock_owned();
        let write_lock = match access {
            _ if !self.dialect.is_file => None,
            Access::Read => None,
            Access::UrgentWrite => timeout(self.timeout / 2, write_lock()).await.ok(),
            Access::Write | Access::Transaction => Some(in_time(deadline, write_lock()).await?),
        };
        let idle = self.idle.lock().as_mut().and_then(Vec::pop);
        let mut connection = PooledConnection {
            dialect: self.dialect,
            connections: self.clone(),
            may_be_dead: idle.is_some(),
            open: Some(match idle {
                Some((open, _)) => open,
                None => self.connect(deadline).await?,
            }),
            in_transaction: false,
            has_lost_answer: false,
            first_deadline: Some(deadline),
            unanswered: None,
            guards: (permit, write_lock),
        };
        if access == Access::Transaction {
            connection.script(&self.begin()).await?;
            connection.in_transaction = true;
        }
        Ok(connection)
    }

    /// One statement that reads.
    pub(super) async fn read(&self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        self.open(Access::Read).await?.fetch(sql, args).await
    }

    /// One statement that writes, in a transaction of its own, and what it returns.
    pub(super) async fn write(&self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        let mut connection = self.open(Access::Transaction).await?;
        let rows = connection.fetch(sql, args).await?;
        connection.end().await.map(|()| rows)
    }

    /// One statement with no parameters, in a transaction of its own and in one round trip. Unless
    /// it only reads, it is never sent twice.
    pub(super) async fn in_one_trip(&self, access: Access, sql: &str) -> SqlResult<Vec<Row>> {
        let mut connection = self.open(access).await?;
        if self.dialect.is_file {
            return connection.fetch(sql, &[]).await;
        }
        connection.may_be_dead &= access == Access::Read;
        connection.in_transaction = true;
        let answer = connection.run(&format!("{}; {sql}; COMMIT", self.begin()), None).await?;
        connection.in_transaction = false;
        Ok(answer.rows)
    }

    /// Closes the connections that are no longer needed, and frees the buffers of the others.
    pub(super) fn trim(&self) {
        let mut idle = self.idle.lock();
        let Some(idle) = idle.as_mut() else { return };
        let unused = idle.iter().take_while(|(_, since)| since.elapsed() > LONGEST_IDLE).count();
        idle.drain(..unused.min(idle.len().saturating_sub(1)));
        idle.iter_mut().for_each(|(open, _)| open.driver.shrink());
    }

    pub(super) fn close_idle(&self) {
        self.idle.lock().iter_mut().for_each(Vec::clear);
    }

    pub(super) fn close(&self) {
        self.idle.lock().take();
    }

    pub(super) fn describe(&self, error: &sqlx::Error) -> String {
        format!("{}: {error}", self.dialect.name)
    }

    pub(super) fn error(&self, cause: sqlx::Error) -> Error {
        let error = Error::new(ErrorKind::Store, self.describe(&cause));
        if self.database.may_hold_secrets(&cause) { error } else { error.caused_by(cause) }
    }

    fn begin(&self) -> String {
        (self.dialect.begin)(self.timeout, self.lock_timeout)
    }

    async fn connect(&self, deadline: Instant) -> SqlResult<OpenConnection> {
        loop {
            match in_time(deadline, self.database.connect()).await? {
                Err(error) if self.dialect.class(&error) == ErrorClass::Busy => {
                    sleep(BUSY_PAUSE).await
                }
                driver => {
                    let tag = format!("/* sidework {} */", uuid::Uuid::new_v4().simple());
                    return Ok(OpenConnection { driver: driver?, tag });
                }
            }
        }
    }

    fn put_back(&self, open: OpenConnection) {
        if let Some(idle) = self.idle.lock().as_mut() {
            idle.push((open, Instant::now()));
        }
    }

    /// A server notices a closed connection only once its statement ends, which may be never.
    async fn cancel(&self, open: OpenConnection) -> SqlResult<()> {
        let (Some(cancel), OpenConnection { tag, driver }) = (self.dialect.cancel, open) else {
            return Ok(());
        };
        drop(driver);
        let deadline = Instant::now() + self.timeout;
        let mut other = self.connect(deadline).await?;
        in_time(deadline, other.driver.run(cancel, Some(&[tag.as_str().into()]))).await?.map(drop)
    }
}

#[async_trait]
impl Driver for PooledConnection {
    fn dialect(&self) -> &'static Dialect {
        self.dialect
    }

    /// Runs under the timeout, again while the file is busy, and once more on a new connection if
    /// an idle one turns out to have died.
    async fn run(&mut self, sql: &str, args: Option<&[Arg<'_>]>) -> SqlResult<QueryResult> {
        let deadline =
            self.first_deadline.take().unwrap_or_else(|| Instant::now() + self.connections.timeout);
        loop {
            let open = self.open.as_mut().ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
            // In a transaction, the server has been given the timeout itself.
            let is_tagged = self.dialect.cancel.is_some() && !self.in_transaction;
            let tagged = is_tagged.then(|| format!("{} {sql}", open.tag));
            self.unanswered = Some(deadline);
            let result =
                in_time(deadline, open.driver.run(tagged.as_deref().unwrap_or(sql), args)).await;
            let result = result.inspect_err(|_| self.has_lost_answer = true)?;
            self.unanswered = None;
            let was_idle = std::mem::take(&mut self.may_be_dead);
            let Err(error) = result else { return result };
            self.has_lost_answer |= self.dialect.leaves_in_doubt(&error);
            match self.dialect.class(&error) {
                ErrorClass::Busy if Instant::now() >= deadline => return Err(timed_out()),
                ErrorClass::Busy => sleep(BUSY_PAUSE).await,
                ErrorClass::Disconnected => {
                    self.open = None;
                    // What ended this connection has probably ended the others.
                    self.connections.close_idle();
                    if !was_idle {
                        return Err(error);
                    }
                    self.open = Some(self.connections.connect(deadline).await?);
                }
                // After a failover, only a new connection reaches the server that takes writes.
                ErrorClass::Unavailable => {
                    self.open = None;
                    return Err(error);
                }
                _ => return Err(error),
            }
        }
    }
}

impl PooledConnection {
    pub(super) async fn script(&mut self, sql: &str) -> SqlResult<()> {
        self.run(sql, None).await.map(drop)
    }

    /// Gives the number of rows changed.
    pub(super) async fn execute(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<u64> {
        Ok(self.run(sql, Some(args)).await?.changed)
    }

    pub(super) async fn fetch(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        Ok(self.run(sql, Some(args)).await?.rows)
    }

    /// Gives deliveries new ids, in the table's order, which puts them behind all others.
    /// `lane` is their old state. `set` makes the other changes, with the table as `m`.
    pub(super) async fn renumber(
        &mut self,
        deliveries: &Table<'_>,
        lane: &str,
        set: &str,
    ) -> SqlResult<()> {
        let (dialect, count) = (self.dialect, deliveries.len() as i64);
        if count == 0 {
            return Ok(());
        }
        if let Some(reserve) = dialect.reserve_ids {
            self.execute(reserve, &[count.into()]).await?;
        }
        let table = (dialect.table)(2, deliveries);
        let numbered = format!("(SELECT {} AS new_id, r.* FROM {table}) r", dialect.new_id);
        let sql = format!(
            "UPDATE sidework_deliveries AS d SET id = m.new_id, {set} FROM {} WHERE d.{} = m.found",
            dialect.located(&numbered, lane),
            dialect.row
        );
        self.execute(&sql, &[count.into(), Arg::Table(deliveries)]).await.map(drop)
    }

    /// Takes locks until the transaction ends: those of subscribers' ids, or others below 1.
    pub(super) async fn lock(&mut self, ids: &[i64]) -> SqlResult<()> {
        let Some(lock) = self.dialect.lock else { return Ok(()) };
        // Every process takes them in the same order, so that none can deadlock.
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        ids.dedup();
        self.execute(lock, &[Arg::Ints(&ids)]).await.map(drop)
    }

    /// Commits, and goes back to the pool.
    pub(super) async fn end(mut self) -> SqlResult<()> {
        self.commit().await
    }

    /// Does nothing outside a transaction.
    pub(super) async fn commit(&mut self) -> SqlResult<()> {
        if self.in_transaction {
            self.script("COMMIT").await?;
            self.in_transaction = false;
        }
        Ok(())
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        let Some(mut open) = self.open.take() else { return };
        if !self.in_transaction && self.unanswered.is_none() {
            return self.connections.put_back(open);
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (connections, unanswered) = (self.connections.clone(), self.unanswered);
        // Held during the clean-up, or callers that give up could open connections without end.
        let guards = std::mem::take(&mut self.guards);
        let closing = if self.in_transaction { "ROLLBACK" } else { "SELECT 1" };
        runtime.spawn(async move {
            let deadline = unanswered.unwrap_or_else(|| Instant::now() + connections.timeout);
            // The driver first waits for the answer to the abandoned statement.
            match timeout_at(deadline, open.driver.run(closing, None)).await {
                Ok(Ok(_)) if unanswered.is_none() => connections.put_back(open),
                Ok(_) => {}
                Err(_) => {
                    drop(guards);
                    let _ = connections.cancel(open).await;
                }
            }
        });
    }
}

pub(super) fn timed_out() -> sqlx::Error {
    io::Error::new(io::ErrorKind::TimedOut, "no answer in time (store.timeout)").into()
}

async fn in_time<T>(deadline: Instant, call: impl Future<Output = T>) -> SqlResult<T> {
    timeout_at(deadline, call).await.map_err(|_| timed_out())
}
