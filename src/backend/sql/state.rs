//! The states of a stored delivery. The module's diagram shows the ways between them.

use std::fmt;

use crate::work::{Placement, Priority};

/// The column `lane`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RowState {
    Ready(Priority),
    /// It has a key, and no consumer has looked at it yet. Publishers take no locks, so they cannot
    /// tell whether the key is free.
    Arriving,
    /// Two processes died while they held it. A process runs one suspect at a time.
    Suspect,
    /// It waits for its key.
    Blocked,
    /// It is delayed, or awaits a retry.
    Deferred,
    /// A process holds it.
    Claimed,
}

use Priority::{High, Low, Normal};
use RowState::{Arriving, Blocked, Claimed, Deferred, Ready, Suspect};

impl RowState {
    /// The highest first.
    pub(super) const READY: [Self; 3] = [Ready(High), Ready(Normal), Ready(Low)];
    /// Those that a consumer looks for.
    pub(super) const POLLED: [Self; 5] =
        [Ready(High), Ready(Normal), Ready(Low), Arriving, Suspect];
    /// All but `Claimed`, in the order in which the deliveries of one key would start.
    pub(super) const UNCLAIMED: [Self; 7] =
        [Suspect, Ready(High), Ready(Normal), Ready(Low), Deferred, Blocked, Arriving];

    /// Part of the stored format. The column `priority` holds the number of its ready state.
    pub(super) fn number(self) -> i64 {
        match self {
            Ready(High) => 0,
            Ready(Normal) => 1,
            Ready(Low) => 2,
            Arriving => 3,
            Suspect => 4,
            Blocked => 5,
            Deferred => 6,
            Claimed => 7,
        }
    }

    pub(super) fn from_number(number: i64) -> Option<Self> {
        Self::UNCLAIMED.into_iter().chain([Claimed]).find(|state| state.number() == number)
    }

    /// In SQL: the state of the delivery `d` once it is free to start.
    pub(super) fn when_free() -> String {
        format!("CASE WHEN d.crashes >= {CRASHES_TO_SUSPECT} THEN {Suspect} ELSE d.priority END")
    }

    pub(super) fn first_of(placement: &Placement) -> Self {
        match placement {
            Placement { due: Some(_), .. } => Deferred,
            Placement { key: Some(_), .. } => Arriving,
            Placement { priority, .. } => Ready(*priority),
        }
    }

    pub(super) fn priority(self) -> Priority {
        match self {
            Ready(priority) => priority,
            // A suspect is claimed for the next free worker, and should be the one to get it.
            _ => High,
        }
    }
}

/// As it stands in SQL.
impl fmt::Display for RowState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.number())
    }
}

/// The `turn` of the one delivery that holds its key.
pub(super) const HOLDS_KEY: i64 = 0;
/// The `turn` of a delivery that waits for its key.
pub(super) const AWAITS_KEY: i64 = 1;

/// A delivery that was held by this many processes that died is a suspect.
pub(super) const CRASHES_TO_SUSPECT: i64 = 2;
pub(super) const CRASHES_TO_GIVE_UP: i64 = 5;
