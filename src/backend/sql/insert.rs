//! Turning messages into rows, on the store's connection or on the application's.

use std::collections::HashSet;

use uuid::Uuid;

use super::columns::{self, with_options};
use super::driver::{Arg, Dialect, Driver, SqlResult, Table, first_column};
use super::state::{AWAITS_KEY, RowState};
use crate::backend::PublishResult;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Message;
use crate::work::Priority;

/// Well inside what an index entry can hold.
const LONGEST_KEY: usize = 1024;

/// Refuses what the database would, before it can fail a statement that others share.
pub(super) fn check(message: &Message) -> Result<()> {
    let mut keys = [&message.placement().key, &message.placement().unique].into_iter().flatten();
    if keys.any(|key| key.len() > LONGEST_KEY || !super::can_be_stored(key)) {
        let rule = format!("a key in a store may have at most {LONGEST_KEY} bytes, and no NUL");
        return Err(Error::new(ErrorKind::Invalid, rule));
    }
    Ok(())
}

/// A batch of messages on its way into the tables. It takes three statements at most.
pub(super) struct Insert<'a> {
    messages: &'a [&'a Message],
    /// Goes before each table's name, since the application's connection may lead to another store.
    prefix: &'a str,
    /// All are for the same subscribers.
    is_uniform: bool,
    has_unique: bool,
}

impl<'a> Insert<'a> {
    /// There is at least one message.
    pub(super) fn new(messages: &'a [&'a Message], prefix: &'a str) -> Self {
        let first = messages[0];
        let is_alike = |other: &&Message| {
            (&other.event, &other.subscriber) == (&first.event, &first.subscriber)
        };
        Self {
            messages,
            prefix,
            is_uniform: messages.iter().all(is_alike),
            has_unique: messages.iter().any(|message| message.placement().unique.is_some()),
        }
    }

    /// Whether all of its messages have the same result, so that only one of its statements writes.
    pub(super) fn is_atomic(&self) -> bool {
        self.is_uniform && !self.has_unique
    }

    /// Adds a delivery of each message for each of its subscribers, in order.
    pub(super) async fn run(&self, driver: &mut dyn Driver) -> SqlResult<Vec<PublishResult>> {
        let (insert, table) = self.statement(driver.dialect(), "sidework_deliveries");
        let conflict = if self.has_unique { "ON CONFLICT DO NOTHING" } else { "" };
        let returning = if self.is_atomic() { "" } else { "RETURNING event_id" };
        let sql = format!("{insert} {conflict} {returning}");
        let answer = driver.run(&sql, Some(&self.args(&table))).await?;
        let results = if self.is_atomic() {
            vec![
                if answer.changed > 0 { PublishResult::Accepted } else { PublishResult::Unheard };
                self.messages.len()
            ]
        } else {
            self.results(driver, first_column(&answer.rows)?).await?
        };
        self.keep_unheard(driver, &results).await.map(|()| results)
    }

    /// Stores one message in the application's transaction.
    pub(super) async fn run_uncommitted(
        &self,
        driver: &mut dyn Driver,
    ) -> SqlResult<PublishResult> {
        // In SQLite, nothing can be claimed while this transaction is open.
        if !self.has_unique || driver.dialect().is_file {
            return Ok(self.run(driver).await?[0]);
        }
        // The table's triggers insert the delivery, or check a duplicate again at the commit.
        let (insert, table) = self.statement(driver.dialect(), "sidework_duplicates");
        let sql = format!(
            "WITH kept AS ({insert} RETURNING 1) SELECT (SELECT count(*) FROM kept), count(*)
             FROM {}sidework_subscribers s WHERE {}",
            self.prefix,
            subscribed("$1", "$2")
        );
        let rows = driver.run(&sql, Some(&self.args(&table))).await?.rows;
        let result = match (rows[0].get::<i64>(0)?, rows[0].get::<i64>(1)?) {
            (_, 0) => PublishResult::Unheard,
            (duplicates, subscribers) if duplicates == subscribers => PublishResult::Duplicate,
            _ => PublishResult::Accepted,
        };
        self.keep_unheard(driver, &[result]).await.map(|()| result)
    }

    fn args<'b>(&'b self, table: &'b Table<'b>) -> [Arg<'b>; 4] {
        let Message { event, subscriber, envelope, .. } = self.messages[0];
        [
            Arg::from(&**event),
            Arg::Text(subscriber.as_deref()),
            envelope.published_at.0.into(),
            Arg::Table(table),
        ]
    }

    /// Only what differs among the messages is a column of the table. The rest is in
    /// [`Self::args`].
    fn statement(&self, dialect: &Dialect, target: &str) -> (String, Table<'a>) {
        let Self { messages, prefix, .. } = *self;
        let mut table = Table { messages, columns: Vec::new() };
        let mut time = "$3";
        if messages
            .iter()
            .any(|message| message.envelope.published_at != messages[0].envelope.published_at)
        {
            table = table
                .ints("published_at", messages.iter().map(|each| each.envelope.published_at.0));
            time = "r.published_at";
        }
        let normal = RowState::Ready(Priority::Normal);
        let (mut columns, mut values) = (", priority".to_owned(), format!("{normal}, {normal}"));
        if messages.iter().any(|message| message.envelope.options.is_some()) {
            let now = dialect.now;
            table = with_options(table);
            columns = format!(", turn, stored_at, due_at, unique_key{}", columns::options(""));
            // A time that has passed must not put a delivery ahead of others of its key.
            values = format!(
                "r.lane, CASE WHEN r.lane = {} THEN {AWAITS_KEY} END,
                 CASE WHEN r.key IS NOT NULL THEN {now} END,
                 CASE WHEN r.due_at < {now} THEN {now} ELSE coalesce(r.due_at, {now} + r.delay) END,
                 r.unique_key{}",
                RowState::Arriving,
                columns::options("r.")
            );
        }
        if !self.is_uniform {
            table = table
                .texts("event", messages.iter().map(|message| &*message.event))
                .texts("subscriber", messages.iter().map(|message| message.subscriber.as_deref()));
        }
        // Each join is a nested loop in the order written, so every subscriber gets the messages in
        // the table's order. The few subscribers of a uniform batch are the outer loop.
        let (rows, subscribers) =
            ((dialect.table)(4, &table), format!("{prefix}sidework_subscribers s"));
        let (by_args, by_row) = (subscribed("$1", "$2"), subscribed("r.event", "r.subscriber"));
        let from = match (self.is_uniform, dialect.is_file) {
            (true, true) => format!("{subscribers} CROSS JOIN {rows} WHERE {by_args} AND"),
            (false, true) => format!("{rows} CROSS JOIN {subscribers} WHERE {by_row} AND"),
            (true, false) => format!(
                "{subscribers}, LATERAL (SELECT s.id, * FROM {rows} OFFSET 0) r WHERE {by_args} AND"
            ),
            (false, false) => {
                format!(
                    "{rows}, LATERAL (SELECT id FROM {subscribers} WHERE {by_row} OFFSET 0) s WHERE"
                )
            }
        };
        let sql = format!(
            "INSERT INTO {prefix}{target} (subscriber, event_id, payload, published_at, lane{columns})
             SELECT s.id, r.event_id, r.payload, {time}, {values} FROM {from} {}",
            dialect.durable
        );
        (sql, table)
    }

    async fn results(
        &self,
        driver: &mut dyn Driver,
        stored: Vec<Uuid>,
    ) -> SqlResult<Vec<PublishResult>> {
        let stored: HashSet<_> = stored.into_iter().collect();
        let is_stored = |message: &Message| stored.contains(&message.envelope.id.0);
        let in_doubt =
            self.messages.iter().filter(|it| !is_stored(it) && it.placement().unique.is_some());
        let events: HashSet<_> = in_doubt.map(|message| &message.event).collect();
        let events: Vec<_> = events.into_iter().map(ToString::to_string).collect();
        let mut heard: Vec<String> = Vec::new();
        if !events.is_empty() {
            let sql = format!(
                "SELECT DISTINCT event FROM {}sidework_subscribers WHERE retired = 0 AND event {}",
                self.prefix,
                driver.dialect().listed("$1")
            );
            heard = first_column(&driver.run(&sql, Some(&[Arg::Texts(&events)])).await?.rows)?;
        }
        let result = |message: &&Message| match &message.placement().unique {
            _ if is_stored(message) => PublishResult::Accepted,
            Some(_) if heard.iter().any(|event| *event == message.event) => {
                PublishResult::Duplicate
            }
            _ => PublishResult::Unheard,
        };
        Ok(self.messages.iter().map(result).collect())
    }

    async fn keep_unheard(
        &self,
        driver: &mut dyn Driver,
        results: &[PublishResult],
    ) -> SqlResult<()> {
        let unheard = self
            .messages
            .iter()
            .zip(results)
            .filter(|(_, result)| **result == PublishResult::Unheard);
        let messages: Vec<_> = unheard.map(|(it, _)| *it).filter(|it| it.keep_unheard).collect();
        if messages.is_empty() {
            return Ok(());
        }
        let table = with_options(Table { messages: &messages, columns: Vec::new() })
            .ints("published_at", messages.iter().map(|message| message.envelope.published_at.0))
            .texts("event", messages.iter().map(|message| &*message.event));
        let Dialect { now, durable, .. } = driver.dialect();
        let sql = format!(
            "INSERT INTO {}sidework_dead_letters
                 (failed_at, stored_at, attempts, error_group, error, event, due_at, {})
             SELECT {now}, {now}, 0, 'no subscriber', 'no subscriber', r.event,
                    coalesce(r.due_at, {now} + r.delay), {}
             FROM {} WHERE {durable}",
            self.prefix,
            columns::carried(""),
            columns::carried("r."),
            (driver.dialect().table)(1, &table)
        );
        driver.run(&sql, Some(&[Arg::Table(&table)])).await.map(drop)
    }
}

/// Picks the subscribers `s` of an event, or the one of them with this name.
pub(super) fn subscribed(event: &str, name: &str) -> String {
    // Compared with a bare parameter, SQLite would plan the statement anew for each call.
    format!("s.event = {event} || '' AND s.retired = 0 AND s.name = coalesce({name}, s.name)")
}
