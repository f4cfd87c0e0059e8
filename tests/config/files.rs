//! Settings from TOML and JSON files.

use sidework::{Config, ErrorKind, Retry, Settings};

use crate::load;
use crate::support::*;

const CLEAN: &str = "[queue]\ncapacity = 5\n\n[shutdown]\ndrain_timeout = \"3s\"\n";

#[apply(sync_test)]
fn the_example_file_shows_the_defaults() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/config.example.toml");
    assert_eq!(Config::load(example).unwrap(), Config::default());
    assert_eq!(load("empty.toml", "").unwrap(), Config::default());
}

#[apply(sync_test)]
fn the_defaults_are_those_that_are_documented() {
    let Config { queue, bus, shutdown, store, .. } = Config::default();
    assert_eq!((queue.capacity, queue.workers, queue.max_deferred), (100, 1, 100_000));
    assert_eq!((bus.capacity, bus.concurrency, bus.stall_timeout), (10_000, 16, secs(60)));
    assert_eq!((shutdown.drain_timeout, shutdown.cancel_timeout), (secs(7), secs(2)));
    assert_eq!(store.url, None);
}

#[apply(sync_test)]
fn other_spellings_mean_the_same_as_the_clean_file() {
    let mut expected = Config::default();
    (expected.queue.capacity, expected.shutdown.drain_timeout) = (5, secs(3));
    let json = r#"{"Queue": {"capacity": 5}, "shutdown": {"drain-timeout": "3s"}}"#;
    for (name, text) in [
        ("app.toml", CLEAN.to_owned()),
        ("app.toml", format!("\u{feff}{CLEAN}")),
        ("app.toml", CLEAN.replace('\n', "\r\n")),
        ("app.toml", CLEAN.replace("queue", "QUEUE").replace("capacity", "Capacity")),
        ("app.toml", CLEAN.replace('_', "-")),
        ("app.toml", CLEAN.replace('5', "\"5\"")),
        ("app.toml", CLEAN.replace("3s", "3000ms")),
        ("app.toml", format!("{CLEAN}[store]\n[bus]\n")),
        ("app.json", json.to_owned()),
        ("APP.JSON", format!("\u{feff}{json}")),
    ] {
        assert_eq!(load(name, &text).expect(&text), expected, "{text}");
    }
}

#[apply(sync_test)]
fn a_wrong_capacity_names_the_file_the_key_and_what_is_allowed() {
    for value in
        ["0", "-1", "2.6", "true", "9223372036854775807", "1e30", "nan", "\"\"", "[1]", "{}"]
    {
        for table in ["queue", "bus", "queues.images", "subscribers.mail"] {
            let error =
                load("app.toml", format!("[{table}]\ncapacity = {value}")).expect_err(value);
            assert_eq!(error.kind(), ErrorKind::Config);
            assert_mentions(error, &["app.toml", &format!("{table}.capacity"), "expected"]);
        }
    }
}

#[apply(sync_test)]
fn other_mistakes_name_the_key_or_the_cause() {
    for (text, parts) in [
        ("shutdown.drain_timeout = 7", &["shutdown.drain_timeout", "unit"][..]),
        ("shutdown.drain_timeout = \"7\"", &["shutdown.drain_timeout", "unit"]),
        ("shutdown.drain_timeout = \"-7s\"", &["shutdown.drain_timeout"]),
        ("shutdown.drain_timeout = \"5M\"", &["shutdown.drain_timeout"]),
        ("shutdown.cancel_timeout = \"9999years\"", &["shutdown.cancel_timeout"]),
        ("queue.capacty = 5", &["capacty", "capacity"]),
        ("queeu.capacity = 5", &["queeu", "queue"]),
        ("[queeu]", &["queeu"]),
        ("queue = 5", &["queue", "table"]),
        ("queue = [5, 2]", &["queue", "table"]),
        ("queue.capacity = 99999999999999999999999999999999999999999", &["number"]),
        ("queue.capacity = 5\nqueue.CAPACITY = 6", &["queue.capacity", "twice"]),
        ("queues.images.attempts = 0", &["queues.images.attempts"]),
        ("queues.images.rate_limit = { count = 5 }", &["queues.images.rate_limit", "per"]),
        ("log.level = \"verbose\"", &["log.level", "debug"]),
        ("log.format = \"xml\"", &["log.format", "json"]),
        ("store.url = \"mysql://db\"", &["store.url", "postgres"]),
        ("\n[queue", &["line 2"]),
    ] {
        let error = load("app.toml", text).expect_err(text);
        assert_mentions(&error, parts);
        assert_mentions(&error, &["app.toml"]);
    }
}

#[apply(sync_test)]
fn a_file_that_cannot_be_read_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert_mentions(Config::load(folder.path().join("absent.toml")).unwrap_err(), &["absent.toml"]);
    assert_mentions(Config::load(folder.path()).unwrap_err(), &[folder.path().to_str().unwrap()]);
    for json in ["", "[]", "{\"queue\": "] {
        assert_mentions(load("app.json", json).expect_err(json), &["app.json"]);
    }
    for mark in ["\u{feff}", ""] {
        let utf16: Vec<_> =
            [mark, CLEAN].concat().encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_mentions(load("app.toml", utf16).unwrap_err(), &["app.toml", "UTF-8"]);
    }
}

#[apply(sync_test)]
fn a_password_is_never_shown() {
    for (name, text) in [
        ("app.toml", "[store]\nurl = \"postgres://app:hunter2@db/app"),
        ("app.toml", "[store]\nurl = postgres://app:hunter2@db/app"),
        ("app.toml", "[store]\nurl = \"postgres://app:\\qhunter2@db/app\""),
        ("app.toml", "[store]\nurl = \"postgres//app:hunter2@db/app\""),
        ("app.toml", "[store]\nurl = \"postgres://app:hunter2@db:port/app\""),
        ("app.toml", "[store]\nurl = [\"postgres://app:hunter2@db/app\"]"),
        ("app.toml", "[store]\nuri = \"postgres://app:hunter2@db/app\""),
        ("app.toml", "store = \"postgres://app:hunter2@db/app\""),
        ("app.toml", "store = \"postgres://app:a, expected hunter2@db/app\""),
        ("app.toml", "queue.capacity = \"postgres://app:hunter2@db/app\""),
        ("app.json", "{\"store\": {\"url\": \"postgres://app:hunter2@db/app}}"),
        ("app.json", "\"postgres://app:hunter2@db/app\""),
    ] {
        let shown = format!("{:?}", load(name, text));
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[apply(async_test)]
async fn a_file_overrides_the_code_key_by_key_and_can_create_a_queue() {
    let text =
        "[bus]\ncapacity = 9\n[queues.images]\nworkers = 4\n[subscribers.Mail]\nconcurrency = 2";
    let host = builder()
        .config(load("app.toml", text).unwrap())
        .subscribe_with("mail", Settings::new().capacity(3).concurrency(8), Seen::new().numbers())
        .subscribe("audit", Seen::new().numbers());
    let stats = host.start().await.unwrap().stats();
    let limits = |name| stats.get(name).map(|stats| (stats.capacity, stats.concurrency)).unwrap();
    assert_eq!(["images", "mail", "audit"].map(limits), [(100, 4), (3, 2), (9, 16)]);
}

#[apply(sync_test)]
fn a_file_has_the_same_words_as_the_code() {
    let text = r#"
        [subscribers.mail]
        max_deferred = 7
        timeout = "30s"
        timeout_grace = "1s"
        attempts = 5
        backoff = "2s"
        max_backoff = "1m"
        rate_limit = { count = 10, per = "1s" }
        slow_after = "20s"
        local = true
    "#;
    let expected = Settings::new()
        .max_deferred(7)
        .timeout(secs(30))
        .timeout_grace(secs(1))
        .retry(Retry::attempts(5).backoff(secs(2), secs(60)))
        .rate_limit(10, secs(1))
        .slow_after(secs(20))
        .local(true);
    assert_eq!(load("app.toml", text).unwrap().subscribers["mail"], expected);
}
