//! When to read the clock, and when a rate limit allows the next start.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use crate::config::RateLimit;

/// In a brisk line, one item in this many is timed.
const SAMPLE_EVERY: u64 = 64;
/// A line is brisk while it starts this many items in less than [`BRISK`]. That is long enough to
/// span the turns that other lines take on its thread.
pub(super) const CHECK_EVERY: u64 = 4 * SAMPLE_EVERY;
pub(super) const BRISK: Duration = Duration::from_millis(2);

/// An `Instant` in eight bytes: nanoseconds since the line was made, plus one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp(NonZeroU64);

/// Reading the clock three times would double the cost of a tiny job, so a brisk line samples.
pub(super) struct Pace {
    epoch: Instant,
    brisk: AtomicBool,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self { epoch: Instant::now(), brisk: AtomicBool::new(false) }
    }

    #[inline]
    pub(super) fn is_brisk(&self) -> bool {
        self.brisk.load(Ordering::Relaxed)
    }

    /// Writes only a change, so that producers keep their copy of the cache line.
    pub(super) fn set_brisk(&self, brisk: bool) {
        if self.is_brisk() != brisk {
            self.brisk.store(brisk, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(super) fn samples(&self, number: u64) -> bool {
        number.is_multiple_of(SAMPLE_EVERY) || !self.is_brisk()
    }

    #[inline]
    pub(super) fn stamp_if_sampled(&self, number: u64) -> Option<Stamp> {
        self.samples(number).then(|| self.stamp(Instant::now()))
    }

    pub(super) fn stamp(&self, time: Instant) -> Stamp {
        let nanos = u64::try_from((time - self.epoch).as_nanos()).unwrap_or(u64::MAX);
        Stamp(NonZeroU64::MIN.saturating_add(nanos))
    }

    pub(super) fn instant(&self, stamp: Stamp) -> Instant {
        self.epoch + Duration::from_nanos(stamp.0.get() - 1)
    }
}

/// The starts of the last span, which makes the limit hold for every span and not just on average.
pub(super) struct RateWindow {
    limit: RateLimit,
    starts: VecDeque<Instant>,
    /// The end of the latest wait for the limit.
    pub(super) waits_until: Option<Instant>,
}

impl RateWindow {
    pub(super) fn new(limit: RateLimit) -> Self {
        Self { limit, starts: VecDeque::new(), waits_until: None }
    }

    /// When the next start is allowed, if that is not yet.
    pub(super) fn blocked_until(&mut self, now: Instant) -> Option<Instant> {
        while self.starts.front().is_some_and(|&start| start + self.limit.per <= now) {
            self.starts.pop_front();
        }
        let oldest = self.starts.front().filter(|_| self.starts.len() >= self.limit.count)?;
        self.waits_until = Some(*oldest + self.limit.per);
        self.waits_until
    }

    pub(super) fn record(&mut self, start: Instant) {
        self.starts.push_back(start);
    }
}
