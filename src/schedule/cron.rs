//! Cron lines in a time zone.

use std::time::SystemTime;

use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

#[derive(Clone, Debug)]
pub(super) struct Cron {
    pattern: croner::Cron,
    zone: TimeZone,
}

impl Cron {
    pub(super) fn parse(line: &str, time_zone: &str) -> Result<Self, String> {
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            // Otherwise `30 2,14 * * *` is skipped or doubled when the clocks change.
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let pattern =
            parser.parse(line).map_err(|error| format!("not a five-field cron line: {error}"))?;
        let zone = TimeZone::get(time_zone.trim()).map_err(|error| error.to_string())?;
        Ok(Self { pattern, zone })
    }

    pub(super) fn next_after(&self, time: SystemTime) -> Result<SystemTime, String> {
        let second =
            Timestamp::try_from(time).and_then(|time| Timestamp::from_second(time.as_second()));
        let from = second.map_err(|error| error.to_string())?.to_zoned_datetime(self.zone.clone());
        let next = self.pattern.find_next_occurrence(&from, false).map_err(|_| "it never fires")?;
        SystemTime::try_from(next.timestamp()).map_err(|error| error.to_string())
    }
}
