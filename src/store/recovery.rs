//! Freeing deliveries that are claimed and that no process runs.

use std::time::Duration;

use tokio::time::Instant;

use super::claim::ClaimId;
use super::connections::{Access, RECOVERY_LOCK};
use super::driver::{Arg, SqlResult, Table};
use super::lane::{CRASHES_TO_GIVE_UP, CRASHES_TO_SUSPECT, Lane};
use super::wake::Wake;
use super::{Shared, micros};

/// How often to look for deliveries that no ended lease points to. On PostgreSQL a sweep steps over
/// all that has finished since the last one, so short spans keep recovery quick.
const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// A slow sweep rests this many times as long as it took, up to the longest rest.
const SWEEP_SHARE: u32 = 50;
const LONGEST_REST: Duration = Duration::from_secs(20);
/// How long after it was given up on a claim may still commit.
const LATEST_COMMIT: Duration = Duration::from_secs(15 * 60);

pub(super) struct Recovery {
    next_sweep: Instant,
    /// Claims whose answer was lost, and when.
    unconfirmed: Vec<(ClaimId, Instant)>,
    must_free_unconfirmed: bool,
}

impl Recovery {
    pub(super) fn new() -> Self {
        Self { next_sweep: Instant::now(), unconfirmed: Vec::new(), must_free_unconfirmed: false }
    }

    pub(super) fn note_unconfirmed(&mut self, claim: ClaimId) {
        self.unconfirmed.push((claim, Instant::now()));
        self.must_free_unconfirmed = true;
    }

    /// Gives back what unconfirmed claims have taken. It comes before the next claim, which would
    /// overtake those deliveries.
    pub(super) async fn free_unconfirmed(&mut self, shared: &Shared) -> SqlResult<()> {
        if !self.must_free_unconfirmed {
            return Ok(());
        }
        let dialect = shared.connections.dialect;
        let claims = Table::default()
            .ints("owner", self.unconfirmed.iter().map(|(claim, _)| claim.owner))
            .ints("claim", self.unconfirmed.iter().map(|(claim, _)| claim.number));
        let sql = format!(
            "UPDATE sidework_deliveries AS d SET owner = 0, lane = {}
             WHERE subscriber {} AND lane = {} AND (owner, claim) IN (SELECT r.owner, r.claim FROM {})",
            Lane::when_free(),
            (dialect.among)("SELECT id FROM sidework_subscribers"),
            Lane::Claimed,
            (dialect.table)(1, &claims),
        );
        let mut session = shared.connections.open(Access::Transaction).await?;
        let freed = session.execute(&sql, &[Arg::Table(&claims)]).await?;
        session.end().await?;
        self.must_free_unconfirmed = false;
        if freed > 0 {
            shared.wake(Wake::Anything);
        }
        Ok(())
    }

    /// Recovers the deliveries of dead processes, if there is a sign of one or a sweep is due.
    pub(super) async fn sweep(&mut self, shared: &Shared, owner: i64, has_expired_lease: bool) {
        const TASK: &str = "recover the deliveries of processes that died";
        let began = Instant::now();
        if !(has_expired_lease || self.next_sweep <= began) || !shared.lease.may_recover_others() {
            return;
        }
        match recover(shared, owner).await {
            Ok(()) => shared.tasks.succeeded(TASK),
            Err(error) => shared.note_failure(TASK, &error),
        }
        self.unconfirmed.retain(|(_, at)| at.elapsed() < LATEST_COMMIT);
        self.must_free_unconfirmed = !self.unconfirmed.is_empty();
        self.next_sweep = began + (began.elapsed() * SWEEP_SHARE).clamp(SWEEP_EVERY, LONGEST_REST);
    }
}

/// Ends the leases that have run out, and frees every delivery that has no living owner.
async fn recover(shared: &Shared, own: i64) -> SqlResult<()> {
    let mut session = shared.bounded_wait.open(Access::Transaction).await?;
    // Alone, or a delivery that another has freed and a newcomer has claimed could pass for an orphan.
    session.lock(&[RECOVERY_LOCK]).await?;
    let (dialect, now) = (session.dialect, session.dialect.now);
    // A stall may begin at any moment, so leases are judged as of a time before the check for one.
    let checked_at: i64 = session.fetch(&format!("SELECT {now}"), &[]).await?[0].get(0)?;
    if !shared.lease.may_recover_others() {
        return session.end().await;
    }
    let expire = "DELETE FROM sidework_workers WHERE expires_at <= $1 AND id <> $2";
    session.execute(expire, &[checked_at.into(), own.into()]).await?;

    let subscribers = (dialect.among)("SELECT id FROM sidework_subscribers");
    let claimed = format!("subscriber {subscribers} AND lane = {}", Lane::Claimed);
    let owners = format!(
        "SELECT owner, max(crashes) FROM sidework_deliveries
         WHERE {claimed} AND owner NOT IN (SELECT id FROM sidework_workers) GROUP BY owner"
    );
    // A suspect that is blamed rests for a lease, so that a crash which it did not cause recurs
    // without it. `$2` is what the crash counts for the deliveries that are no suspects.
    let rests = format!("crashes >= {CRASHES_TO_SUSPECT} AND crashes + 1 < {CRASHES_TO_GIVE_UP}");
    let crashes = format!("crashes + CASE WHEN crashes >= {CRASHES_TO_SUSPECT} THEN 1 ELSE $2 END");
    let free = format!(
        "UPDATE sidework_deliveries SET owner = 0, crashes = {crashes},
             due_at = CASE WHEN {rests} THEN {now} + $3 END,
             lane = CASE WHEN {rests} THEN {} WHEN {crashes} >= {CRASHES_TO_SUSPECT} THEN {} ELSE priority END
         WHERE {claimed} AND owner = $1",
        Lane::Deferred,
        Lane::Suspect
    );
    let mut deliveries = 0;
    for row in session.fetch(&owners, &[]).await? {
        // Once a suspect has been blamed before, the crash is its own and spares the others.
        let for_others = i64::from(row.get::<i64>(1)? <= CRASHES_TO_SUSPECT);
        let args = [row.get::<i64>(0)?, for_others, micros(shared.config.lease)].map(Arg::from);
        deliveries += session.execute(&free, &args).await?;
    }
    session.end().await?;
    if deliveries > 0 {
        tracing::warn!(target: "sidework", deliveries, "freed the deliveries of a process that died");
        shared.wake(Wake::Anything);
    }
    Ok(())
}
