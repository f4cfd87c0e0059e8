//! The size of batches, in bytes.

use std::time::Duration;

use tokio::time::Instant;

/// The most that one statement moves. A single item that is larger goes alone.
pub(super) const LARGEST_BATCH: usize = 16 << 20;
const SMALLEST_LIMIT: usize = 64 << 10;
/// The most rows that one step of a long change moves.
pub(super) const STEP: usize = 2000;

/// An item's size plus a fixed overhead, so that a limit in bytes also limits the count.
pub(super) fn weight(bytes: usize) -> usize {
    bytes + 1024
}

/// The weight that a batch may have. It shrinks while batches come near the timeout, so that a slow
/// network or disk makes work slower and never stops it.
pub(super) struct BatchLimit {
    limit: usize,
    timeout: Duration,
}

impl BatchLimit {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { limit: LARGEST_BATCH, timeout }
    }

    pub(super) fn get(&self) -> usize {
        self.limit
    }

    /// Adjusts the limit after a batch, also one that failed.
    pub(super) fn observe(&mut self, weight: usize, began: Instant) {
        let took = began.elapsed();
        if took > self.timeout / 4 {
            self.limit = (self.limit.min(weight) / 2).max(SMALLEST_LIMIT);
        } else if took < self.timeout / 16 {
            self.limit = (self.limit * 2).min(LARGEST_BATCH);
        }
    }
}

/// How many of the first items fit into `limit`: one at least, if there is any.
pub(super) fn fitting(weights: impl IntoIterator<Item = usize>, limit: usize) -> usize {
    let mut total = 0;
    let fits = |(index, weight): &(usize, usize)| {
        total += weight;
        *index == 0 || total <= limit
    };
    weights.into_iter().enumerate().take_while(fits).count()
}

/// Cuts items into batches that fit into `limit`.
pub(super) fn split<T>(mut items: &[T], limit: usize, bytes: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut batches = Vec::new();
    while !items.is_empty() {
        let count = fitting(items.iter().map(|item| weight(bytes(item))), limit);
        batches.extend(items.split_off(..count));
    }
    batches
}
