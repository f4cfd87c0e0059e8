//! When to read the clock.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::Instant;

/// While sampling, one item in this many is timed.
const SAMPLE_EVERY: u64 = 64;
/// An executor samples while it starts this many items in less than [`SAMPLING_WITHIN`]. That is
/// long enough to span the turns that other executors take on its thread.
pub(super) const CHECK_EVERY: u64 = 4 * SAMPLE_EVERY;
pub(super) const SAMPLING_WITHIN: Duration = Duration::from_millis(2);

/// An `Instant` in eight bytes: nanoseconds since the executor was made, plus one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp(NonZeroU64);

/// Reading the clock three times would double the cost of a tiny job, so a fast executor times only
/// some.
pub(super) struct Sampler {
    epoch: Instant,
    sampling: AtomicBool,
}

impl Sampler {
    pub(super) fn new() -> Self {
        Self { epoch: Instant::now(), sampling: AtomicBool::new(false) }
    }

    #[inline]
    pub(super) fn is_sampling(&self) -> bool {
        self.sampling.load(Ordering::Relaxed)
    }

    /// Writes only a change, so that producers keep their copy of the cache line.
    pub(super) fn set_sampling(&self, sampling: bool) {
        if self.is_sampling() != sampling {
            self.sampling.store(sampling, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(super) fn samples(&self, number: u64) -> bool {
        number.is_multiple_of(SAMPLE_EVERY) || !self.is_sampling()
    }

    #[inline]
    pub(super) fn stamp_if_sampled(&self, number: u64) -> Option<Stamp> {
        self.samples(number).then(|| self.stamp())
    }

    pub(super) fn stamp(&self) -> Stamp {
        let nanos = u64::try_from(self.epoch.elapsed().as_nanos()).unwrap_or(u64::MAX);
        Stamp(NonZeroU64::MIN.saturating_add(nanos))
    }

    pub(super) fn instant(&self, stamp: Stamp) -> Instant {
        self.epoch + Duration::from_nanos(stamp.0.get() - 1)
    }
}
