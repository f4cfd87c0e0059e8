//! Work that recurs: at an interval, or by a cron line.

#[cfg(feature = "cron")]
mod cron;
mod ticker;

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::config::LONGEST;
use crate::error::{Error, ErrorKind};
use crate::event::Event;
pub(crate) use ticker::{Ticker, WallClock};

/// When recurring work runs. Pass it to [`Builder::schedule`](crate::Builder::schedule).
///
/// A tick is skipped while the schedule is paused, or the run before it still waits, runs or awaits
/// a retry. Ticks that were missed, because the process was suspended or the clock jumped, give one
/// run in all.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// A mistake is kept until the host starts, to be reported with the schedule's name.
    rule: Result<Rule, String>,
    pub(crate) overlaps: bool,
    text: String,
}

#[derive(Clone, Debug)]
enum Rule {
    Every(Duration),
    #[cfg(feature = "cron")]
    Cron(Box<cron::Cron>),
}

impl Schedule {
    /// Runs once in each `period`, for the first time one period after the host starts.
    ///
    /// A period under a millisecond is an error at start.
    pub fn every(period: Duration) -> Self {
        let rule = if (Duration::from_millis(1)..=LONGEST).contains(&period) {
            Ok(Rule::Every(period))
        } else {
            Err("the interval must be from 1 ms to 100 years, and so above zero".to_owned())
        };
        Self {
            rule,
            overlaps: false,
            text: format!("every {}", humantime::format_duration(period)),
        }
    }

    /// Runs at the times of a five-field crontab line, in an IANA time zone such as `"UTC"` or
    /// `"America/New_York"`.
    ///
    /// Sunday is 0 or 7. If both day fields are set, either may match. When the clocks change, a
    /// fixed time runs once on that day, and a line with `*` for its minute or hour follows real
    /// time. A line that is malformed or never fires is an error at start.
    #[cfg(feature = "cron")]
    pub fn cron(line: &str, time_zone: &str) -> Self {
        let rule = cron::Cron::parse(line, time_zone).map(|cron| Rule::Cron(Box::new(cron)));
        Self { rule, overlaps: false, text: format!("{} ({})", line.trim(), time_zone.trim()) }
    }

    /// Starts a run at every tick, even while earlier ones go on.
    #[must_use]
    pub fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }

    /// The first tick after `time`.
    ///
    /// # Errors
    ///
    /// If the schedule is not valid, or has no later tick.
    pub fn next_after(&self, time: SystemTime) -> Result<SystemTime, Error> {
        let next = self.rule.as_ref().map_err(String::clone).and_then(|rule| match rule {
            Rule::Every(period) => {
                time.checked_add(*period).ok_or_else(|| "it never fires".to_owned())
            }
            #[cfg(feature = "cron")]
            Rule::Cron(cron) => cron.next_after(time),
        });
        next.map_err(|cause| Error::new(ErrorKind::Config, format!("{:?}: {cause}", self.text)))
    }

    /// The first tick that is still to come at `now`, once the one at `tick` has fired.
    pub(crate) fn next_to_come(
        &self,
        tick: SystemTime,
        now: SystemTime,
    ) -> Result<SystemTime, Error> {
        let late = now.duration_since(tick).unwrap_or_default();
        match self.period() {
            // Counted from the tick, so that an interval does not drift.
            Some(period) => self.next_after(
                tick + late - Duration::from_nanos_u128(late.as_nanos() % period.as_nanos()),
            ),
            None => self.next_after(tick + late),
        }
    }

    fn period(&self) -> Option<Duration> {
        match self.rule {
            Ok(Rule::Every(period)) => Some(period),
            _ => None,
        }
    }
}

impl std::fmt::Display for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

/// A schedule is a subscriber of this event, and each tick is delivered to it alone. That gives it
/// timeouts, retries, failure records and a place in a store.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tick;

impl Event for Tick {
    const NAME: &'static str = "sidework.tick";
}
