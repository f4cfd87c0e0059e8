//! The subscribers that the store knows: registering, pausing, retiring, their backlogs and ticks.

use super::Shared;
use super::connections::{Access, Connections, REGISTRATION_LOCK};
use super::driver::{Arg, Row, SqlResult};
use super::lane::Lane;
use super::letters::ids_of;
use super::order::pass_keys_on;
use super::recorder::bury;
use super::wake::Wake;
use crate::bus::{Backlog, Message, Micros, SubscriberLine, TickChange, TickState};
use crate::queue::line::Control;

/// Adds the subscribers that are new or retired, and gives the id of each.
pub(super) async fn register(
    connections: &Connections,
    lines: &[SubscriberLine],
) -> SqlResult<Vec<i64>> {
    if lines.is_empty() {
        return Ok(Vec::new());
    }
    let mut session = connections.open(Access::WriteTransaction).await?;
    session.lock(REGISTRATION_LOCK).await?;
    let mut ids = Vec::new();
    for line in lines {
        let args = [line.source.event.name.into(), Arg::from(&*line.name)];
        // Not an upsert, which would use up an id at every start.
        let revive = "UPDATE sidework_subscribers SET retired = 0 WHERE event = $1 AND name = $2 RETURNING id";
        let mut rows = session.fetch(revive, &args).await?;
        if rows.is_empty() {
            rows = session
                .fetch(
                    "INSERT INTO sidework_subscribers (event, name) VALUES ($1, $2) RETURNING id",
                    &args,
                )
                .await?;
        }
        ids.extend(ids_of(&rows)?);
    }
    session.end().await.map(|()| ids)
}

impl Shared {
    /// Tells whether the store knows the subscriber.
    pub(super) async fn pause(&self, name: &str, paused: bool) -> SqlResult<bool> {
        let sql = "UPDATE sidework_subscribers SET paused = $2 WHERE name = $1 AND retired = 0 RETURNING id";
        let ids =
            ids_of(&self.connections.write(sql, &[name.into(), i64::from(paused).into()]).await?)?;
        // A survey that read the old state must not have the last word.
        let _after_survey = self.surveying.lock().await;
        for feed in self.feeds.iter().filter(|feed| ids.contains(&feed.id)) {
            feed.state.lock().paused = paused;
            feed.line.set_paused(paused);
        }
        self.wake(Wake::Anything);
        Ok(!ids.is_empty())
    }

    /// Gives the number of deliveries that became dead letters, if the store knows the subscriber.
    pub(super) async fn retire(&self, name: &str) -> SqlResult<Option<u64>> {
        let sql = "UPDATE sidework_subscribers SET retired = 1, paused = 0, next_tick = NULL WHERE name = $1 RETURNING id";
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        session.lock(REGISTRATION_LOCK).await?;
        let subscribers = ids_of(&session.fetch(sql, &[name.into()]).await?)?;
        session.end().await?;
        // Those in line for a key go before its holder. What a process holds is left for it to finish.
        let lanes = [Lane::Blocked, Lane::Arriving, Lane::Deferred, Lane::Suspect];
        let mut buried = 0;
        for &subscriber in &subscribers {
            // A process that still runs it may move deliveries into a lane that has been emptied.
            let mut before = None;
            while before.replace(buried) != Some(buried) {
                for lane in lanes.into_iter().chain(Lane::READY) {
                    while let moved @ 1.. = self.bury_some(subscriber, lane).await? {
                        buried += moved;
                    }
                }
            }
        }
        Ok((!subscribers.is_empty()).then_some(buried))
    }

    async fn bury_some(&self, subscriber: i64, lane: Lane) -> SqlResult<u64> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        session.lock(subscriber).await?;
        // Locked, so that the rows deleted are those copied. A subscriber that is back keeps its own.
        let next = format!(
            "SELECT id, key FROM sidework_deliveries WHERE subscriber = $1 AND lane = $2
               AND EXISTS (SELECT 1 FROM sidework_subscribers WHERE id = $1 AND retired = 1)
             ORDER BY id LIMIT 2000 {}",
            session.dialect.for_update
        );
        let rows = session.fetch(&next, &[subscriber.into(), lane.into()]).await?;
        let ids = ids_of(&rows)?;
        let keys = rows.iter().filter_map(|row| row.get::<Option<String>>(1).transpose());
        let keys = keys.collect::<SqlResult<_>>()?;
        let which = format!("{} AND owner = $4", session.dialect.picked);
        let args = [subscriber.into(), lane.into(), Arg::Ints(&ids), 0.into()];
        let moved = bury(&mut session, &which, args, None, "its subscriber was retired").await?;
        // If this step is the last, no key may be left without a holder.
        pass_keys_on(&mut session, subscriber, keys).await?;
        session.end().await.map(|()| moved)
    }

    pub(super) async fn backlogs(&self) -> SqlResult<Vec<Backlog>> {
        let dialect = self.connections.dialect;
        let (now, position) = (dialect.now, dialect.position);
        let count = |lanes: String| {
            format!(
                "(SELECT count(*) FROM sidework_deliveries WHERE subscriber = s.id AND lane {lanes})"
            )
        };
        let sql = format!(
            "SELECT name, event, paused, retired, schedule, next_tick, {}, {}, {},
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
            .connections
            .read(&sql, &[])
            .await?
            .iter()
            .map(backlog)
            .collect::<SqlResult<Vec<_>>>()?;
        backlogs.retain(|each| !each.retired || each.waiting + each.deferred + each.claimed > 0);
        Ok(backlogs)
    }

    pub(super) async fn read_tick(&self, tick: &Message) -> SqlResult<TickState> {
        let now = self.connections.dialect.now;
        let sql = format!(
            "SELECT {now}, schedule, next_tick FROM sidework_subscribers WHERE event = $1 AND name = $2"
        );
        let rows = self
            .connections
            .read(&sql, &[Arg::from(&*tick.event), Arg::Text(tick.subscriber.as_deref())])
            .await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        Ok(TickState {
            now: Micros(row.get(0)?),
            rule: row.get(1)?,
            next: row.get::<Option<i64>>(2)?.map(Micros),
        })
    }

    /// Of all the processes that try the same change, one makes it, and so one fires the tick.
    pub(super) async fn change_tick(
        &self,
        tick: &Message,
        change: &TickChange<'_>,
    ) -> SqlResult<()> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        let advance = "UPDATE sidework_subscribers SET schedule = $3, next_tick = $4
             WHERE event = $1 AND name = $2 AND coalesce(next_tick, -1) = coalesce($5, -1) RETURNING id";
        let args = [
            Arg::from(&*tick.event),
            Arg::Text(tick.subscriber.as_deref()),
            change.rule.into(),
            change.to.0.into(),
            Arg::Int(change.from.map(|time| time.0)),
        ];
        let won = ids_of(&session.fetch(advance, &args).await?)?;
        if let Some(&subscriber) = won.first().filter(|_| change.fires) {
            let unfinished = "SELECT 1 FROM sidework_deliveries WHERE subscriber = $1 LIMIT 1";
            if change.overlaps || session.fetch(unfinished, &[subscriber.into()]).await?.is_empty()
            {
                session.store(&[tick]).await?;
            } else {
                tracing::info!(target: "sidework", schedule = tick.subscriber, "tick skipped: the last run has not ended");
            }
        }
        session.end().await?;
        self.wake_for(std::iter::once(tick));
        Ok(())
    }
}
