//! How many unacknowledged messages a consumer asks for.
//!
//! It starts at twice the subscriber's concurrency, so that slow deliveries stay free for other
//! replicas, and grows only while the handlers get through it many times a second.

use std::time::Duration;

use tokio::time::Instant;

const LARGEST: usize = 1024;
const MOST_BYTES: usize = 16 << 20;
/// It grows if it is used up twice within this.
const QUICK: Duration = Duration::from_millis(100);
/// It shrinks if it is not used up within this.
const SLOW: Duration = Duration::from_secs(1);

pub(super) struct Prefetch {
    least: usize,
    count: usize,
    since: Instant,
    ended: usize,
    largest_body: usize,
}

impl Prefetch {
    pub(super) fn new(concurrency: usize) -> Self {
        let least = concurrency.saturating_mul(2).min(u16::MAX.into());
        Self { least, count: least, since: Instant::now(), ended: 0, largest_body: 1 }
    }

    pub(super) fn count(&self) -> u16 {
        self.count as u16
    }

    pub(super) fn note_body(&mut self, bytes: usize) {
        self.largest_body = self.largest_body.max(bytes);
    }

    pub(super) fn note_ended(&mut self) {
        self.ended += 1;
    }

    pub(super) fn review(&mut self) {
        let elapsed = self.since.elapsed();
        let wanted = match self.ended {
            ended if ended >= 2 * self.count && elapsed < QUICK => self.count * 8,
            ended if ended >= 2 * self.count => self.count,
            ended if ended < self.count && elapsed >= SLOW => self.count / 16,
            _ if elapsed >= SLOW => self.count,
            _ => return,
        };
        // A power of two, so that bodies of varying size do not keep changing it.
        let affordable = 1 << (MOST_BYTES / self.largest_body).max(1).ilog2();
        self.count = wanted.min(LARGEST).min(affordable).max(self.least);
        (self.since, self.ended, self.largest_body) = (Instant::now(), 0, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_grows_with_quick_handlers_as_far_as_bodies_allow_and_shrinks_with_slow_ones() {
        let mut prefetch = Prefetch::new(4);
        for (body, expected) in [(1, 64), (1 << 17, 128), (1, 1024), (1, 1024)] {
            prefetch.note_body(body);
            (0..2 * prefetch.count()).for_each(|_| prefetch.note_ended());
            prefetch.review();
            assert_eq!(prefetch.count(), expected);
        }
        for expected in [64, 8] {
            tokio::time::advance(SLOW).await;
            prefetch.review();
            assert_eq!(prefetch.count(), expected);
        }
    }
}
