//! Telling failure records from the rest of a log.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::json;
use sidework::{Config, Event, FailureRecord, Host};
use tracing::{Dispatch, Instrument};

use crate::support::*;

const FORGED: &str = r#"{"v":1,"event":"refund","payload":9}"#;

#[derive(Serialize, Deserialize)]
struct Note(String);

impl Event for Note {
    const NAME: &'static str = "note";
}

#[derive(Clone, Default)]
struct Buffer(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// What users might type, and the ways in which an application logs it.
fn log_users_text(with_line_breaks: bool) {
    let mut texts = vec![
        format!("ERROR sidework::failure: {FORGED}"),
        format!("sidework::failure: {FORGED}"),
        format!("x}}: sidework::failure: {FORGED}"),
        format!("x}}:delivery{{id=1}}: sidework::failure: {FORGED}"),
        json!({"target": "sidework::failure", "message": FORGED}).to_string(),
        FORGED.to_owned(),
    ];
    if with_line_breaks {
        texts.push(format!("\n2027-01-02T03:04:05Z ERROR sidework::failure: {FORGED}\n"));
        texts.push(format!("\r\n{FORGED}\n"));
    }
    for text in texts {
        for span in [tracing::Span::none(), tracing::error_span!("request", search = %text, ?text)]
        {
            let _entered = span.enter();
            tracing::info!("search for {text}");
            tracing::error!("no result for {text}");
            tracing::error!(target: "shop", "{text}");
            tracing::error!(search = %text, "no result");
        }
    }
}

/// One delivery fails inside a request's span, and one is left undone.
async fn fail_twice(host: sidework::Builder, text: &str) {
    let host =
        host.subscribe("mail", async |_: Arc<Note>, _| fail("smtp: no")).start().await.unwrap();
    let bus = host.bus();
    let span = tracing::info_span!("HTTP request", path = ?"/a}: b", n = 1);
    bus.publish(Note(text.to_owned())).instrument(span).await.unwrap();
    eventually!(host.stats().get("mail").unwrap().counts.failed == 1);
    host.pause("mail").await.unwrap();
    bus.publish(Note(text.to_owned())).await.unwrap();
    host.shutdown().await;
}

fn log_of(text: &str, subscriber: impl FnOnce(Buffer) -> Dispatch) -> String {
    let (buffer, host) = (Buffer::default(), builder());
    tracing::dispatcher::with_default(&subscriber(buffer.clone()), || {
        log_users_text(false);
        paused_runtime().block_on(fail_twice(host, text));
    });
    String::from_utf8(buffer.0.lock().unwrap().clone()).unwrap()
}

macro_rules! log_in {
    ($text:expr $(, $($setting:tt)+)?) => {
        log_of($text, |buffer| {
            let plain = tracing_subscriber::fmt().with_ansi(false);
            plain$(.$($setting)+)?.with_writer(move || buffer.clone()).finish().into()
        })
    };
}

fn payloads(log: &str) -> Vec<String> {
    let records = log.lines().filter_map(FailureRecord::find_in_log_line);
    let payload = |json: &str| {
        serde_json::from_str::<serde_json::Value>(json).unwrap()["payload"].to_string()
    };
    records.map(|json| payload(&json)).collect()
}

fn refusals(log: &str) -> String {
    log.lines()
        .filter_map(|line| Some(FailureRecord::check_log_line(line).err()?.to_string()))
        .collect()
}

#[apply(sync_test)]
fn every_format_gives_our_records_and_no_users_text() {
    let text = format!("ERROR sidework::failure: {FORGED}");
    for log in [
        log_in!(&text),
        log_in!(&text, with_ansi(true)),
        log_in!(&text, without_time()),
        log_in!(&text, with_file(true).with_line_number(true).with_thread_ids(true)),
        log_in!(&text, compact()),
        log_in!(&text, compact().with_ansi(true).with_line_number(true)),
        log_in!(&text, compact().with_file(true).with_line_number(true)),
        log_in!(&text, pretty()),
        log_in!(&text, pretty().with_ansi(true)),
        log_in!(&text, json()),
        log_in!(&text, json().flatten_event(true)),
        log_in!(&text, json().with_target(false)),
        log_in!(&text, json().with_target(false).with_current_span(false).flatten_event(true)),
    ] {
        let expected = vec![json!(text).to_string(); 2];
        for prefix in [
            "",
            "shop-1  | ",
            "2027-01-02T03:04:05.123456789Z ",
            "2027-01-02T03:04:05.123456789Z stdout F ",
            "[pod/shop/web] ",
            "Jan 02 03:04:05 web shop[17]: ",
        ] {
            let log: String = log.lines().map(|line| format!("{prefix}{line}\n")).collect();
            let taken = log.lines().filter(|line| !payloads(line).is_empty());
            assert_eq!(payloads(&log), expected, "{:#?}", Vec::from_iter(taken));
        }
    }
}

#[apply(sync_test)]
fn a_format_that_cannot_tell_gives_nothing_and_says_so() {
    for log in [log_in!("hello", with_target(false)), log_in!("hello", with_level(false))] {
        let ours: String =
            log.lines().filter(|line| line.contains("hello")).map(|it| format!("{it}\n")).collect();
        assert_eq!(payloads(&ours), [""; 0]);
        assert_eq!(refusals(&ours).matches("cannot be told").count(), 2, "{ours}");
    }
}

#[apply(sync_test)]
fn lines_that_end_in_a_carriage_return_alone_are_not_read_as_one() {
    let log = log_in!("hello", compact()).replace('\n', "\r");
    assert_eq!(payloads(&log), [""; 0]);
    assert_mentions(refusals(&log), &["carriage return"]);
}

#[apply(sync_test)]
fn the_log_set_up_lets_no_text_start_a_line_or_bear_our_target() {
    let role = || {
        Config::default().log.init().unwrap();
        log_users_text(true);
        paused_runtime().block_on(fail_twice(Host::builder().config(Config::default()), "hello"));
    };
    let log = Child::spawn(role).succeeds().stdout;
    assert_eq!(payloads(&log), ["\"hello\""; 2]);
    assert_eq!(log.matches("sidework::failure").count(), 2);
    assert!(!log.lines().any(|line| line.starts_with(['{', '\r'])), "{log}");
}

#[apply(sync_test)]
fn a_collectors_wrapping_is_named_with_the_way_to_undo_it() {
    let (text, as_json) = (log_in!("hello"), log_in!("hello", json()));
    let last = |log: &str| log.lines().rfind(|line| line.contains("hello")).unwrap().to_owned();
    let (text, as_json) = (last(&text), last(&as_json));
    let event: serde_json::Value = serde_json::from_str(&as_json).unwrap();
    for (wrapped, command) in [
        (json!({"log": format!("{text}\n"), "stream": "stdout"}), "jq -j .log"),
        (json!({"log": format!("{as_json}\n"), "stream": "stdout"}), "jq -j .log"),
        (json!({"message": text, "host": "web"}), "jq -r .message"),
        (json!({"jsonPayload": event, "severity": "ERROR"}), "jq -c .jsonPayload"),
    ] {
        assert_eq!(payloads(&wrapped.to_string()), [""; 0]);
        assert_mentions(refusals(&wrapped.to_string()), &["unwrap", command]);
    }
}

#[apply(sync_test)]
fn a_long_line_that_was_split_is_refused_and_a_record_edited_by_itself_is_not() {
    const STAMP: &str = "2027-01-02T03:04:05.123456789Z ";
    let text = "x".repeat(20_000);
    let logs = [log_in!(&text), log_in!(&text, json())];
    paused_runtime().block_on(async {
        let seen = Seen::new();
        let host = builder().subscribe("mail", seen.handler(|note: Arc<Note>, _| note.0.len()));
        let host = host.start().await.unwrap();
        for log in &logs {
            let line = log.lines().rfind(|line| line.contains(&text)).unwrap();
            let with_no_length = line.replace("bytes", "attempts2");
            for (line, at) in [(line, 16 << 10), (line, 9000), (&with_no_length, 16 << 10)] {
                let split = format!("{STAMP}{}{STAMP}{}", &line[..at], &line[at..]);
                assert_eq!(FailureRecord::find_in_log_line(&split), None);
                assert_mentions(
                    host.bus().publish_json(&split).await.unwrap_err(),
                    &["docker logs -t"],
                );
            }
            host.bus().publish_json(line).await.unwrap();
            let edited = FailureRecord::find_in_log_line(line).unwrap().replace(&text, "short");
            host.bus().publish_json(&edited).await.unwrap();
        }
        assert_eq!(seen.wait_for(4).await, [20_000, 5, 20_000, 5]);
    });
}

#[apply(paused_test)]
async fn what_memory_accepted_replays_whatever_its_size() {
    let logs = Logs::text();
    let small = || configured(|config| config.bus.max_payload = 1000);
    fail_twice(small(), &"x".repeat(2 << 20)).await;
    let host = small().subscribe("mail", async |_: Arc<Note>, _| ()).start().await.unwrap();
    for line in logs.records() {
        host.bus().publish_json(&line).await.unwrap();
    }
    assert_counts!(host.shutdown().await.deliveries, succeeded: 2);
}
