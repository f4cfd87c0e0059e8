//! What an executor needs to know about the kind of work in it.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tracing::{Id, Span};

use super::{Entry, Executor};
use crate::config::Retry;
use crate::work::{BoxTask, JobResult, Outcome};

pub(crate) struct AttemptInfo {
    /// Unique within the executor.
    pub(crate) id: u64,
    pub(crate) attempt: u32,
    /// `None` without [`Source::HAS_EAGER_TOKEN`].
    pub(crate) token: Option<CancellationToken>,
}

/// One kind of work: how to launch an item, and how to settle its outcome.
pub(crate) trait Source: Sized + Send + Sync + 'static {
    /// What waits in the executor. It stays in the slot while it runs, so that shutdown can account
    /// for it even if its worker never comes back.
    type Item: Send + 'static;
    /// The part of an item that its worker takes along.
    type Launch: Send;
    /// What a worker keeps from one item to the next.
    type Worker: Send + Sync;

    /// What messages call an executor of this source, and one of its items.
    const NOUN: &'static str;
    const ITEM_NOUN: &'static str;
    /// Whether attempts start with a token. If not, [`Executor::token_for`] makes one.
    const HAS_EAGER_TOKEN: bool;
    /// Whether an item that is preempted can run again later. It then counts as cancelled even if
    /// it panics, as it well may on its cancelled token.
    const CAN_RERUN: bool;

    /// `None` once the source has been released.
    fn worker(executor: &Arc<Executor<Self>>, slot: usize) -> Option<Self::Worker>;

    /// Called under the executor's lock.
    fn prepare(entry: &mut Entry<Self::Item>) -> Self::Launch;

    fn span(executor: &Executor<Self>, launch: &Self::Launch, parent: Option<Id>) -> Span;

    /// Calls the application's closure, and leaves its future in `task`. It takes from `launch`
    /// at least what is the application's; moving the whole of it would be slower.
    fn launch(
        worker: &Self::Worker,
        launch: &mut Option<Self::Launch>,
        info: &mut AttemptInfo,
        task: &mut Option<BoxTask>,
    ) -> JobResult;

    /// `None` for an item that cannot run twice.
    fn retry<'a>(executor: &'a Executor<Self>, entry: &'a Entry<Self::Item>) -> Option<&'a Retry>;

    /// Puts back the closure that `prepare` took, for a retry. Called under the executor's lock.
    fn restore(_item: &mut Self::Item, _task: Option<BoxTask>) {}

    /// Whether the items are only leased from a holder outside the executor, which is told of every
    /// outcome and keeps the retries.
    fn is_leased(&self) -> bool {
        false
    }

    /// A name for logs and statistics.
    fn describe(entry: &Entry<Self::Item>) -> String;

    /// Logs and records an outcome. Unless items are leased, a success or a retry skips this.
    fn settle(executor: &Executor<Self>, entry: &Entry<Self::Item>, outcome: &Outcome);

    /// Drops what the application gave the source: it may hold the host, and so this executor.
    fn release(&self) {}
}
