//! A bounded line of work with its own workers. Queues and subscribers are both lines.
//!
//! Producers take a ticket from a [`Room`] and send through a bounded channel, with no lock.
//! Everything else lives in one [`State`] behind one mutex, which a worker takes once for each
//! item: to count the last one and to take the next.
//!
//! # Invariants
//!
//! 1. An accepted item is in one place: the channel, the backlog or a seat. Whoever takes it out
//!    of the last of these, under the lock, counts it.
//! 2. An item holds a ticket until it starts, wherever it waits. So capacity is exact although the
//!    channel is read in batches.
//! 3. When the lock is released and a worker is free, either some worker is searching, or nothing
//!    can start and `wants_wake` tells the next producer to call one.
//! 4. No code of the application runs under the lock: no closure, destructor or log line. No
//!    task is woken there either.
//! 5. A worker that has woken a task pushes it out of tokio's LIFO slot before it runs an item,
//!    since other threads cannot steal from there and the item may hold this thread for long.

mod admission;
mod backlog;
mod clock;
mod control;
mod entry;
mod finish;
mod meter;
mod pace;
#[cfg(any(feature = "sqlite", feature = "postgres", feature = "rabbitmq"))]
mod remote;
mod room;
mod source;
mod state;
mod stats;
mod worker;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::Runtime;
use crate::config::Policy;
pub(crate) use admission::{Refusal, Ticket};
pub(crate) use backlog::Whereabouts;
pub(crate) use control::{Control, Quiet};
pub use entry::Priority;
pub(crate) use entry::{Controls, Due, Entry, Placement, Pool, placement_methods};
use meter::Meter;
use pace::Pace;
use room::{FOLLOW_UP_ALLOWANCE, Room};
pub(crate) use source::{Kind, Source, Turn};
use state::State;
pub use stats::{RunningWork, Stats, Timing};

pub(crate) struct Line<S: Source> {
    pub(crate) name: Arc<str>,
    pub(crate) policy: Policy,
    pub(crate) source: S,
    runtime: Arc<Runtime>,
    this: Weak<Self>,
    sender: mpsc::Sender<Entry<S::Item>>,
    /// Indexed by [`Pool`].
    rooms: [Room; 2],
    wants_wake: CachePadded<AtomicBool>,
    pace: Pace,
    meter: Meter,
    state: CachePadded<Mutex<State<S::Item>>>,
    /// Tells the clock task that its alarm has moved.
    alarm: Notify,
    /// Tells those who wait for the line to fall quiet to look again.
    quiet: Notify,
}

impl<S: Source> Line<S> {
    /// A line that accepts work, and runs none until [`Control::open`].
    pub(crate) fn new(name: &str, policy: Policy, source: S, runtime: &Arc<Runtime>) -> Arc<Self> {
        let (sender, receiver) = mpsc::channel(policy.capacity + FOLLOW_UP_ALLOWANCE);
        let line = Arc::new_cyclic(|this| Self {
            name: name.into(),
            source,
            runtime: Arc::clone(runtime),
            this: this.clone(),
            sender,
            rooms: [
                Room::new(policy.capacity, FOLLOW_UP_ALLOWANCE),
                Room::new(policy.max_deferred, 0),
            ],
            wants_wake: CachePadded::new(AtomicBool::new(false)),
            pace: Pace::new(),
            meter: Meter::new(S::KIND, name),
            state: CachePadded::new(Mutex::new(State::new(receiver, &policy))),
            alarm: Notify::new(),
            quiet: Notify::new(),
            policy,
        });
        runtime.spawn(clock::run(clock::HaltOnDrop(Arc::clone(&line))));
        line
    }

    fn room(&self, pool: Pool) -> &Room {
        &self.rooms[pool as usize]
    }
}
