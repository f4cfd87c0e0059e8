//! Recording results, in batches, and until it succeeds.
//!
//! Two tasks take fresh results: one those that free a key and may wait for a lock, the other the
//! rest. A batch that fails goes to a third, which halves it until what the database refuses stands
//! alone. So no result holds up another for long.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::batch::{self, BatchLimit};
use super::connections::{Access, Connections};
use super::driver::{ErrorClass, SqlResult};
use super::feed::{FeedState, PendingResult};
use super::wake::Wake;
use super::{Common, results};
use crate::event::Verdict;
use crate::health::Health;

const RETRY_AFTER: Duration = Duration::from_millis(200);
const TASK: &str = "record results";

pub(super) struct ResultWriter {
    common: Arc<Common>,
    connections: Connections,
    /// Batches that have failed, and are to be tried again.
    failed: Mutex<VecDeque<Vec<PendingResult>>>,
    has_failed: Notify,
    /// Tells shutdown that results have been recorded or refused.
    progress: Notify,
    last_refusal: Mutex<String>,
}

impl ResultWriter {
    pub(super) fn new(common: Arc<Common>) -> Self {
        let (failed, has_failed, progress, last_refusal) = Default::default();
        let connections = common.connections.with_short_lock_timeout();
        Self { common, connections, failed, has_failed, progress, last_refusal }
    }

    /// Records the fresh results in one of the feeds' two queues.
    pub(super) async fn run(self: Arc<Self>, queue: usize) {
        let mut limit = BatchLimit::new(self.common.config.timeout);
        for round in 0.. {
            let mut batch = self.take_results(queue, limit.get(), round);
            while batch.is_empty() {
                self.common.feeds.notifiers.writers[queue].notified().await;
                // Lets the rest of a batch of quick deliveries end, and share this commit.
                tokio::task::yield_now().await;
                batch = self.take_results(queue, limit.get(), round);
            }
            let began = Instant::now();
            let recorded = self.record(&batch).await;
            limit.observe(batch.iter().map(PendingResult::weight).sum(), began);
            match recorded {
                Ok(()) => self.release(&batch),
                Err(error) => {
                    self.failed.lock().push_back(batch);
                    self.has_failed.notify_one();
                    if !self.may_be_one_row(&error) {
                        sleep(RETRY_AFTER).await;
                    }
                }
            }
        }
    }

    /// Tries failed batches again.
    pub(super) async fn retry(self: Arc<Self>) {
        // Results that have failed alone. They count as released, and take turns at being tried.
        let mut refused = VecDeque::new();
        let mut next_try = Instant::now();
        loop {
            let batch = self.failed.lock().pop_front();
            if let Some(batch) = batch {
                refused.extend(self.retry_batch(batch).await);
            } else if refused.is_empty() {
                self.has_failed.notified().await;
            } else if next_try > Instant::now() {
                let _ = timeout(next_try - Instant::now(), self.has_failed.notified()).await;
            } else if self.record(&refused.as_slices().0[..1]).await.is_ok() {
                self.update_feeds(&Vec::from_iter(refused.pop_front()), |state, _| {
                    (state.held, state.refused) = (state.held - 1, state.refused - 1);
                });
            } else {
                refused.rotate_left(1);
                next_try = Instant::now() + RETRY_AFTER;
            }
        }
    }

    /// Takes an equal share from each subscriber that has results, starting with another each
    /// round.
    fn take_results(&self, queue: usize, limit: usize, round: usize) -> Vec<PendingResult> {
        let mut feeds: Vec<_> = self
            .common
            .feeds
            .all
            .iter()
            .filter(|feed| !feed.state.lock().results[queue].is_empty())
            .collect();
        let count = feeds.len().max(1);
        feeds.rotate_left(round % count);
        let (mut batch, mut total) = (Vec::new(), 0);
        for feed in feeds {
            let results = &mut feed.state.lock().results[queue];
            let taken = batch::fitting(results.iter().map(PendingResult::weight), limit / count);
            batch.extend(results.drain(..taken).inspect(|result| total += result.weight()));
            if total >= limit {
                break;
            }
        }
        batch
    }

    async fn record(&self, batch: &[PendingResult]) -> SqlResult<()> {
        let mut connection = self.connections.open(Access::Transaction).await?;
        let entered = results::write(&mut connection, batch).await?;
        connection.end().await?;
        self.common.wakes.wake_entered(entered);
        if batch.iter().any(|result| result.verdict == Verdict::Return) {
            self.common.wakes.wake(Wake::Anything);
        }
        Ok(())
    }

    /// Tries a batch again, and halves it if it fails. Gives a single result that the database
    /// refuses.
    async fn retry_batch(&self, mut batch: Vec<PendingResult>) -> Option<PendingResult> {
        let Err(error) = self.record(&batch).await else {
            self.common.health.succeeded(TASK);
            self.release(&batch);
            return None;
        };
        let class = self.connections.dialect.class(&error);
        if class != ErrorClass::Refused {
            self.common.health.failed(TASK, &error);
        }
        if batch.len() == 1 && matches!(class, ErrorClass::Refused | ErrorClass::Denied) {
            self.note_refusal(&batch, &error);
            return batch.pop();
        }
        // Whatever the error, its cause may be the batch's size or one of its rows.
        let pauses = batch.len() == 1 || !self.may_be_one_row(&error);
        let rest = batch.split_off(batch.len() / 2);
        self.failed.lock().extend([batch, rest].into_iter().filter(|it| !it.is_empty()));
        if pauses {
            sleep(RETRY_AFTER).await;
        }
        None
    }

    fn may_be_one_row(&self, error: &sqlx::Error) -> bool {
        !matches!(
            self.connections.dialect.class(error),
            ErrorClass::Disconnected | ErrorClass::Unavailable
        )
    }

    fn note_refusal(&self, batch: &[PendingResult], error: &sqlx::Error) {
        let error = self.connections.describe(error);
        if std::mem::replace(&mut *self.last_refusal.lock(), error.clone()) != error {
            let subscriber =
                self.common.feeds.get(batch[0].receipt.subscriber).map(|feed| feed.inbox.name());
            tracing::warn!(target: "sidework", subscriber, error, "cannot record the result of a delivery; trying again");
        }
        self.update_feeds(batch, |state, result| {
            state.refused += 1;
            state.release(result);
        });
    }

    fn release(&self, batch: &[PendingResult]) {
        self.update_feeds(batch, |state, result| {
            state.held -= 1;
            state.release(result);
        });
    }

    fn update_feeds(
        &self,
        batch: &[PendingResult],
        change: impl Fn(&mut FeedState, &PendingResult),
    ) {
        for run in batch.chunk_by(|a, b| a.receipt.subscriber == b.receipt.subscriber) {
            let Some(feed) = self.common.feeds.get(run[0].receipt.subscriber) else { continue };
            let mut state = feed.state.lock();
            run.iter().for_each(|result| change(&mut state, result));
        }
        self.common.feeds.notifiers.claimer.notify_one();
        self.progress.notify_waiters();
    }

    /// Waits until every result has been recorded or refused, and gives the number of the latter.
    pub(super) async fn flush(&self) -> usize {
        loop {
            let progress = self.progress.notified();
            if self.common.feeds.all.iter().all(|feed| feed.state.lock().unrecorded == 0) {
                return self.common.feeds.all.iter().map(|feed| feed.state.lock().refused).sum();
            }
            progress.await;
        }
    }

    pub(super) fn report(&self, health: &mut Health) {
        let error = self.last_refusal.lock().clone();
        for feed in &self.common.feeds.all {
            let (state, name) = (feed.state.lock(), feed.inbox.name());
            if state.refused > 0 {
                let has_stopped = state.has_too_many_held(feed.inbox.policy().concurrency);
                if has_stopped { &mut health.problems } else { &mut health.warnings }.push(
                    format!(
                        "cannot record {} of the results of subscriber {name:?}: {error}",
                        state.refused
                    ),
                );
            }
        }
    }
}
