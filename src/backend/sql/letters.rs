//! Dead letters in the database.

use async_trait::async_trait;

use super::batch::{self, LARGEST_BATCH, STEP};
use super::connections::{Access, PooledConnection, REGISTRATION_LOCK};
use super::driver::{Arg, Dialect, Row, SqlResult, first_column};
use super::insert::{Insert, subscribed};
use super::state::{AWAITS_KEY, RowState};
use super::wake::Wake;
use super::{SqlStore, can_be_stored, columns, insert};
use crate::backend::{Action, Applied, PublishResult, Records};
use crate::error::Result;
use crate::event::{Cursor, ErrorGroup, FailureRecord, Filter, Message};

/// A filter as SQL. Its parameters come first.
struct Condition<'a> {
    sql: String,
    args: Vec<Arg<'a>>,
}

impl<'a> Condition<'a> {
    /// `picked` is what [`SqlStore::pick_alternatives`] gave for the filter.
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

#[async_trait]
impl Records for SqlStore {
    async fn find(&self, filter: &Filter, limit: usize) -> Result<Vec<FailureRecord>> {
        self.list_letters(filter, limit).await.map_err(|error| self.operator.error(error))
    }

    async fn count_groups(&self, filter: &Filter, limit: usize) -> Result<Vec<ErrorGroup>> {
        self.group_letters(filter, limit).await.map_err(|error| self.operator.error(error))
    }

    async fn count_all(&self) -> Result<Vec<(Option<String>, u64)>> {
        let sql = "SELECT subscriber, count(*) FROM sidework_dead_letters GROUP BY subscriber";
        let count = |row: &Row| Ok((row.get(0)?, row.get::<i64>(1)? as u64));
        let counts =
            self.operator.read(sql, &[]).await.and_then(|rows| rows.iter().map(count).collect());
        counts.map_err(|error| self.operator.error(error))
    }

    async fn apply(&self, filter: &Filter, action: Action) -> Result<Applied> {
        self.apply_to_all(filter, action).await.map_err(|error| self.operator.error(error))
    }

    async fn resend(&self, message: Message) -> Result<PublishResult> {
        insert::check(&message)?;
        if !can_be_stored(&message.event)
            || !message.subscriber.as_deref().is_none_or(can_be_stored)
        {
            return Ok(PublishResult::Unheard);
        }
        let failed = |error| self.operator.error(error);
        let mut connection = self.operator.open(Access::Transaction).await.map_err(failed)?;
        let result = insert_and_forget(&mut connection, &message).await.map_err(failed)?;
        let committed = connection.commit().await;
        committed.map_err(|error| failed(error).maybe_stored(connection.has_lost_answer))?;
        self.common.wakes.wake_for([&message]);
        Ok(result)
    }
}

impl SqlStore {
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

    async fn list_letters(&self, filter: &Filter, limit: usize) -> SqlResult<Vec<FailureRecord>> {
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
                "SELECT {} FROM sidework_dead_letters WHERE {} {} {newest}",
                columns::of_dead_letter(),
                dialect.row,
                (dialect.among)(&dialect.within_bytes(&next, most_bytes))
            );
            let rows = self.operator.read(&sql, &condition.args).await?;
            let page = rows.iter().map(columns::read_dead_letter).collect::<SqlResult<Vec<_>>>()?;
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

    async fn group_letters(&self, filter: &Filter, limit: usize) -> SqlResult<Vec<ErrorGroup>> {
        let picked = self.pick_alternatives(filter).await?;
        let mut condition = Condition::new(filter, &picked, self.operator.dialect);
        let limit = condition.place(as_limit(limit));
        // A search reads every row, and is three times slower if the index of groups leads it
        // there.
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
    async fn apply_to_all(&self, filter: &Filter, action: Action) -> SqlResult<Applied> {
        let newest = "SELECT coalesce(max(id), 0) FROM sidework_dead_letters";
        let newest: i64 = self.operator.read(newest, &[]).await?[0].get(0)?;
        let picked = self.pick_alternatives(filter).await?;
        let (mut applied, mut after) = (Applied::default(), 0);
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
            let Some(&(last, _)) = found.last() else { return Ok(applied) };
            after = last;
            // In small transactions, so that none holds locks for long.
            for step in batch::split(&found, LARGEST_BATCH / 4, |(_, size)| *size) {
                let ids: Vec<_> = step.iter().map(|(id, _)| *id).collect();
                let cleared = self.apply_to_some(&ids, action).await?;
                applied.done += cleared as u64;
                applied.skipped += (ids.len() - cleared) as u64;
            }
        }
    }

    async fn apply_to_some(&self, ids: &[i64], action: Action) -> SqlResult<usize> {
        let mut connection = self.operator.open(Access::Transaction).await?;
        let replays = action == Action::Replay;
        let (listed, heard) =
            (connection.dialect.listed("$1"), subscribed("l.event", "l.subscriber"));
        let can_go = if replays {
            // If its subscriber were retired before the copy, the dead letter would be deleted and
            // not replayed.
            connection.lock(&[REGISTRATION_LOCK]).await?;
            format!("EXISTS (SELECT 1 FROM sidework_subscribers s WHERE {heard})")
        } else {
            "1 = 1".to_owned()
        };
        // Locked, so that of two replays at once only one sends each.
        let lock = format!(
            "SELECT id FROM sidework_dead_letters l WHERE id {listed} AND {can_go} {}",
            connection.dialect.skip_locked
        );
        let ids: Vec<i64> = first_column(&connection.fetch(&lock, &[Arg::Ints(ids)]).await?)?;
        if replays {
            // Rows keep their times, so that a delayed one gets the place in its key's order that
            // it had.
            let copy = format!(
                "INSERT INTO sidework_deliveries (subscriber, lane, turn, stored_at, due_at, {})
                 SELECT s.id, CASE WHEN l.due_at IS NOT NULL THEN {} WHEN l.key IS NOT NULL THEN {} ELSE l.priority END,
                        CASE WHEN l.key IS NOT NULL AND l.due_at IS NULL THEN {AWAITS_KEY} END,
                        CASE WHEN l.key IS NOT NULL THEN coalesce(l.stored_at, l.published_at) END,
                        l.due_at, {}
                 FROM sidework_dead_letters l CROSS JOIN sidework_subscribers s
                 WHERE l.id {listed} AND {heard} ORDER BY l.id",
                columns::carried(""),
                RowState::Deferred,
                RowState::Arriving,
columns::carried("l.")
            );
            connection.execute(&copy, &[Arg::Ints(&ids)]).await?;
        }
        let delete = format!("DELETE FROM sidework_dead_letters WHERE id {listed}");
        connection.execute(&delete, &[Arg::Ints(&ids)]).await?;
        connection.end().await?;
        if replays {
            self.common.wakes.wake(Wake::Anything);
        }
        Ok(ids.len())
    }
}

/// Publishes a record, and deletes the dead letters that it stands for.
async fn insert_and_forget(
    connection: &mut PooledConnection,
    message: &Message,
) -> SqlResult<PublishResult> {
    let result = Insert::new(&[message], "").run(connection).await?[0];
    if result == PublishResult::Accepted {
        // One run stands for one dead letter of each subscriber, though several may share an id:
        // that with the same payload, or else the oldest, as the record may have been corrected.
        let forget = "DELETE FROM sidework_dead_letters WHERE id IN (
                SELECT coalesce(min(CASE WHEN payload = $4 THEN id END), min(id)) FROM sidework_dead_letters
                WHERE event_id = $1 AND event = $2 AND (subscriber = $3 OR $3 IS NULL) GROUP BY subscriber)";
        let Message { envelope, event, subscriber, payload, .. } = message;
        let args = [
            Arg::Id(envelope.id.0),
            Arg::from(&**event),
            Arg::Text(subscriber.as_deref()),
            Arg::from(&**payload),
        ];
        connection.execute(forget, &args).await?;
    }
    Ok(result)
}
