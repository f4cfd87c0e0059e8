//! A line that a store or broker feeds. Its items hold no tickets: the feeder bounds their number.

use tokio::time::Instant;

use super::state::Phase;
use super::{Entry, Line, Source};
use crate::work::{Interrupt, Outcome};

impl<S: Source> Line<S> {
    pub(crate) fn adopt(&self, entries: Vec<Entry<S::Item>>) {
        let refused = self.update(|state, _| {
            if state.phase == Phase::Halted {
                return entries;
            }
            let stamp = self.pace.stamp(Instant::now());
            for mut entry in entries {
                state.counts.accepted += 1;
                entry.ready_at = self.pace.samples(state.counts.accepted).then_some(stamp);
                self.meter.waiting(None, 1);
                state.backlog.insert(entry, None);
            }
            Vec::new()
        });
        refused.into_iter().for_each(|entry| self.settle_unstarted(entry, &Outcome::NeverStarted));
    }

    /// Gives back the items that have not started.
    pub(crate) fn return_waiting(&self) {
        let waiting = self.update(|state, _| {
            let waiting = state.backlog.remove_ready(S::is_remote);
            for _ in &waiting {
                self.meter.waiting(None, -1);
                self.count_dismissal(state, Outcome::NeverStarted.tally());
            }
            waiting
        });
        waiting.into_iter().for_each(|entry| self.dismiss(entry, &Outcome::NeverStarted));
    }

    /// Cancels the items that run, because another process may be given them.
    pub(crate) fn disown_running(&self) {
        self.update(|state, effects| {
            state.busy_seats().for_each(|seat| seat.interrupt(Interrupt::LostLease, effects));
        });
    }
}
