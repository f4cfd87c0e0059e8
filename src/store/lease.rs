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
use super::driver::{Fault, SqlResult};
use super::wake::Wake;
use super::{Shared, micros};
use crate::error::{Error, ErrorKind};
use crate::health::Severity;

/// How often a lease is renewed within its length.
const RENEWALS: u32 = 5;
/// A process whose runtime has run nothing for this long is as good as dead.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(5 * 60);
const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
/// A process that starts may be the first to get through after a stall, just ahead of the others.
const GRACE_AT_START: Duration = Duration::from_millis(600);
/// The longest wait after a renewal that failed. It is well inside `GRACE_AT_START`.
const RETRY_AFTER: Duration = Duration::from_millis(200);

pub(super) struct Lease {
    length: Duration,
    held: Mutex<Option<Held>>,
    /// When the application's runtime last ran a task of the store.
    heartbeat: Mutex<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Held {
    owner: i64,
    /// Counted from before the renewal was sent, so it ends no later than in the database.
    valid_until: Instant,
    renewed_at: Instant,
    /// What held up this process's renewal has held up the others' too. They have until then.
    others_grace: Instant,
}

impl Lease {
    pub(super) fn new(length: Duration) -> Self {
        Self { length, held: Mutex::default(), heartbeat: Mutex::new(Instant::now()) }
    }

    /// The id to claim under, while the lease holds.
    pub(super) fn owner(&self) -> Option<i64> {
        self.get().filter(|held| held.valid_until > Instant::now()).map(|held| held.owner)
    }

    /// Whether a lease that has run out shows that its process is dead, and not that the database
    /// was away or locked.
    pub(super) fn may_recover_others(&self) -> bool {
        self.get().is_some_and(|held| !self.is_late(&held) && held.others_grace <= Instant::now())
    }

    /// Gives the lease up, and tells its id.
    pub(super) fn release(&self) -> Option<i64> {
        self.held.lock().take().map(|held| held.owner)
    }

    fn get(&self) -> Option<Held> {
        *self.held.lock()
    }

    /// Does nothing once the process has left, which must not come back.
    fn update(&self, change: impl FnOnce(&mut Held)) {
        self.held.lock().as_mut().map(change);
    }

    fn is_late(&self, held: &Held) -> bool {
        held.renewed_at.elapsed() > self.length / 2
    }
}

/// Runs on the application's runtime, to show that some thread of it still works.
pub(super) async fn heartbeat(shared: Arc<Shared>) {
    // If that runtime is dropped, nothing can run here any more.
    let _close = shared.closed.clone().drop_guard();
    loop {
        *shared.lease.heartbeat.lock() = Instant::now();
        sleep(HEARTBEAT_EVERY).await;
    }
}

/// Renews the lease. A process that holds none only finds out whether it could publish.
pub(super) async fn keep(shared: Arc<Shared>) {
    const TASK: &str = "renew the lease";
    let length = shared.config.lease;
    // A renewal that hangs must leave time for another, on a new connection.
    let connections = shared.connections.with_timeout(shared.config.timeout.min(length / 2));
    let mut has_failed = false;
    loop {
        let period = length / RENEWALS;
        sleep(if has_failed { RETRY_AFTER.min(period / 4) } else { period }).await;
        shared.connections.trim();
        shared.application.trim();
        if shared.lease.heartbeat.lock().elapsed() > LONGEST_STANDSTILL {
            let cause = "every thread of the runtime has been blocked for five minutes";
            shared.tasks.failed(TASK, Severity::Problem, &Error::new(ErrorKind::Store, cause));
            continue;
        }
        shared.tasks.succeeded(TASK);
        let checked = match shared.lease.get() {
            Some(held) => shared.renew(&connections, held).await,
            None => shared.probe(&connections).await,
        };
        has_failed = checked.is_err();
        if has_failed {
            shared.connections.close_idle();
            shared.application.close_idle();
        }
        shared.note_availability(checked);
    }
}

/// Stops this process's deliveries when the lease runs out, since others may now take them.
pub(super) async fn enforce(shared: Arc<Shared>) {
    while let Some(held) = shared.lease.get() {
        if held.valid_until > Instant::now() {
            sleep_until(held.valid_until).await;
        } else {
            shared.abandon_deliveries();
            sleep(shared.config.lease / RENEWALS).await;
        }
    }
}

impl Shared {
    pub(super) async fn take_lease(&self) -> SqlResult<()> {
        let held = self.insert_lease().await?;
        *self.lease.held.lock() = Some(held);
        Ok(())
    }

    async fn insert_lease(&self) -> SqlResult<Held> {
        let valid_until = Instant::now() + self.config.lease;
        let served: String = self.feeds.iter().map(|feed| format!(" {} ", feed.id)).collect();
        let insert = format!(
            "INSERT INTO sidework_workers (expires_at, subscribers, host)
             VALUES ({} + {}, '{served}', {}) RETURNING id",
            self.connections.dialect.now,
            micros(self.config.lease),
            self.host.tag(),
        );
        let owner = self.connections.in_one_trip(Access::Write, &insert).await?[0].get(0)?;
        let renewed_at = Instant::now();
        Ok(Held { owner, valid_until, renewed_at, others_grace: renewed_at + GRACE_AT_START })
    }

    async fn renew(&self, connections: &Connections, held: Held) -> SqlResult<()> {
        let (lease, dialect, began) = (&self.lease, connections.dialect, Instant::now());
        let renew = format!(
            "UPDATE sidework_workers SET expires_at = {} + {} WHERE id = {} RETURNING id",
            dialect.now,
            micros(lease.length),
            held.owner
        );
        let rows = match connections.in_one_trip(Access::UrgentWrite, &renew).await {
            // Nobody can take over while a long transaction holds the file, and it can be read.
            Err(error) if dialect.is_file && dialect.fault(&error) == Fault::TimedOut => {
                let own = "SELECT 1 FROM sidework_workers WHERE id = $1";
                if !connections.read(own, &[held.owner.into()]).await?.is_empty() {
                    lease.update(|held| held.valid_until = Instant::now() + lease.length);
                }
                return Err(error);
            }
            rows => rows?,
        };
        let is_late = lease.is_late(&held);
        if rows.is_empty() && lease.get().is_some() {
            tracing::warn!(target: "sidework", "this process lost its lease; others have taken over its deliveries");
            lease.update(|held| held.valid_until = began);
            self.abandon_deliveries();
            let new = self.insert_lease().await?;
            lease.update(|held| *held = new);
        } else {
            lease.update(|held| {
                (held.valid_until, held.renewed_at) = (began + lease.length, Instant::now());
                if is_late {
                    held.others_grace = held.renewed_at + lease.length / 2;
                }
            });
        }
        if is_late || rows.is_empty() {
            self.hear(&Wake::Anything);
        }
        Ok(())
    }

    /// An insert of nothing, which fails wherever every real one would.
    pub(super) async fn probe(&self, connections: &Connections) -> SqlResult<()> {
        let nothing = "INSERT INTO sidework_deliveries (subscriber) SELECT 1 WHERE 1 = 0";
        connections.open(Access::UrgentWrite).await?.script(nothing).await
    }

    fn abandon_deliveries(&self) {
        for feed in &self.feeds {
            feed.line.return_waiting();
            feed.line.disown_running();
        }
    }
}
