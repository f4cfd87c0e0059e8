//! The two ends of a handle, through which one item is awaited or cancelled.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::AnyExecutor;
use super::backlog::Locator;
use crate::work::{Outcome, Placement, Value, discard};

/// The value of a success, or how else the item ended.
pub(crate) type Reply = Result<Value, Outcome>;

/// The end that travels with the item.
pub(crate) struct Completion {
    canceller: Arc<Canceller>,
    reply: oneshot::Sender<Reply>,
}

#[derive(Default)]
pub(crate) struct Canceller {
    is_cancelled: AtomicBool,
    /// Set before the item is inserted. So a cancel either finds it, or is seen by the insert.
    target: Mutex<Option<(Weak<dyn AnyExecutor>, Locator)>>,
}

impl Completion {
    pub(crate) fn new() -> (Self, Arc<Canceller>, oneshot::Receiver<Reply>) {
        let ((reply, receiver), canceller) = (oneshot::channel(), Arc::default());
        (Self { canceller: Arc::clone(&canceller), reply }, canceller, receiver)
    }

    pub(super) fn id(&self) -> u64 {
        self.canceller.id()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.canceller.is_cancelled.load(Ordering::SeqCst)
    }

    pub(super) fn bind(&self, executor: Weak<dyn AnyExecutor>, placement: &Placement) {
        let locator = Locator { key: placement.key.clone(), priority: placement.priority };
        *self.canceller.target.lock() = Some((executor, locator));
    }

    pub(super) fn reply(self, outcome: &Outcome, value: Option<Value>) {
        discard(self.reply.send(value.ok_or_else(|| outcome.clone())));
    }
}

impl Canceller {
    pub(crate) fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::SeqCst);
        let target = self.target.lock().clone();
        if let Some((executor, locator)) = target
            && let Some(executor) = executor.upgrade()
        {
            executor.cancel_by_handle(self.id(), &locator);
        }
    }

    /// Unique while either end lives.
    fn id(&self) -> u64 {
        std::ptr::from_ref(self).addr() as u64
    }
}
