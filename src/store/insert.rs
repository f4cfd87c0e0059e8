//! Turning messages into rows, on the store's connection or on the application's.

use super::driver::{Arg, Driver, SUBSCRIBED, SqlResult};
use super::lane::Lane;
use crate::bus::{Fate, Message};
use crate::error::{Error, ErrorKind};

/// Well inside what an index entry can hold.
const LONGEST_KEY: usize = 1024;
/// Bounds on one statement.
const MOST_MESSAGES: usize = 10_000;
const MOST_BYTES: usize = 16 << 20;

/// Refuses what the database would, before it can fail a statement that others share.
pub(super) fn check(message: &Message) -> Result<(), Error> {
    let mut keys = [&message.placement.key, &message.placement.unique].into_iter().flatten();
    if keys.any(|key| key.len() > LONGEST_KEY || !super::can_be_stored(key)) {
        let rule = format!("a key in a store may have at most {LONGEST_KEY} bytes, and no NUL");
        return Err(Error::new(ErrorKind::Invalid, rule));
    }
    Ok(())
}

/// Splits messages into runs that one statement can store, and that share one fate. Each holds
/// indices. Messages of one event keep their order.
pub(super) fn runs(messages: &[&Message]) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..messages.len()).collect();
    order.sort_by_key(|&index| &messages[index].event);
    let mut runs: Vec<Vec<usize>> = Vec::new();
    let mut bytes = 0;
    for index in order {
        let message = messages[index];
        bytes += message.payload.len();
        match runs.last_mut() {
            Some(run)
                if run.len() < MOST_MESSAGES
                    && bytes <= MOST_BYTES
                    && can_share(messages[run[0]], message) =>
            {
                run.push(index);
            }
            _ => {
                bytes = message.payload.len();
                runs.push(vec![index]);
            }
        }
    }
    runs
}

fn can_share(one: &Message, other: &Message) -> bool {
    // A unique message has a fate of its own, and a replayed one a time of its own.
    let is_ordinary = |message: &Message| message.placement.unique.is_none() && !message.is_replay;
    is_ordinary(one)
        && is_ordinary(other)
        && (&one.event, &one.subscriber, one.keep_unheard)
            == (&other.event, &other.subscriber, other.keep_unheard)
}

/// Stores one run, inside a transaction.
pub(super) async fn store(driver: &mut dyn Driver, run: &[&Message]) -> SqlResult<Fate> {
    let fate = deliver(driver, run).await?;
    if is_to_keep(run, fate) {
        keep_unheard(driver, run).await?;
    }
    Ok(fate)
}

pub(super) fn is_to_keep(run: &[&Message], fate: Fate) -> bool {
    fate == Fate::Unheard && run[0].keep_unheard
}

/// Adds the deliveries of one run. If it fails, it has added none.
pub(super) async fn deliver(driver: &mut dyn Driver, run: &[&Message]) -> SqlResult<Fate> {
    let Some(first) = run.first() else { return Ok(Fate::Accepted) };
    if driver.insert(run).await? > 0 {
        return Ok(Fate::Accepted);
    }
    if first.placement.unique.is_some() {
        let subscribers = format!("SELECT 1 FROM sidework_subscribers s WHERE {SUBSCRIBED}");
        let args = [Arg::from(&*first.event), Arg::Text(first.subscriber.as_deref())];
        if !driver.fetch(&subscribers, &args).await?.is_empty() {
            return Ok(Fate::Duplicate);
        }
    }
    Ok(Fate::Unheard)
}

async fn keep_unheard(driver: &mut dyn Driver, run: &[&Message]) -> SqlResult<()> {
    /// Rows in one statement. Each length is a statement to prepare, so there are only two.
    const LOT: usize = 100;
    let now = driver.dialect().now;
    let (lots, rest) = run.split_at(run.len() - run.len() % LOT);
    for lot in lots.chunks(LOT).chain(rest.chunks(1)) {
        let row = |index: usize| {
            let places: Vec<String> =
                (1..=6).map(|column| format!("${}", index * 6 + column)).collect();
            format!("({now}, 0, 'no subscriber', 'no subscriber', {})", places.join(", "))
        };
        let sql = format!(
            "INSERT INTO sidework_dead_letters
                 (failed_at, attempts, error_group, error, event, event_id, published_at, priority, key, payload)
             VALUES {}",
            (0..lot.len()).map(row).collect::<Vec<_>>().join(", ")
        );
        let args = lot.iter().flat_map(|message| {
            [
                Arg::from(&*message.event),
                Arg::Id(message.id.0),
                message.published_at.0.into(),
                Lane::of_priority(message.placement.priority).into(),
                Arg::Text(message.placement.key.as_deref()),
                message.payload.as_str().into(),
            ]
        });
        driver.execute(&sql, &args.collect::<Vec<_>>()).await?;
    }
    Ok(())
}
