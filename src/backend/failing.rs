//! Which background tasks keep failing.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::health::Health;

/// A task keeps failing once it has failed this often in a row, or twice over this long.
const FAILURES_TO_REPORT: u32 = 3;
const SPAN_TO_REPORT: Duration = Duration::from_secs(1);

/// Each task is named by words that complete "cannot …".
pub(super) struct FailingTasks {
    /// A task that has not failed for this long has stopped trying. Without this, a process that is
    /// sent no work because it could not publish would never be ready again.
    forget_after: Duration,
    streaks: BTreeMap<String, Streak>,
}

struct Streak {
    is_problem: bool,
    error: String,
    count: u32,
    first: Instant,
    last: Instant,
}

impl FailingTasks {
    /// `timeout` is the longest that one try can take.
    pub(super) fn new(timeout: Duration) -> Self {
        Self { forget_after: timeout + Duration::from_secs(5), streaks: BTreeMap::new() }
    }

    /// Tells whether this is the first failure of a streak. Unless it `is_problem`, it only warns.
    pub(super) fn failed(&mut self, task: &str, error: String, is_problem: bool) -> bool {
        let now = Instant::now();
        let before = self.streaks.get(task).filter(|streak| now - streak.last < self.forget_after);
        let (count, first) = before.map_or((1, now), |it| (it.count.saturating_add(1), it.first));
        self.streaks.insert(task.to_owned(), Streak { is_problem, error, count, first, last: now });
        count == 1
    }

    pub(super) fn succeeded(&mut self, task: &str) {
        self.streaks.remove(task);
    }

    /// `owner` names the store or broker.
    pub(super) fn report(&self, owner: &str, health: &mut Health) {
        for (task, Streak { is_problem, error, count, first, last }) in &self.streaks {
            let keeps_failing = *count >= FAILURES_TO_REPORT || *last - *first >= SPAN_TO_REPORT;
            if keeps_failing && last.elapsed() < self.forget_after {
                let list = if *is_problem { &mut health.problems } else { &mut health.warnings };
                list.push(format!("{owner} cannot {task}: {error}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_streak_is_reported_from_its_third_failure_until_the_task_stops_trying() {
        let mut tasks = FailingTasks::new(Duration::from_secs(1));
        let problems = |tasks: &FailingTasks| {
            let mut health = Health::default();
            tasks.report("it", &mut health);
            health.problems.len()
        };
        for expected in [(true, 0), (false, 0), (false, 1)] {
            assert_eq!((tasks.failed("run", "no".into(), true), problems(&tasks)), expected);
        }
        tokio::time::advance(Duration::from_secs(6)).await;
        assert_eq!((problems(&tasks), tasks.failed("run", "no".into(), true)), (0, true));
    }
}
