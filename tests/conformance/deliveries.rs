//! Publishing and delivering.

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sidework::{ErrorKind, Event, Filter, JobResult, Publication, Settings};

use crate::support::{
    Backend, Gate, Number, Peak, Seen, assert_mentions, dead_letters, fail, ms, quiet_panic, sorted,
};

suite! {
    any: [
        a_failing_subscriber_affects_no_other,
        deliveries_share_the_id_and_time_of_their_event,
        one_worker_keeps_the_order_and_concurrency_is_exact,
        odd_text_comes_back_exact,
        a_local_subscriber_shares_events_with_the_others,
        unheard_events_are_counted_and_kept_by_a_durable_store,
    ],
    durable: [a_payload_that_no_longer_fits_names_its_field],
    sql: [
        finished_deliveries_leave_nothing_behind,
        the_backlog_is_not_bounded_by_capacity,
        what_is_past_a_limit_is_refused_clearly,
    ],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Text(String);

impl Event for Text {
    const NAME: &'static str = "text";
}

async fn a_failing_subscriber_affects_no_other(backend: &Backend) {
    let (seen, gate) = (Seen::new(), Gate::default());
    let stuck = gate.clone();
    let host = backend
        .builder()
        .subscribe("fails", |_: Arc<Number>, _| async { fail("no") })
        .subscribe("panics", |_: Arc<Number>, _| async { quiet_panic() })
        .subscribe("stuck", move |_: Arc<Number>, _| stuck.wait())
        .subscribe("works", seen.numbers());
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..40).map(Number)).await.unwrap();
    assert_eq!(sorted(seen.wait_for(40).await), Vec::from_iter(0..40));
    dead_letters(&host, 80).await;
    gate.open();
    eventually!(host.stats().get("stuck").unwrap().counts.succeeded == 40);
    let counts = host.shutdown().await.deliveries;
    assert_eq!((counts.succeeded, counts.failed, counts.panicked), (80, 40, 40));
}

async fn deliveries_share_the_id_and_time_of_their_event(backend: &Backend) {
    let seen = Seen::new();
    let report = || seen.handler(|_: Arc<Number>, cx| (cx.event_id(), cx.published_at()));
    let host = backend.builder().subscribe("a", report()).subscribe("b", report());
    let host = host.start().await.unwrap();
    let before = SystemTime::now() - ms(1);
    let id = host.bus().publish(Number(1)).await.unwrap();
    let after = SystemTime::now();
    let seen = seen.wait_for(2).await;
    assert_eq!((seen[0], seen[0].0), (seen[1], id));
    assert!((before..=after).contains(&seen[0].1));
    assert_counts!(host.shutdown().await.deliveries, succeeded: 2);
}

async fn one_worker_keeps_the_order_and_concurrency_is_exact(backend: &Backend) {
    let (seen, peak, gate) = (Seen::new(), Peak::default(), Gate::default());
    let (entered, held) = (peak.clone(), gate.clone());
    let host = backend
        .builder()
        .subscribe_with("one", Settings::new().concurrency(1), seen.numbers())
        .subscribe_with("three", Settings::new().concurrency(3), move |_: Arc<Number>, _| {
            let (under_way, wait) = (entered.enter(), held.wait());
            async move {
                wait.await;
                tokio::task::yield_now().await;
                drop(under_way);
            }
        });
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..500).map(Number)).await.unwrap();
    assert_eq!(seen.wait_for(500).await, Vec::from_iter(0..500));
    eventually!(peak.most() >= 3);
    gate.open();
    eventually!(host.stats().get("three").unwrap().counts.succeeded == 500);
    assert_eq!(peak.most(), 3);
}

async fn odd_text_comes_back_exact(backend: &Backend) {
    let seen = Seen::new();
    let host = backend
        .builder_for::<Text>()
        .subscribe_with("reads", Settings::new().concurrency(1), seen.handler(|text, _| text))
        .subscribe("fails", |text: Arc<Text>, _| async move { fail(&text.0) })
        .subscribe("panics", |text: Arc<Text>, _| async move {
            std::panic::resume_unwind(Box::new(text.0.clone())) as JobResult
        });
    let host = host.start().await.unwrap();
    let texts = ["", "a\0b", "'); --\\u0000 \"$1\" \u{2028}😀", &"é\0".repeat(350_000)];
    let texts = texts.map(|text| Text(text.to_owned()));
    let ids = host.bus().publish_all(texts.clone()).await.unwrap();
    assert!(seen.wait_for(4).await == texts.clone().map(Arc::new));
    for letter in dead_letters(&host, 8).await {
        let text = &texts[ids.iter().position(|id| *id == letter.id).unwrap()];
        assert!(serde_json::from_str::<Text>(&letter.payload.unwrap()).unwrap() == *text);
        assert!(letter.error.contains(text.0.split('\0').next().unwrap()));
    }
    let nobody = Filter::all().subscriber("a\0b");
    assert_eq!(host.bus().find_dead_letters(&nobody, 1).await.unwrap(), []);
}

async fn a_local_subscriber_shares_events_with_the_others(backend: &Backend) {
    let (local, stored) = (Seen::new(), Seen::new());
    let host = backend
        .builder()
        .subscribe_with("local", Settings::new().local(true), local.numbers())
        .subscribe("stored", stored.numbers());
    let host = host.start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    assert_eq!((local.wait_for(1).await, stored.wait_for(1).await), (vec![1], vec![1]));
    if backend.is_durable() {
        backend.client().await.bus().publish(Number(2)).await.unwrap();
        assert_eq!(stored.wait_for(2).await, [1, 2]);
        assert_eq!(host.backlogs().await.unwrap().len(), 1);
    }
    host.shutdown().await;
    assert_eq!(local.all(), [1]);
}

async fn unheard_events_are_counted_and_kept_by_a_durable_store(backend: &Backend) {
    #[derive(Serialize, Deserialize)]
    struct Fleeting;
    impl Event for Fleeting {
        const NAME: &'static str = "fleeting";
        const KEEP_UNHEARD: bool = false;
    }
    let host = backend.builder_for::<Fleeting>().start().await.unwrap();
    host.bus().publish(Fleeting).await.unwrap();
    host.bus().publish_all((0..203).map(Number)).await.unwrap();
    assert_eq!(host.stats().unheard_events, 204);
    let kept = dead_letters(&host, if backend.is_durable() { 203 } else { 0 }).await;
    assert!(kept.iter().all(|letter| letter.subscriber.is_none() && letter.event == "number"));
    if backend.is_durable() {
        let replayed = host.bus().replay(&Filter::all()).await.unwrap();
        assert_eq!((replayed.replayed, replayed.skipped), (0, 203));
        let seen = Seen::new();
        let late = backend.builder().subscribe_with(
            "late",
            Settings::new().concurrency(1),
            seen.numbers(),
        );
        let _late = late.start().await.unwrap();
        assert_eq!(host.bus().replay(&Filter::all()).await.unwrap().replayed, 203);
        assert_eq!(seen.wait_for(203).await, Vec::from_iter(0..203));
    }
}

async fn finished_deliveries_leave_nothing_behind(backend: &Backend) {
    let seen = Seen::new();
    let host = backend.builder().subscribe("a", seen.numbers()).start().await.unwrap();
    let event = |n| Publication::new(Number(n));
    let events = [event(0), event(1).key("k"), event(2).unique("u"), event(3).delay(ms(1))];
    host.bus().publish_all(events).await.unwrap();
    seen.wait_for(4).await;
    host.shutdown().await;
    for table in ["sidework_deliveries", "sidework_dead_letters", "sidework_workers"] {
        assert_eq!(backend.rows(table).await, 0, "{table}");
    }
}

async fn the_backlog_is_not_bounded_by_capacity(backend: &Backend) {
    let seen = Seen::new();
    let host = backend.builder().subscribe_with("a", Settings::new().capacity(2), seen.numbers());
    let host = host.start().await.unwrap();
    host.pause("a").await.unwrap();
    host.bus().publish_all((0..12_000).map(Number)).await.unwrap();
    host.bus().try_publish(Number(12_000)).await.unwrap();
    host.resume("a").await.unwrap();
    backend.drained().await;
    assert!(sorted(seen.all()) == Vec::from_iter(0..=12_000));
}

async fn what_is_past_a_limit_is_refused_clearly(backend: &Backend) {
    let seen = Seen::new();
    let host = backend.builder().subscribe("a", seen.handler(|text: Arc<Text>, _| text.0.len()));
    let host = host.start().await.unwrap();
    let text = |bytes: usize| Text("x".repeat(bytes - 2));
    let error = host.bus().publish_all([text(9), text((8 << 20) + 1)]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert_mentions(error, &["8388609", "8388608", "bus.max_payload"]);
    for key in ["k".repeat(1025), "a\0".to_owned()] {
        let event = || Publication::new(text(9));
        for event in [event().key(key.clone()), event().unique(key.clone())] {
            assert_mentions(host.bus().publish(event).await.unwrap_err(), &["1024 bytes", "NUL"]);
        }
    }
    let key = "é".repeat(512);
    let largest = Publication::new(text(8 << 20)).key(key.clone()).unique(key);
    host.bus().publish(largest).await.unwrap();
    backend.drained().await;
    assert_eq!(seen.all(), [(8 << 20) - 2]);
}

async fn a_payload_that_no_longer_fits_names_its_field(backend: &Backend) {
    #[derive(Serialize, Deserialize)]
    struct Order<T> {
        total: T,
    }
    impl<T: Serialize + serde::de::DeserializeOwned + Send + Sync + 'static> Event for Order<T> {
        const NAME: &'static str = "order";
    }
    let seen = Seen::new();
    let report = seen.handler(|order: Arc<Order<u32>>, _| order.total);
    let host = backend.builder_for::<Order<u32>>().subscribe("a", report).start().await.unwrap();
    let old = backend.builder_for::<Order<i32>>().start().await.unwrap();
    old.bus().publish_all([1, -2, 3].map(|total: i32| Order { total })).await.unwrap();
    assert_eq!(sorted(seen.wait_for(2).await), [1, 3]);
    let letter = dead_letters(&host, 1).await.remove(0);
    assert_mentions(letter.error, &["field `total`"]);
    assert_eq!(letter.payload.unwrap(), r#"{"total":-2}"#);
}
