//! The task that makes deliveries ready: those whose time has come, and those whose key is free.
//!
//! It may wait for subscribers' locks, so it runs apart from the task that claims.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Shared;
use super::batch::{BatchLimit, STEP};
use super::connections::{Access, Session};
use super::driver::{Arg, Fault, SqlResult, Table};
use super::feed::Feed;
use super::keys::{self, Entered};
use super::lane::{AWAITS_KEY, Lane};

const RETRY_AFTER: Duration = Duration::from_millis(200);
/// The next poll comes long before a wait that is cut short here ends.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// What one subscriber needs done.
#[derive(Clone, Copy)]
struct Due<'a> {
    feed: &'a Feed,
    promotes: bool,
    sorts: bool,
}

pub(super) async fn run(shared: Arc<Shared>) {
    const TASK: &str = "start delayed and keyed deliveries";
    let mut limit = BatchLimit::new(shared.config.timeout);
    while !shared.stopping.is_cancelled() {
        let due: Vec<_> = shared.feeds.iter().filter_map(|feed| Due::take(feed)).collect();
        if due.is_empty() {
            let times = shared.feeds.iter().filter_map(|feed| feed.state.lock().next_due);
            let alarm = times.fold(Instant::now() + LONGEST_WAIT, Instant::min);
            let _ = timeout_at(alarm, shared.signals.scheduler.notified()).await;
            continue;
        }
        let began = Instant::now();
        let result = step(&shared, &due, limit.get()).await;
        limit.observe(limit.get(), began);
        let Err(error) = result else {
            shared.tasks.succeeded(TASK);
            continue;
        };
        shared.note_failure(TASK, &error);
        // A row or the lock of one subscriber must not hold up the others. The next poll finds
        // what is left undone.
        let fault = shared.connections.dialect.fault(&error);
        if due.len() > 1 && matches!(fault, Fault::Refused | Fault::Locked) {
            for alone in due.chunks(1) {
                let _ = step(&shared, alone, limit.get()).await;
            }
        } else {
            sleep(RETRY_AFTER).await;
        }
    }
}

impl<'a> Due<'a> {
    fn take(feed: &'a Feed) -> Option<Self> {
        let mut state = feed.state.lock();
        let promotes = state.next_due.take_if(|due| *due <= Instant::now()).is_some();
        let sorts = std::mem::take(&mut state.lanes[Lane::Arriving as usize].may_have_work);
        (promotes || sorts).then_some(Self { feed, promotes, sorts })
    }
}

/// One transaction for all of them, which moves about `bytes` of payloads at most in each part.
async fn step(shared: &Shared, due: &[Due<'_>], bytes: usize) -> SqlResult<()> {
    let ids = |wanted: fn(&Due<'_>) -> bool| {
        Vec::from_iter(due.iter().filter(|due| wanted(due)).map(|due| due.feed.id))
    };
    let (promoted, mut sorted) = (ids(|due| due.promotes), ids(|due| due.sorts));
    let bytes = (bytes / due.len()).max(1);
    let mut session = shared.bounded_wait.open(Access::Transaction).await?;
    session.lock(&ids(|_| true)).await?;
    let (mut entered, mut next_times) = (Vec::new(), Vec::new());
    if !promoted.is_empty() {
        entered = promote(&mut session, &promoted, bytes).await?;
        sorted.extend(entered.extract_if(.., |(_, lane)| *lane == Lane::Arriving).map(|it| it.0));
        sorted.sort_unstable();
        sorted.dedup();
        let (now, subscribers) = (session.dialect.now, (session.dialect.list)("$1"));
        let next = format!("SELECT r.value, {} - {now} FROM {subscribers}", next_due("r.value"));
        next_times = session.fetch(&next, &[Arg::Ints(&promoted)]).await?;
    }
    if !sorted.is_empty() {
        entered.extend(keys::sort_arrivals(&mut session, &sorted, bytes).await?);
    }
    session.end().await?;
    for row in next_times {
        let (feed, time) = (shared.feed(row.get(0)?), row.get::<Option<i64>>(1)?);
        feed.inspect(|feed| feed.state.lock().expect_due(time.map(after_micros)));
    }
    shared.wake_lanes(entered);
    Ok(())
}

/// Lines up the deferred deliveries that are due.
async fn promote(session: &mut Session, subscribers: &[i64], bytes: usize) -> SqlResult<Entered> {
    let (dialect, now) = (session.dialect, session.dialect.now);
    // A retry has held its key all along. A delayed delivery asks for it now.
    let asks_for_key = "d.key IS NOT NULL AND d.turn IS NULL";
    let lane =
        format!("CASE WHEN {asks_for_key} THEN {} ELSE {} END", Lane::Arriving, Lane::when_free());
    let next = format!(
        "FROM sidework_deliveries WHERE subscriber = r.value AND due_at <= {now} ORDER BY due_at, id LIMIT $2"
    );
    let due = (dialect.each)(&(dialect.list)("$1"), &dialect.within_bytes(&next, "$3"));
    let sql = format!(
        "SELECT subscriber, id, {lane} FROM sidework_deliveries d WHERE {} {} ORDER BY due_at, id",
        dialect.row,
        (dialect.among)(&due)
    );
    let count = (STEP / subscribers.len()).max(1);
    let args = [Arg::Ints(subscribers), (count as i64).into(), (bytes as i64).into()];
    let (mut deliveries, mut entered) = (Vec::new(), Vec::new());
    for row in session.fetch(&sql, &args).await? {
        let subscriber = row.get(0)?;
        deliveries.push((subscriber, row.get(1)?));
        entered.extend(Lane::numbered(row.get(2)?).map(|lane| (subscriber, lane)));
    }
    let set = format!(
        "lane = {lane}, due_at = NULL, fell_due_at = CASE WHEN {asks_for_key} THEN d.due_at END,
         turn = CASE WHEN d.key IS NOT NULL THEN coalesce(d.turn, {AWAITS_KEY}) END"
    );
    let deliveries = Table::of_deliveries(dialect, deliveries.iter().copied());
    session.line_up(&deliveries, &Lane::Deferred.to_string(), &set).await.map(|()| entered)
}

/// In SQL: the time at which a subscriber's next deferred delivery is due.
pub(super) fn next_due(subscriber: &str) -> String {
    format!(
        "(SELECT due_at FROM sidework_deliveries
          WHERE subscriber = {subscriber} AND due_at IS NOT NULL ORDER BY due_at LIMIT 1)"
    )
}

/// A time on the database's clock, given as its distance from now.
pub(super) fn after_micros(micros: i64) -> Instant {
    Instant::now() + Duration::from_micros(micros.try_into().unwrap_or_default()).min(LONGEST_WAIT)
}
