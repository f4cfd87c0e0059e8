//! Writing a batch of results: a statement or two for each kind, whatever their values.

use std::collections::BTreeSet;

use super::connections::PooledConnection;
use super::driver::{Arg, Dialect, Row, SqlResult, Table};
use super::feed::PendingResult;
use super::keys::{self, Entered, Keys};
use super::state::RowState;
use super::{columns, micros};
use crate::event::{ErrorGroup, Verdict};

/// Writing a result twice does no harm, since the answer to a commit can be lost.
pub(super) async fn write(
    connection: &mut PooledConnection,
    results: &[PendingResult],
) -> SqlResult<Entered> {
    let keyed = results.iter().filter(|result| result.frees_key());
    let locks: Vec<_> = keyed.map(|result| result.receipt.subscriber).collect();
    if !locks.is_empty() {
        connection.lock(&locks).await?;
    }
    let (mut entered, mut next_holders) = (Vec::new(), Vec::new());
    // One owner, unless the lease was lost meanwhile.
    let owners: BTreeSet<_> = results
        .chunk_by(|a, b| a.receipt.owner == b.receipt.owner)
        .map(|run| run[0].receipt.owner)
        .collect();
    for owner in owners {
        let (mut ended, mut dead, mut retried, mut returned) = (vec![], vec![], vec![], vec![]);
        for result in results.iter().filter(|result| result.receipt.owner == owner) {
            let delivery = (result.receipt.subscriber, result.receipt.id);
            match &result.verdict {
                Verdict::Done => ended.push(delivery),
                Verdict::Dead { attempts, error } => {
                    dead.push(NewDeadLetter { delivery, attempts: Some(*attempts), error });
                    ended.push(delivery);
                }
                Verdict::Retry { attempts, delay } => {
                    retried.push((delivery, i64::from(*attempts), micros(*delay)));
                }
                Verdict::Return => returned.push((delivery, result.receipt.claim)),
            }
        }
        let rows = ExpectedRows { state: RowState::Claimed, owner };
        rows.copy_to_dead_letters(connection, &dead).await?;
        next_holders.extend(rows.delete(connection, &ended, !locks.is_empty()).await?);

        let (dialect, now) = (connection.dialect, connection.dialect.now);
        let table = Table::of_deliveries(dialect, retried.iter().map(|retry| retry.0))
            .ints("new_attempts", retried.iter().map(|retry| retry.1))
            .ints("delay", retried.iter().map(|retry| retry.2));
        let defer = format!(
            "lane = {}, crashes = 0, attempts = m.new_attempts, due_at = {now} + m.delay",
            RowState::Deferred
        );
        rows.release(connection, &table, &defer, "").await?;
        entered
            .extend(retried.iter().map(|((subscriber, _), ..)| (*subscriber, RowState::Deferred)));

        // A delivery that has been given back keeps its id, and this process may hold it again.
        let table = Table::of_deliveries(dialect, returned.iter().map(|(delivery, _)| *delivery))
            .ints("old_claim", returned.iter().map(|(_, claim)| *claim));
        let give_back = format!("lane = {}", RowState::when_free());
        rows.release(connection, &table, &give_back, "AND d.claim = m.old_claim").await?;
    }
    let mut keys = Keys { connection, entered };
    keys.pass_on(&next_holders).await.map(|()| keys.entered)
}

/// A delivery that is to become a dead letter.
pub(super) struct NewDeadLetter<'a> {
    /// Its subscriber and its id.
    pub(super) delivery: (i64, i64),
    /// `None` for the number that is stored.
    pub(super) attempts: Option<u32>,
    pub(super) error: &'a str,
}

/// The state and owner that rows must still have. Other rows are left alone.
pub(super) struct ExpectedRows {
    pub(super) state: RowState,
    pub(super) owner: i64,
}

impl ExpectedRows {
    /// The dead letters are numbered in the order given.
    pub(super) async fn copy_to_dead_letters(
        &self,
        connection: &mut PooledConnection,
        letters: &[NewDeadLetter<'_>],
    ) -> SqlResult<()> {
        if letters.is_empty() {
            return Ok(());
        }
        // PostgreSQL's text cannot hold a NUL.
        let errors: Vec<_> = letters.iter().map(|it| it.error.replace('\0', "\u{fffd}")).collect();
        let groups: Vec<_> = errors.iter().map(|error| ErrorGroup::of_error(error)).collect();
        let table = Table::of_deliveries(connection.dialect, letters.iter().map(|it| it.delivery))
            .ints("new_attempts", letters.iter().map(|letter| letter.attempts.map(i64::from)))
            .texts("error_group", groups.iter().map(String::as_str))
            .texts("error", errors.iter().map(String::as_str));
        let Dialect { now, row, for_update, .. } = connection.dialect;
        let carried = columns::carried("");
        // A delay is kept for the replay. The wait before a retry is not.
        let sql = format!(
            "INSERT INTO sidework_dead_letters
                 (failed_at, attempts, event, subscriber, error_group, error, due_at, stored_at, {carried})
             SELECT {now}, coalesce(m.new_attempts, attempts),
                    (SELECT event FROM sidework_subscribers s WHERE s.id = d.subscriber),
                    (SELECT name FROM sidework_subscribers s WHERE s.id = d.subscriber),
                    m.error_group, m.error,
                    CASE WHEN attempts = 0 AND crashes = 0 THEN coalesce(nullif(fell_due_at, 0), due_at) END,
                    stored_at, {carried}
             FROM {} CROSS JOIN sidework_deliveries d WHERE d.{row} = m.found AND owner = $1 {for_update}",
            self.located(connection.dialect, &table)
        );
        connection.execute(&sql, &[self.owner.into(), Arg::Table(&table)]).await.map(drop)
    }

    /// With `frees_keys`, gives [`keys::next_holders`] for the keys of the deleted rows.
    pub(super) async fn delete(
        &self,
        connection: &mut PooledConnection,
        deliveries: &[(i64, i64)],
        frees_keys: bool,
    ) -> SqlResult<Vec<Row>> {
        if deliveries.is_empty() {
            return Ok(Vec::new());
        }
        let dialect = connection.dialect;
        let table = Table::of_deliveries(dialect, deliveries.iter().copied());
        let find = (dialect.find)(&self.state.to_string());
        let found = (dialect.among)(&format!("SELECT {find} FROM {}", (dialect.table)(2, &table)));
        let these =
            format!("FROM sidework_deliveries WHERE {} {found} AND owner = $1", dialect.row);
        let (delete, args) = (format!("DELETE {these}"), [self.owner.into(), Arg::Table(&table)]);
        if frees_keys && !dialect.is_file {
            let keys = format!("{delete} RETURNING {}", keys::OF_HOLDER);
            return connection.fetch(&keys::next_holders(dialect, &keys), &args).await;
        }
        // SQLite cannot delete inside a query, and has no other writer to come in between.
        let mut next = Vec::new();
        if frees_keys {
            let keys = format!("SELECT {} {these}", keys::OF_HOLDER);
            next = connection.fetch(&keys::next_holders(dialect, &keys), &args).await?;
        }
        connection.execute(&delete, &args).await.map(|_| next)
    }

    async fn release(
        &self,
        connection: &mut PooledConnection,
        table: &Table<'_>,
        set: &str,
        condition: &str,
    ) -> SqlResult<()> {
        if table.len() == 0 {
            return Ok(());
        }
        let sql = format!(
            "UPDATE sidework_deliveries AS d SET owner = 0, {set} FROM {}
             WHERE d.{} = m.found AND d.owner = $1 {condition}",
            self.located(connection.dialect, table),
            connection.dialect.row
        );
        connection.execute(&sql, &[self.owner.into(), Arg::Table(table)]).await.map(drop)
    }

    fn located(&self, dialect: &Dialect, table: &Table<'_>) -> String {
        dialect.located(&(dialect.table)(2, table), &self.state.to_string())
    }
}
