//! What a line needs to know about the kind of work in it.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tracing::{Id, Span};

use super::{Entry, Line};
use crate::config::Retry;
use crate::work::{BoxTask, JobResult, Outcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Queue,
    Subscriber,
}

impl Kind {
    pub(super) fn item_noun(self) -> &'static str {
        match self {
            Self::Queue => "job",
            Self::Subscriber => "delivery",
        }
    }

    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Subscriber => "subscriber",
        }
    }
}

/// One attempt's turn on a worker.
pub(crate) struct Turn {
    /// Unique within the line.
    pub(crate) id: u64,
    pub(crate) attempt: u32,
    /// Present on a queue. A handler's token is made when it asks for one.
    pub(crate) token: Option<CancellationToken>,
}

/// Jobs or deliveries: how to launch one, and how to settle its outcome.
pub(crate) trait Source: Sized + Send + Sync + 'static {
    /// What waits in the line. It stays in the seat while it runs, so that shutdown can account
    /// for it even if its worker never comes back.
    type Item: Send + 'static;
    /// The part of an item that its worker takes along.
    type Launch: Send;
    /// What a worker keeps from one item to the next.
    type Worker: Send + Sync;

    const KIND: Kind;

    /// `None` once the source has been released.
    fn worker(line: &Arc<Line<Self>>, seat: usize) -> Option<Self::Worker>;

    /// Called under the line's lock.
    fn prepare(entry: &mut Entry<Self::Item>) -> Self::Launch;

    fn span(line: &Line<Self>, launch: &Self::Launch, parent: Option<Id>) -> Span;

    /// Calls the application's closure, and leaves its future in `task`. It takes from `launch`
    /// at least what is the application's; moving the whole of it would be slower.
    fn launch(
        worker: &Self::Worker,
        launch: &mut Option<Self::Launch>,
        turn: &mut Turn,
        task: &mut Option<BoxTask>,
    ) -> JobResult;

    /// `None` for an item that cannot run twice.
    fn retry<'a>(line: &'a Line<Self>, entry: &'a Entry<Self::Item>) -> Option<&'a Retry>;

    /// Puts back the closure that `prepare` took, for a retry. Called under the line's lock.
    fn restore(_item: &mut Self::Item, _task: Option<BoxTask>) {}

    /// Whether a store or broker holds the item: it is told of every outcome, and keeps retries.
    fn is_remote(_item: &Self::Item) -> bool {
        false
    }

    /// A name for logs and statistics.
    fn describe(entry: &Entry<Self::Item>) -> String;

    /// Logs and records any outcome but a local success or retry.
    fn settle(line: &Line<Self>, entry: &mut Entry<Self::Item>, outcome: &Outcome);

    /// Drops what the application gave the source: it may hold the host, and so this line.
    fn release(&self) {}
}
