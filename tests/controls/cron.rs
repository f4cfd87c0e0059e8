//! Cron lines, time zones, and clocks that change.

use std::time::{SystemTime, UNIX_EPOCH};

use sidework::{ErrorKind, Schedule};

use crate::support::*;

/// Each with its standard offset in minutes. Lord Howe moves its clocks by half an hour.
const ZONES: [(&str, i64); 2] = [("America/New_York", -300), ("Australia/Lord_Howe", 630)];

fn time(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap()
}

fn ticks(line: &str, zone: &str) -> impl Iterator<Item = SystemTime> {
    let schedule = Schedule::cron(line, zone);
    let next = move |&last: &SystemTime| Some(schedule.next_after(last).unwrap());
    std::iter::successors(Some(time("2026-01-01T00:00:00Z")), next).skip(1)
}

fn minutes(time: SystemTime) -> i64 {
    (time.duration_since(UNIX_EPOCH).unwrap().as_secs() / 60) as i64
}

#[apply(sync_test)]
fn a_daily_line_fires_once_on_each_day_of_a_year() {
    for (zone, offset) in ZONES {
        for line in ["30 1 * * *", "45 1 * * *", "0 2 * * *", "15 2 * * *", "30 2 * * *"] {
            let day = |tick| (minutes(tick) + offset) / (24 * 60);
            let days: Vec<_> = ticks(line, zone).take(366).map(day).collect();
            assert_eq!(days, Vec::from_iter(days[0]..days[0] + 366), "{line} in {zone}");
        }
    }
}

#[apply(sync_test)]
fn a_daily_line_follows_the_local_clock() {
    let ticks: Vec<_> = ticks("30 2 * * *", "America/New_York").take(365).collect();
    for tick in ["2026-03-07T07:30:00Z", "2026-03-09T06:30:00Z", "2026-11-01T07:30:00Z"] {
        assert!(ticks.contains(&time(tick)), "{tick}");
    }
}

#[apply(sync_test)]
fn an_hourly_line_skips_no_real_hour() {
    for ((zone, _), gaps) in ZONES.into_iter().zip([60..=60, 30..=90]) {
        for line in ["0 * * * *", "30 * * * *"] {
            let ticks: Vec<_> = ticks(line, zone).take(366 * 24).map(minutes).collect();
            let odd = ticks.windows(2).find(|pair| !gaps.contains(&(pair[1] - pair[0])));
            assert_eq!(odd, None, "{line} in {zone}");
        }
    }
}

#[apply(sync_test)]
fn a_step_counts_from_its_start_and_must_fit_its_field() {
    let past_the_hour =
        |line| Vec::from_iter(ticks(line, "UTC").take(7).map(|tick| minutes(tick) % 60));
    assert_eq!(past_the_hour("5/10 * * * *"), [5, 15, 25, 35, 45, 55, 5]);
    assert_eq!(past_the_hour("*/60 * * * *"), [0; 7]);
    for line in ["*/90 * * * *", "0 */36 * * *", "0 0 */45 * *", "1,5/61 * * * *"] {
        let error = Schedule::cron(line, "UTC").next_after(UNIX_EPOCH).unwrap_err();
        assert_mentions(error, &["Schedule::every"]);
    }
}

#[apply(sync_test)]
fn stepped_hours_fire_once_on_the_days_that_the_clocks_change() {
    let ticks: Vec<_> = ticks("0 2-22/4 * * *", "Europe/Berlin").take(6 * 365).collect();
    let days = ticks.chunk_by(|one, next| minutes(*one) / (24 * 60) == minutes(*next) / (24 * 60));
    assert!(days.into_iter().all(|day| day.len() == 6));
    assert!(ticks.contains(&time("2026-03-29T01:00:00Z")));
}

/// A private view of the file system hides the system's zones.
#[cfg(target_os = "linux")]
#[apply(sync_test)]
#[ignore = "needs the right to make a mount namespace"]
fn zones_are_known_on_a_system_that_has_none() {
    let hide = "mount -t tmpfs none /usr/share/zoneinfo && exec \"$0\" --exact \"$1\"";
    let mut command = std::process::Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", hide]).env_remove("TZDIR");
    let test = "cron::a_daily_line_follows_the_local_clock";
    let output = command.arg(std::env::current_exe().unwrap()).arg(test).output().unwrap();
    assert_mentions(
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()),
        &["1 passed"],
    );
}

#[apply(sync_test)]
fn days_mean_what_they_do_in_crontab() {
    let days = |line| -> Vec<_> {
        let day = |tick| humantime::format_rfc3339(tick).to_string()[5..10].to_owned();
        ticks(line, "UTC").take(6).map(day).collect()
    };
    for sunday in ["0 0 * * 0", "0 0 * * 7", "0 0 * * sun"] {
        assert_eq!(days(sunday), ["01-04", "01-11", "01-18", "01-25", "02-01", "02-08"]);
    }
    assert_eq!(days("30 0 1 * 1"), ["01-01", "01-05", "01-12", "01-19", "01-26", "02-01"]);
    assert_eq!(days("0 0 29 2 *"), ["02-29"; 6]);
}

#[apply(async_test)]
async fn a_line_that_is_malformed_or_never_fires_is_refused_at_start() {
    for (line, zone) in [
        ("0 0 30 2 *", "UTC"),
        ("", "UTC"),
        ("* * * *", "UTC"),
        ("* * * * * *", "UTC"),
        ("60 * * * *", "UTC"),
        ("*/0 * * * *", "UTC"),
        ("0 0 * * 8", "UTC"),
        ("0 0 * * *", "Mars/Olympus"),
    ] {
        let host = builder().schedule("report", Schedule::cron(line, zone), |_| async {});
        let error = host.start().await.expect_err(line);
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_mentions(error, &["report", line, zone]);
    }
}

#[apply(paused_test)]
async fn a_cron_line_runs_on_the_paused_clock() {
    let seen = Seen::new();
    let ticks = seen.clone();
    let host = builder().schedule("hourly", Schedule::cron("0 * * * *", "UTC"), move |cx| {
        ticks.push(minutes(cx.published_at()));
        async {}
    });
    let _host = host.start().await.unwrap();
    let ticks = seen.wait_for(3).await;
    assert_eq!([ticks[0] % 60, ticks[1] - ticks[0], ticks[2] - ticks[1]], [0, 60, 60]);
}

#[cfg(feature = "testing")]
#[apply(paused_test)]
async fn a_clock_that_jumps_gives_no_burst_and_no_repeat() {
    // The seconds of the jump, and the seconds since the start at which runs begin.
    for (jump, expected) in [(3600, [60, 120, 180, 240]), (-5, [60, 125, 185, 245])] {
        let (began, starts) = (tokio::time::Instant::now(), Seen::new());
        let clock = move || {
            let elapsed = began.elapsed().as_secs() as i64;
            time("2026-01-01T00:00:00Z")
                + secs((elapsed + if elapsed > 60 { jump } else { 0 }) as u64)
        };
        let (seen, schedule) = (starts.clone(), Schedule::cron("* * * * *", "UTC").overlapping());
        let host = builder().wall_clock(clock).schedule("minutely", schedule, move |_| {
            seen.push(began.elapsed().as_secs());
            async {}
        });
        let _host = host.start().await.unwrap();
        assert_eq!(starts.wait_for(4).await, expected);
    }
}
