//! Dead letters in the database.

use std::time::SystemTime;

use super::batch::{self, LARGEST_BATCH, STEP};
use super::connections::{Access, REGISTRATION_LOCK};
use super::driver::{Arg, Dialect, Row, SqlResult, first_column};
use super::insert::{Insert, subscribed};
use super::lane::{AWAITS_KEY, Lane};
use super::wake::Wake;
use super::{Shared, can_be_stored};
use crate::bus::{
    Cursor, ErrorGroup, EventId, FailureRecord, Fate, Filter, Message, Micros, Replayed,
};

/// A filter as SQL. Its parameters come first.
struct Condition<'a> {
    sql: String,
    args: Vec<Arg<'a>>,
}

impl<'a> Condition<'a> {
    /// `picked` is what [`Shared::pick_alternatives`] gave for the filter.
    fn new(filter: &'a Filter, picked: &'a Option<Vec<i64>>, dialect: &Dialect) -> Self {
        let mut condition = Self { sql: "1 = 1".to_owned(), args: Vec::new() };
        if let Some(ids) = picked {
            condition.and(Arg::Ints(ids), |place| format!("id {}", dialect.listed(place)));
        }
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
        for (cursor, test) in [(filter.before, "<"), (filter.until, "<="), (filter.at, "=")] {
            if let Some(Cursor { time, serial }) = cursor {
                let time = condition.place(time.0.into());
                condition.and(serial.into(), |id| format!("(failed_at, id) {test} ({time}, {id})"));
            }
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
    /// The ids that a filter's alternatives pick, if it has any. Each is a query of its own, since
    /// planners do badly with thousands of them in one.
    async fn pick_alternatives(&self, filter: &Filter) -> SqlResult<Option<Vec<i64>>> {
        let Some(alternatives) = &filter.any else { return Ok(None) };
        let mut ids = Vec::new();
        for each in alternatives {
            let picked = Box::pin(self.pick_alternatives(each)).await?;
            let Condition { sql, args } = Condition::new(each, &picked, self.operator.dialect);
            let sql = format!("SELECT id FROM sidework_dead_letters WHERE {sql}");
            ids.extend(first_column::<i64>(&self.operator.read(&sql, &args).await?)?);
        }
        Ok(Some(ids))
    }

    pub(super) async fn count_letters(&self) -> SqlResult<Vec<(Option<String>, u64)>> {
        let sql = "SELECT subscriber, count(*) FROM sidework_dead_letters GROUP BY subscriber";
        let count = |row: &Row| Ok((row.get(0)?, row.get::<i64>(1)? as u64));
        self.operator.read(sql, &[]).await?.iter().map(count).collect()
    }

    pub(super) async fn list_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> SqlResult<Vec<FailureRecord>> {
        let (dialect, picked) = (self.operator.dialect, self.pick_alternatives(filter).await?);
        let (mut filter, mut records) = (filter.clone(), Vec::new());
        let mut bytes_left = filter.page_bytes.unwrap_or(usize::MAX);
        while records.len() < limit && bytes_left > 0 {
            let (count, bytes) = ((limit - records.len()).min(STEP), bytes_left.min(LARGEST_BATCH));
            let mut condition = Condition::new(&filter, &picked, dialect);
            let [most, most_bytes] = [count, bytes].map(|most| condition.place(as_limit(most)));
            let newest = "ORDER BY failed_at DESC, id DESC";
            let next =
                format!("FROM sidework_dead_letters WHERE {} {newest} LIMIT {most}", condition.sql);
            let sql = format!(
                "SELECT event_id, event, subscriber, published_at, attempts, error, key, payload,
                        failed_at, id, CASE WHEN due_at > failed_at THEN due_at END
                 FROM sidework_dead_letters WHERE {} {} {newest}",
                dialect.row,
                (dialect.among)(&dialect.within_bytes(&next, most_bytes))
            );
            let rows = self.operator.read(&sql, &condition.args).await?;
            let page = rows.iter().map(record_of).collect::<SqlResult<Vec<_>>>()?;
            let size: usize = page.iter().map(FailureRecord::payload_size).sum();
            let is_last = page.len() < count && size < bytes;
            filter.before = page.last().map(|record| record.cursor);
            bytes_left = bytes_left.saturating_sub(size);
            records.extend(page);
            if is_last {
                break;
            }
        }
        Ok(records)
    }

    pub(super) async fn group_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> SqlResult<Vec<ErrorGroup>> {
        let picked = self.pick_alternatives(filter).await?;
        let mut condition = Condition::new(filter, &picked, self.operator.dialect);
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
        self.operator.read(&sql, &condition.args).await?.iter().map(group).collect()
    }

    /// Replays or discards the dead letters that match now, oldest first.
    pub(super) async fn clear_letters(
        &self,
        filter: &Filter,
        replays: bool,
    ) -> SqlResult<Replayed> {
        let newest = "SELECT coalesce(max(id), 0) FROM sidework_dead_letters";
        let newest: i64 = self.operator.read(newest, &[]).await?[0].get(0)?;
        let picked = self.pick_alternatives(filter).await?;
        let (mut done, mut after) = (Replayed::default(), 0);
        loop {
            let mut condition = Condition::new(filter, &picked, self.operator.dialect);
            condition.and(after.into(), |place| format!("id > {place}"));
            condition.and(newest.into(), |place| format!("id <= {place}"));
            // The search may be long, so it is made outside the transaction.
            let search = format!(
                "SELECT id, octet_length(payload) FROM sidework_dead_letters WHERE {} ORDER BY id LIMIT {STEP}",
                condition.sql
            );
            let rows = self.operator.read(&search, &condition.args).await?;
            let found = rows.iter().map(|row| Ok((row.get(0)?, row.get::<i64>(1)? as usize)));
            let found: Vec<(i64, usize)> = found.collect::<SqlResult<_>>()?;
            let Some(&(last, _)) = found.last() else { return Ok(done) };
            after = last;
            // In small transactions, so that none holds locks for long.
            for step in batch::split(&found, LARGEST_BATCH / 4, |(_, size)| *size) {
                let ids: Vec<_> = step.iter().map(|(id, _)| *id).collect();
                let cleared = self.clear_some(&ids, replays).await?;
                done.replayed += cleared as u64;
                done.skipped += (ids.len() - cleared) as u64;
            }
        }
    }

    async fn clear_some(&self, ids: &[i64], replays: bool) -> SqlResult<usize> {
        let mut session = self.operator.open(Access::Transaction).await?;
        let (listed, heard) = (session.dialect.listed("$1"), subscribed("l.event", "l.subscriber"));
        let can_go = if replays {
            // If its subscriber were retired before the copy, a letter would only be deleted.
            session.lock(&[REGISTRATION_LOCK]).await?;
            format!("EXISTS (SELECT 1 FROM sidework_subscribers s WHERE {heard})")
        } else {
            "1 = 1".to_owned()
        };
        // Locked, so that of two replays at once only one sends each.
        let lock = format!(
            "SELECT id FROM sidework_dead_letters l WHERE id {listed} AND {can_go} {}",
            session.dialect.skip_locked
        );
        let ids: Vec<i64> = first_column(&session.fetch(&lock, &[Arg::Ints(ids)]).await?)?;
        if replays {
            // Their own times, so that a delayed one gets the place in its key's order that it had.
            let copy = format!(
                "INSERT INTO sidework_deliveries
                     (subscriber, lane, priority, turn, stored_at, due_at, key, event_id, published_at, payload)
                 SELECT s.id, CASE WHEN l.due_at IS NOT NULL THEN {} WHEN l.key IS NOT NULL THEN {} ELSE l.priority END,
                        l.priority, CASE WHEN l.key IS NOT NULL AND l.due_at IS NULL THEN {AWAITS_KEY} END,
                        CASE WHEN l.key IS NOT NULL THEN coalesce(l.stored_at, l.published_at) END,
                        l.due_at, l.key, l.event_id, l.published_at, l.payload
                 FROM sidework_dead_letters l CROSS JOIN sidework_subscribers s
                 WHERE l.id {listed} AND {heard} ORDER BY l.id",
                Lane::Deferred,
                Lane::Arriving
            );
            session.execute(&copy, &[Arg::Ints(&ids)]).await?;
        }
        let delete = format!("DELETE FROM sidework_dead_letters WHERE id {listed}");
        session.execute(&delete, &[Arg::Ints(&ids)]).await?;
        session.end().await?;
        if replays {
            self.wake(Wake::Anything);
        }
        Ok(ids.len())
    }

    /// Publishes a record, and takes it off the dead letters in the same transaction.
    pub(super) async fn resend(&self, message: &Message) -> SqlResult<Fate> {
        let mut session = self.operator.open(Access::Transaction).await?;
        let fate = Insert::new(&[message], "").run(&mut session).await?[0];
        if fate == Fate::Accepted {
            // One run stands for one dead letter of each subscriber, though several may share an id:
            // that with the same payload, or else the oldest, as the record may have been corrected.
            let forget = "DELETE FROM sidework_dead_letters WHERE id IN (
                SELECT coalesce(min(CASE WHEN payload = $4 THEN id END), min(id)) FROM sidework_dead_letters
                WHERE event_id = $1 AND event = $2 AND (subscriber = $3 OR $3 IS NULL) GROUP BY subscriber)";
            let Message { id, event, subscriber, payload, .. } = message;
            let args = [
                Arg::Id(id.0),
                Arg::from(&**event),
                Arg::Text(subscriber.as_deref()),
                Arg::from(&**payload),
            ];
            session.execute(forget, &args).await?;
        }
        session.end().await?;
        self.wake_for(std::iter::once(message));
        Ok(fate)
    }
}

fn record_of(row: &Row) -> SqlResult<FailureRecord> {
    Ok(FailureRecord {
        id: EventId(row.get(0)?),
        event: row.get(1)?,
        subscriber: row.get(2)?,
        other_subscribers: Vec::new(),
        published_at: Micros(row.get(3)?).into(),
        due_at: row.get::<Option<i64>>(10)?.map(|time| SystemTime::from(Micros(time))),
        attempts: u32::try_from(row.get::<i64>(4)?).unwrap_or(u32::MAX),
        error: row.get(5)?,
        key: row.get(6)?,
        payload: row.get(7)?,
        cursor: Cursor { time: Micros(row.get(8)?), serial: row.get(9)? },
    })
}
