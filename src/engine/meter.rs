//! Reporting an executor's figures as they change, never under its lock (invariant 4).

use std::time::Duration;

use parking_lot::MutexGuard;

use super::state::State;
use super::{Executor, Source};
use crate::work::{Counts, catch};

pub(crate) trait Meter: Send + Sync {
    fn changed(&self, before: &Figures, after: &Figures);
    /// An item has entered the channel, or with -1 was refused by it.
    fn sent(&self, items: i32);
    fn waited(&self, time: Duration);
    fn ran(&self, time: Duration);
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Figures {
    /// Waiting items, minus all that came through the channel: [`Meter::sent`] counted those.
    pub(crate) waiting: i64,
    pub(crate) deferred: i64,
    pub(crate) running: i64,
    pub(crate) counts: Counts,
    pub(crate) retries: u64,
}

impl<S: Source> Executor<S> {
    #[inline(never)]
    pub(super) fn unlock_and_report(&self, mut state: MutexGuard<'_, State<S::Item>>) {
        let after = Figures {
            waiting: state.backlog.waiting() as i64 - state.received as i64,
            deferred: state.backlog.deferred() as i64,
            running: state.running as i64,
            counts: state.counts,
            retries: state.retries,
        };
        let before = std::mem::replace(&mut state.reported, after);
        drop(state);
        if before != after {
            self.report(|meter| meter.changed(&before, &after));
        }
    }

    /// A recorder that panics must not take a worker with it.
    #[inline]
    pub(super) fn report(&self, report: impl FnOnce(&dyn Meter)) {
        if let Some(meter) = &self.meter {
            let _ = catch(|| report(&**meter));
        }
    }
}
