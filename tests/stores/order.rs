//! Order, where deliveries are given back, delayed, retired or replayed.

use std::sync::Arc;
use std::time::SystemTime;

use sidework::{Context, Event, Filter, Host, Publication, Schedule, Settings};
use sqlx::{ConnectOptions, Connection};

use crate::support::{Backend, Gate, Number, Seen, backlog, dead_letters, ms, secs};

suite! {
    sql: [
        one_worker_keeps_the_order_when_it_gives_deliveries_back,
        a_key_keeps_its_order_through_retirement_and_replay,
        a_delay_takes_its_place_in_its_key_when_it_falls_due_with_no_worker,
        a_replay_waits_for_the_delay_of_an_unheard_event,
        ticks_in_a_pause_are_skipped_also_while_no_process_runs,
        a_retirement_that_was_cut_short_strands_no_key,
    ],
    file: [a_key_that_is_not_utf_8_gets_its_turns],
    server: [a_late_commit_keeps_its_place_before_what_its_publisher_sends_next],
}

fn keyed(number: u32) -> Publication<Number> {
    Publication::new(Number(number)).key("k")
}

/// Makes subscriber "a" known, and runs nothing.
async fn publisher(store: &Backend) -> Host {
    let builder = store.configured(|config| config.store.consume = false);
    builder.subscribe("a", Seen::new().numbers()).start().await.unwrap()
}

async fn worker(store: &Backend) -> (Host, Seen<u32>) {
    let seen = Seen::new();
    (store.builder().subscribe("a", seen.numbers()).start().await.unwrap(), seen)
}

async fn one_worker_keeps_the_order_when_it_gives_deliveries_back(store: &Backend) {
    publisher(store).await.bus().publish_all((0..1500).map(Number)).await.unwrap();
    let seen = Seen::new();
    let report = seen.clone();
    let handler = move |number: Arc<Number>, _: Context| {
        report.push(number.0);
        async move {
            // Long enough for a poll, which gives back what was fetched ahead, to end about then.
            // The wait that spans three polls is sure to give some back.
            if number.0 % 300 == 299 {
                let wait = if number.0 == 599 { 900 } else { 250 + u64::from(number.0) / 30 };
                tokio::time::sleep(ms(wait)).await;
            }
        }
    };
    let host = store.configured(|config| config.store.lease = secs(1));
    let host =
        host.subscribe_with("a", Settings::new().concurrency(1), handler).start().await.unwrap();
    assert_eq!(seen.wait_for(1500).await, Vec::from_iter(0..1500));
    assert!(host.shutdown().await.deliveries.never_started > 0, "nothing was given back");
}

async fn a_key_keeps_its_order_through_retirement_and_replay(store: &Backend) {
    // Deeper than one step of either.
    const DEPTH: u32 = 2100;
    let (first, _) = worker(store).await;
    first.pause("a").await.unwrap();
    first.bus().publish_all((0..DEPTH - 5).map(keyed)).await.unwrap();
    eventually!(store.rows("sidework_deliveries WHERE lane = 3").await == 0);
    first.shutdown().await;
    let operator = store.client().await;
    operator.bus().publish_all((DEPTH - 5..DEPTH).map(keyed)).await.unwrap();
    assert_eq!(operator.retire("a").await.unwrap(), u64::from(DEPTH));

    publisher(store).await.bus().replay(&Filter::all()).await.unwrap();
    let stored =
        store.sql().await.texts("SELECT payload FROM sidework_deliveries ORDER BY id").await;
    assert_eq!(stored, Vec::from_iter((0..DEPTH).map(|number| number.to_string())));
    let (_second, seen) = worker(store).await;
    assert_eq!(seen.wait_for(50).await[..50], Vec::from_iter(0..50));
}

async fn a_delay_takes_its_place_in_its_key_when_it_falls_due_with_no_worker(store: &Backend) {
    for is_retired in [false, true] {
        let web = publisher(store).await;
        let bus = web.bus();
        bus.publish_all([keyed(2).delay(ms(300)), keyed(5).delay(ms(1500)), keyed(1)])
            .await
            .unwrap();
        tokio::time::sleep(ms(350)).await;
        bus.publish_all([keyed(3), keyed(4).at(SystemTime::UNIX_EPOCH)]).await.unwrap();
        if is_retired {
            web.retire("a").await.unwrap();
            publisher(store).await.bus().replay(&Filter::all()).await.unwrap();
        }
        let (host, seen) = worker(store).await;
        assert_eq!(seen.wait_for(5).await, [1, 2, 3, 4, 5], "retired: {is_retired}");
        host.shutdown().await;
    }
}

async fn a_replay_waits_for_the_delay_of_an_unheard_event(store: &Backend) {
    let client = store.client().await;
    let delayed = |number, delay| Publication::new(Number(number)).delay(delay);
    let events = [delayed(1, secs(3 * 86_400)), delayed(2, ms(1)), delayed(3, secs(3 * 86_400))];
    client.bus().publish_all(events).await.unwrap();
    let exported = dead_letters(&client, 3).await.remove(0);
    assert!(exported.due_at.unwrap() > SystemTime::now() + secs(2 * 86_400));

    let (host, seen) = worker(store).await;
    host.bus().publish_json(&exported.to_string()).await.unwrap();
    assert_eq!(host.bus().replay(&Filter::all()).await.unwrap().replayed, 2);
    seen.wait_for(1).await;
    assert_eq!((backlog(&host, "a").await.deferred, seen.all()), (2, vec![2]));
}

async fn ticking(store: &Backend, ticks: &Seen<SystemTime>) -> Host {
    let ticks = ticks.clone();
    let builder =
        store.builder().schedule("tick", Schedule::every(ms(200)).overlapping(), move |cx| {
            ticks.push(cx.published_at());
            async {}
        });
    builder.start().await.unwrap()
}

async fn ticks_in_a_pause_are_skipped_also_while_no_process_runs(store: &Backend) {
    let (ticks, operator) = (Seen::new(), store.client().await);
    let host = ticking(store, &ticks).await;
    ticks.wait_for(1).await;
    operator.pause("tick").await.unwrap();
    let paused = SystemTime::now();
    host.shutdown().await;
    tokio::time::sleep(ms(500)).await;
    let resumed = SystemTime::now();
    operator.resume("tick").await.unwrap();
    let _host = ticking(store, &ticks).await;
    let ran = ticks.wait_for(ticks.count() + 2).await;
    assert!(!ran.iter().any(|tick| (paused..resumed).contains(tick)), "{ran:?}");
}

async fn a_retirement_that_was_cut_short_strands_no_key(store: &Backend) {
    let (first, _) = worker(store).await;
    first.pause("a").await.unwrap();
    first.bus().publish_all((0..4).map(keyed)).await.unwrap();
    eventually!(store.rows("sidework_deliveries WHERE lane = 3").await == 0);
    first.shutdown().await;
    store.refuse("INSERT", "sidework_dead_letters", "NEW.payload = '2'").await;
    store.client().await.retire("a").await.unwrap_err();
    let (_second, seen) = worker(store).await;
    assert_eq!(seen.wait_for(3).await, [1, 2, 3]);
}

async fn a_late_commit_keeps_its_place_before_what_its_publisher_sends_next(store: &Backend) {
    let (seen, gate) = (Seen::new(), Gate::default());
    let (report, held) = (seen.clone(), gate.clone());
    let host = store.builder().subscribe("a", move |number: Arc<Number>, _| {
        report.push(number.0);
        held.wait()
    });
    let host = host.start().await.unwrap();
    let mut db = store.postgres().connect().await.unwrap();
    let mut transaction = db.begin().await.unwrap();
    host.bus().publish_in(&mut transaction, keyed(2)).await.unwrap();
    host.bus().publish(keyed(1)).await.unwrap();
    seen.wait_for(1).await;
    transaction.commit().await.unwrap();
    host.bus().publish_all([keyed(3), keyed(4)]).await.unwrap();
    eventually!(store.rows("sidework_deliveries WHERE lane = 3").await == 0);
    gate.open();
    assert_eq!(seen.wait_for(4).await, [1, 2, 3, 4]);
}

async fn a_key_that_is_not_utf_8_gets_its_turns(store: &Backend) {
    let (_host, seen) = worker(store).await;
    let row = |number| format!("('{}', '{number}', CAST(x'4de96e' AS TEXT))", Number::NAME);
    let insert = "INSERT INTO sidework_events (event, payload, key) VALUES";
    store.sql().await.run(&format!("{insert} {}, {}", row(1), row(2))).await;
    assert_eq!(seen.wait_for(2).await, [1, 2]);
}
