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
use super::connections::Access;
use super::driver::{Fault, SqlResult};
use super::feed::{FeedState, Settled};
use super::wake::Wake;
use super::{Shared, results};
use crate::bus::Verdict;
use crate::health::Health;

const RETRY_AFTER: Duration = Duration::from_millis(200);
const TASK: &str = "record results";

#[derive(Default)]
pub(super) struct Recorder {
    /// Batches that have failed, and are to be tried again.
    failed: Mutex<VecDeque<Vec<Settled>>>,
    has_failed: Notify,
    /// Tells shutdown that results have been recorded or refused.
    progress: Notify,
    last_refusal: Mutex<String>,
}

/// Records the fresh results in one of the feeds' two queues.
pub(super) async fn run(shared: Arc<Shared>, queue: usize) {
    let mut limit = BatchLimit::new(shared.config.timeout);
    for round in 0.. {
        let mut batch = shared.take_results(queue, limit.get(), round);
        while batch.is_empty() {
            shared.signals.recorders[queue].notified().await;
            // Lets the rest of a batch of quick deliveries end, and share this commit.
            tokio::task::yield_now().await;
            batch = shared.take_results(queue, limit.get(), round);
        }
        let began = Instant::now();
        let recorded = shared.record(&batch).await;
        limit.observe(batch.iter().map(Settled::weight).sum(), began);
        match recorded {
            Ok(()) => shared.release(&batch),
            Err(error) => {
                shared.recorder.failed.lock().push_back(batch);
                shared.recorder.has_failed.notify_one();
                if !shared.may_be_one_row(&error) {
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }
}

/// Tries failed batches again.
pub(super) async fn retry(shared: Arc<Shared>) {
    let recorder = &shared.recorder;
    // Results that have failed alone. They count as released, and take turns at being tried.
    let mut refused = VecDeque::new();
    let mut next_try = Instant::now();
    loop {
        let batch = recorder.failed.lock().pop_front();
        if let Some(batch) = batch {
            refused.extend(shared.retry_batch(batch).await);
        } else if refused.is_empty() {
            recorder.has_failed.notified().await;
        } else if next_try > Instant::now() {
            let _ = timeout(next_try - Instant::now(), recorder.has_failed.notified()).await;
        } else if shared.record(&refused.as_slices().0[..1]).await.is_ok() {
            shared.update_feeds(&Vec::from_iter(refused.pop_front()), |state, _| {
                (state.held, state.refused) = (state.held - 1, state.refused - 1);
            });
        } else {
            refused.rotate_left(1);
            next_try = Instant::now() + RETRY_AFTER;
        }
    }
}

impl Shared {
    /// Takes an equal share from each subscriber that has results, starting with another each round.
    fn take_results(&self, queue: usize, limit: usize, round: usize) -> Vec<Settled> {
        let mut feeds: Vec<_> =
            self.feeds.iter().filter(|feed| !feed.state.lock().results[queue].is_empty()).collect();
        let count = feeds.len().max(1);
        feeds.rotate_left(round % count);
        let (mut batch, mut total) = (Vec::new(), 0);
        for feed in feeds {
            let results = &mut feed.state.lock().results[queue];
            let taken = batch::fitting(results.iter().map(Settled::weight), limit / count);
            batch.extend(results.drain(..taken).inspect(|settled| total += settled.weight()));
            if total >= limit {
                break;
            }
        }
        batch
    }

    async fn record(&self, batch: &[Settled]) -> SqlResult<()> {
        let mut session = self.bounded_wait.open(Access::Transaction).await?;
        let entered = results::write(&mut session, batch).await?;
        session.end().await?;
        self.wake_lanes(entered);
        if batch.iter().any(|settled| settled.verdict == Verdict::Return) {
            self.wake(Wake::Anything);
        }
        Ok(())
    }

    /// Gives back a result that has failed alone.
    async fn retry_batch(&self, mut batch: Vec<Settled>) -> Option<Settled> {
        let Err(error) = self.record(&batch).await else {
            self.tasks.succeeded(TASK);
            self.release(&batch);
            return None;
        };
        let fault = self.connections.dialect.fault(&error);
        if fault != Fault::Refused {
            self.note_failure(TASK, &error);
        }
        if batch.len() == 1 && matches!(fault, Fault::Refused | Fault::Denied) {
            self.note_refusal(&batch, &error);
            return batch.pop();
        }
        // Whatever the error, its cause may be the batch's size or one of its rows.
        let pauses = batch.len() == 1 || !self.may_be_one_row(&error);
        let rest = batch.split_off(batch.len() / 2);
        self.recorder.failed.lock().extend([batch, rest].into_iter().filter(|it| !it.is_empty()));
        if pauses {
            sleep(RETRY_AFTER).await;
        }
        None
    }

    fn may_be_one_row(&self, error: &sqlx::Error) -> bool {
        !matches!(self.connections.dialect.fault(error), Fault::Disconnected | Fault::Unavailable)
    }

    fn note_refusal(&self, batch: &[Settled], error: &sqlx::Error) {
        let error = self.connections.error(error).to_string();
        if std::mem::replace(&mut *self.recorder.last_refusal.lock(), error.clone()) != error {
            let subscriber = self.feed(batch[0].receipt.subscriber).map(|feed| &*feed.line.name);
            tracing::warn!(target: "sidework", subscriber, error, "cannot record the result of a delivery; trying again");
        }
        self.update_feeds(batch, |state, settled| {
            state.refused += 1;
            state.release(settled);
        });
    }

    fn release(&self, batch: &[Settled]) {
        self.update_feeds(batch, |state, settled| {
            state.held -= 1;
            state.release(settled);
        });
    }

    fn update_feeds(&self, batch: &[Settled], change: impl Fn(&mut FeedState, &Settled)) {
        for run in batch.chunk_by(|a, b| a.receipt.subscriber == b.receipt.subscriber) {
            let Some(feed) = self.feed(run[0].receipt.subscriber) else { continue };
            let mut state = feed.state.lock();
            run.iter().for_each(|settled| change(&mut state, settled));
        }
        self.signals.pump.notify_one();
        self.recorder.progress.notify_waiters();
    }

    /// Waits until every result has been recorded or refused, and gives the number of the latter.
    pub(super) async fn flush_results(&self) -> usize {
        loop {
            let progress = self.recorder.progress.notified();
            if self.feeds.iter().all(|feed| feed.state.lock().unrecorded == 0) {
                return self.feeds.iter().map(|feed| feed.state.lock().refused).sum();
            }
            progress.await;
        }
    }

    pub(super) fn report_refusals(&self, health: &mut Health) {
        let error = self.recorder.last_refusal.lock().clone();
        for feed in &self.feeds {
            let (state, name) = (feed.state.lock(), &feed.line.name);
            if state.refused > 0 {
                let has_stopped = state.is_overheld(feed.line.policy.concurrency);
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
