//! The id of an event.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Micros;
use crate::error::{Error, ErrorKind};

/// Identifies one published event: a UUID that its deliveries, retries and replays share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EventId(pub(crate) Uuid);

impl EventId {
    /// A version 7 UUID. `Uuid::now_v7` would cost a system call and a process-wide lock.
    #[inline]
    pub(crate) fn new(time: Micros) -> Self {
        thread_local! {
            // Not fastrand's own generator, which an application may seed for its tests.
            static RANDOM: RefCell<fastrand::Rng> = {
                let (high, low) = Uuid::new_v4().as_u64_pair();
                RefCell::new(fastrand::Rng::with_seed(high ^ low))
            };
        }
        // The 12 bits after the version hold the fraction of the millisecond (RFC 9562, method 3).
        let micros = u64::try_from(time.0).unwrap_or_default();
        let high = (micros / 1000) << 16 | 0x7000 | (micros % 1000 * 4096).div_ceil(1000);
        let low = 1 << 63 | RANDOM.with_borrow_mut(|random| random.u64(..)) >> 2;
        Self(Uuid::from_u64_pair(high, low))
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for EventId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |error| Error::wrap(ErrorKind::Invalid, "not an event id", error);
        text.trim().parse().map(Self).map_err(invalid)
    }
}
