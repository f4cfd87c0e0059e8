//! The envelope as columns: the one place that lists them, writes them and reads them.

use std::sync::Arc;

use super::driver::{Row, SqlResult, Table};
use super::micros;
use super::state::RowState;
use crate::event::{Cursor, Envelope, EventId, FailureRecord, Micros, Options};
use crate::work::Due;

/// How an option is written to its column, and read from it.
enum Codec {
    Int(fn(&Options) -> i64, fn(&mut Options, i64)),
    Text(fn(&Options) -> Option<&str>, fn(&mut Options, String)),
}

/// Which statements read an option back. Each column that a claim reads slows it down.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum ReadBy {
    Listing,
    ListingAndClaim,
}

/// The options that last as long as the delivery. Each has a column of this name among deliveries,
/// dead letters and, in PostgreSQL, duplicates.
const OPTIONS: &[(&str, ReadBy, Codec)] = &[
    ("priority", ReadBy::Listing, Codec::Int(priority_number, set_priority)),
    (
        "key",
        ReadBy::ListingAndClaim,
        Codec::Text(
            |it| it.placement.key.as_deref(),
            |it, key| it.placement.key = Some(key.into()),
        ),
    ),
];

fn priority_number(options: &Options) -> i64 {
    RowState::Ready(options.placement.priority).number()
}

fn set_priority(options: &mut Options, number: i64) {
    options.placement.priority =
        RowState::from_number(number).map(RowState::priority).unwrap_or_default();
}

fn list(prefix: &str, reader: ReadBy) -> String {
    let options = OPTIONS.iter().filter(|it| it.1 >= reader).map(|it| it.0);
    let names = ["payload", "event_id", "published_at"].into_iter().chain(options);
    names.map(|name| format!("{prefix}{name}")).collect::<Vec<_>>().join(", ")
}

/// The columns that a delivery takes to its dead letter and back, each after `prefix`.
pub(super) fn carried(prefix: &str) -> String {
    list(prefix, ReadBy::Listing)
}

/// The columns of the options alone, each after a comma and `prefix`.
pub(super) fn options(prefix: &str) -> String {
    OPTIONS.iter().map(|(name, ..)| format!(", {prefix}{name}")).collect()
}

/// Adds the options of the table's messages, and what decides when their deliveries first start:
/// `lane`, `unique_key`, and a `delay` to add to the database's clock or a time `due_at`.
pub(super) fn with_options(table: Table<'_>) -> Table<'_> {
    let all = table.messages.iter().map(|message| message.envelope.options());
    let table = OPTIONS.iter().fold(table, |table, (name, _, codec)| match codec {
        Codec::Int(write, _) => table.ints(name, all.clone().map(write)),
        Codec::Text(write, _) => table.texts(name, all.clone().map(write)),
    });
    let placements = all.map(|options| &options.placement);
    let (delays, times): (Vec<_>, Vec<_>) = placements
        .clone()
        .map(|placement| match placement.due {
            None => (None, None),
            Some(Due::At(time)) => (None, Some(Micros::from(time).0.max(0))),
            Some(due @ Due::After(_)) => (Some(micros(due.remaining())), None),
        })
        .unzip();
    table
        .ints("lane", placements.clone().map(|each| RowState::first_of(each).number()))
        .ints("delay", delays)
        .ints("due_at", times)
        .texts("unique_key", placements.map(|each| each.unique.as_deref()))
}

/// Reads the columns of [`list`], which start at `first`: the payload, and the envelope.
fn read(row: &Row, first: usize, reader: ReadBy) -> SqlResult<(String, Envelope)> {
    let mut options = Options::default();
    for (column, (.., codec)) in (first + 3..).zip(OPTIONS.iter().filter(|it| it.1 >= reader)) {
        match codec {
            Codec::Int(_, read) => read(&mut options, row.get(column)?),
            Codec::Text(_, read) => {
                row.get::<Option<String>>(column)?.into_iter().for_each(|it| read(&mut options, it))
            }
        }
    }
    let envelope = Envelope {
        id: EventId(row.get(first + 1)?),
        published_at: Micros(row.get(first + 2)?),
        options: (options != Options::default()).then(|| Arc::new(options)),
    };
    Ok((row.get(first)?, envelope))
}

fn attempts(row: &Row, column: usize) -> SqlResult<u32> {
    Ok(u32::try_from(row.get::<i64>(column)?).unwrap_or(u32::MAX))
}

pub(super) struct ClaimedRow {
    pub(super) id: i64,
    pub(super) attempts: u32,
    pub(super) crashes: i64,
    pub(super) payload: String,
    pub(super) envelope: Envelope,
}

impl ClaimedRow {
    pub(super) fn columns() -> String {
        format!("id, attempts, crashes, {}", list("", ReadBy::ListingAndClaim))
    }

    /// Its columns start at `first`.
    pub(super) fn read(row: &Row, first: usize) -> SqlResult<Self> {
        let (payload, envelope) = read(row, first + 3, ReadBy::ListingAndClaim)?;
        let (id, attempts, crashes) =
            (row.get(first)?, attempts(row, first + 1)?, row.get(first + 2)?);
        Ok(Self { id, attempts, crashes, payload, envelope })
    }
}

/// What [`read_dead_letter`] reads.
pub(super) fn of_dead_letter() -> String {
    let due_at = "CASE WHEN due_at > failed_at THEN due_at END";
    format!("event, subscriber, attempts, error, failed_at, id, {due_at}, {}", carried(""))
}

pub(super) fn read_dead_letter(row: &Row) -> SqlResult<FailureRecord> {
    let (payload, envelope) = read(row, 7, ReadBy::Listing)?;
    let mut record =
        FailureRecord::new(envelope, row.get(0)?, row.get(1)?, attempts(row, 2)?, row.get(3)?);
    record.cursor = Cursor { time: Micros(row.get(4)?), serial: row.get(5)? };
    record.due_at = row.get::<Option<i64>>(6)?.map(|time| Micros(time).into());
    record.payload = Some(payload);
    Ok(record)
}
