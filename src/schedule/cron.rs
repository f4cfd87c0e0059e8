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
        let fields: Vec<_> = line.split_whitespace().collect();
        check_steps(&fields)?;
        // As in Vixie cron. Any other line names times of day, which must be neither skipped nor
        // doubled when the clocks change.
        let follows_real_time =
            fields.iter().take(2).any(|field| field.starts_with(['*', '/', '@']));
        let rule = if follows_real_time { FixedTimeRule::NoWildcard } else { FixedTimeRule::All };
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            // Takes `5/10` for `5-59/10`.
            .sloppy_ranges(true)
            .fixed_time_rule(rule)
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

/// A step restarts with its field, so `*/90` would mean every hour and not every 90 minutes.
fn check_steps(fields: &[&str]) -> Result<(), String> {
    const SPANS: [(&str, u32); 5] =
        [("minutes", 60), ("hours", 24), ("days", 31), ("months", 12), ("weekdays", 7)];
    for (field, (unit, span)) in fields.iter().zip(SPANS).filter(|_| fields.len() == SPANS.len()) {
        let mut steps =
            field.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u32>().ok());
        if let Some(step) = steps.find(|&step| step > span) {
            return Err(format!(
                "a step of {step} does not fit into the {span} {unit} of its field, and would not \
                 mean every {step} {unit}; use `Schedule::every`"
            ));
        }
    }
    Ok(())
}
