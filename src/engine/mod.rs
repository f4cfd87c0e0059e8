//! Runs work: admission, ordering, workers and timers. Each queue and each subscriber has one
//! [`Executor`], and tells it through a [`Source`] how to launch and settle its items.
//!
//! Producers take a [`Permit`] and send through a bounded channel, with no lock. Everything else
//! lives in one [`State`] behind one mutex, which a worker takes once for each item: to count the
//! last one and to take the next.
//!
//! # Invariants
//!
//! 1. An accepted item is in one place: the channel, the backlog or a worker's slot. Whoever takes
//!    it out of the last of these, under the lock, counts it.
//! 2. An item holds its permit until it starts, wherever it waits. So capacity is exact although
//!    the channel is read in batches.
//! 3. When the lock is released and a worker is free, either some worker is searching, or nothing
//!    can start and the [`WakeRequest`] tells the next producer to wake one.
//! 4. No code of the application runs under the lock: no closure, destructor, log line or metrics
//!    recorder. No task is woken there either.
//! 5. A worker that has woken a task pushes it out of tokio's LIFO slot before it runs an item,
//!    since other threads cannot steal from there and the item may hold this thread for long.

mod admission;
mod backlog;
mod completion;
mod control;
mod entry;
mod finish;
mod meter;
mod permits;
mod rate;
mod runtime;
mod sampler;
mod source;
mod state;
mod stats;
mod timer;
mod wake;
mod worker;

#[cfg(not(test))]
use std::sync::atomic;
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
// The unit tests of `permits` and `wake` try every interleaving of these.
#[cfg(test)]
use loom::sync::atomic;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use crate::config::Policy;
pub(crate) use admission::{Permit, Refusal};
pub(crate) use completion::{Canceller, Completion, Reply};
pub(crate) use control::AnyExecutor;
pub(crate) use entry::{Controls, Entry, Limit};
pub(crate) use meter::{Figures, Meter};
use permits::{FOLLOW_UP_ALLOWANCE, Permits};
pub(crate) use runtime::Runtime;
use sampler::Sampler;
pub(crate) use source::{AttemptInfo, Source};
use state::State;
pub use stats::{RunningWork, Stats, Timing};
use wake::WakeRequest;

pub(crate) struct Executor<S: Source> {
    pub(crate) name: Arc<str>,
    pub(crate) policy: Policy,
    pub(crate) source: S,
    runtime: Arc<Runtime>,
    this: Weak<Self>,
    sender: mpsc::Sender<Entry<S::Item>>,
    /// Indexed by [`Limit`].
    permits: [Permits; 2],
    wake_request: CachePadded<WakeRequest>,
    sampler: Sampler,
    meter: Option<Box<dyn Meter>>,
    state: CachePadded<Mutex<State<S::Item>>>,
    /// Tells the timer task that its next time has moved.
    timer_changed: Notify,
    /// Tells those who wait for the executor to be idle to look again.
    maybe_idle: Notify,
}

impl<S: Source> Executor<S> {
    /// It accepts work at once, and runs none until [`AnyExecutor::open`].
    pub(crate) fn new(name: &str, policy: Policy, source: S, runtime: &Arc<Runtime>) -> Arc<Self> {
        let (sender, receiver) = mpsc::channel(policy.capacity + FOLLOW_UP_ALLOWANCE);
        let executor = Arc::new_cyclic(|this| Self {
            name: name.into(),
            source,
            runtime: Arc::clone(runtime),
            this: this.clone(),
            sender,
            permits: [
                Permits::new(policy.capacity, FOLLOW_UP_ALLOWANCE),
                Permits::new(policy.max_deferred, 0),
            ],
            wake_request: CachePadded::default(),
            sampler: Sampler::new(),
            meter: (runtime.new_meter)(S::NOUN, name),
            state: CachePadded::new(Mutex::new(State::new(receiver, &policy))),
            timer_changed: Notify::new(),
            maybe_idle: Notify::new(),
            policy,
        });
        runtime.spawn(timer::run(timer::HaltOnDrop(Arc::clone(&executor))));
        executor
    }

    fn permits(&self, limit: Limit) -> &Permits {
        &self.permits[limit as usize]
    }
}
