//! An action reaches what was shown and confirmed, and nothing else.

use std::sync::Arc;

use serde_json::{Value, json};
use sidework::{Builder, Context, Event, Host, Settings};

use crate::support::Backend;
use crate::support::shop::{Shop, http, serve};

suite! {
    any: [
    a_confirmed_count_bounds_the_change,
    one_letters_action_spares_those_that_share_its_id,
    a_cancel_reaches_no_other_processs_work,
],
}

async fn a_confirmed_count_bounds_the_change(backend: &Backend) {
    let shop = Shop::open(backend).await;
    let count = || shop.post("dead-letters/discard", json!({"filters": [{}], "dry_run": true}));
    let bounded = |count: &Value| json!({"filters": [{"until": count["until"]}]});
    let none = count();
    shop.fail(&["old"; 3]).await;
    let three = count();
    assert_eq!((&none["matched"], &three["matched"]), (&json!(0), &json!(3)));
    shop.fail(&["new"; 4]).await;
    assert_eq!(shop.post("dead-letters/discard", bounded(&none))["discarded"], 0);
    assert_eq!(shop.post("dead-letters/discard", bounded(&three))["discarded"], 3);
    assert_eq!(shop.post("dead-letters/replay", bounded(&three))["replayed"], 0);
    assert_eq!(shop.get("dead-letters/groups?text=new")["total"], 4);
}

async fn one_letters_action_spares_those_that_share_its_id(backend: &Backend) {
    let shop = Shop::open(backend).await;
    let record = |number| {
        let payload = json!({"number": number, "text": "no"});
        json!({"id": uuid::Uuid::from_u128(7), "event": "order", "subscriber": "ship", "payload": payload})
    };
    // Paused, so that no record is taken for the replay of the one before.
    shop.post("pause", json!({"name": "ship"}));
    for number in 1..=4 {
        shop.post("publish", record(number));
    }
    shop.post("resume", json!({"name": "ship"}));
    eventually!(shop.dead().await == 4);
    shop.mend();

    let of = |number| {
        let letter = &shop.get(&format!("dead-letters?text=number%22:{number}"))["dead_letters"][0];
        json!({"filters": [{"id": letter["id"], "subscriber": "ship", "cursor": letter["cursor"]}]})
    };
    assert_eq!(shop.post("dead-letters/discard", of(2))["discarded"], 1);
    assert_eq!(shop.post("dead-letters/replay", of(3))["replayed"], 1);
    shop.post("publish", record(4));
    shop.ships(&[3, 4]).await;
    assert_eq!(shop.dead().await, 1);
    assert_eq!(shop.get("dead-letters?text=number%22:1")["dead_letters"][0]["error"], "no");
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Export;

impl Event for Export {
    const NAME: &'static str = "export";
}

/// One delivery at a time runs until it is cancelled.
pub(crate) fn exporting(builder: Builder) -> Builder {
    let export = async |_: Arc<Export>, cx: Context| cx.token().cancelled().await;
    builder.subscribe_with("export", Settings::new().concurrency(1), export)
}

pub(crate) async fn start_export(host: &Host) {
    host.bus().publish(Export).await.unwrap();
    eventually!(host.running("export").unwrap().len() == 1);
}

async fn a_cancel_reaches_no_other_processs_work(backend: &Backend) {
    let (config, has_store) = (backend.config.clone(), backend.config.store.url.is_some());
    let shop = Shop::open_with(backend, exporting).await;
    start_export(&shop.host).await;
    let other = exporting(Host::builder().config(config)).start().await.unwrap();
    start_export(&other).await;
    let open = tower::layer::util::Identity::new();
    let (url, _server) = serve(sidework::admin::with_auth(other.handle(), open)).await;

    let work = &shop.get("running")["running"][0];
    let body = json!({"name": "export", "id": work["id"]}).to_string();
    let cancel = || {
        http("POST", &format!("{url}/api/cancel"), &[("content-type", "application/json")], &body)
    };
    if has_store {
        assert_eq!(cancel().json, json!({"cancelled": true}));
        eventually!(shop.host.running("export").unwrap().is_empty());
        assert_eq!(cancel().json, json!({"cancelled": false}));
    } else {
        assert_eq!(cancel().status, 421);
        assert_eq!(shop.host.running("export").unwrap().len(), 1);
    }
    assert_eq!(other.running("export").unwrap().len(), 1);
}
