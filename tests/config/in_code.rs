//! Settings made in code are checked at start.

use std::time::Duration;

use serde::Deserialize;
use sidework::{Config, ErrorKind, LogConfig, Retry, Settings};

use crate::support::*;

#[apply(async_test)]
async fn impossible_controls_are_errors_at_start() {
    let new = Settings::new;
    for (settings, key) in [
        (new().capacity(0), "capacity"),
        (new().capacity(usize::MAX), "capacity"),
        (new().concurrency(0), "concurrency"),
        (new().max_deferred(0), "max_deferred"),
        (new().timeout(secs(0)), "timeout"),
        (new().timeout_grace(Duration::MAX), "timeout_grace"),
        (new().slow_after(Duration::MAX), "slow_after"),
        (new().rate_limit(0, secs(1)), "rate_limit.count"),
        (new().rate_limit(1, secs(0)), "rate_limit.per"),
        (new().retry(Retry::attempts(0)), "attempts"),
        (new().retry(Retry::attempts(2).backoff(secs(9), secs(1))), "max_backoff"),
    ] {
        let queue = builder().queue("mail", settings.clone());
        let subscriber = builder().subscribe_with("mail", settings, Seen::new().numbers());
        for host in [queue, subscriber] {
            let error = host.start().await.expect_err(key);
            assert_eq!(error.kind(), ErrorKind::Config);
            assert_mentions(error, &[&format!("mail.{key}")]);
        }
    }
}

#[apply(async_test)]
async fn other_mistakes_are_errors_at_start() {
    let mistyped =
        configured(|config| config.subscribers = [("mial".into(), Settings::new())].into());
    let queue = |name: &str| builder().queue(name, Settings::new());
    for (host, parts) in [
        (configured(|config| config.queue.workers = 0), &["queue.workers"][..]),
        (configured(|config| config.shutdown.drain_timeout = Duration::MAX), &["drain_timeout"]),
        (mistyped.subscribe("mail", Seen::new().numbers()), &["subscribers.mial", "\"mail\""]),
        (queue("mail").queue("mail", Settings::new()), &["two queues", "mail"]),
        (queue("mail").subscribe("mail", Seen::new().numbers()), &["both", "mail"]),
        (queue(""), &["name"]),
        (queue("two\nlines"), &["name"]),
        (builder().service("web", async |_| {}).service("web", async |_| {}), &["two", "web"]),
        (
            builder().restarting_service("web", Retry::attempts(0), async |_| {}),
            &["web", "attempts"],
        ),
    ] {
        assert_mentions(host.start().await.expect_err(parts[0]), parts);
    }
}

#[cfg(not(feature = "sqlite"))]
#[apply(async_test)]
async fn a_url_whose_feature_is_off_names_the_feature() {
    let host = configured(|config| config.store.url = Some("sqlite://unused.db".into()));
    assert_mentions(host.start().await.unwrap_err(), &["store.url", "`sqlite`", "feature"]);
}

#[apply(async_test)]
async fn a_password_set_in_code_is_never_shown() {
    let logs = Logs::text();
    let host = configured(|config| config.store.url = Some("app:hunter2@db/app".into()));
    let shown = format!("{host:?}");
    let error = host.start().await.unwrap_err();
    assert!(!format!("{shown} {error} {error:?} {}", logs.all()).contains("hunter2"));
}

#[apply(sync_test)]
fn an_application_can_nest_the_config_in_its_own() {
    #[derive(Deserialize)]
    struct App {
        sidework: Config,
    }
    let json = r#"{"sidework": {"queue": {"workers": 4}, "bus": {"stall_timeout": "1m"}}}"#;
    let config = serde_json::from_str::<App>(json).unwrap().sidework;
    assert_eq!((config.queue.workers, config.queue.capacity), (4, 100));
    assert_eq!(config.bus.stall_timeout, secs(60));
}

#[apply(sync_test)]
fn logging_is_set_up_once_at_its_level() {
    let mut child = Child::spawn(|| {
        LogConfig::default().init().unwrap();
        tracing::info!("shown");
        tracing::debug!("hidden");
        assert_eq!(LogConfig::default().init().unwrap_err().kind(), ErrorKind::Setup);
    });
    let log = child.succeeds().stdout;
    assert!(log.contains("shown") && !log.contains("hidden") && !log.contains('\x1b'), "{log}");
}
