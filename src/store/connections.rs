//! The store's own connections, and the bound on how long any call takes.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::MutexGuard;
use tokio::time::{Instant, timeout_at};

use super::driver::{Arg, Database, Dialect, Driver, Row, SqlResult};
use super::insert;
use super::lane::Lane;
use crate::bus::{Fate, Message};
use crate::error::{Error, ErrorKind};

const MOST_IDLE: usize = 4;
const BUSY_PAUSE: Duration = Duration::from_millis(1);

// The locks of `Session::lock` that are not a subscriber's, whose ids begin at 1.
pub(super) const MIGRATION_LOCK: i64 = 0;
pub(super) const RECOVERY_LOCK: i64 = -1;
/// Held to add, revive or retire a subscriber, and to rely on none being retired.
pub(super) const REGISTRATION_LOCK: i64 = -2;
pub(super) const UNIQUE_LOCK: i64 = -3;

pub(super) struct Connections {
    pub(super) database: Box<dyn Database>,
    pub(super) dialect: &'static Dialect,
    pub(super) timeout: Duration,
    /// The last one is used first, so that the others' caches do not matter.
    idle: Mutex<Vec<Box<dyn Driver>>>,
    /// SQLite's writers take turns here, in order, and not by polling its lock.
    writing: tokio::sync::Mutex<()>,
}

/// What a session begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    /// Single statements that only read.
    Read,
    /// Single statements, each of which commits.
    Write,
    ReadTransaction,
    WriteTransaction,
}

/// A connection in use. Only [`Session::end`] hands it back: one that failed, timed out or was
/// abandoned is closed, so none is ever left inside a transaction.
pub(super) struct Session<'a> {
    connections: &'a Connections,
    driver: Box<dyn Driver>,
    pub(super) dialect: &'static Dialect,
    in_transaction: bool,
    /// It has been idle, and nothing has shown since that it still lives.
    is_unproven: bool,
    /// The wait for a connection and its first statement share this.
    first_deadline: Option<Instant>,
    _turn: Option<MutexGuard<'a, ()>>,
}

/// Runs a call of the driver under the timeout, again while the database is locked, and once more
/// on a new connection if an idle one turns out to have died.
macro_rules! call {
    ($session:ident, |$driver:ident| $call:expr) => {{
        let deadline =
            $session.first_deadline.take().unwrap_or_else(|| $session.connections.deadline());
        loop {
            let $driver = &mut *$session.driver;
            let result = timeout_at(deadline, $call).await.unwrap_or_else(|_| Err(timed_out()));
            match result {
                Err(error) if ($session.dialect.is_busy)(&error) => {
                    if Instant::now() >= deadline {
                        break Err(timed_out());
                    }
                    tokio::time::sleep(BUSY_PAUSE).await
                }
                Err(error) if Instant::now() >= deadline => break Err(error),
                Err(error)
                    if std::mem::take(&mut $session.is_unproven) && is_disconnect(&error) =>
                {
                    $session.driver = $session.connections.connect(deadline).await?;
                }
                result => {
                    $session.is_unproven = false;
                    break result;
                }
            }
        }
    }};
}

impl Connections {
    pub(super) fn new(database: Box<dyn Database>, timeout: Duration) -> Self {
        let dialect = database.dialect();
        Self {
            database,
            dialect,
            timeout,
            idle: Mutex::default(),
            writing: tokio::sync::Mutex::default(),
        }
    }

    pub(super) async fn open(&self, access: Access) -> SqlResult<Session<'_>> {
        let deadline = self.deadline();
        let writes = matches!(access, Access::Write | Access::WriteTransaction);
        let turn = match writes && self.dialect.one_writer {
            true => Some(timeout_at(deadline, self.writing.lock()).await.map_err(|_| timed_out())?),
            false => None,
        };
        let idle = self.idle.lock().pop();
        let mut session = Session {
            connections: self,
            is_unproven: idle.is_some(),
            driver: match idle {
                Some(driver) => driver,
                None => self.connect(deadline).await?,
            },
            dialect: self.dialect,
            in_transaction: false,
            first_deadline: Some(deadline),
            _turn: turn,
        };
        let begin = match access {
            Access::Read | Access::Write => return Ok(session),
            Access::ReadTransaction => self.dialect.begin_read,
            Access::WriteTransaction => self.dialect.begin_write,
        };
        session.begin(begin).await.map(|()| session)
    }

    /// One statement that reads.
    pub(super) async fn read(&self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        let mut session = self.open(Access::Read).await?;
        let rows = session.fetch(sql, args).await?;
        session.end().await.map(|()| rows)
    }

    /// One statement that writes, and what it returns.
    pub(super) async fn write(&self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        let mut session = self.open(Access::Write).await?;
        let rows = session.fetch(sql, args).await?;
        session.end().await.map(|()| rows)
    }

    pub(super) fn close_idle(&self) {
        self.idle.lock().clear();
    }

    pub(super) fn error(&self, error: &sqlx::Error) -> Error {
        Error::new(ErrorKind::Store, format!("{}: {error}", self.dialect.name))
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    async fn connect(&self, deadline: Instant) -> SqlResult<Box<dyn Driver>> {
        loop {
            match timeout_at(deadline, self.database.connect()).await.map_err(|_| timed_out())? {
                Err(error) if (self.dialect.is_busy)(&error) => {
                    tokio::time::sleep(BUSY_PAUSE).await
                }
                connected => return connected,
            }
        }
    }
}

impl Session<'_> {
    async fn begin(&mut self, begin: &str) -> SqlResult<()> {
        self.script(begin).await.map(|()| self.in_transaction = true)
    }

    pub(super) async fn script(&mut self, sql: &str) -> SqlResult<()> {
        call!(self, |driver| driver.script(sql))
    }

    pub(super) async fn execute(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<u64> {
        call!(self, |driver| driver.execute(sql, args))
    }

    pub(super) async fn fetch(&mut self, sql: &str, args: &[Arg<'_>]) -> SqlResult<Vec<Row>> {
        call!(self, |driver| driver.fetch(sql, args))
    }

    pub(super) async fn line_up(
        &mut self,
        subscriber: i64,
        from: Lane,
        ids: &[i64],
        set: &str,
    ) -> SqlResult<()> {
        if ids.is_empty() {
            return Ok(());
        }
        call!(self, |driver| driver.line_up(subscriber, from, ids, set))
    }

    /// Stores messages that [`insert::runs`] has put together.
    pub(super) async fn store(&mut self, run: &[&Message]) -> SqlResult<Fate> {
        if !self.in_transaction {
            let fate = call!(self, |driver| insert::deliver(driver, run))?;
            if !insert::is_to_keep(run, fate) {
                return Ok(fate);
            }
            // Keeping takes several statements, which must not commit one by one.
            self.begin(self.dialect.begin_write).await?;
        }
        call!(self, |driver| insert::store(driver, run))
    }

    /// Takes a lock until the transaction ends: that of a subscriber's id, or another below 1.
    pub(super) async fn lock(&mut self, id: i64) -> SqlResult<()> {
        match self.dialect.lock {
            Some(lock) => self.execute(lock, &[id.into()]).await.map(drop),
            None => Ok(()),
        }
    }

    /// Commits, if it is a transaction.
    pub(super) async fn end(mut self) -> SqlResult<()> {
        if self.in_transaction {
            self.script("COMMIT").await?;
        }
        let mut idle = self.connections.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push(self.driver);
        }
        Ok(())
    }
}

pub(super) fn timed_out() -> sqlx::Error {
    io::Error::new(io::ErrorKind::TimedOut, "no answer in time (store.timeout)").into()
}

fn is_disconnect(error: &sqlx::Error) -> bool {
    // PostgreSQL's classes 08 and 57P: the connection failed, or the server ended it.
    let code = error.as_database_error().and_then(|error| error.code());
    matches!(error, sqlx::Error::Io(_))
        || code.is_some_and(|code| code.starts_with("08") || code.starts_with("57P"))
}
