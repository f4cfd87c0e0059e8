use serde_json::json;

use crate::support::shop::Shop;
use crate::support::{Backend, Kind};
use crate::{input, run, sidework};

fn record(number: u32) -> String {
    let (id, payload) =
        (uuid::Uuid::from_u128(number.into()), json!({"number": number, "text": ""}));
    format!(r#"{{"v":1,"id":"{id}","event":"order","subscriber":"ship","payload":{payload}}}"#)
}

fn logged(record: &str) -> String {
    format!("2026-01-05T03:00:00Z ERROR delivery{{event=\"order\"}}: sidework::failure: {record}")
}

async fn mended_shop() -> Shop {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    shop.mend();
    shop
}

#[apply(threaded_test)]
async fn a_bad_line_is_reported_by_number_and_the_rest_go_on() {
    let shop = mended_shop().await;
    let unknown = r#"{"event":"ordr","payload":{}}"#;
    let misfit = r#"{"event":"order","payload":7}"#;
    let text = ["junk", &record(1), "", &record(2)[..40], unknown, misfit, ""].join("\n");
    shop.write("in.jsonl", [text.as_bytes(), b"\xff\n", record(3).as_bytes()].concat());

    shop.run(5, &["replay", "in.jsonl"]).await.says("replay 4 records");
    shop.run(1, &["replay", "in.jsonl", "--dry-run"]).await.says("line 4:");
    assert_eq!(shop.host.stats().get("ship").unwrap().counts.accepted, 0);

    let ran = shop.run(1, &["replay", "in.jsonl", "--yes", "--json"]).await;
    let numbers: Vec<_> = ran.stderr.lines().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(numbers, ["line 1", "line 4", "line 5", "line 6", "line 7"]);
    assert_eq!((&ran.json()["records"], &ran.json()["bad_lines"]), (&json!(2), &json!(5)));
    shop.ships(&[1, 3]).await;
}

#[apply(threaded_test)]
async fn a_log_gives_each_failure_once() {
    let shop = mended_shop().await;
    let as_json =
        json!({"level": "ERROR", "fields": {"message": record(2)}, "target": "sidework::failure"});
    let log = [
        "2026-01-05T03:00:00Z  INFO shop: started",
        &logged(&record(1)),
        r#"{"level":"INFO","fields":{"message":"hello"},"target":"shop"}"#,
        &as_json.to_string(),
        &logged(&record(1)),
        &logged(&record(3)[..50]),
    ];
    let ran = run(1, shop.command(&["replay", "-", "-y"]).stdin(input(&log.join("\n")))).await;
    ran.says("Replayed 2 records; 1 bad line").says("1 repeat").says("2 other").says("line 6:");
    shop.ships(&[1, 2]).await;
    run(4, shop.command(&["replay", "-", "-y"]).stdin(input(log[0]))).await.says("no failure");
}

#[apply(threaded_test)]
async fn a_log_without_payloads_replays_the_dead_letters() {
    let shop = Shop::open(&Backend::new(Kind::Sqlite)).await;
    let id = shop.fail(&["no box", "wet"]).await[1];
    shop.mend();
    let record = format!(r#"{{"v":1,"id":"{id}","event":"order","subscriber":"ship"}}"#);
    shop.write("app.log", logged(&record));
    shop.run(0, &["replay", "app.log", "--yes"]).await;
    shop.ships(&[2]).await;
    shop.run(1, &["replay", "app.log", "--yes"]).await.says("line 1:").says("no dead letter");
}

#[apply(threaded_test)]
async fn files_from_windows_are_read() {
    let shop = mended_shop().await;
    let text = |number| format!("\u{feff}{}\r\n", record(number));
    shop.write("utf8", text(1));
    shop.write("utf16", text(2).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for file in ["utf8", "utf16"] {
        shop.run(0, &["replay", file, "--yes"]).await;
    }
    shop.ships(&[1, 2]).await;
    shop.run(2, &["replay", "absent", "--yes"]).await.says("cannot read absent");
}

#[apply(threaded_test)]
async fn it_stops_where_the_service_refuses() {
    let shop = mended_shop().await;
    let mut command = sidework(&["replay", "-", "--yes", "--url", &shop.url]);
    let ran = run(3, command.stdin(input(&[record(1), record(2)].join("\n")))).await;
    ran.says("stopped at line 1").says("SIDEWORK_ADMIN_TOKEN").says("Replayed 0 records");
}

#[apply(threaded_test)]
async fn users_text_in_a_log_is_not_replayed() {
    let shop = mended_shop().await;
    let log = [
        format!(
            "2026-01-05T03:00:00Z  INFO shop: search for ERROR sidework::failure: {}",
            record(1)
        ),
        "2026-01-05T03:00:00Z  INFO shop: search for two lines, and the second is".to_owned(),
        record(2),
        logged(&record(3)),
    ];
    shop.write("app.log", log.join("\n"));
    let ran = shop.run(1, &["replay", "app.log", "--yes"]).await;
    ran.says("Replayed 1 record").says("line 3: a record on a line of its own");
    shop.ships(&[3]).await;
}

#[apply(threaded_test)]
async fn a_wrapped_log_gets_one_message() {
    let shop = mended_shop().await;
    let wrapped = |number| json!({"log": logged(&record(number)) + "\n", "stream": "stdout"});
    shop.write(
        "docker.log",
        (1..=5).map(|number| format!("{}\n", wrapped(number))).collect::<String>(),
    );
    let ran = shop.run(1, &["replay", "docker.log", "--yes"]).await;
    assert_eq!(ran.says("jq -j .log").stderr.lines().count(), 1);
}

#[apply(threaded_test)]
async fn failures_that_share_an_id_are_not_taken_for_repeats() {
    let shop = mended_shop().await;
    let other = record(1).replace("\"number\":1", "\"number\":2");
    shop.write("in.jsonl", [record(1), other, record(1)].join("\n"));
    shop.run(0, &["replay", "in.jsonl", "--yes"]).await.says("Replayed 2 records; 1 repeat");
    shop.ships(&[1, 2]).await;
}
