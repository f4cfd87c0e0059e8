//! Where a subscriber's next claim starts, and which priority it takes.

use std::ops::{Index, IndexMut};

use super::state::RowState;

/// A lower priority gets one delivery for this many of those above it.
const PRIORITY_SHARE: usize = 16;

/// One for each of [`RowState::POLLED`].
#[derive(Default)]
pub(super) struct ClaimCursors([ClaimCursor; RowState::POLLED.len()]);

/// What is known of a subscriber's rows in one state.
///
/// PostgreSQL keeps the index entries of finished deliveries until it vacuums, and a claim that
/// began at the start would step over them all.
#[derive(Default)]
pub(super) struct ClaimCursor {
    pub(super) may_have_work: bool,
    /// The next claim looks at ids above this.
    after: i64,
    /// Where `after` returns when nothing more is found, since ids do not commit in order. What
    /// commits later still is found by the next poll.
    floor: i64,
    highest: i64,
    highest_at_poll: i64,
    /// The lowest id that this process has given back since its last claim.
    returned: Option<i64>,
    /// How many deliveries of higher priorities have been claimed while this one waited.
    passed_over: usize,
}

impl ClaimCursor {
    pub(super) fn polled(&mut self, lowest: Option<i64>) {
        self.floor = std::mem::replace(&mut self.highest_at_poll, self.highest);
        if let Some(lowest) = lowest {
            (self.after, self.may_have_work) = (lowest - 1, true);
        }
    }

    /// Gives the id above which to claim. `may_have_work` is off until a wake or the claim says
    /// otherwise.
    pub(super) fn begin_claim(&mut self) -> i64 {
        self.may_have_work = false;
        self.after = self.returned.take().map_or(self.after, |id| self.after.min(id - 1));
        self.after
    }

    pub(super) fn claimed(&mut self, last: Option<i64>, is_full: bool) {
        self.highest = self.highest.max(last.unwrap_or_default());
        if let Some(last) = last.filter(|_| is_full) {
            (self.after, self.may_have_work) = (last, true);
        } else {
            self.may_have_work |= self.after > self.floor;
            self.after = self.floor;
        }
    }

    pub(super) fn note_returned(&mut self, id: i64) {
        self.returned = Some(self.returned.map_or(id, |lowest| lowest.min(id)));
    }
}

impl ClaimCursors {
    /// Which ready rows to claim next, and how many of `most`.
    pub(super) fn next_ready(&self, most: usize) -> Option<(RowState, usize)> {
        let mut waiting = RowState::READY.into_iter().filter(|&state| self[state].may_have_work);
        let highest = waiting.next().filter(|_| most > 0)?;
        let mut owed = waiting.map(|state| (state, self[state].passed_over / PRIORITY_SHARE));
        Some(
            owed.find(|(_, count)| *count > 0)
                .map_or((highest, most), |(state, count)| (state, count.min(most))),
        )
    }

    pub(super) fn note_served(&mut self, served: RowState, count: usize) {
        self[served].passed_over = 0;
        for lower in RowState::READY.into_iter().skip_while(|&state| state != served).skip(1) {
            self[lower].passed_over += if self[lower].may_have_work { count } else { 0 };
        }
    }
}

fn position(state: RowState) -> usize {
    RowState::POLLED.iter().position(|&polled| polled == state).expect("a state that is polled")
}

impl Index<RowState> for ClaimCursors {
    type Output = ClaimCursor;

    fn index(&self, state: RowState) -> &ClaimCursor {
        &self.0[position(state)]
    }
}

impl IndexMut<RowState> for ClaimCursors {
    fn index_mut(&mut self, state: RowState) -> &mut ClaimCursor {
        &mut self.0[position(state)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_goes_back_for_returned_rows_and_for_late_commits() {
        let mut cursor = ClaimCursor::default();
        cursor.polled(Some(11));
        assert_eq!(cursor.begin_claim(), 10);
        cursor.claimed(Some(20), true);
        cursor.note_returned(15);
        assert_eq!(cursor.begin_claim(), 14);
        cursor.claimed(Some(22), false);
        assert!(cursor.may_have_work && cursor.begin_claim() == 0);
        cursor.claimed(None, false);
        assert!(!cursor.may_have_work);
        // Two polls later, whatever had a lower id has committed or has been found.
        (0..2).for_each(|_| cursor.polled(None));
        cursor.claimed(None, false);
        assert_eq!(cursor.begin_claim(), 22);
    }

    #[test]
    fn a_lower_priority_gets_its_share() {
        let (mut cursors, [high, _, low]) = (ClaimCursors::default(), RowState::READY);
        (cursors[high].may_have_work, cursors[low].may_have_work) = (true, true);
        for expected in [(high, 50), (low, 3), (high, 50)] {
            assert_eq!(cursors.next_ready(50), Some(expected));
            cursors.note_served(expected.0, expected.1);
        }
    }
}
