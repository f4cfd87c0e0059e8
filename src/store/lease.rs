//! The lease: one row that says this process lives, and so holds all that it has claimed.
//!
//! It is renewed on the database's clock. Once it has run out, any process may delete it and free
//! its deliveries. Its id is never used again, which fences out the results that come too late.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::connections::{Access, RECOVERY_LOCK};
use super::driver::{Arg, SqlResult};
use super::lane::Lane;
use super::recorder::give_back;
use super::wake::Wake;
use super::{Shared, micros};

/// How often a lease is renewed within its length.
const RENEWALS: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Lease {
    pub(super) owner: i64,
    /// Counted from before the renewal was sent, so it ends no later than in the database.
    pub(super) valid_until: Instant,
    /// Since when renewals have succeeded, if one has ever failed.
    recovered_at: Option<Instant>,
}

/// Renews the lease. A process that holds none only finds out whether the database answers.
pub(super) async fn keep(shared: Arc<Shared>) {
    let mut has_failed = false;
    loop {
        sleep(shared.config.lease / RENEWALS / if has_failed { 4 } else { 1 }).await;
        // A renewal that hangs must leave time for another, on a new connection.
        let renewal = tokio::time::timeout(shared.config.lease / 2, shared.renew(has_failed)).await;
        let renewal = renewal.unwrap_or_else(|_| Err(super::connections::timed_out()));
        has_failed = renewal.is_err();
        match renewal {
            Ok(()) => shared.note_recovery(),
            Err(error) => {
                shared.connections.close_idle();
                shared.note_outage(&error);
            }
        }
    }
}

/// Stops this process's deliveries when the lease runs out, since others may now take them.
pub(super) async fn enforce(shared: Arc<Shared>) {
    while let Some(lease) = shared.lease() {
        if lease.valid_until > Instant::now() {
            sleep_until(lease.valid_until).await;
        } else {
            shared.abandon_deliveries();
            sleep(shared.config.lease / RENEWALS).await;
        }
    }
}

impl Shared {
    pub(super) fn lease(&self) -> Option<Lease> {
        *self.lease.lock()
    }

    /// The id to claim under, while the lease holds.
    pub(super) fn owner(&self) -> Option<i64> {
        self.lease().filter(|lease| lease.valid_until > Instant::now()).map(|lease| lease.owner)
    }

    pub(super) async fn take_lease(&self) -> SqlResult<()> {
        let valid_until = Instant::now() + self.config.lease;
        let served: String = self.feeds.iter().map(|feed| format!(" {} ", feed.id)).collect();
        let insert = format!(
            "INSERT INTO sidework_workers (expires_at, subscribers) VALUES ({} + $1, $2) RETURNING id",
            self.connections.dialect.now
        );
        let rows = self
            .connections
            .write(&insert, &[micros(self.config.lease).into(), served.as_str().into()])
            .await?;
        *self.lease.lock() =
            Some(Lease { owner: rows[0].get(0)?, valid_until, recovered_at: None });
        Ok(())
    }

    async fn renew(&self, after_failure: bool) -> SqlResult<()> {
        let Some(mut lease) = self.lease() else {
            return self.connections.read("SELECT 1", &[]).await.map(drop);
        };
        let (began, now) = (Instant::now(), self.connections.dialect.now);
        let renew = format!(
            "UPDATE sidework_workers SET expires_at = {now} + $2 WHERE id = $1 RETURNING id"
        );
        let args = [lease.owner.into(), micros(self.config.lease).into()];
        let had_lapsed = lease.valid_until <= began;
        let is_lost = self.connections.write(&renew, &args).await?.is_empty();
        if self.lease().is_none() {
            // The process has left meanwhile, and must not come back.
            return Ok(());
        }
        if is_lost {
            tracing::warn!(target: "sidework", "this process lost its lease; others have taken over its deliveries");
            *self.lease.lock() = Some(Lease { valid_until: began, ..lease });
            self.abandon_deliveries();
            self.take_lease().await?;
        } else {
            lease.valid_until = began + self.config.lease;
            lease.recovered_at = if after_failure { Some(began) } else { lease.recovered_at };
            *self.lease.lock() = Some(lease);
        }
        if had_lapsed || after_failure {
            self.hear(&Wake::Anything);
        }
        Ok(())
    }

    pub(super) fn abandon_deliveries(&self) {
        for feed in &self.feeds {
            feed.line.return_waiting();
            feed.line.disown_running();
        }
    }

    /// After an outage of the database every lease has run out, and the others deserve a moment to
    /// renew theirs.
    pub(super) fn may_recover_others(&self) -> bool {
        self.lease()
            .and_then(|lease| lease.recovered_at)
            .is_none_or(|at| at.elapsed() > self.config.lease / 2)
    }

    /// Ends the leases that have run out, and frees every delivery that has no living owner.
    pub(super) async fn recover(&self, owner: i64) -> SqlResult<()> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        // Alone, or a delivery that another has freed and a newcomer has claimed could pass for an orphan.
        session.lock(RECOVERY_LOCK).await?;
        let dialect = session.dialect;
        let expire = format!(
            "DELETE FROM sidework_workers WHERE expires_at <= {} AND id <> $1",
            dialect.now
        );
        session.execute(&expire, &[owner.into()]).await?;
        let subscribers = (dialect.among)("SELECT id FROM sidework_subscribers");
        let orphans = format!(
            "{} WHERE subscriber {subscribers} AND lane = {} AND owner NOT IN (SELECT id FROM sidework_workers)",
            give_back(1),
            Lane::Claimed
        );
        let deliveries = session.execute(&orphans, &[]).await?;
        session.end().await?;
        if deliveries > 0 {
            tracing::warn!(target: "sidework", deliveries, "freed the deliveries of a process that died");
            self.wake(Wake::Anything);
        }
        Ok(())
    }

    /// A claim whose answer was lost may have committed, even some time after it was given up on.
    pub(super) fn may_have_strays(&self) -> bool {
        const LATEST_COMMIT: Duration = Duration::from_secs(15 * 60);
        self.claim_failed_at.lock().is_some_and(|at| at.elapsed() < LATEST_COMMIT)
    }

    /// Frees what the store says this process holds, and it does not. No claim may be under way.
    pub(super) async fn free_strays(&self, owner: i64) -> SqlResult<()> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        let dialect = session.dialect;
        let mut held = Vec::new();
        for feed in &self.feeds {
            held.extend(feed.state.lock().held.iter().map(|(row, _)| *row));
        }
        let strays = format!(
            "{} WHERE subscriber {} AND lane = {} AND owner = $1 AND id NOT IN (SELECT value FROM {})",
            give_back(0),
            (dialect.among)("SELECT id FROM sidework_subscribers"),
            Lane::Claimed,
            (dialect.list)("$2")
        );
        let freed = session.execute(&strays, &[owner.into(), Arg::Ints(&held)]).await?;
        session.end().await?;
        if freed > 0 {
            self.wake(Wake::Anything);
        }
        Ok(())
    }
}
