//! When a rate limit allows the next start.

use std::collections::VecDeque;

use tokio::time::Instant;

use crate::config::RateLimit;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_start_in_the_span_decides() {
        let (began, per) = (Instant::now(), std::time::Duration::from_secs(4));
        let mut window = RateWindow::new(RateLimit { count: 2, per });
        for now in [began, began + per / 2] {
            assert_eq!(window.blocked_until(now), None);
            window.record(now);
        }
        assert_eq!(window.blocked_until(began + per / 2), Some(began + per));
        assert_eq!(window.blocked_until(began + per), None);
    }
}
