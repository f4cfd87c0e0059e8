//! The task that makes deliveries ready: those whose time has come, and those whose key is free.
//!
//! It may wait for subscribers' locks, so it runs apart from the task that claims.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Common;
use super::batch::{BatchLimit, STEP};
use super::connections::{Access, Connections, PooledConnection};
use super::driver::{Arg, ErrorClass, SqlResult, Table};
use super::feed::Feed;
use super::keys::{Entered, Keys};
use super::state::{AWAITS_KEY, RowState};

const RETRY_AFTER: Duration = Duration::from_millis(200);
/// Caps a wait. Polls refresh the due time long before it ends.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// What one subscriber needs done.
#[derive(Clone, Copy)]
struct Step<'a> {
    feed: &'a Feed,
    promotes: bool,
    admits: bool,
}

impl<'a> Step<'a> {
    fn take(feed: &'a Feed) -> Option<Self> {
        let mut state = feed.state.lock();
        let promotes = state.next_due.take_if(|due| *due <= Instant::now()).is_some();
        let admits = std::mem::take(&mut state.cursors[RowState::Arriving].may_have_work);
        (promotes || admits).then_some(Self { feed, promotes, admits })
    }
}

pub(super) struct Scheduler {
    common: Arc<Common>,
    connections: Connections,
    limit: BatchLimit,
}

impl Scheduler {
    pub(super) fn new(common: Arc<Common>) -> Self {
        let (connections, limit) =
            (common.connections.with_short_lock_timeout(), BatchLimit::new(common.config.timeout));
        Self { common, connections, limit }
    }

    pub(super) async fn run(mut self) {
        const TASK: &str = "start delayed and keyed deliveries";
        let common = Arc::clone(&self.common);
        while !common.feeds.stopping.is_cancelled() {
            let due: Vec<_> = common.feeds.all.iter().filter_map(|feed| Step::take(feed)).collect();
            if due.is_empty() {
                let times = common.feeds.all.iter().filter_map(|feed| feed.state.lock().next_due);
                let time = times.fold(Instant::now() + LONGEST_WAIT, Instant::min);
                let _ = timeout_at(time, common.feeds.notifiers.scheduler.notified()).await;
                continue;
            }
            let began = Instant::now();
            let result = self.run_steps(&due).await;
            self.limit.observe(self.limit.get(), began);
            let Err(error) = result else {
                common.health.succeeded(TASK);
                continue;
            };
            common.health.failed(TASK, &error);
            // A row or the lock of one subscriber must not hold up the others. The next poll finds
            // what is left undone.
            let class = common.connections.dialect.class(&error);
            if due.len() > 1 && matches!(class, ErrorClass::Refused | ErrorClass::Locked) {
                for alone in due.chunks(1) {
                    let _ = self.run_steps(alone).await;
                }
            } else {
                sleep(RETRY_AFTER).await;
            }
        }
    }

    /// One transaction for all of them, whose statements each move about a batch of payloads.
    async fn run_steps(&self, due: &[Step<'_>]) -> SqlResult<()> {
        let ids = |wanted: fn(&Step<'_>) -> bool| {
            Vec::from_iter(due.iter().filter(|due| wanted(due)).map(|due| due.feed.id))
        };
        let (promoted, mut admitted) = (ids(|due| due.promotes), ids(|due| due.admits));
        let bytes = (self.limit.get() / due.len()).max(1);
        let mut connection = self.connections.open(Access::Transaction).await?;
        connection.lock(&ids(|_| true)).await?;
        let (mut entered, mut next_times) = (Vec::new(), Vec::new());
        if !promoted.is_empty() {
            entered = promote(&mut connection, &promoted, bytes).await?;
            admitted.extend(
                entered.extract_if(.., |(_, lane)| *lane == RowState::Arriving).map(|it| it.0),
            );
            admitted.sort_unstable();
            admitted.dedup();
            let (now, subscribers) = (connection.dialect.now, (connection.dialect.list)("$1"));
            let next =
                format!("SELECT r.value, {} - {now} FROM {subscribers}", next_due("r.value"));
            next_times = connection.fetch(&next, &[Arg::Ints(&promoted)]).await?;
        }
        if !admitted.is_empty() {
            let mut keys = Keys { connection: &mut connection, entered };
            keys.admit_arrivals(&admitted, bytes).await?;
            entered = keys.entered;
        }
        connection.end().await?;
        for row in next_times {
            let (feed, time) = (self.common.feeds.get(row.get(0)?), row.get::<Option<i64>>(1)?);
            feed.inspect(|feed| feed.state.lock().expect_due(time.map(after_micros)));
        }
        self.common.wakes.wake_entered(entered);
        Ok(())
    }
}

/// Makes the deferred deliveries that are due ready, or has them ask for their key.
async fn promote(
    connection: &mut PooledConnection,
    subscribers: &[i64],
    bytes: usize,
) -> SqlResult<Entered> {
    let (dialect, now) = (connection.dialect, connection.dialect.now);
    // A retry has held its key all along. A delayed delivery asks for it now.
    let asks_for_key = "d.key IS NOT NULL AND d.turn IS NULL";
    let lane = format!(
        "CASE WHEN {asks_for_key} THEN {} ELSE {} END",
        RowState::Arriving,
        RowState::when_free()
    );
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
    for row in connection.fetch(&sql, &args).await? {
        let subscriber = row.get(0)?;
        deliveries.push((subscriber, row.get(1)?));
        entered.extend(RowState::from_number(row.get(2)?).map(|lane| (subscriber, lane)));
    }
    let set = format!(
        "lane = {lane}, due_at = NULL, fell_due_at = CASE WHEN {asks_for_key} THEN d.due_at END,
         turn = CASE WHEN d.key IS NOT NULL THEN coalesce(d.turn, {AWAITS_KEY}) END"
    );
    let deliveries = Table::of_deliveries(dialect, deliveries.iter().copied());
    connection.renumber(&deliveries, &RowState::Deferred.to_string(), &set).await.map(|()| entered)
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
