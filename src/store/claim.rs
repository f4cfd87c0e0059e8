//! Taking deliveries from the store into lines: for many subscribers in one commit.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Shared;
use super::connections::Access;
use super::driver::{Dialect, Row, SqlResult};
use super::feed::{ClaimRequest, Claimed, Feed, Receipt};
use super::lane::{CRASHES_TO_GIVE_UP, Lane};
use crate::bus::{Delivery, EventId, Micros, Payload};
use crate::queue::line::{Controls, Entry, Placement};
use crate::work::{Failure, JobError, Outcome};

/// Which lease claims, and the number of this claim among its claims.
#[derive(Clone, Copy)]
pub(super) struct ClaimId {
    pub(super) owner: i64,
    pub(super) number: i64,
}

impl Shared {
    /// Claims what the requests ask for, or less, and gives the bytes of payload that came. No feed
    /// has two requests. `is_near` tells that the last claims were quick.
    pub(super) async fn claim(
        &self,
        id: ClaimId,
        requests: &[(&Arc<Feed>, ClaimRequest)],
        is_near: bool,
    ) -> SqlResult<usize> {
        let mut claimed = self.claim_rows(id, requests, is_near).await?;
        claimed.sort_unstable_by_key(|row| (row.subscriber, row.id));
        let bytes = claimed.iter().map(|row| row.payload.len()).sum();
        let is_owner = self.lease.owner() == Some(id.owner);
        for (feed, request) in requests {
            let start = claimed.partition_point(|row| row.subscriber < feed.id);
            let end = claimed.partition_point(|row| row.subscriber <= feed.id);
            hand_over(feed, request, id, &mut claimed[start..end], is_owner);
        }
        Ok(bytes)
    }

    /// Each row is dropped as it is read, so that no payload is held twice for long.
    async fn claim_rows(
        &self,
        id: ClaimId,
        requests: &[(&Arc<Feed>, ClaimRequest)],
        is_near: bool,
    ) -> SqlResult<Vec<ClaimedRow>> {
        let dialect = self.connections.dialect;
        let values = requests.iter().map(|(feed, ClaimRequest { lane, after, count, bytes })| {
            [feed.id, *lane as i64, *after, *count as i64, *bytes as i64]
        });
        // SQLite's `LIMIT` cannot differ from row to row, and a statement costs it no round trip. A
        // server that is near answers three round trips sooner than it plans one statement.
        let is_single = requests.len() == 1;
        if dialect.is_file || (is_near && is_single) {
            let picks = picks(dialect, ["$1", "$2", "$3", "$4", "$5"]);
            let sql = statement(dialect, &picks, "$6", "$7");
            let access =
                if dialect.is_file && is_single { Access::Write } else { Access::Transaction };
            let (mut session, mut rows) = (self.connections.open(access).await?, Vec::new());
            for values in values {
                let args = values.into_iter().chain([id.owner, id.number]).map(Into::into);
                for row in session.fetch(&sql, &args.collect::<Vec<_>>()).await? {
                    rows.push(ClaimedRow::read(values[0], &row)?);
                }
            }
            return session.end().await.map(|()| rows);
        }
        let row = |values: [i64; 5]| format!("({})", values.map(|it| it.to_string()).join(", "));
        let rows: Vec<_> = values.map(row).collect();
        let table =
            format!("(VALUES {}) r(subscriber, lane, after, count, bytes)", rows.join(", "));
        let picks = picks(dialect, ["r.subscriber", "r.lane", "r.after", "r.count", "r.bytes"]);
        let (owner, number) = (id.owner.to_string(), id.number.to_string());
        let sql = statement(dialect, &(dialect.each)(&table, &picks), &owner, &number);
        let rows =
            self.connections.in_one_trip(Access::Write, &format!("{sql}, subscriber")).await?;
        rows.into_iter().map(|row| ClaimedRow::read(row.get(7)?, &row)).collect()
    }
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

fn statement(dialect: &Dialect, picks: &str, owner: &str, number: &str) -> String {
    let Dialect { row, now, among, .. } = dialect;
    format!(
        "UPDATE sidework_deliveries SET lane = {}, owner = {owner}, claim = {number}, unique_key = NULL
         WHERE {row} {} AND (SELECT expires_at FROM sidework_workers WHERE id = {owner}) > {now}
         RETURNING id, event_id, published_at, attempts, crashes, turn, payload",
        Lane::Claimed,
        among(picks)
    )
}

struct ClaimedRow {
    subscriber: i64,
    id: i64,
    event_id: EventId,
    published_at: Micros,
    attempts: u32,
    crashes: i64,
    has_key: bool,
    payload: String,
}

impl ClaimedRow {
    fn read(subscriber: i64, row: &Row) -> SqlResult<Self> {
        Ok(Self {
            subscriber,
            id: row.get(0)?,
            event_id: EventId(row.get(1)?),
            published_at: Micros(row.get(2)?),
            attempts: u32::try_from(row.get::<i64>(3)?).unwrap_or(u32::MAX),
            crashes: row.get(4)?,
            has_key: row.get::<Option<i64>>(5)?.is_some(),
            payload: row.get(6)?,
        })
    }
}

fn hand_over(
    feed: &Arc<Feed>,
    request: &ClaimRequest,
    claim: ClaimId,
    rows: &mut [ClaimedRow],
    is_owner: bool,
) {
    let receipt = |row: &ClaimedRow| Receipt {
        subscriber: feed.id,
        id: row.id,
        owner: claim.owner,
        claim: claim.number,
        lane: request.lane,
        has_key: row.has_key,
        payload_size: row.payload.len(),
    };
    let receipts: Vec<_> = rows.iter().map(receipt).collect();
    let may_start = feed.received(request, &receipts) && is_owner;
    let placement = Placement { priority: request.lane.priority(), ..Placement::default() };
    let mut entries = Vec::with_capacity(rows.len());
    for (row, receipt) in rows.iter_mut().zip(receipts) {
        let payload = Mutex::new(std::mem::take(&mut row.payload));
        let delivery = Delivery {
            id: row.event_id,
            published_at: row.published_at,
            payload: Payload::Remote(Arc::new(Claimed {
                feed: Arc::clone(feed),
                receipt,
                payload,
            })),
        };
        let controls = (!placement.is_plain()).then(|| Controls::placed(placement.clone()));
        let mut entry = Entry::new(delivery, controls, None);
        entry.attempts = row.attempts;
        if !may_start {
            feed.line.settle_unstarted(entry, &Outcome::NeverStarted);
        } else if row.crashes >= CRASHES_TO_GIVE_UP {
            let cause = format!("its process crashed {} times while it ran", row.crashes);
            let failure = Failure::error(JobError::permanent(cause));
            feed.line.settle_unstarted(entry, &Outcome::Failed(failure));
        } else {
            entries.push(entry);
        }
    }
    if !entries.is_empty() {
        feed.line.adopt(entries);
    }
}
