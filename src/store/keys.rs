//! Deliveries that wait for their key.
//!
//! # Invariants
//!
//! 1. A key has at most one holder. Every step here runs under the subscriber's lock.
//! 2. Waiters get the key in the order of their ids, with delayed ones merged in by the time at
//!    which they fell due. A new holder gets a new id: it joins the back of its lane, so no deep key
//!    starves another.
//! 3. Every blocked waiter has an id above its holder's `key_cursor`, or else a `fell_due_at`. So the
//!    search for the next holder can start there, and skip the index entries of finished deliveries,
//!    which PostgreSQL keeps for as long as any older transaction is open.

use std::collections::BTreeMap;

use super::batch::STEP;
use super::connections::Session;
use super::driver::{Arg, Dialect, Row, SqlResult, Table};
use super::lane::{AWAITS_KEY, HOLDS_KEY, Lane};

/// Subscribers, by their ids, and lanes that deliveries of theirs have entered.
pub(super) type Entered = Vec<(i64, Lane)>;

/// A key that has no holder.
pub(super) struct FreeKey {
    subscriber: i64,
    key: String,
    cursor: i64,
}

impl FreeKey {
    /// What [`Self::read`] needs of a holder that has been deleted.
    pub(super) const COLUMNS: &str = "subscriber, key, coalesce(key_cursor, 0)";

    pub(super) fn read(row: &Row) -> SqlResult<Option<Self>> {
        let (subscriber, cursor) = (row.get(0)?, row.get(2)?);
        Ok(row.get::<Option<String>>(1)?.map(|key| Self { subscriber, key, cursor }))
    }
}

/// Blocks the first `bytes` of each subscriber's arrivals, and gives free keys to them. A subscriber
/// that may have more arrivals is among those entered.
pub(super) async fn sort_arrivals(
    session: &mut Session,
    subscribers: &[i64],
    bytes: usize,
) -> SqlResult<Entered> {
    let dialect = session.dialect;
    let count = (STEP / subscribers.len()).max(1);
    let next = format!(
        "FROM sidework_deliveries WHERE subscriber = r.value AND lane = {} ORDER BY id LIMIT $2",
        Lane::Arriving
    );
    let arrivals = (dialect.each)(&(dialect.list)("$1"), &dialect.within_bytes(&next, "$3"));
    let block = format!(
        "UPDATE sidework_deliveries SET lane = {} WHERE {} {}
         RETURNING subscriber, key, id, octet_length(payload)",
        Lane::Blocked,
        dialect.row,
        (dialect.among)(&arrivals)
    );
    let args = [Arg::Ints(subscribers), (count as i64).into(), (bytes as i64).into()];
    let mut ids_by_key = BTreeMap::<(i64, String), Vec<i64>>::new();
    let mut moved = BTreeMap::<i64, (usize, usize)>::new();
    for row in session.fetch(&block, &args).await? {
        let subscriber = row.get(0)?;
        ids_by_key.entry((subscriber, row.get(1)?)).or_default().push(row.get(2)?);
        let (rows, size) = moved.entry(subscriber).or_default();
        (*rows, *size) = (*rows + 1, *size + row.get::<i64>(3)? as usize);
    }
    let free = check_holders(session, ids_by_key).await?;
    let mut entered = pass_on(session, &free).await?;
    let full = moved.into_iter().filter(|(_, (rows, size))| *rows == count || *size >= bytes);
    entered.extend(full.map(|(subscriber, _)| (subscriber, Lane::Arriving)));
    Ok(entered)
}

/// Finds which keys of newly blocked deliveries are free, and restores invariant 3 for the others.
async fn check_holders(
    session: &mut Session,
    ids_by_key: BTreeMap<(i64, String), Vec<i64>>,
) -> SqlResult<Vec<FreeKey>> {
    if ids_by_key.is_empty() {
        return Ok(Vec::new());
    }
    let dialect = session.dialect;
    let keys = Table::default()
        .ints("subscriber", ids_by_key.keys().map(|(subscriber, _)| *subscriber))
        .texts("key", ids_by_key.keys().map(|(_, key)| key.as_str()));
    // From the end: a living holder's id is above those of all that it followed.
    let holders = format!(
        "SELECT (SELECT coalesce(key_cursor, 0) FROM sidework_deliveries d
                 WHERE d.subscriber = r.subscriber AND d.key = r.key AND turn = {HOLDS_KEY}
                 ORDER BY d.id DESC LIMIT 1)
         FROM {}",
        (dialect.table)(1, &keys)
    );
    let cursors = session.fetch(&holders, &[Arg::Table(&keys)]).await?;
    let (mut free, mut late) = (Vec::new(), Vec::new());
    for (((subscriber, key), ids), row) in ids_by_key.into_iter().zip(cursors) {
        match row.get::<Option<i64>>(0)? {
            None => free.push(FreeKey { subscriber, key, cursor: 0 }),
            // Their transaction committed after others with higher ids had had their turn.
            Some(cursor) => {
                late.extend(ids.into_iter().filter(|&id| id <= cursor).map(|id| (subscriber, id)));
            }
        }
    }
    if !late.is_empty() {
        let late = Table::of_deliveries(dialect, late.iter().copied());
        let sql = format!(
            "UPDATE sidework_deliveries AS d SET fell_due_at = coalesce(fell_due_at, 0) FROM {}
             WHERE d.{} = m.found",
            dialect.located(&(dialect.table)(1, &late), &Lane::Blocked.to_string()),
            dialect.row
        );
        session.execute(&sql, &[Arg::Table(&late)]).await?;
    }
    Ok(free)
}

/// Gives each of these keys to the delivery whose turn it is.
pub(super) async fn pass_on(session: &mut Session, keys: &[FreeKey]) -> SqlResult<Entered> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let dialect = session.dialect;
    let table = Table::default()
        .ints("subscriber", keys.iter().map(|free| free.subscriber))
        .texts("key", keys.iter().map(|free| free.key.as_str()))
        .ints("after", keys.iter().map(|free| free.cursor));
    let (mut holders, mut entered) = (Vec::new(), Vec::new());
    for row in session.fetch(&candidates(dialect, &table), &[Arg::Table(&table)]).await? {
        let (subscriber, cursor) = (row.get(0)?, row.get(1)?);
        let (first, delayed) = (Candidate::read(&row, 3)?, Candidate::read(&row, 7)?);
        let now: i64 = row.get(2)?;
        let deadline = first.map_or(now + 1, |first| first.time.min(now + 1));
        match (first, delayed.filter(|delayed| delayed.time < deadline)) {
            // One with a lower id may have arrived since, below the cursor. Sorting finds both.
            (Some(Candidate { lane: Lane::Arriving, .. }), _) => {
                entered.push((subscriber, Lane::Arriving));
            }
            (_, Some(delayed)) => holders.push((subscriber, delayed, cursor)),
            (Some(first), None) => holders.push((subscriber, first, first.id)),
            (None, None) => {}
        }
    }
    holders.sort_unstable_by_key(|(_, holder, _)| holder.id);
    let moved = Table::of_deliveries(dialect, holders.iter().map(|(of, it, _)| (*of, it.id)))
        .ints("old_lane", holders.iter().map(|(_, holder, _)| holder.lane as i64))
        .ints("after", holders.iter().map(|(.., cursor)| *cursor));
    let set = format!(
        "lane = priority, turn = {HOLDS_KEY}, due_at = NULL, fell_due_at = NULL, key_cursor = m.after"
    );
    session.line_up(&moved, "r.old_lane", &set).await?;
    entered.extend(holders.iter().map(|(subscriber, holder, _)| (*subscriber, holder.priority)));
    Ok(entered)
}

/// For each key: its first waiter by id, and its first delayed delivery by time.
fn candidates(dialect: &Dialect, keys: &Table<'_>) -> String {
    let Dialect { row, now, .. } = dialect;
    let of_key = format!(
        "SELECT {row} FROM sidework_deliveries d WHERE d.subscriber = r.subscriber AND d.key = r.key"
    );
    let first = |after| {
        format!("({of_key} AND turn = {AWAITS_KEY} AND d.id > {after} ORDER BY d.id LIMIT 1)")
    };
    // The conditions are those of the index, word for word.
    let delayed = format!(
        "({of_key} AND d.key IS NOT NULL AND coalesce(turn, 1) = 1 AND coalesce(fell_due_at, due_at) IS NOT NULL
          ORDER BY coalesce(fell_due_at, due_at), d.id LIMIT 1)"
    );
    // A process of format 1 does not keep invariant 3, so the last search starts at the beginning.
    format!(
        "WITH k AS MATERIALIZED (
             SELECT r.subscriber, r.after, coalesce({}, {}) AS first_row, {delayed} AS delayed_row FROM {}
         )
         SELECT k.subscriber, k.after, {now},
                f.id, f.lane, f.priority, coalesce(f.fell_due_at, f.stored_at, f.published_at),
                t.id, t.lane, t.priority, coalesce(t.fell_due_at, t.due_at)
         FROM k LEFT JOIN sidework_deliveries f ON f.{row} = k.first_row
                LEFT JOIN sidework_deliveries t ON t.{row} = k.delayed_row",
        first("r.after"),
        first("0"),
        (dialect.table)(1, keys)
    )
}

/// A delivery that may be next to hold its key.
#[derive(Clone, Copy)]
struct Candidate {
    id: i64,
    lane: Lane,
    priority: Lane,
    /// When it took its place in the key's order, or will.
    time: i64,
}

impl Candidate {
    fn read(row: &Row, column: usize) -> SqlResult<Option<Self>> {
        let Some(id) = row.get(column)? else { return Ok(None) };
        let lane =
            |column| Ok::<_, sqlx::Error>(Lane::numbered(row.get(column)?).unwrap_or(Lane::Normal));
        let time = row.get(column + 3)?;
        Ok(Some(Self { id, lane: lane(column + 1)?, priority: lane(column + 2)?, time }))
    }
}
