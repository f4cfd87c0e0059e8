//! Deliveries that have to wait their turn: for a time, or for a key.
//!
//! Each step runs under the subscriber's lock, so that a key never has two holders. A delivery whose
//! turn has come gets a new id: it joins the back of its lane, and no deep key starves another.

use super::Shared;
use super::connections::{Access, Session};
use super::driver::{Arg, SqlResult};
use super::feed::Feed;
use super::lane::{AWAITS_KEY, HOLDS_KEY, Lane};
use super::wake::Wake;

/// The most deliveries that one step moves.
const STEP: usize = 2000;

impl Shared {
    /// Lines up deferred deliveries that are due. Gives the microseconds until the next one is.
    pub(super) async fn promote_due(&self, feed: &Feed) -> SqlResult<Option<i64>> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        session.lock(feed.id).await?;
        let now = session.dialect.now;
        let due = format!(
            "SELECT id, priority FROM sidework_deliveries WHERE subscriber = $1 AND due_at <= {now} ORDER BY due_at, id LIMIT {STEP}"
        );
        let rows = session.fetch(&due, &[feed.id.into()]).await?;
        let ids = rows.iter().map(|row| row.get(0)).collect::<SqlResult<Vec<i64>>>()?;
        // A retry has held its key all along. A delayed delivery asks for it now.
        let set = format!(
            "due_at = NULL, lane = CASE WHEN key IS NOT NULL AND turn IS NULL THEN {} ELSE priority END,
             turn = CASE WHEN key IS NOT NULL THEN coalesce(turn, {AWAITS_KEY}) END",
            Lane::Arriving
        );
        session.line_up(feed.id, Lane::Deferred, &ids, &set).await?;
        let next =
            session.fetch(&format!("SELECT {} - {now}", next_due("$1")), &[feed.id.into()]).await?;
        session.end().await?;
        let lanes = rows.iter().map(|row| Ok(Lane::ALL[row.get::<i64>(1)? as usize % 8]));
        let arriving = ids.first().map(|_| Ok(Lane::Arriving));
        self.wake_lanes(feed, lanes.chain(arriving).collect::<SqlResult<_>>()?);
        next[0].get(0)
    }

    /// Gives free keys to the deliveries that have arrived. Tells whether more may have.
    pub(super) async fn sort_arrivals(&self, feed: &Feed) -> SqlResult<bool> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        session.lock(feed.id).await?;
        let dialect = session.dialect;
        let arrivals = (dialect.among)(&format!(
            "SELECT {} FROM sidework_deliveries WHERE subscriber = $1 AND lane = {} ORDER BY id LIMIT {STEP}",
            dialect.row,
            Lane::Arriving
        ));
        let block = format!(
            "UPDATE sidework_deliveries SET lane = {} WHERE {} {arrivals} RETURNING key",
            Lane::Blocked,
            dialect.row
        );
        let rows = session.fetch(&block, &[feed.id.into()]).await?;
        let keys = rows.iter().map(|row| row.get(0)).collect::<SqlResult<_>>()?;
        let ready = pass_keys_on(&mut session, feed.id, keys).await?;
        session.end().await?;
        self.wake_lanes(feed, ready);
        Ok(rows.len() == STEP)
    }

    pub(super) fn wake_lanes(&self, feed: &Feed, mut lanes: Vec<Lane>) {
        lanes.sort_unstable();
        lanes.dedup();
        lanes.into_iter().for_each(|lane| {
            self.wake(Wake::Arrival(lane, feed.line.source.event.name.to_owned()))
        });
    }
}

/// The time at which a subscriber's next deferred delivery is due.
pub(super) fn next_due(subscriber: &str) -> String {
    format!(
        "(SELECT due_at FROM sidework_deliveries
          WHERE subscriber = {subscriber} AND due_at IS NOT NULL ORDER BY due_at LIMIT 1)"
    )
}

/// Gives each of these keys that is free to its oldest delivery, and tells which lanes those enter.
pub(super) async fn pass_keys_on(
    session: &mut Session<'_>,
    subscriber: i64,
    mut keys: Vec<String>,
) -> SqlResult<Vec<Lane>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    keys.sort_unstable();
    keys.dedup();
    // A key's holder, if it has one, sorts first. One number carries all that is needed of that row.
    let firsts = format!(
        "SELECT (SELECT CASE WHEN turn = {AWAITS_KEY} THEN id * 64 + lane * 8 + priority END
                 FROM sidework_deliveries d
                 WHERE subscriber = $1 AND d.key = r.value AND turn IS NOT NULL ORDER BY turn, d.id LIMIT 1)
         FROM {}",
        (session.dialect.list)("$2")
    );
    let rows = session.fetch(&firsts, &[subscriber.into(), Arg::Texts(&keys)]).await?;
    let mut firsts = rows
        .iter()
        .filter_map(|row| row.get::<Option<i64>>(0).transpose())
        .collect::<SqlResult<Vec<_>>>()?;
    firsts.sort_unstable();
    for from in [Lane::Blocked, Lane::Arriving] {
        let ids: Vec<i64> = firsts
            .iter()
            .filter(|&&first| first / 8 % 8 == from as i64)
            .map(|first| first / 64)
            .collect();
        session
            .line_up(subscriber, from, &ids, &format!("lane = priority, turn = {HOLDS_KEY}"))
            .await?;
    }
    Ok(firsts.iter().map(|first| Lane::ALL[(first % 8) as usize]).collect())
}
