//! Ways to watch work, and to hold it up.

use std::future::{Ready, ready};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use sidework::{CancellationToken, Context, Job};
use tokio::sync::watch;

use super::Number;

/// The values that work has reported, in order.
pub(crate) struct Seen<T>(Arc<watch::Sender<Vec<T>>>);

impl<T> Clone for Seen<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: Clone + Send + Sync + 'static> Seen<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn push(&self, value: T) {
        self.0.send_modify(|values| values.push(value));
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.borrow().clone()
    }

    pub(crate) fn count(&self) -> usize {
        self.0.borrow().len()
    }

    pub(crate) async fn wait_for(&self, count: usize) -> Vec<T> {
        self.0.subscribe().wait_for(|values| values.len() >= count).await.unwrap().clone()
    }

    /// A job that reports `value`.
    pub(crate) fn job(&self, value: T) -> Job {
        let seen = self.clone();
        Job::new(|_| async move { seen.push(value) })
    }

    /// A handler that reports what `report` makes of its delivery.
    pub(crate) fn handler<E, F>(
        &self,
        report: F,
    ) -> impl Fn(Arc<E>, Context) -> Ready<()> + use<T, E, F>
    where
        F: Fn(Arc<E>, Context) -> T,
    {
        let seen = self.clone();
        move |event, cx| {
            seen.push(report(event, cx));
            ready(())
        }
    }
}

impl Seen<u32> {
    /// A handler that reports each number.
    pub(crate) fn numbers(&self) -> impl Fn(Arc<Number>, Context) -> Ready<()> + use<> {
        self.handler(|number: Arc<Number>, _| number.0)
    }
}

/// Holds work up, without blocking a thread, until it is opened.
#[derive(Clone, Default)]
pub(crate) struct Gate(CancellationToken);

impl Gate {
    pub(crate) fn open(&self) {
        self.0.cancel();
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.is_cancelled()
    }

    pub(crate) fn wait(&self) -> impl Future<Output = ()> + use<> {
        self.0.clone().cancelled_owned()
    }

    pub(crate) fn job(&self) -> Job {
        let wait = self.wait();
        Job::new(|_| wait)
    }
}

/// Blocks threads until it is dropped, so that a failed test frees them too.
pub(crate) struct Blocker {
    released: Arc<(Mutex<bool>, Condvar)>,
    blocked: Arc<Mutex<usize>>,
}

impl Blocker {
    pub(crate) fn new() -> Self {
        Self { released: Arc::default(), blocked: Arc::default() }
    }

    /// A call that blocks. It wakes no task, which would be stuck behind it on the same thread.
    pub(crate) fn block(&self) -> impl FnOnce() + Send + use<> {
        let (released, blocked) = (Arc::clone(&self.released), Arc::clone(&self.blocked));
        move || {
            *blocked.lock() += 1;
            released.1.wait_while(&mut released.0.lock(), |released| !*released);
        }
    }

    pub(crate) fn job(&self) -> Job {
        let block = self.block();
        Job::new(|_| async { block() })
    }

    pub(crate) async fn has_blocked(&self, threads: usize) {
        eventually!(*self.blocked.lock() >= threads);
    }
}

impl Drop for Blocker {
    fn drop(&mut self) {
        *self.released.0.lock() = true;
        self.released.1.notify_all();
    }
}

/// The most work that was ever under way at once.
#[derive(Clone, Default)]
pub(crate) struct Peak(Arc<Mutex<(usize, usize)>>);

pub(crate) struct UnderWay(Peak);

impl Peak {
    pub(crate) fn enter(&self) -> UnderWay {
        let (now, most) = &mut *self.0.lock();
        *now += 1;
        *most = (*now).max(*most);
        UnderWay(self.clone())
    }

    pub(crate) fn most(&self) -> usize {
        self.0.lock().1
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.0.0.lock().0 -= 1;
    }
}
