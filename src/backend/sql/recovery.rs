//! Freeing deliveries that are claimed and that no process runs.

use std::time::Duration;

use tokio::time::Instant;

use super::claim::ClaimId;
use super::connections::{Access, RECOVERY_LOCK};
use super::driver::{Arg, SqlResult, Table};
use super::lease::Lease;
use super::state::{CRASHES_TO_GIVE_UP, CRASHES_TO_SUSPECT, RowState};
use super::wake::Wake;
use super::{Common, micros};

/// How often to look for ownerless rows if no lease has expired. On PostgreSQL a sweep steps over
/// all that has finished since the last one, so short spans keep recovery quick.
const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// After a slow sweep, the next waits this many times as long as it took, up to `LONGEST_PAUSE`.
const SWEEP_SHARE: u32 = 50;
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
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
    pub(super) async fn free_unconfirmed(&mut self, common: &Common) -> SqlResult<()> {
        if !self.must_free_unconfirmed {
            return Ok(());
        }
        let dialect = common.connections.dialect;
        let claims = Table::default()
            .ints("owner", self.unconfirmed.iter().map(|(claim, _)| claim.owner))
            .ints("claim", self.unconfirmed.iter().map(|(claim, _)| claim.number));
        let sql = format!(
            "UPDATE sidework_deliveries AS d SET owner = 0, lane = {}
             WHERE subscriber {} AND lane = {} AND (owner, claim) IN (SELECT r.owner, r.claim FROM {})",
            RowState::when_free(),
            (dialect.among)("SELECT id FROM sidework_subscribers"),
            RowState::Claimed,
            (dialect.table)(1, &claims),
        );
        let mut connection = common.connections.open(Access::Transaction).await?;
        let freed = connection.execute(&sql, &[Arg::Table(&claims)]).await?;
        connection.end().await?;
        self.must_free_unconfirmed = false;
        if freed > 0 {
            common.wakes.wake(Wake::Anything);
        }
        Ok(())
    }

    /// Recovers the deliveries of dead processes, if there is a sign of one or a sweep is due.
    pub(super) async fn sweep(
        &mut self,
        common: &Common,
        lease: &Lease,
        owner: i64,
        has_expired_lease: bool,
    ) {
        const TASK: &str = "recover the deliveries of processes that died";
        let began = Instant::now();
        if !(has_expired_lease || self.next_sweep <= began) || !lease.may_recover_others() {
            return;
        }
        common.health.note(TASK, &recover(common, lease, owner).await);
        self.unconfirmed.retain(|(_, at)| at.elapsed() < LATEST_COMMIT);
        self.must_free_unconfirmed = !self.unconfirmed.is_empty();
        self.next_sweep = began + (began.elapsed() * SWEEP_SHARE).clamp(SWEEP_EVERY, LONGEST_PAUSE);
    }
}

/// Ends the leases that have run out, and frees every delivery that has no living owner.
async fn recover(common: &Common, lease: &Lease, own: i64) -> SqlResult<()> {
    let mut connection =
        common.connections.with_short_lock_timeout().open(Access::Transaction).await?;
    // One process at a time. Otherwise a row that one has freed, and a new process has claimed,
    // could look ownerless to another.
    connection.lock(&[RECOVERY_LOCK]).await?;
    let (dialect, now) = (connection.dialect, connection.dialect.now);
    // The time is read before `may_recover_others`, so an outage after that check expires no lease.
    let checked_at: i64 = connection.fetch(&format!("SELECT {now}"), &[]).await?[0].get(0)?;
    if !lease.may_recover_others() {
        return connection.end().await;
    }
    let expire = "DELETE FROM sidework_workers WHERE expires_at <= $1 AND id <> $2";
    connection.execute(expire, &[checked_at.into(), own.into()]).await?;

    let subscribers = (dialect.among)("SELECT id FROM sidework_subscribers");
    let claimed = format!("subscriber {subscribers} AND lane = {}", RowState::Claimed);
    let owners = format!(
        "SELECT owner, max(crashes) FROM sidework_deliveries
         WHERE {claimed} AND owner NOT IN (SELECT id FROM sidework_workers) GROUP BY owner"
    );
    // A suspect that was running at a crash is deferred for one lease, so that a crash which it did
    // not cause recurs without it. `$2` is what the crash counts for the deliveries that are no
    // suspects.
    let is_held_back =
        format!("crashes >= {CRASHES_TO_SUSPECT} AND crashes + 1 < {CRASHES_TO_GIVE_UP}");
    let crashes = format!("crashes + CASE WHEN crashes >= {CRASHES_TO_SUSPECT} THEN 1 ELSE $2 END");
    let free = format!(
        "UPDATE sidework_deliveries SET owner = 0, crashes = {crashes},
             due_at = CASE WHEN {is_held_back} THEN {now} + $3 END,
             lane = CASE WHEN {is_held_back} THEN {} WHEN {crashes} >= {CRASHES_TO_SUSPECT} THEN {} ELSE priority END
         WHERE {claimed} AND owner = $1",
        RowState::Deferred,
        RowState::Suspect
    );
    let mut deliveries = 0;
    for row in connection.fetch(&owners, &[]).await? {
        // If the process held a suspect that had crashed one before, the crash counts for no other
        // delivery.
        let for_others = i64::from(row.get::<i64>(1)? <= CRASHES_TO_SUSPECT);
        let args = [row.get::<i64>(0)?, for_others, micros(common.config.lease)].map(Arg::from);
        deliveries += connection.execute(&free, &args).await?;
    }
    connection.end().await?;
    if deliveries > 0 {
        tracing::warn!(target: "sidework", deliveries, "freed the deliveries of a process that died");
        common.wakes.wake(Wake::Anything);
    }
    Ok(())
}
