//! Where a stored delivery stands. The numbers are part of the stored format.

use std::fmt;

use crate::queue::line::{Placement, Priority};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    High = 0,
    Normal = 1,
    Low = 2,
    /// It has a key, and no consumer has looked at it yet. Publishers take no locks, so they cannot
    /// tell whether the key is free.
    Arriving = 3,
    /// Two processes died while they held it. A process runs one suspect at a time.
    Suspect = 4,
    /// It waits for its key.
    Blocked = 5,
    /// It is delayed, or awaits a retry.
    Deferred = 6,
    /// A process holds it.
    Claimed = 7,
}

impl Lane {
    pub(super) const READY: [Self; 3] = [Self::High, Self::Normal, Self::Low];
    /// The lanes that a consumer watches, in the order of their numbers.
    pub(super) const WATCHED: [Self; 5] =
        [Self::High, Self::Normal, Self::Low, Self::Arriving, Self::Suspect];
    const ALL: [Self; 8] = [
        Self::High,
        Self::Normal,
        Self::Low,
        Self::Arriving,
        Self::Suspect,
        Self::Blocked,
        Self::Deferred,
        Self::Claimed,
    ];

    /// The `priority` column holds the number of this lane.
    pub(super) fn of_priority(priority: Priority) -> Self {
        Self::READY[priority as usize]
    }

    /// The lane with this stored number.
    pub(super) fn numbered(number: i64) -> Option<Self> {
        Self::ALL.get(usize::try_from(number).ok()?).copied()
    }

    /// In SQL: the lane of the delivery `d` once it is free to start.
    pub(super) fn when_free() -> String {
        format!(
            "CASE WHEN d.crashes >= {CRASHES_TO_SUSPECT} THEN {} ELSE d.priority END",
            Self::Suspect
        )
    }

    pub(super) fn first_of(placement: &Placement) -> Self {
        match placement {
            Placement { due: Some(_), .. } => Self::Deferred,
            Placement { key: Some(_), .. } => Self::Arriving,
            Placement { priority, .. } => Self::of_priority(*priority),
        }
    }

    pub(super) fn priority(self) -> Priority {
        match self {
            // A suspect is claimed for the next free worker, and should be the one to get it.
            Self::High | Self::Suspect => Priority::High,
            Self::Low => Priority::Low,
            _ => Priority::Normal,
        }
    }
}

/// As it stands in SQL.
impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", *self as u8)
    }
}

/// The `turn` of the one delivery that holds its key.
pub(super) const HOLDS_KEY: i64 = 0;
/// The `turn` of a delivery that is in line for its key.
pub(super) const AWAITS_KEY: i64 = 1;

/// A delivery that was held by this many processes that died is a suspect.
pub(super) const CRASHES_TO_SUSPECT: i64 = 2;
pub(super) const CRASHES_TO_GIVE_UP: i64 = 5;
