//! The subscribers that the store knows: registering, pausing, retiring, and their backlogs.

use std::collections::HashMap;

use super::Shared;
use super::batch::{LARGEST_BATCH, STEP};
use super::connections::{Access, Connections, REGISTRATION_LOCK, Session};
use super::driver::{Arg, Row, SqlResult, Table, first_column};
use super::lane::Lane;
use super::results::{DeadLetter, Rows};
use super::wake::Wake;
use crate::bus::{Backlog, Micros, SubscriberLine};
use crate::queue::line::Control;

/// Adds the subscribers that are new or retired, and gives the id of each.
pub(super) async fn register(
    connections: &Connections,
    lines: &[SubscriberLine],
) -> SqlResult<Vec<i64>> {
    if lines.is_empty() {
        return Ok(Vec::new());
    }
    let ids_in = |rows: Vec<Row>| {
        let named = rows.iter().map(|row| Ok(((row.get(1)?, row.get(2)?), row.get(0)?)));
        let ids: HashMap<(String, String), i64> = named.collect::<SqlResult<_>>()?;
        let id_of = |line: &SubscriberLine| {
            ids.get(&(line.source.event.name.to_owned(), line.name.to_string())).copied()
        };
        SqlResult::Ok(lines.iter().map(id_of).collect::<Option<Vec<_>>>())
    };
    // Most starts bring nothing new, and so need no lock.
    let known = "SELECT id, event, name FROM sidework_subscribers WHERE retired = 0";
    if let Some(ids) = ids_in(connections.in_one_trip(Access::Read, known).await?)? {
        return Ok(ids);
    }

    let mut session = connections.open(Access::Transaction).await?;
    session.lock(&[REGISTRATION_LOCK]).await?;
    let table = Table::default()
        .texts("event", lines.iter().map(|line| line.source.event.name))
        .texts("name", lines.iter().map(|line| &*line.name));
    let (own, args) = ((session.dialect.table)(1, &table), [Arg::Table(&table)]);
    // Not an upsert, which would use up ids.
    let add = format!(
        "INSERT INTO sidework_subscribers (event, name) SELECT r.event, r.name FROM {own}
         WHERE NOT EXISTS (SELECT 1 FROM sidework_subscribers s WHERE s.event = r.event AND s.name = r.name)"
    );
    session.execute(&add, &args).await?;
    let revive = format!(
        "UPDATE sidework_subscribers SET retired = 0, is_paused = 0
         WHERE retired = 1 AND (event, name) IN (SELECT r.event, r.name FROM {own}) RETURNING id"
    );
    let revived = first_column(&session.fetch(&revive, &args).await?)?;
    recheck_keys(&mut session, &revived).await?;
    let ids = ids_in(session.fetch(known, &[]).await?)?.ok_or(sqlx::Error::RowNotFound)?;
    session.end().await.map(|()| ids)
}

/// A retirement that was cut short has left keys without a holder. Their first waiters arrive again.
async fn recheck_keys(session: &mut Session, subscribers: &[i64]) -> SqlResult<()> {
    if subscribers.is_empty() {
        return Ok(());
    }
    session.lock(subscribers).await?;
    let blocked =
        format!("subscriber {} AND lane = {}", session.dialect.listed("$1"), Lane::Blocked);
    let firsts =
        format!("SELECT min(id) FROM sidework_deliveries WHERE {blocked} GROUP BY subscriber, key");
    let sql = format!(
        "UPDATE sidework_deliveries SET lane = {} WHERE {blocked} AND id {}",
        Lane::Arriving,
        (session.dialect.among)(&firsts)
    );
    session.execute(&sql, &[Arg::Ints(subscribers)]).await.map(drop)
}

impl Shared {
    /// Tells whether the store knows the subscriber.
    pub(super) async fn pause(&self, name: &str, paused: bool) -> SqlResult<bool> {
        let sql = format!(
            "UPDATE sidework_subscribers
             SET is_paused = $2, resumed_at = CASE WHEN is_paused = 1 THEN {} ELSE resumed_at END
             WHERE name = $1 AND retired = 0 RETURNING id",
            self.operator.dialect.now
        );
        let rows = self.operator.write(&sql, &[name.into(), i64::from(paused).into()]).await?;
        let ids: Vec<i64> = first_column(&rows)?;
        let mut changes = self.pause_changes.lock();
        *changes += 1;
        for feed in ids.iter().filter_map(|&id| self.feed(id)) {
            feed.state.lock().paused = paused;
            feed.line.set_paused(paused);
        }
        drop(changes);
        self.wake(Wake::Anything);
        Ok(!ids.is_empty())
    }

    /// Gives the number of deliveries that became dead letters, if the store knows the subscriber.
    pub(super) async fn retire(&self, name: &str) -> SqlResult<Option<u64>> {
        // A pause stays, or a process that still has the subscriber would run what was paused.
        let sql = "UPDATE sidework_subscribers SET retired = 1, next_tick = NULL WHERE name = $1 RETURNING id";
        let mut session = self.operator.open(Access::Transaction).await?;
        session.lock(&[REGISTRATION_LOCK]).await?;
        let subscribers: Vec<i64> = first_column(&session.fetch(sql, &[name.into()]).await?)?;
        session.end().await?;
        let mut buried = 0;
        for &subscriber in &subscribers {
            while let moved @ 1.. = self.bury_some(subscriber).await? {
                buried += moved;
            }
        }
        Ok((!subscribers.is_empty()).then_some(buried))
    }

    /// Makes dead letters of the deliveries that would run next, so that a replay has their order.
    /// What a process holds is left for it to finish.
    async fn bury_some(&self, subscriber: i64) -> SqlResult<u64> {
        use Lane::{Arriving, Blocked, Deferred, High, Low, Normal, Suspect};
        let mut session = self.operator.open(Access::Transaction).await?;
        session.lock(&[subscriber]).await?;
        let dialect = session.dialect;
        // Locked, so that the rows deleted are those copied. A subscriber that is back keeps its own.
        let next = format!(
            "FROM sidework_deliveries d WHERE subscriber = $1 AND lane = $2
               AND EXISTS (SELECT 1 FROM sidework_subscribers WHERE id = $1 AND retired = 1)
             ORDER BY id LIMIT {STEP} {}",
            dialect.for_update
        );
        let next = format!(
            "SELECT id FROM sidework_deliveries WHERE {} {} ORDER BY id",
            dialect.row,
            (dialect.among)(&dialect.within_bytes(&next, LARGEST_BATCH / 4))
        );
        // A key's holder is in one of the first five.
        for lane in [Suspect, High, Normal, Low, Deferred, Blocked, Arriving] {
            let ids =
                first_column(&session.fetch(&next, &[subscriber.into(), lane.into()]).await?)?;
            let deliveries: Vec<_> = ids.into_iter().map(|id| (subscriber, id)).collect();
            if deliveries.is_empty() {
                continue;
            }
            let error = "its subscriber was retired";
            let letter = |&delivery| DeadLetter { delivery, attempts: None, error };
            let rows = Rows { lane, owner: 0 };
            let letters: Vec<_> = deliveries.iter().map(letter).collect();
            rows.copy_to_dead_letters(&mut session, &letters).await?;
            rows.delete(&mut session, &deliveries, false).await?;
            return session.end().await.map(|()| deliveries.len() as u64);
        }
        session.end().await.map(|()| 0)
    }

    pub(super) async fn backlogs(&self) -> SqlResult<Vec<Backlog>> {
        let dialect = self.operator.dialect;
        let (now, position) = (dialect.now, dialect.position);
        let count = |lanes: String| {
            format!(
                "(SELECT count(*) FROM sidework_deliveries WHERE subscriber = s.id AND lane {lanes})"
            )
        };
        let sql = format!(
            "SELECT name, event, is_paused, retired, schedule, next_tick, {}, {}, {},
                    (SELECT count(*) FROM sidework_workers
                     WHERE expires_at > {now} AND {position}(subscribers, ' ' || s.id || ' ') > 0)
             FROM sidework_subscribers s ORDER BY name, event",
            count(format!("< {}", Lane::Deferred)),
            count(format!("= {}", Lane::Deferred)),
            count(format!("= {}", Lane::Claimed)),
        );
        let backlog = |row: &Row| {
            let number = |column| row.get::<i64>(column).map(i64::unsigned_abs);
            Ok(Backlog {
                subscriber: row.get(0)?,
                event: row.get(1)?,
                paused: number(2)? != 0,
                retired: number(3)? != 0,
                schedule: row.get(4)?,
                next_tick: row.get::<Option<i64>>(5)?.map(|time| Micros(time).into()),
                waiting: number(6)?,
                deferred: number(7)?,
                claimed: number(8)?,
                processes: number(9)?,
            })
        };
        let mut backlogs = self
            .operator
            .read(&sql, &[])
            .await?
            .iter()
            .map(backlog)
            .collect::<SqlResult<Vec<_>>>()?;
        backlogs.retain(|each| !each.retired || each.waiting + each.deferred + each.claimed > 0);
        Ok(backlogs)
    }
}
