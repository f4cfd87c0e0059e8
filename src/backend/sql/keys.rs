//! Deliveries that wait for their key.
//!
//! # Invariants
//!
//! 1. A key has at most one holder. Every step here runs under the subscriber's lock.
//! 2. Waiters get the key in the order of their ids, with delayed ones merged in by the time at
//!    which they fell due. A new holder gets a new id: it joins the back of the ready rows, so no
//!    deep key starves another.
//! 3. Every blocked waiter has an id above its holder's `key_cursor`, or else a `fell_due_at`. So
//!    the search for the next holder can start there, and skip the index entries of finished
//!    deliveries, which PostgreSQL keeps for as long as any older transaction is open.

use std::collections::BTreeMap;

use super::batch::STEP;
use super::connections::PooledConnection;
use super::driver::{Arg, Dialect, Row, SqlResult, Table};
use super::state::{AWAITS_KEY, HOLDS_KEY, RowState};

/// Whom to wake: pairs of a subscriber's id and a state that its rows have entered.
pub(super) type Entered = Vec<(i64, RowState)>;

/// A key that has no holder.
struct FreeKey {
    subscriber: i64,
    key: String,
}

/// The work on keys in one transaction, which holds the locks of their subscribers.
pub(super) struct Keys<'a> {
    pub(super) connection: &'a mut PooledConnection,
    /// For the wakes after the commit.
    pub(super) entered: Entered,
}

impl Keys<'_> {
    /// Moves a batch of `Arriving` rows to `Blocked`, and gives them the free keys. A subscriber
    /// that may have more of them is added to `entered`.
    pub(super) async fn admit_arrivals(
        &mut self,
        subscribers: &[i64],
        bytes: usize,
    ) -> SqlResult<()> {
        let connection = &mut *self.connection;
        let dialect = connection.dialect;
        let mut count = (STEP / subscribers.len()).max(1) as i64;
        let next = format!(
            "SELECT {} FROM sidework_deliveries WHERE subscriber = r.value AND lane = {} ORDER BY id LIMIT $2",
            dialect.row,
            RowState::Arriving
        );
        let arrivals = (dialect.among)(&(dialect.each)(&(dialect.list)("$1"), &next));
        // An update in SQLite copies the payload. PostgreSQL keeps a large one apart from its row.
        if dialect.is_file {
            let largest = format!(
                "SELECT coalesce(max(octet_length(payload)), 0) FROM sidework_deliveries WHERE id {arrivals}"
            );
            let rows = connection.fetch(&largest, &[Arg::Ints(subscribers), count.into()]).await?;
            count = (bytes as i64 / rows[0].get::<i64>(0)?.max(1)).clamp(1, count);
        }
        let block = format!(
            "UPDATE sidework_deliveries SET lane = {} WHERE {} {arrivals} RETURNING subscriber, key, id",
            RowState::Blocked,
            dialect.row,
        );
        let mut ids_by_key = BTreeMap::<(i64, String), Vec<i64>>::new();
        let mut moved = BTreeMap::<i64, i64>::new();
        for row in connection.fetch(&block, &[Arg::Ints(subscribers), count.into()]).await? {
            let subscriber = row.get(0)?;
            ids_by_key.entry((subscriber, row.get(1)?)).or_default().push(row.get(2)?);
            *moved.entry(subscriber).or_default() += 1;
        }
        // SQLite takes a key that is not UTF-8 from another program. It must be stored as it was
        // read.
        for ((_, key), ids) in &ids_by_key {
            if dialect.is_file && key.contains(char::REPLACEMENT_CHARACTER) {
                let sql = format!(
                    "UPDATE sidework_deliveries SET key = $1 WHERE id {}",
                    dialect.listed("$2")
                );
                connection.execute(&sql, &[key.as_str().into(), Arg::Ints(ids)]).await?;
            }
        }
        let free = Self::check_holders(connection, ids_by_key).await?;
        if !free.is_empty() {
            let table = Table::default()
                .ints("subscriber", free.iter().map(|free| free.subscriber))
                .texts("key", free.iter().map(|free| free.key.as_str()));
            let keys = format!(
                "SELECT r.subscriber, r.key, 0 AS after FROM {}",
                (dialect.table)(1, &table)
            );
            let next =
                connection.fetch(&next_holders(dialect, &keys), &[Arg::Table(&table)]).await?;
            self.pass_on(&next).await?;
        }
        let full = moved.into_iter().filter(|(_, rows)| *rows == count);
        self.entered.extend(full.map(|(subscriber, _)| (subscriber, RowState::Arriving)));
        Ok(())
    }

    /// Finds which keys of newly blocked deliveries are free, and restores invariant 3 for the
    /// others.
    async fn check_holders(
        connection: &mut PooledConnection,
        ids_by_key: BTreeMap<(i64, String), Vec<i64>>,
    ) -> SqlResult<Vec<FreeKey>> {
        if ids_by_key.is_empty() {
            return Ok(Vec::new());
        }
        let dialect = connection.dialect;
        let keys = Table::default()
            .ints("subscriber", ids_by_key.keys().map(|(subscriber, _)| *subscriber))
            .texts("key", ids_by_key.keys().map(|(_, key)| key.as_str()));
        // The newest entry: the current holder's id is above those of all earlier holders.
        let holders = format!(
            "SELECT (SELECT coalesce(key_cursor, 0) FROM sidework_deliveries d
                 WHERE d.subscriber = r.subscriber AND d.key = r.key AND turn = {HOLDS_KEY}
                 ORDER BY d.id DESC LIMIT 1)
         FROM {}",
            (dialect.table)(1, &keys)
        );
        let cursors = connection.fetch(&holders, &[Arg::Table(&keys)]).await?;
        let (mut free, mut late) = (Vec::new(), Vec::new());
        for (((subscriber, key), ids), row) in ids_by_key.into_iter().zip(cursors) {
            match row.get::<Option<i64>>(0)? {
                None => free.push(FreeKey { subscriber, key }),
                // Rows at or below the cursor committed after higher ids had held the key.
                Some(cursor) => {
                    late.extend(
                        ids.into_iter().filter(|&id| id <= cursor).map(|id| (subscriber, id)),
                    );
                }
            }
        }
        if !late.is_empty() {
            let late = Table::of_deliveries(dialect, late.iter().copied());
            let sql = format!(
                "UPDATE sidework_deliveries AS d SET fell_due_at = coalesce(fell_due_at, 0) FROM {}
             WHERE d.{} = m.found",
                dialect.located(&(dialect.table)(1, &late), &RowState::Blocked.to_string()),
                dialect.row
            );
            connection.execute(&sql, &[Arg::Table(&late)]).await?;
        }
        Ok(free)
    }

    /// Gives the keys to the deliveries that [`next_holders`] has found.
    pub(super) async fn pass_on(&mut self, next: &[Row]) -> SqlResult<()> {
        let Self { connection, entered } = self;
        let (mut waiters, mut delayed) = (Vec::new(), Vec::new());
        for row in next {
            let (subscriber, id, lane): (i64, i64, i64) = (row.get(0)?, row.get(1)?, row.get(2)?);
            match row.get::<Option<i64>>(4)? {
                Some(cursor) => delayed.push(((subscriber, id), lane, cursor)),
                // A row with a lower id may have arrived since, below the cursor. `admit_arrivals`
                // finds both.
                None if lane == RowState::Arriving.number() => {
                    entered.push((subscriber, RowState::Arriving));
                    continue;
                }
                None => waiters.push((subscriber, id)),
            }
            entered
                .extend(RowState::from_number(row.get(3)?).map(|priority| (subscriber, priority)));
        }
        let set = |cursor| {
            format!(
                "lane = priority, turn = {HOLDS_KEY}, due_at = NULL, fell_due_at = NULL, key_cursor = {cursor}"
            )
        };
        delayed.sort_unstable();
        let table = Table::of_deliveries(connection.dialect, delayed.iter().map(|(it, ..)| *it))
            .ints("old_lane", delayed.iter().map(|(_, lane, _)| *lane))
            .ints("after", delayed.iter().map(|(.., cursor)| *cursor));
        connection.renumber(&table, "r.old_lane", &set("m.after")).await?;
        waiters.sort_unstable();
        let table = Table::of_deliveries(connection.dialect, waiters.iter().copied());
        connection.renumber(&table, &RowState::Blocked.to_string(), &set("d.id")).await
    }
}

/// What [`next_holders`] needs of a holder that has ended.
pub(super) const OF_HOLDER: &str = "subscriber, key, coalesce(key_cursor, 0) AS after";

/// The query for [`Keys::pass_on`]: whose turn it is, for each `subscriber`, `key` and cursor
/// `after` that the statement `keys` gives.
pub(super) fn next_holders(dialect: &Dialect, keys: &str) -> String {
    let Dialect { row, now, .. } = dialect;
    let of_key = format!(
        "SELECT {row} FROM sidework_deliveries d WHERE d.subscriber = r.subscriber AND d.key = r.key"
    );
    // The search starts at the last holder's own index entries, so that PostgreSQL marks them as
    // dead and clears them cheaply.
    let first = |after| {
        format!("({of_key} AND turn = {AWAITS_KEY} AND d.id >= {after} ORDER BY d.id LIMIT 1)")
    };
    // A process of format 1 does not keep invariant 3, so the last search starts at the beginning.
    let first = format!("coalesce({}, {})", first("r.after"), first("0"));
    // The conditions are those of the index, word for word.
    let delayed = format!(
        "({of_key} AND d.key IS NOT NULL AND coalesce(turn, 1) = 1 AND coalesce(fell_due_at, due_at) IS NOT NULL
          ORDER BY coalesce(fell_due_at, due_at), d.id LIMIT 1)"
    );
    let due = "coalesce(t.fell_due_at, t.due_at)";
    let delayed_if_first = format!(
        "SELECT t.{row} FROM sidework_deliveries t WHERE t.{row} = k.delayed_row AND {due} <= {now}
           AND (SELECT count(*) FROM sidework_deliveries f WHERE f.{row} = k.first_row
                  AND (f.lane = {} OR coalesce(f.fell_due_at, f.stored_at, f.published_at) <= {due})) = 0",
        RowState::Arriving
    );
    format!(
        "WITH r AS ({keys}),
              k AS MATERIALIZED (SELECT r.after, {first} AS first_row, {delayed} AS delayed_row FROM r)
         SELECT h.subscriber, h.id, h.lane, h.priority,
                CASE WHEN h.{row} = k.first_row THEN NULL ELSE k.after END
         FROM k CROSS JOIN sidework_deliveries h
         WHERE h.{row} = CASE WHEN k.delayed_row IS NULL THEN k.first_row
                              ELSE coalesce(({delayed_if_first}), k.first_row) END"
    )
}
