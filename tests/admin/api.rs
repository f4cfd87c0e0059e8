use std::time::Duration;

use serde_json::{Value, json};
use sidework::{JobFailure, Schedule};

use crate::support::shop::{Order, Shop};
use crate::support::{Backend, Kind};

suite! {
    any: [dead_letters_are_grouped_searched_and_paged, replays_and_discards, pauses],
}

const ERRORS: [&str; 4] = ["no box 1", "no box 2", "no box 3", "wet & torn"];

fn errors(page: &Value) -> Vec<&str> {
    let letters = page["dead_letters"].as_array().unwrap();
    letters.iter().map(|letter| letter["error"].as_str().unwrap()).collect()
}

async fn dead_letters_are_grouped_searched_and_paged(backend: &Backend) {
    let shop = Shop::open(backend).await;
    let ids = shop.fail(&ERRORS).await;

    let groups = shop.get("dead-letters/groups");
    assert_eq!(groups["total"], 4);
    assert_eq!(groups["groups"][0], json!({"subscriber": "ship", "group": "no box #", "count": 3}));
    assert_eq!(shop.get("dead-letters/groups?text=torn")["total"], 1);
    assert_eq!(shop.line("ship")["dead_letters"], 4);

    let first = shop.get("dead-letters?group=no+box+%23&limit=2");
    assert_eq!(errors(&first), ["no box 3", "no box 2"]);
    let next = first["next"].as_str().unwrap();
    let second = shop.get(&format!("dead-letters?group=no+box+%23&limit=2&before={next}"));
    assert_eq!((errors(&second), &second["next"]), (vec!["no box 1"], &Value::Null));
    assert_eq!(errors(&shop.get("dead-letters?text=%26")), ["wet & torn"]);
    assert_eq!(errors(&shop.get("dead-letters?subscriber=other")), [""; 0]);
    let one = shop.get(&format!("dead-letters?id={}", ids[1]));
    assert_eq!(one["dead_letters"][0]["payload"], r#"{"number":2,"text":"no box 2"}"#);
}

async fn replays_and_discards(backend: &Backend) {
    let shop = Shop::open(backend).await;
    let ids = shop.fail(&ERRORS).await;
    shop.mend();
    assert_eq!(shop.get("status")["dead_letters"], 4);

    let boxes = json!({"filters": [{"group": "no box #"}], "dry_run": true});
    assert_eq!(shop.post("dead-letters/discard", boxes.clone())["matched"], 3);
    assert_eq!(shop.post("dead-letters/replay", boxes)["matched"], 3);
    assert_eq!(shop.post("dead-letters/discard", json!({"filters": []}))["discarded"], 0);

    let picked = json!({"filters": [{"id": ids[0]}, {"id": ids[2], "subscriber": "ship"}]});
    assert_eq!(shop.post("dead-letters/replay", picked), json!({"replayed": 2, "skipped": 0}));
    shop.ships(&[1, 3]).await;
    assert_eq!(shop.get("status")["dead_letters"], 2, "a change must clear the cache");

    let torn = json!({"filters": [{"text": "torn"}]});
    assert_eq!(shop.post("dead-letters/discard", torn)["discarded"], 1);
    assert_eq!(shop.post("dead-letters/replay", json!({"filters": [{}]}))["replayed"], 1);
    shop.ships(&[1, 2, 3]).await;
}

async fn pauses(backend: &Backend) {
    let shop = Shop::open(backend).await;
    shop.mend();
    shop.post("pause", json!({"name": "ship"}));
    assert!(shop.is_paused());
    assert_eq!(shop.line("ship")["paused"], true);
    shop.post("publish", json!({"event": "order", "payload": {"number": 7, "text": ""}}));
    let place = if !shop.backend.is_durable() { "local" } else { "shared" };
    eventually!(shop.line("ship")[place]["waiting"] == 1);
    shop.post("resume", json!({"name": "ship"}));
    shop.ships(&[7]).await;
}

#[apply(threaded_test)]
async fn shows_and_cancels_running_work() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    let job = sidework::Job::new(async |token| token.cancelled().await).name("export");
    let (job, handle) = job.with_handle();
    sidework::BackgroundTaskQueue::submit(&shop.host.queue(), job).await.unwrap();
    eventually!(shop.get("running")["total"] == 1);
    let work = &shop.get("running")["running"][0];
    assert_eq!((&work["name"], &work["work"]), (&json!("default"), &json!("export")));
    let which = json!({"name": "default", "id": work["id"]});
    assert_eq!(shop.post("cancel", which.clone())["cancelled"], true);
    assert!(matches!(handle.await, Err(JobFailure::Cancelled)));
    eventually!(shop.get("running")["total"] == 0);
    assert_eq!(shop.post("cancel", which)["cancelled"], false);
}

#[apply(threaded_test)]
async fn shows_schedules_history_and_metrics() {
    let hourly = Schedule::every(Duration::from_secs(3600));
    let backend = &Backend::new(Kind::Memory);
    let shop = Shop::open_with(backend, |it| it.schedule("sweep", hourly, async |_| ())).await;
    shop.fail(&["no box"]).await;

    let next = humantime::format_rfc3339_millis(shop.host.schedules()[0].2).to_string();
    let sweep = shop.line("sweep");
    assert_eq!((&sweep["kind"], &sweep["next_run"]), (&json!("schedule"), &json!(next)));

    let latest = || shop.get("history").as_array().unwrap().last().cloned().unwrap_or_default();
    eventually!(latest()["local"]["ship"]["failed"] == 1);
    let at = latest()["at"].as_u64();
    let later = shop.get(&format!("history?after={}", at.unwrap()));
    assert!(later.as_array().unwrap().iter().all(|sample| sample["at"].as_u64() > at));

    let metrics = shop.call("GET", "metrics", "").text;
    for line in [
        "sidework_ready 1",
        "# TYPE sidework_outcomes_total counter",
        r#"sidework_outcomes_total{kind="subscriber",name="ship",outcome="failed"} 1"#,
        r#"sidework_running_seconds_count{kind="subscriber",name="ship"} 1"#,
        r#"sidework_dead_letters{kind="subscriber",name="ship"} 1"#,
        r#"sidework_waiting{kind="queue",name="default"} 0"#,
    ] {
        assert!(metrics.lines().any(|each| each == line), "{line} is not in\n{metrics}");
    }
}

#[apply(threaded_test)]
async fn a_large_payload_is_cut_unless_asked_for() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    let order = Order { number: u64::MAX, text: "é".repeat(10_000) };
    shop.host.bus().publish(order.clone()).await.unwrap();
    eventually!(shop.dead().await == 1);
    let cut = &shop.get("dead-letters")["dead_letters"][0];
    assert!(cut["payload_is_cut"] == true && cut["payload"].as_str().unwrap().len() <= 4096);
    let whole = &shop.get("dead-letters?whole=true")["dead_letters"][0];
    assert_eq!(whole["payload"], serde_json::to_string(&order).unwrap());
}

#[apply(threaded_test)]
async fn bad_requests_name_their_fault_and_change_nothing() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    shop.fail(&["no box"]).await;
    for (method, path, body, status, fault) in [
        ("POST", "dead-letters/discard", r#"{"filters":[{"subscribr":"x"}]}"#, 400, "subscribr"),
        ("POST", "dead-letters/discard", r#"{"filters":[{}],"dryrun":true}"#, 400, "dryrun"),
        ("POST", "dead-letters/discard", "{}", 400, "filters"),
        ("POST", "pause", r#"{"name":"shp"}"#, 404, "shp"),
        ("POST", "publish", r#"{"event":"order","payload":1}"#, 400, "payload"),
        ("GET", "dead-letters?limit=0", "", 400, "limit"),
        ("GET", "dead-letters?before=x", "", 400, "cursor"),
    ] {
        let reply = shop.call(method, &format!("api/{path}"), body);
        assert_eq!(reply.status, status, "{path} {body}");
        assert!(reply.json["error"].as_str().unwrap().contains(fault), "{}", reply.text);
    }
    assert_eq!(shop.dead().await, 1);
}

/// On a paused clock, so that the cache runs out only when the test says.
#[apply(paused_test)]
async fn many_tabs_share_one_count() {
    use tower::ServiceExt;

    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    let open = tower::layer::util::Identity::new();
    let router = sidework::admin::with_auth(shop.host.handle(), open);
    let dead = async || {
        let request = axum::http::Request::get("/api/status").body(String::new()).unwrap();
        let body = router.clone().oneshot(request).await.unwrap().into_body();
        let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        serde_json::from_slice::<Value>(&bytes).unwrap()["dead_letters"].take()
    };
    assert_eq!(dead().await, 0);
    shop.fail(&["no box"]).await;
    assert_eq!(dead().await, 0);
    tokio::time::advance(Duration::from_secs(1)).await;
    assert_eq!(dead().await, 1);
}
