//! The failure record, and `publish_json`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sidework::{Context, ErrorKind, Event, Filter, Host};

use crate::support::*;

#[derive(Clone, Serialize, Deserialize)]
struct UserRegistered {
    email: String,
}

impl Event for UserRegistered {
    const NAME: &'static str = "user.registered";
}

fn user() -> UserRegistered {
    UserRegistered { email: "a@example.com".into() }
}

/// `mail` fails until the gate opens. Both subscribers report each attempt.
async fn start_with(mail_works: &Gate, ran: &Seen<(&'static str, Context)>) -> Host {
    let (works, seen) = (mail_works.clone(), ran.clone());
    let mail = move |_: Arc<UserRegistered>, cx| {
        seen.push(("mail", cx));
        std::future::ready(if works.is_open() { Ok(()) } else { fail("smtp: timed out") })
    };
    let audit = ran.handler(|_: Arc<UserRegistered>, cx| ("audit", cx));
    builder().subscribe("mail", mail).subscribe("audit", audit).start().await.unwrap()
}

fn names(ran: &Seen<(&'static str, Context)>) -> Vec<&'static str> {
    ran.all().into_iter().map(|(name, _)| name).collect()
}

#[apply(paused_test)]
async fn a_failure_gives_one_record_in_format_1() {
    let (logs, ran) = (Logs::text(), Seen::new());
    let host = start_with(&Gate::default(), &ran).await;
    let id = host.bus().publish(user()).await.unwrap();
    tokio::time::sleep(secs(3600)).await;
    let records = host.bus().dead_letters(9).await.unwrap();
    assert_eq!((records.len(), ran.count()), (1, 2));

    let line = records[0].to_string();
    let time = serde_json::from_str::<Value>(&line).unwrap()["published_at"].take();
    let published_at = humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
    assert_eq!(published_at, ran.all()[0].1.published_at());
    let expected = format!(
        "{{\"v\":1,\"id\":\"{id}\",\"event\":\"user.registered\",\"subscriber\":\"mail\",\
         \"published_at\":{time},\"attempts\":1,\"error\":\"smtp: timed out\",\
         \"payload\":{{\"email\":\"a@example.com\"}}}}"
    );
    assert_eq!(line, expected);
    assert!(logs.one(&["ERROR"]).ends_with(&format!("sidework::failure: {expected}")));
}

#[apply(paused_test)]
async fn a_replay_runs_one_subscriber_keeps_the_identity_and_may_fail_again() {
    let (works, ran) = (Gate::default(), Seen::new());
    let host = start_with(&works, &ran).await;
    let bus = host.bus();
    let id = bus.publish(user()).await.unwrap();
    for fails_again in [true, false] {
        settle().await;
        let records = bus.dead_letters(9).await.unwrap();
        assert_eq!(records.len(), 1);
        if !fails_again {
            works.open();
        }
        assert_eq!(bus.publish_json(&records[0].to_string()).await.unwrap(), id);
    }
    settle().await;
    assert_eq!(bus.dead_letters(9).await.unwrap(), []);
    assert_eq!(names(&ran), ["mail", "audit", "mail", "mail"]);
    let identity = |cx: &Context| (cx.event_id(), cx.published_at(), cx.attempt());
    assert!(ran.all().iter().all(|(_, cx)| identity(cx) == identity(&ran.all()[0].1)));
}

#[apply(paused_test)]
async fn event_and_payload_alone_run_every_subscriber() {
    let ran = Seen::new();
    let host = start_with(&Gate::default(), &ran).await;
    let pretty =
        serde_json::to_string_pretty(&json!({"event": "user.registered", "payload": user()}));
    host.bus().publish_json(&format!("\u{feff} {}\r\n", pretty.unwrap())).await.unwrap();
    settle().await;
    assert_eq!(names(&ran), ["mail", "audit"]);
}

#[apply(paused_test)]
async fn bad_input_is_a_logged_error_that_names_the_cause_and_runs_nothing() {
    let ran = Seen::new();
    let host = start_with(&Gate::default(), &ran).await;
    let with = |key: &str, value: Value| {
        let mut record = json!({"event": "user.registered", "payload": user()});
        record[key] = value;
        record.to_string()
    };
    let nested = |depth| {
        let payload = format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        format!(r#"{{"event":"user.registered","payload":{payload}}}"#)
    };
    for (input, cause) in [
        (String::new(), "JSON"),
        (r#"{"event":"user.registered","payl"#.into(), "JSON"),
        ("[]".into(), "object"),
        ("null".into(), "object"),
        (r#"{"payload":{}}"#.into(), "event"),
        (r#"{"event":"user.registered"}"#.into(), "payload"),
        (with("event", json!("user.deleted")), "user.deleted"),
        (with("subscriber", json!("sms")), "sms"),
        (with("subscriber", json!("")), "subscriber"),
        (with("subscribr", json!("mail")), "subscribr"),
        (with("v", json!(2)), "format 2"),
        (with("id", json!("seven")), "UUID"),
        (with("published_at", json!("today")), "published_at"),
        (with("payload", json!({"email": 7})), "email"),
        (with("payload", json!({})), "email"),
        (with("payload", json!({"email": "x".repeat(8 << 20)})), "max_payload"),
        (" ".repeat(20 << 20), "max_payload"),
        (nested(128), "nested"),
        (nested(100_000), "nested"),
    ] {
        let logs = Logs::text();
        let error = host.bus().publish_json(&input).await.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Invalid | ErrorKind::NotFound), "{error:?}");
        assert_mentions(error, &[cause]);
        logs.one(&["ERROR", cause]);
    }
    assert_counts!(host.shutdown().await.deliveries);
    assert_eq!(ran.count(), 0);
}

#[apply(paused_test)]
async fn a_sensitive_payload_stays_out_of_the_log_and_replays_from_the_dead_letters() {
    #[derive(Serialize, Deserialize)]
    struct Reset {
        secret: String,
        tries: u8,
    }
    impl Event for Reset {
        const NAME: &'static str = "password.reset";
        const SENSITIVE: bool = true;
    }
    let (logs, seen) = (Logs::text(), Seen::new());
    let secrets = seen.clone();
    let host = builder().subscribe("mail", move |reset: Arc<Reset>, _| {
        secrets.push(reset.secret.clone());
        async { fail("smtp") }
    });
    let host = host.start().await.unwrap();
    let bus = host.bus();
    bus.publish(Reset { secret: "hunter2".into(), tries: 0 }).await.unwrap();
    settle().await;

    assert_mentions(bus.publish_json(&logs.records()[0]).await.unwrap_err(), &["dead letter"]);
    let misfit = json!({"event": Reset::NAME, "payload": {"secret": "", "tries": "hunter2"}});
    assert_mentions(bus.publish_json(&misfit.to_string()).await.unwrap_err(), &["tries"]);
    let record = bus.dead_letters(1).await.unwrap().remove(0);
    bus.publish_json(&record.to_string()).await.unwrap();
    settle().await;
    host.pause("mail").await.unwrap();
    bus.replay(&Filter::all()).await.unwrap();
    let report = host.shutdown().await;
    assert_eq!((seen.all(), report.undone.len()), (vec!["hunter2".to_owned(); 2], 1));
    assert!(!format!("{} {record:?} {report:?}", logs.all()).contains("hunter2"));
}

#[apply(paused_test)]
async fn two_log_lines_at_once_are_refused_and_neither_is_replayed() {
    let (logs, ran) = (Logs::text(), Seen::new());
    let host = start_with(&Gate::default(), &ran).await;
    host.bus().publish(user()).await.unwrap();
    tokio::time::sleep(secs(1)).await;
    let line = logs.one(&["ERROR"]);
    let error = host.bus().publish_json(&format!("{line}\n{line}")).await.unwrap_err();
    assert!(error.to_string().contains("one at a time"), "{error}");
    tokio::time::sleep(secs(1)).await;
    assert_eq!(ran.count(), 2);
}

#[apply(paused_test)]
async fn a_line_of_the_json_log_replays_from_behind_a_prefix() {
    let (logs, ran) = (Logs::json(), Seen::new());
    let host = start_with(&Gate::default(), &ran).await;
    let id = host.bus().publish(user()).await.unwrap();
    tokio::time::sleep(secs(1)).await;
    let line = format!("web-1  | {}", logs.one(&["ERROR"]));
    assert_eq!(host.bus().publish_json(&line).await.unwrap(), id);
}
