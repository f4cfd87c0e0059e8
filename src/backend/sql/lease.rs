//! The lease: one row that says this process lives, and so holds all that it has claimed.
//!
//! It is renewed on the database's clock, from the store's own thread. Once it has run out, any
//! process may delete it and free its deliveries. Its id is never used again, which fences out the
//! results that come too late.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::connections::{Access, Connections};
use super::driver::{ErrorClass, SqlResult};
use super::wake::Wake;
use super::{Common, micros};
use crate::backend::monitor::Severity;
use crate::work::HostId;

/// How often a lease is renewed within its length.
const RENEWALS: u32 = 5;
/// A process whose runtime has run nothing for this long is as good as dead.
const LONGEST_BLOCKED: Duration = Duration::from_secs(5 * 60);
const WATCH_RUNTIME_EVERY: Duration = Duration::from_secs(10);
/// A new process waits this long to expire leases: after an outage, others need time to renew.
const GRACE_AT_START: Duration = Duration::from_millis(600);
/// The longest wait after a renewal that failed. It is well inside `GRACE_AT_START`.
const RETRY_AFTER: Duration = Duration::from_millis(200);

pub(super) struct Lease {
    common: Arc<Common>,
    /// The pool of the application's runtime, which is trimmed along with the store's own.
    application: Connections,
    host: HostId,
    length: Duration,
    /// `None` in a process that claims nothing, or has left.
    term: Mutex<Option<Term>>,
    /// When the application's runtime last ran a task of the store.
    runtime_seen: Mutex<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Term {
    owner: i64,
    /// Counted from before the renewal was sent, so it ends no later than in the database.
    valid_until: Instant,
    renewed_at: Instant,
    /// No other lease counts as run out before this: what delayed this process's renewal has
    /// delayed the others' too.
    others_grace: Instant,
}

impl Lease {
    /// A process that runs no subscriber takes no lease, and only checks that it could publish.
    pub(super) async fn take(
        common: Arc<Common>,
        application: Connections,
        host: HostId,
    ) -> SqlResult<Self> {
        let (length, term, runtime_seen) =
            (common.config.lease, Mutex::default(), Instant::now().into());
        let lease = Self { common, application, host, length, term, runtime_seen };
        let Common { connections, feeds, health, .. } = &*lease.common;
        if feeds.all.is_empty() {
            // A long wait for SQLite's lock would hold up the start of the `sidework` command.
            match probe(&connections.with_timeout(Duration::from_millis(200))).await {
                Err(error) if connections.dialect.class(&error) == ErrorClass::TimedOut => {}
                probed => health.note_availability(probed),
            }
        } else {
            let term = lease.insert().await?;
            *lease.term.lock() = Some(term);
        }
        Ok(lease)
    }

    /// The id to claim under, while the lease holds.
    pub(super) fn owner(&self) -> Option<i64> {
        self.get().filter(|term| term.valid_until > Instant::now()).map(|term| term.owner)
    }

    /// Whether a lease that has run out shows that its process is dead, and not that the database
    /// was away or locked.
    pub(super) fn may_recover_others(&self) -> bool {
        self.get().is_some_and(|term| !self.is_late(&term) && term.others_grace <= Instant::now())
    }

    /// If this fails, the lease runs out by itself.
    pub(super) async fn release(&self) {
        let Some(Term { owner, .. }) = self.term.lock().take() else { return };
        let delete = format!("DELETE FROM sidework_workers WHERE id = {owner}");
        let _ = self.common.connections.in_one_trip(Access::Write, &delete).await;
    }

    fn get(&self) -> Option<Term> {
        *self.term.lock()
    }

    /// Does nothing once the lease has been released, so that a late renewal cannot revive it.
    fn update(&self, change: impl FnOnce(&mut Term)) {
        self.term.lock().as_mut().map(change);
    }

    fn is_late(&self, term: &Term) -> bool {
        term.renewed_at.elapsed() > self.length / 2
    }

    /// Runs on the application's runtime, to show that some thread of it still works.
    pub(super) async fn watch_runtime(self: Arc<Self>) {
        // If that runtime is dropped, nothing can run here any more.
        let _close = self.common.health.monitor.closed.clone().drop_guard();
        loop {
            *self.runtime_seen.lock() = Instant::now();
            sleep(WATCH_RUNTIME_EVERY).await;
        }
    }

    /// Renews the lease. A process that holds none only finds out whether it could publish.
    pub(super) async fn keep(self: Arc<Self>) {
        const TASK: &str = "renew the lease";
        let (common, length) = (&*self.common, self.length);
        // A renewal that hangs must leave time for another, on a new connection.
        let connections = common.connections.with_timeout(common.config.timeout.min(length / 2));
        let mut has_failed = false;
        loop {
            let period = length / RENEWALS;
            sleep(if has_failed { RETRY_AFTER.min(period / 4) } else { period }).await;
            common.connections.trim();
            self.application.trim();
            if self.runtime_seen.lock().elapsed() > LONGEST_BLOCKED {
                let cause = "every thread of the runtime has been blocked for five minutes";
                common.health.monitor.failed(TASK, Severity::Problem, cause);
                continue;
            }
            common.health.succeeded(TASK);
            let checked = match self.get() {
                Some(term) => self.renew(&connections, term).await,
                None => probe(&connections).await,
            };
            has_failed = checked.is_err();
            if has_failed {
                common.connections.close_idle();
                self.application.close_idle();
            }
            common.health.note_availability(checked);
        }
    }

    /// Stops this process's deliveries when the lease runs out, since others may now take them.
    pub(super) async fn enforce(self: Arc<Self>) {
        while let Some(term) = self.get() {
            if term.valid_until > Instant::now() {
                sleep_until(term.valid_until).await;
            } else {
                self.revoke_deliveries();
                sleep(self.length / RENEWALS).await;
            }
        }
    }

    async fn insert(&self) -> SqlResult<Term> {
        let valid_until = Instant::now() + self.length;
        let served: String =
            self.common.feeds.all.iter().map(|feed| format!(" {} ", feed.id)).collect();
        let insert = format!(
            "INSERT INTO sidework_workers (expires_at, subscribers, host)
             VALUES ({} + {}, '{served}', {}) RETURNING id",
            self.common.connections.dialect.now,
            micros(self.length),
            self.host.tag(),
        );
        let owner = self.common.connections.in_one_trip(Access::Write, &insert).await?[0].get(0)?;
        let renewed_at = Instant::now();
        Ok(Term { owner, valid_until, renewed_at, others_grace: renewed_at + GRACE_AT_START })
    }

    async fn renew(&self, connections: &Connections, term: Term) -> SqlResult<()> {
        let (dialect, began) = (connections.dialect, Instant::now());
        let renew = format!(
            "UPDATE sidework_workers SET expires_at = {} + {} WHERE id = {} RETURNING id",
            dialect.now,
            micros(self.length),
            term.owner
        );
        let rows = match connections.in_one_trip(Access::UrgentWrite, &renew).await {
            // Nobody can take over while a long transaction holds the file, and it can be read.
            Err(error) if dialect.is_file && dialect.class(&error) == ErrorClass::TimedOut => {
                let own = "SELECT 1 FROM sidework_workers WHERE id = $1";
                if !connections.read(own, &[term.owner.into()]).await?.is_empty() {
                    self.update(|term| term.valid_until = Instant::now() + self.length);
                }
                return Err(error);
            }
            rows => rows?,
        };
        let is_late = self.is_late(&term);
        if rows.is_empty() && self.get().is_some() {
            tracing::warn!(target: "sidework", "this process lost its lease; others have taken over its deliveries");
            self.update(|term| term.valid_until = began);
            self.revoke_deliveries();
            let new = self.insert().await?;
            self.update(|term| *term = new);
        } else {
            self.update(|term| {
                (term.valid_until, term.renewed_at) = (began + self.length, Instant::now());
                if is_late {
                    term.others_grace = term.renewed_at + self.length / 2;
                }
            });
        }
        if is_late || rows.is_empty() {
            self.common.wakes.wake_here(&Wake::Anything);
        }
        Ok(())
    }

    fn revoke_deliveries(&self) {
        self.common.feeds.all.iter().for_each(|feed| feed.inbox.revoke());
    }
}

/// An insert of nothing, which fails wherever every real one would.
async fn probe(connections: &Connections) -> SqlResult<()> {
    let nothing = "INSERT INTO sidework_deliveries (subscriber) SELECT 1 WHERE 1 = 0";
    connections.open(Access::UrgentWrite).await?.script(nothing).await
}
