//! Dead letters in the database.

use super::connections::{Access, REGISTRATION_LOCK};
use super::driver::{Arg, Dialect, Row, SqlResult};
use super::lane::{AWAITS_KEY, Lane};
use super::wake::Wake;
use super::{Shared, can_be_stored};
use crate::bus::{
    Cursor, ErrorGroup, EventId, FailureRecord, Fate, Filter, Message, Micros, Replayed,
};

/// Bulk changes go in transactions of this many dead letters, so that none holds locks for long.
const STEP: i64 = 2000;

/// A filter as SQL. Its parameters come first.
struct Condition<'a> {
    sql: String,
    args: Vec<Arg<'a>>,
}

impl<'a> Condition<'a> {
    fn new(filter: &'a Filter, dialect: &Dialect) -> Self {
        let mut condition = Self { sql: "1 = 1".to_owned(), args: Vec::new() };
        let texts = [
            ("subscriber", &filter.subscriber),
            ("event", &filter.event),
            ("error_group", &filter.error),
        ];
        for (column, text) in texts {
            if let Some(text) = text {
                condition.and(text.as_str().into(), |place| format!("{column} = {place}"));
            }
        }
        if let Some(id) = filter.id {
            condition.and(Arg::Id(id.0), |place| format!("event_id = {place}"));
        }
        if let Some(text) = &filter.text {
            let position = dialect.position;
            condition.and(text.as_str().into(), |place| {
                format!("({position}(error, {place}) > 0 OR {position}(payload, {place}) > 0)")
            });
        }
        if let Some(before) = filter.before {
            let time = condition.place(before.time.0.into());
            condition.and(before.serial.into(), |serial| {
                format!("(failed_at, id) < ({time}, {serial})")
            });
        }
        condition
    }

    fn place(&mut self, arg: Arg<'a>) -> String {
        self.args.push(arg);
        format!("${}", self.args.len())
    }

    fn and(&mut self, arg: Arg<'a>, test: impl FnOnce(&str) -> String) {
        if matches!(arg, Arg::Text(Some(text)) if !can_be_stored(text)) {
            return self.sql.push_str(" AND 1 = 0");
        }
        let place = self.place(arg);
        self.sql = format!("{} AND {}", self.sql, test(&place));
    }
}

fn as_limit(limit: usize) -> Arg<'static> {
    i64::try_from(limit).unwrap_or(i64::MAX).into()
}

impl Shared {
    pub(super) async fn list_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> SqlResult<Vec<FailureRecord>> {
        let mut condition = Condition::new(filter, self.connections.dialect);
        let limit = condition.place(as_limit(limit));
        let sql = format!(
            "SELECT event_id, event, subscriber, published_at, attempts, error, key, payload, failed_at, id
             FROM sidework_dead_letters WHERE {} ORDER BY failed_at DESC, id DESC LIMIT {limit}",
            condition.sql
        );
        self.connections.read(&sql, &condition.args).await?.iter().map(record_of).collect()
    }

    pub(super) async fn group_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> SqlResult<Vec<ErrorGroup>> {
        let mut condition = Condition::new(filter, self.connections.dialect);
        let limit = condition.place(as_limit(limit));
        // A search reads every row, and is three times slower if the index of groups leads it there.
        let subscriber = if filter.text.is_some() { "subscriber || ''" } else { "subscriber" };
        let sql = format!(
            "SELECT {subscriber}, error_group, count(*) FROM sidework_dead_letters WHERE {}
             GROUP BY 1, 2 ORDER BY 3 DESC LIMIT {limit}",
            condition.sql
        );
        let group = |row: &Row| {
            Ok(ErrorGroup {
                subscriber: row.get(0)?,
                error: row.get(1)?,
                count: row.get::<i64>(2)? as u64,
            })
        };
        self.connections.read(&sql, &condition.args).await?.iter().map(group).collect()
    }

    /// Replays or discards the dead letters that match now, oldest first.
    pub(super) async fn clear_letters(
        &self,
        filter: &Filter,
        replays: bool,
    ) -> SqlResult<Replayed> {
        let dialect = self.connections.dialect;
        let newest = self
            .connections
            .read("SELECT coalesce(max(id), 0) FROM sidework_dead_letters", &[])
            .await?;
        let (newest, mut after) = (newest[0].get::<i64>(0)?, 0);
        let listed = (dialect.among)(&format!("SELECT value FROM {}", (dialect.list)("$1")));
        let heard =
            "s.event = l.event AND s.retired = 0 AND s.name = coalesce(l.subscriber, s.name)";
        let copy = format!(
            "INSERT INTO sidework_deliveries (subscriber, lane, priority, turn, key, event_id, published_at, payload)
             SELECT s.id, CASE WHEN l.key IS NULL THEN l.priority ELSE {} END, l.priority,
                    CASE WHEN l.key IS NOT NULL THEN {AWAITS_KEY} END, l.key, l.event_id, l.published_at, l.payload
             FROM sidework_dead_letters l CROSS JOIN sidework_subscribers s WHERE l.id {listed} AND {heard} ORDER BY l.id",
            Lane::Arriving
        );
        let mut done = Replayed::default();
        loop {
            let mut condition = Condition::new(filter, dialect);
            condition.and(after.into(), |place| format!("id > {place}"));
            condition.and(newest.into(), |place| format!("id <= {place}"));
            // The search may be long, so it is made outside the transaction.
            let search = format!(
                "SELECT id FROM sidework_dead_letters WHERE {} ORDER BY id LIMIT {STEP}",
                condition.sql
            );
            let found = ids_of(&self.connections.read(&search, &condition.args).await?)?;
            let Some(&last) = found.last() else { return Ok(done) };
            after = last;

            let mut session = self.connections.open(Access::WriteTransaction).await?;
            let can_go = if replays {
                // If its subscriber were retired before the copy, a letter would only be deleted.
                session.lock(REGISTRATION_LOCK).await?;
                format!("EXISTS (SELECT 1 FROM sidework_subscribers s WHERE {heard})")
            } else {
                "1 = 1".to_owned()
            };
            // Locked, so that of two replays at once only one sends each.
            let lock = format!(
                "SELECT id FROM sidework_dead_letters l WHERE id {listed} AND {can_go} {}",
                dialect.skip_locked
            );
            let ids = ids_of(&session.fetch(&lock, &[Arg::Ints(&found)]).await?)?;
            if replays {
                session.execute(&copy, &[Arg::Ints(&ids)]).await?;
            }
            session
                .execute(
                    &format!("DELETE FROM sidework_dead_letters WHERE id {listed}"),
                    &[Arg::Ints(&ids)],
                )
                .await?;
            session.end().await?;
            done.replayed += ids.len() as u64;
            done.skipped += (found.len() - ids.len()) as u64;
            if replays {
                self.wake(Wake::Anything);
            }
        }
    }

    /// Publishes a record, and takes it off the dead letters in the same transaction.
    pub(super) async fn resend(&self, message: &Message) -> SqlResult<Fate> {
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        let fate = session.store(&[message]).await?;
        if fate == Fate::Accepted {
            let forget = "DELETE FROM sidework_dead_letters WHERE event_id = $1 AND (subscriber = $2 OR $2 IS NULL)";
            session
                .execute(forget, &[Arg::Id(message.id.0), Arg::Text(message.subscriber.as_deref())])
                .await?;
        }
        session.end().await?;
        self.wake_for(std::iter::once(message));
        Ok(fate)
    }
}

pub(super) fn ids_of(rows: &[Row]) -> SqlResult<Vec<i64>> {
    rows.iter().map(|row| row.get(0)).collect()
}

fn record_of(row: &Row) -> SqlResult<FailureRecord> {
    Ok(FailureRecord {
        id: EventId(row.get(0)?),
        event: row.get(1)?,
        subscriber: row.get(2)?,
        published_at: Micros(row.get(3)?).into(),
        attempts: u32::try_from(row.get::<i64>(4)?).unwrap_or(u32::MAX),
        error: row.get(5)?,
        key: row.get(6)?,
        payload: Some(String::from_utf8_lossy(row.get(7)?).into_owned()),
        cursor: Cursor { time: Micros(row.get(8)?), serial: row.get(9)? },
    })
}
