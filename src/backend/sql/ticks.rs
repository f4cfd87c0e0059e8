//! The next tick of each schedule, which all processes share.

use super::SqlStore;
use super::connections::Access;
use super::driver::{Arg, SqlResult, first_column};
use super::insert::Insert;
use crate::backend::{Fire, TickState};
use crate::error::Result;
use crate::event::{Message, Micros};

impl SqlStore {
    pub(super) fn tick_result<T>(&self, result: SqlResult<T>) -> Result<T> {
        self.common.health.note("fire schedules", &result);
        result.map_err(|error| self.ticks.error(error))
    }

    pub(super) async fn select_tick(&self, tick: &Message) -> SqlResult<TickState> {
        let now = self.ticks.dialect.now;
        let sql = format!(
            "SELECT {now}, schedule, next_tick, CASE WHEN is_paused = 1 THEN {now} ELSE resumed_at END
             FROM sidework_subscribers WHERE event = $1 AND name = $2"
        );
        let rows = self
            .ticks
            .read(&sql, &[Arg::from(&*tick.event), Arg::Text(tick.subscriber.as_deref())])
            .await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        Ok(TickState {
            now: Micros(row.get(0)?),
            rule: row.get(1)?,
            next: row.get::<Option<i64>>(2)?.map(Micros),
            paused_until: row.get::<Option<i64>>(3)?.map(Micros),
        })
    }

    /// Of all the processes that try the same change, one makes it, and so one fires the tick.
    pub(super) async fn update_tick(
        &self,
        tick: &Message,
        from: &TickState,
        to: &TickState,
        fire: Fire,
    ) -> SqlResult<()> {
        let mut connection = self.ticks.open(Access::Transaction).await?;
        let advance = "UPDATE sidework_subscribers SET schedule = $3, next_tick = $4
             WHERE event = $1 AND name = $2 AND coalesce(next_tick, -1) = coalesce($5, -1) RETURNING id";
        let args = [
            Arg::from(&*tick.event),
            Arg::Text(tick.subscriber.as_deref()),
            Arg::Text(to.rule.as_deref()),
            Arg::Int(to.next.map(|time| time.0)),
            Arg::Int(from.next.map(|time| time.0)),
        ];
        let won: Vec<i64> = first_column(&connection.fetch(advance, &args).await?)?;
        if let Some(&subscriber) = won.first().filter(|_| fire != Fire::No) {
            let unfinished = "SELECT 1 FROM sidework_deliveries WHERE subscriber = $1 LIMIT 1";
            if fire == Fire::Always
                || connection.fetch(unfinished, &[subscriber.into()]).await?.is_empty()
            {
                Insert::new(&[tick], "").run(&mut connection).await?;
            } else {
                tracing::info!(target: "sidework", schedule = tick.subscriber, "tick skipped: the last run has not ended");
            }
        }
        connection.end().await?;
        self.common.wakes.wake_for([tick]);
        Ok(())
    }
}
