use serde_json::json;

use crate::support::shop::{Order, Shop};
use crate::support::{Backend, Kind};
use crate::{input, run};

suite! {
    any: [
    looks,
    changes_only_with_consent,
    publishes_and_pauses,
    an_export_replays,
    a_cursor_picks_one_of_an_id
],
}

const ERRORS: [&str; 4] = ["no box 1", "no box 2", "no box 3", "wet"];

async fn looks(backend: &Backend) {
    let shop = Shop::open(backend).await;
    let ids = shop.fail(&ERRORS).await;
    let id = ids[1].to_string();

    shop.run(0, &["status"])
        .await
        .says("ship subscriber")
        .says("4 dead letters")
        .says("3 ship no box #");
    assert_eq!(shop.run(0, &["status", "--json"]).await.json()["dead_letters"], 4);
    shop.run(0, &["failed", "list"]).await.says(&id).says("ship order no box 2");
    let newest = shop.run(0, &["failed", "list", "--json", "-n", "1", "--containing", "box"]).await;
    assert_eq!(newest.json().as_array().unwrap().len(), 1);
    assert_eq!(newest.json()[0]["id"], json!(ids[2]));
    shop.run(0, &["failed", "list", "--groups"]).await.says("3 ship no box # 1 ship wet");
    shop.run(0, &["failed", "show", &id]).await.says(r#"payload {"number":2,"text":"no box 2"}"#);
    shop.run(4, &["failed", "show", &uuid::Uuid::nil().to_string()]).await;
    assert_eq!(shop.dead().await, 4);
}

async fn changes_only_with_consent(backend: &Backend) {
    let shop = Shop::open(backend).await;
    let ids = shop.fail(&ERRORS).await;
    shop.mend();

    shop.run(2, &["failed", "discard", "--yes"]).await.says("--all");
    shop.run(2, &["failed", "discard", "--yes", "--all", "--subscriber", "ship"]).await;
    shop.run(5, &["failed", "discard", "--all"]).await.says("discard 4 dead letters").says("--yes");
    let dry = ["failed", "replay", "--group", "no box #", "--dry-run", "--yes"];
    shop.run(0, &dry).await.says("Would replay 3 dead letters");
    assert_eq!(shop.dead().await, 4);

    shop.run(0, &["failed", "replay", &ids[0].to_string()]).await.says("Replayed 1 dead letter.");
    shop.ships(&[1]).await;
    shop.run(4, &["failed", "replay", &ids[0].to_string()]).await;
    let wet = shop.run(0, &["failed", "discard", "--containing", "wet", "-y", "--json"]).await;
    assert_eq!(wet.json(), json!({"discarded": 1}));
    shop.run(0, &["failed", "replay", "--all", "-y"]).await.says("Replayed 2 dead letters");
    shop.ships(&[1, 2, 3]).await;
}

async fn publishes_and_pauses(backend: &Backend) {
    let shop = Shop::open(backend).await;
    shop.mend();
    eventually!(shop.run(0, &["status"]).await.stdout.contains("ship"));
    shop.run(0, &["pause", "ship"]).await;
    eventually!(shop.is_paused());
    shop.run(0, &["publish", "order", r#"{"number":18446744073709551615,"text":""}"#]).await;
    let piped = input("{\n  \"number\": 2,\n  \"text\": \"\"\n}\n");
    run(0, shop.command(&["publish", "order", "-"]).stdin(piped)).await;
    shop.run(0, &["status"]).await.says("ship subscriber paused");
    shop.run(0, &["resume", "ship"]).await;
    shop.ships(&[2, u64::MAX]).await;

    shop.run(2, &["publish", "order", "{"]).await.says("not JSON");
    shop.run(4, &["publish", "ordr", "{}"]).await.says("ordr");
    shop.run(4, &["pause", "shp"]).await.says("ship");
}

async fn an_export_replays(backend: &Backend) {
    let shop = Shop::open(backend).await;
    shop.fail(&["no box"; 12]).await;
    shop.mend();
    assert_eq!(shop.run(0, &["failed", "export"]).await.stdout.lines().count(), 12);
    shop.run(0, &["failed", "export", "-o", "kept.jsonl"]).await.says("Exported 12");
    shop.run(0, &["failed", "discard", "--all", "--yes"]).await;
    shop.run(2, &["failed", "export", "-o", "kept.jsonl"]).await.says("cannot create");
    shop.run(0, &["replay", "kept.jsonl", "--yes"]).await.says("Replayed 12 records");
    shop.ships(&Vec::from_iter(1..=12)).await;
}

#[apply(threaded_test)]
async fn retires_a_subscriber() {
    let shop = Shop::open(&Backend::new(Kind::Sqlite)).await;
    shop.host.pause("ship").await.unwrap();
    shop.host.bus().publish(Order { number: 1, text: String::new() }).await.unwrap();
    shop.run(5, &["retire", "ship"]).await.says("make 1 dead letter");
    shop.run(0, &["retire", "ship", "--dry-run"]).await.says("Would retire");
    assert_eq!(shop.dead().await, 0);
    shop.run(0, &["retire", "ship", "--yes"]).await.says("made 1 dead letter");
    shop.run(1, &["failed", "replay", "--all", "--yes"]).await.says("Left 1");
    shop.run(4, &["pause", "default"]).await;
}

#[apply(threaded_test)]
async fn stored_text_cannot_drive_the_terminal() {
    let shop = Shop::open(&Backend::new(Kind::Sqlite)).await;
    let text = "red\u{1b}[K\u{1b}]title\u{7}\r\u{9b}m\u{202e}\u{7f}end";
    let id = shop.fail(&[text]).await[0].to_string();
    for args in
        [&["status"][..], &["failed", "list"], &["failed", "show", &id], &["failed", "export"]]
    {
        let ran = shop.run(0, args).await;
        let is_plain = |c: char| c == '\n' || c == '…' || (' '..='~').contains(&c);
        assert!(ran.says("red\\u001b").stdout.chars().all(is_plain), "{ran:?}");
    }
    let ran = shop.run(0, &["failed", "show", &id, "--json"]).await;
    assert!(ran.stdout.is_ascii() && ran.json()[0]["error"] == text, "{ran:?}");
}

async fn a_cursor_picks_one_of_an_id(backend: &Backend) {
    let (shop, id) = (Shop::open(backend).await, uuid::Uuid::from_u128(7).to_string());
    shop.host.pause("ship").await.unwrap();
    for number in 1..=3 {
        let payload = json!({"number": number, "text": "no"});
        let record = json!({"id": id, "event": "order", "subscriber": "ship", "payload": payload});
        shop.host.bus().publish_json(&record.to_string()).await.unwrap();
    }
    shop.host.resume("ship").await.unwrap();
    eventually!(shop.dead().await == 3);
    let before = shop.run(0, &["failed", "show", &id, "--json"]).await.json();
    let cursor = before[1]["cursor"].as_str().unwrap();
    shop.run(0, &["failed", "show", &id]).await.says(&format!("cursor {cursor}"));
    shop.run(0, &["failed", "discard", &id, "--cursor", cursor]).await.says("Discarded 1");
    let after = shop.run(0, &["failed", "show", &id, "--json"]).await.json();
    assert_eq!(after, json!([before[0], before[2]]));
}

#[apply(threaded_test)]
#[ignore = "needs RabbitMQ"]
async fn a_search_that_cannot_read_the_whole_error_queue_says_so() {
    let shop = Shop::open(&Backend::new(Kind::RabbitMq)).await;
    let config = &shop.backend.config.rabbitmq;
    let connection = lapin::Connection::connect(config.url.as_ref().unwrap(), Default::default());
    let connection = connection.await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    for _ in 0..100_000 {
        let (queue, (options, properties)) =
            (config.error_queue.as_str().into(), Default::default());
        channel.basic_publish("".into(), queue, options, b"", properties).await.unwrap();
    }
    let bus = shop.host.bus();
    let depth = async || bus.dead_letter_counts().await.unwrap()[&None];
    eventually!(depth().await == 100_000);
    bus.publish(Order { number: 1, text: "newest".to_owned() }).await.unwrap();
    eventually!(depth().await == 100_001);

    assert_eq!(bus.unlisted_dead_letters().await.unwrap(), 1);
    let search = shop.run(1, &["failed", "list", "--containing", "newest"]).await;
    assert!(!search.says("Partial").stdout.contains("No dead letters"));
}
