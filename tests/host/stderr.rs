//! What must not be lost goes to stderr if tracing would discard it, and only then.

use std::future::pending;
use std::sync::Arc;

use sidework::{Config, FailureRecord, Host, Job};

use crate::support::*;

/// One delivery fails, and `main` returns with three jobs and a delivery still waiting.
async fn leave_work_undone() {
    let config = Config::from_env().unwrap();
    if config.log != Config::default().log {
        config.log.init().unwrap();
    }
    let host = Host::builder().subscribe("mail", |_: Arc<Number>, _| async { fail("smtp") });
    let host = host.start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    eventually!(host.stats().get("mail").unwrap().counts.failed == 1);
    host.pause("mail").await.unwrap();
    host.bus().publish(Number(2)).await.unwrap();
    host.queue().pause();
    for _ in 0..3 {
        host.queue().submit(Job::new(|_| pending::<()>())).await.unwrap();
    }
}

#[track_caller]
fn assert_tells_all(log: &str) {
    assert_mentions(log, &["3 never started"]);
    let records: Vec<_> = log.lines().filter_map(FailureRecord::find_in_log_line).collect();
    assert_eq!(records.len(), 2, "{log}");
    assert_mentions(&records[0], &["smtp", "\"payload\":1"]);
    assert_mentions(&records[1], &["\"payload\":2"]);
}

#[apply(sync_test)]
fn with_no_subscriber_or_a_filter_that_hides_the_crate() {
    for level in ["info", "off", "trace,sidework=off", "my_app=debug"] {
        let env = [("SIDEWORK__LOG__LEVEL", level)];
        assert_tells_all(
            &Child::with_env(&env, || block_on(leave_work_undone())).succeeds().stderr,
        );
    }
}

#[apply(sync_test)]
fn the_text_log_and_the_json_log_leave_stderr_empty() {
    for format in ["text", "json"] {
        let env = [("SIDEWORK__LOG__LEVEL", "warn"), ("SIDEWORK__LOG__FORMAT", format)];
        let output = Child::with_env(&env, || block_on(leave_work_undone())).succeeds();
        assert_tells_all(&output.stdout);
        assert_eq!(output.stderr, "");
        let line = output.stdout.lines().find(|line| line.contains("smtp")).unwrap();
        assert_eq!(serde_json::from_str::<serde_json::Value>(line).is_ok(), format == "json");
    }
}

#[apply(sync_test)]
fn with_a_subscriber_that_is_enabled_but_writes_nothing() {
    let role = || {
        tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
        block_on(leave_work_undone());
    };
    assert_tells_all(&Child::spawn(role).succeeds().stderr);
}
