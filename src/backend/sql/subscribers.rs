//! The subscribers that the store knows: registering, pausing, retiring, and their backlogs.

use std::collections::HashMap;

use async_trait::async_trait;

use super::batch::{LARGEST_BATCH, STEP};
use super::connections::{Access, Connections, PooledConnection, REGISTRATION_LOCK};
use super::driver::{Arg, Row, SqlResult, Table, first_column};
use super::results::{ExpectedRows, NewDeadLetter};
use super::state::RowState;
use super::wake::Wake;
use super::{SqlStore, can_be_stored};
use crate::backend::{Backlog, Command, Fire, Fleet, Inbox, TickState};
use crate::error::Result;
use crate::event::{Message, Micros};

/// Adds the subscribers that are new or retired, and gives the id of each.
pub(super) async fn register(connections: &Connections, inboxes: &[Inbox]) -> SqlResult<Vec<i64>> {
    if inboxes.is_empty() {
        return Ok(Vec::new());
    }
    let ids_in = |rows: Vec<Row>| {
        let named = rows.iter().map(|row| Ok(((row.get(1)?, row.get(2)?), row.get(0)?)));
        let ids: HashMap<(String, String), i64> = named.collect::<SqlResult<_>>()?;
        let id_of = |inbox: &Inbox| {
            ids.get(&(inbox.event_type().name.to_owned(), inbox.name().to_string())).copied()
        };
        SqlResult::Ok(inboxes.iter().map(id_of).collect::<Option<Vec<_>>>())
    };
    // Most starts bring nothing new, and so need no lock.
    let known = "SELECT id, event, name FROM sidework_subscribers WHERE retired = 0";
    if let Some(ids) = ids_in(connections.in_one_trip(Access::Read, known).await?)? {
        return Ok(ids);
    }

    let mut connection = connections.open(Access::Transaction).await?;
    connection.lock(&[REGISTRATION_LOCK]).await?;
    let table = Table::default()
        .texts("event", inboxes.iter().map(|inbox| inbox.event_type().name))
        .texts("name", inboxes.iter().map(|inbox| inbox.name()));
    let (own, args) = ((connection.dialect.table)(1, &table), [Arg::Table(&table)]);
    // Not an upsert, which would use up ids.
    let add = format!(
        "INSERT INTO sidework_subscribers (event, name) SELECT r.event, r.name FROM {own}
         WHERE NOT EXISTS (SELECT 1 FROM sidework_subscribers s WHERE s.event = r.event AND s.name = r.name)"
    );
    connection.execute(&add, &args).await?;
    let revive = format!(
        "UPDATE sidework_subscribers SET retired = 0, is_paused = 0
         WHERE retired = 1 AND (event, name) IN (SELECT r.event, r.name FROM {own}) RETURNING id"
    );
    let revived = first_column(&connection.fetch(&revive, &args).await?)?;
    recheck_keys(&mut connection, &revived).await?;
    let ids = ids_in(connection.fetch(known, &[]).await?)?.ok_or(sqlx::Error::RowNotFound)?;
    connection.end().await.map(|()| ids)
}

/// A retirement that was cut short has left keys without a holder. The first waiter of each becomes
/// `Arriving` again.
async fn recheck_keys(connection: &mut PooledConnection, subscribers: &[i64]) -> SqlResult<()> {
    if subscribers.is_empty() {
        return Ok(());
    }
    connection.lock(subscribers).await?;
    let blocked =
        format!("subscriber {} AND lane = {}", connection.dialect.listed("$1"), RowState::Blocked);
    let firsts =
        format!("SELECT min(id) FROM sidework_deliveries WHERE {blocked} GROUP BY subscriber, key");
    let sql = format!(
        "UPDATE sidework_deliveries SET lane = {} WHERE {blocked} AND id {}",
        RowState::Arriving,
        (connection.dialect.among)(&firsts)
    );
    connection.execute(&sql, &[Arg::Ints(subscribers)]).await.map(drop)
}

#[async_trait]
impl Fleet for SqlStore {
    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.read_backlogs().await.map_err(|error| self.operator.error(error))
    }

    async fn command(&self, subscriber: &str, command: Command) -> Result<Option<u64>> {
        let done = match command {
            _ if !can_be_stored(subscriber) => Ok(None),
            Command::SetPaused(paused) => self.pause(subscriber, paused).await,
            Command::Retire => self.retire(subscriber).await,
            Command::Cancel(id) => self.request_cancel(subscriber, id).await,
        };
        done.map_err(|error| self.operator.error(error))
    }

    async fn read_tick(&self, tick: &Message, _: TickState) -> Result<TickState> {
        self.tick_result(self.select_tick(tick).await)
    }

    async fn change_tick(
        &self,
        tick: Message,
        from: &TickState,
        to: &TickState,
        fire: Fire,
    ) -> Result<()> {
        self.tick_result(self.update_tick(&tick, from, to, fire).await)
    }
}

impl SqlStore {
    async fn pause(&self, name: &str, paused: bool) -> SqlResult<Option<u64>> {
        let sql = format!(
            "UPDATE sidework_subscribers
             SET is_paused = $2, resumed_at = CASE WHEN is_paused = 1 THEN {} ELSE resumed_at END
             WHERE name = $1 AND retired = 0 RETURNING id",
            self.operator.dialect.now
        );
        let rows = self.operator.write(&sql, &[name.into(), i64::from(paused).into()]).await?;
        let ids: Vec<i64> = first_column(&rows)?;
        let mut changes = self.common.feeds.pause_changes.lock();
        *changes += 1;
        for feed in ids.iter().filter_map(|&id| self.common.feeds.get(id)) {
            feed.state.lock().paused = paused;
            feed.inbox.executor().set_paused(paused);
        }
        drop(changes);
        self.common.wakes.wake(Wake::Anything);
        Ok((!ids.is_empty()).then_some(0))
    }

    /// Gives the number of deliveries that became dead letters, if the store knows the subscriber.
    async fn retire(&self, name: &str) -> SqlResult<Option<u64>> {
        // `is_paused` stays, or a process that still has the subscriber would run its rows.
        let sql = "UPDATE sidework_subscribers SET retired = 1, next_tick = NULL WHERE name = $1 RETURNING id";
        let mut connection = self.operator.open(Access::Transaction).await?;
        connection.lock(&[REGISTRATION_LOCK]).await?;
        let subscribers: Vec<i64> = first_column(&connection.fetch(sql, &[name.into()]).await?)?;
        connection.end().await?;
        let mut moved_in_all = 0;
        for &subscriber in &subscribers {
            while let moved @ 1.. = self.dead_letter_some(subscriber).await? {
                moved_in_all += moved;
            }
        }
        Ok((!subscribers.is_empty()).then_some(moved_in_all))
    }

    /// Makes dead letters of the deliveries that would run next, so that a replay has their order.
    /// What a process holds is left for it to finish.
    async fn dead_letter_some(&self, subscriber: i64) -> SqlResult<u64> {
        let mut connection = self.operator.open(Access::Transaction).await?;
        connection.lock(&[subscriber]).await?;
        let dialect = connection.dialect;
        // Locked, so that the rows deleted are those copied. A subscriber that has been revived
        // keeps its rows.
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
        for state in RowState::UNCLAIMED {
            let ids =
                first_column(&connection.fetch(&next, &[subscriber.into(), state.into()]).await?)?;
            let deliveries: Vec<_> = ids.into_iter().map(|id| (subscriber, id)).collect();
            if deliveries.is_empty() {
                continue;
            }
            let error = "its subscriber was retired";
            let letter = |&delivery| NewDeadLetter { delivery, attempts: None, error };
            let rows = ExpectedRows { state, owner: 0 };
            let letters: Vec<_> = deliveries.iter().map(letter).collect();
            rows.copy_to_dead_letters(&mut connection, &letters).await?;
            rows.delete(&mut connection, &deliveries, false).await?;
            return connection.end().await.map(|()| deliveries.len() as u64);
        }
        connection.end().await.map(|()| 0)
    }

    async fn read_backlogs(&self) -> SqlResult<Vec<Backlog>> {
        let dialect = self.operator.dialect;
        let (now, position) = (dialect.now, dialect.position);
        let count = |condition: String| {
            format!(
                "(SELECT count(*) FROM sidework_deliveries WHERE subscriber = s.id AND {condition})"
            )
        };
        let waiting = RowState::UNCLAIMED.iter().filter(|state| **state != RowState::Deferred);
        let waiting: Vec<_> = waiting.map(RowState::to_string).collect();
        let sql = format!(
            "SELECT name, event, is_paused, retired, schedule, next_tick, {}, {}, {},
                    (SELECT count(*) FROM sidework_workers
                     WHERE expires_at > {now} AND {position}(subscribers, ' ' || s.id || ' ') > 0), {}
             FROM sidework_subscribers s ORDER BY name, event",
            count(format!("lane IN ({})", waiting.join(", "))),
            count(format!("lane = {}", RowState::Deferred)),
            count(format!("lane = {}", RowState::Claimed)),
            // These are deferred only because no scheduler has made them ready yet.
            count(format!("due_at <= {now}")),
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
                waiting: number(6)? + number(10)?,
                deferred: number(7)?.saturating_sub(number(10)?),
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
