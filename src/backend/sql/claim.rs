//! One claim: taking ready rows of many subscribers in one commit, and pushing them to their
//! inboxes.

use std::sync::Arc;

use parking_lot::Mutex;

use super::columns::ClaimedRow;
use super::connections::{Access, Connections};
use super::driver::{Dialect, SqlResult};
use super::feed::{ClaimRequest, Feed, LeasedRow, Receipt};
use super::state::{CRASHES_TO_GIVE_UP, RowState};
use crate::event::Delivery;

/// Which lease claims, and the number of this claim among its claims.
#[derive(Clone, Copy)]
pub(super) struct ClaimId {
    pub(super) owner: i64,
    pub(super) number: i64,
}

/// Claims what the requests ask for, or less, and gives the rows of each. No feed has two requests.
/// `is_quick` tells that recent claims had a low latency.
pub(super) async fn take_rows(
    connections: &Connections,
    id: ClaimId,
    requests: &[(&Arc<Feed>, ClaimRequest)],
    is_quick: bool,
) -> SqlResult<Vec<Vec<ClaimedRow>>> {
    let dialect = connections.dialect;
    let values = requests.iter().map(|(feed, ClaimRequest { from, after, count, bytes })| {
        [feed.id, from.number(), *after, *count as i64, *bytes as i64]
    });
    // Each row is dropped as it is read, so that no payload is held twice for long.
    let mut claimed = Vec::with_capacity(requests.len());
    // SQLite's `LIMIT` cannot differ from row to row, and a statement costs it no round trip. A
    // nearby server runs a prepared claim, in three trips, faster than it plans a new one.
    let is_single = requests.len() == 1;
    if dialect.is_file || (is_quick && is_single) {
        let picks = picks(dialect, ["$1", "$2", "$3", "$4", "$5"]);
        let sql = statement(dialect, &picks, "$6", "$7", &ClaimedRow::columns());
        let access = if dialect.is_file && is_single { Access::Write } else { Access::Transaction };
        let mut connection = connections.open(access).await?;
        for values in values {
            let args = values.into_iter().chain([id.owner, id.number]).map(Into::into);
            let rows = connection.fetch(&sql, &args.collect::<Vec<_>>()).await?;
            claimed.push(
                rows.into_iter().map(|row| ClaimedRow::read(&row, 0)).collect::<SqlResult<_>>()?,
            );
        }
        return connection.end().await.map(|()| claimed);
    }
    let row = |values: [i64; 5]| format!("({})", values.map(|it| it.to_string()).join(", "));
    let rows: Vec<_> = values.map(row).collect();
    let table = format!("(VALUES {}) r(subscriber, lane, after, count, bytes)", rows.join(", "));
    let picks = picks(dialect, ["r.subscriber", "r.lane", "r.after", "r.count", "r.bytes"]);
    let (owner, number) = (id.owner.to_string(), id.number.to_string());
    let columns = format!("subscriber, {}", ClaimedRow::columns());
    let sql = statement(dialect, &(dialect.each)(&table, &picks), &owner, &number, &columns);
    claimed.resize_with(requests.len(), Vec::new);
    for row in connections.in_one_trip(Access::Write, &sql).await? {
        let subscriber: i64 = row.get(0)?;
        let at = requests.iter().position(|(feed, _)| feed.id == subscriber);
        claimed[at.ok_or(sqlx::Error::RowNotFound)?].push(ClaimedRow::read(&row, 1)?);
    }
    Ok(claimed)
}

fn picks(dialect: &Dialect, [subscriber, lane, after, count, bytes]: [&str; 5]) -> String {
    let next = format!(
        "FROM sidework_deliveries WHERE subscriber = {subscriber} AND lane = {lane} AND id > {after}
           AND (SELECT is_paused FROM sidework_subscribers WHERE id = {subscriber}) = 0
         ORDER BY id LIMIT {count} {}",
        dialect.skip_locked
    );
    dialect.within_bytes(&next, bytes)
}

fn statement(dialect: &Dialect, picks: &str, owner: &str, number: &str, columns: &str) -> String {
    let Dialect { row, now, among, .. } = dialect;
    format!(
        "UPDATE sidework_deliveries SET lane = {}, owner = {owner}, claim = {number}, unique_key = NULL
         WHERE {row} {} AND (SELECT expires_at FROM sidework_workers WHERE id = {owner}) > {now}
         RETURNING {columns}",
        RowState::Claimed,
        among(picks)
    )
}

/// Without `is_owner`, the lease ran out during the claim, and the rows go back.
pub(super) fn hand_over(
    feed: &Arc<Feed>,
    request: &ClaimRequest,
    claim: ClaimId,
    mut rows: Vec<ClaimedRow>,
    is_owner: bool,
) {
    rows.sort_unstable_by_key(|row| row.id);
    let receipt = |row: &ClaimedRow| Receipt {
        subscriber: feed.id,
        id: row.id,
        owner: claim.owner,
        claim: claim.number,
        from: request.from,
        has_key: row.envelope.placement().key.is_some(),
        payload_size: row.payload.len(),
    };
    let receipts: Vec<_> = rows.iter().map(receipt).collect();
    let may_start = feed.received(request, &receipts) && is_owner;
    let to_run = rows.into_iter().zip(receipts).filter_map(|(row, receipt)| {
        let ClaimedRow { attempts, crashes, payload, envelope, .. } = row;
        let payload =
            Arc::new(LeasedRow { feed: Arc::clone(feed), receipt, payload: Mutex::new(payload) });
        let leased = (Delivery { envelope, payload }, attempts);
        if may_start && crashes < CRASHES_TO_GIVE_UP {
            return Some(leased);
        }
        feed.inbox.reject(
            leased,
            may_start.then(|| format!("its process crashed {crashes} times while it ran")),
        );
        None
    });
    feed.inbox.push(to_run, request.from.priority());
}
