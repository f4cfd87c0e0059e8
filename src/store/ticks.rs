//! The next tick of each schedule, which all processes share.

use super::Shared;
use super::connections::Access;
use super::driver::{Arg, SqlResult, first_column};
use super::insert::Insert;
use crate::bus::{Message, Micros, TickChange, TickState};

impl Shared {
    pub(super) async fn read_tick(&self, tick: &Message) -> SqlResult<TickState> {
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
    pub(super) async fn change_tick(
        &self,
        tick: &Message,
        change: &TickChange<'_>,
    ) -> SqlResult<()> {
        let mut session = self.ticks.open(Access::Transaction).await?;
        let advance = "UPDATE sidework_subscribers SET schedule = $3, next_tick = $4
             WHERE event = $1 AND name = $2 AND coalesce(next_tick, -1) = coalesce($5, -1) RETURNING id";
        let args = [
            Arg::from(&*tick.event),
            Arg::Text(tick.subscriber.as_deref()),
            change.rule.into(),
            change.to.0.into(),
            Arg::Int(change.from.map(|time| time.0)),
        ];
        let won: Vec<i64> = first_column(&session.fetch(advance, &args).await?)?;
        if let Some(&subscriber) = won.first().filter(|_| change.fires) {
            let unfinished = "SELECT 1 FROM sidework_deliveries WHERE subscriber = $1 LIMIT 1";
            if change.overlaps || session.fetch(unfinished, &[subscriber.into()]).await?.is_empty()
            {
                Insert::new(&[tick], "").run(&mut session).await?;
            } else {
                tracing::info!(target: "sidework", schedule = tick.subscriber, "tick skipped: the last run has not ended");
            }
        }
        session.end().await?;
        self.wake_for(std::iter::once(tick));
        Ok(())
    }
}
