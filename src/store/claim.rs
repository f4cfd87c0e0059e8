//! Taking deliveries from the store into a line.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Shared;
use super::connections::Access;
use super::driver::{Row, SqlResult};
use super::feed::{Claimed, Feed, Order, Receipt};
use super::lane::{CRASHES_TO_GIVE_UP, Lane};
use crate::bus::{Delivery, EventId, Micros, Payload};
use crate::queue::line::{Controls, Entry, Placement};
use crate::work::{Failure, JobError, Outcome};

impl Shared {
    /// Claims what the order asks for, or less, and gives the number of the claim if it got anything.
    pub(super) async fn claim(
        &self,
        feed: &Arc<Feed>,
        owner: i64,
        order: &Order,
    ) -> SqlResult<Option<u64>> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        let dialect = session.dialect;
        let (row, now) = (dialect.row, dialect.now);
        // The running sum bounds memory however large the payloads turn out to be.
        let among = (dialect.among)(&format!(
            "SELECT place FROM (
                 SELECT place, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before FROM (
                     SELECT {row} AS place, octet_length(payload) AS size FROM sidework_deliveries
                     WHERE subscriber = $1 AND lane = $2 AND id > $3 ORDER BY id LIMIT $4 {}
                 ) next
             ) sized WHERE before < $5",
            dialect.skip_locked
        ));
        let sql = format!(
            "UPDATE sidework_deliveries SET lane = {}, owner = $6, unique_key = NULL
             WHERE {row} {among}
               AND EXISTS (SELECT 1 FROM sidework_workers WHERE id = $6 AND expires_at > {now})
               AND EXISTS (SELECT 1 FROM sidework_subscribers WHERE id = $1 AND paused = 0)
             RETURNING id, event_id, published_at, attempts, crashes, key, payload",
            Lane::Claimed
        );
        let (count, bytes) = (order.count as i64, order.bytes as i64);
        let args = [
            feed.id.into(),
            order.lane.into(),
            order.after.into(),
            count.into(),
            bytes.into(),
            owner.into(),
        ];
        let rows = session.fetch(&sql, &args).await?;
        session.end().await?;

        let claim = self.claims.fetch_add(1, Ordering::Relaxed);
        let mut claims = rows
            .iter()
            .map(|row| Claim::read(row, feed, owner, claim))
            .collect::<SqlResult<Vec<_>>>()?;
        drop(rows);
        claims.sort_unstable_by_key(|claim| claim.parcel.receipt.row);
        feed.received(
            order,
            &claims.iter().map(|claim| Arc::clone(&claim.parcel)).collect::<Vec<_>>(),
        );
        let claimed = claims.len();
        let mut entries = Vec::with_capacity(claimed);
        for claim in claims {
            let crashes = claim.crashes;
            let entry = claim.into_entry(order.lane);
            if crashes < CRASHES_TO_GIVE_UP {
                entries.push(entry);
            } else {
                let cause = JobError::permanent(format!(
                    "its process crashed {crashes} times while it ran"
                ));
                feed.line.settle_unstarted(entry, &Outcome::Failed(Failure::error(cause)));
            }
        }
        feed.line.adopt(entries);
        Ok((claimed > 0).then_some(claim))
    }
}

struct Claim {
    parcel: Arc<Claimed>,
    id: EventId,
    published_at: Micros,
    attempts: u32,
    crashes: i64,
}

impl Claim {
    fn read(row: &Row, feed: &Arc<Feed>, owner: i64, claim: u64) -> SqlResult<Self> {
        // Another program may have put anything in a SQLite column. That must fail one delivery,
        // and not the claim of its neighbours.
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let receipt =
            Receipt { row: row.get(0)?, owner, claim, key: row.get::<Option<&[u8]>>(5)?.map(text) };
        Ok(Self {
            parcel: Arc::new(Claimed {
                feed: Arc::clone(feed),
                receipt,
                payload: text(row.get(6)?),
            }),
            id: EventId(row.get(1)?),
            published_at: Micros(row.get(2)?),
            attempts: u32::try_from(row.get::<i64>(3)?).unwrap_or(u32::MAX),
            crashes: row.get(4)?,
        })
    }

    fn into_entry(self, lane: Lane) -> Entry<Delivery> {
        let placement = Placement { priority: lane.priority(), ..Placement::default() };
        let controls = (!placement.is_plain()).then(|| Controls::placed(placement));
        let delivery = Delivery {
            id: self.id,
            published_at: self.published_at,
            payload: Payload::Remote(self.parcel),
        };
        let mut entry = Entry::new(delivery, controls, None);
        entry.attempts = self.attempts;
        entry
    }
}
