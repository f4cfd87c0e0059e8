//! Publishing: to all subscribers or none, with back-pressure.

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize, Serializer};
use sidework::{Context, ErrorKind, Event, Host, Settings};
use tokio::time::{Instant, sleep};

use crate::support::*;

on_both_flavours!(every_subscriber_gets_every_event_of_its_type_in_order);

async fn every_subscriber_gets_every_event_of_its_type_in_order() {
    let (one, two) = (Seen::new(), Seen::new());
    let host = configured(|config| (config.bus.capacity, config.bus.concurrency) = (3, 1))
        .subscribe("one", one.numbers())
        .subscribe("two", two.numbers())
        .subscribe("other", |_: Arc<Opaque>, _| async {});
    let host = host.start().await.unwrap();
    let mut ids = host.bus().publish_all((0..1000).map(Number)).await.unwrap();
    assert_counts!(host.shutdown().await.deliveries, succeeded: 2000);
    assert_eq!([one.all(), two.all()], [(); 2].map(|()| Vec::from_iter(0..1000)));
    ids.sort_unstable();
    ids.dedup();
    assert_eq!(ids.len(), 1000);
}

#[apply(async_test)]
async fn a_handler_runs_on_another_task_and_knows_its_event() {
    let seen = Seen::new();
    let handler = seen.handler(|_: Arc<Number>, cx| (cx, tokio::task::id()));
    let host = builder().subscribe("audit", handler).start().await.unwrap();
    let (bus, ran, before) = (host.bus(), seen.clone(), SystemTime::now() - ms(1));
    let publisher = tokio::spawn(async move { (bus.publish(Number(1)).await, ran.count()) });
    let publishing_task = publisher.id();
    let (id, ran_inline) = publisher.await.unwrap();
    let (cx, task) = seen.wait_for(1).await.remove(0);
    assert!(ran_inline == 0 && task != publishing_task);
    assert_eq!((cx.event_id(), cx.attempt()), (id.unwrap(), 1));
    assert!((before..=SystemTime::now()).contains(&cx.published_at()));
}

/// Neither `Clone` nor fit to be serialized.
#[derive(Deserialize)]
struct Opaque;

impl Serialize for Opaque {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        unreachable!("the event was serialized")
    }
}

impl Event for Opaque {
    const NAME: &'static str = "opaque";
}

#[apply(async_test)]
async fn subscribers_share_one_event_that_is_never_serialized() {
    let (logs, seen) = (Logs::text(), Seen::<Arc<Opaque>>::new());
    let host = builder()
        .subscribe("one", seen.handler(|event, _| event))
        .subscribe("two", seen.handler(|event, _| event));
    let host = host.start().await.unwrap();
    host.bus().publish(Opaque).await.unwrap();
    assert_counts!(host.shutdown().await.deliveries, succeeded: 2);
    assert!(Arc::ptr_eq(&seen.all()[0], &seen.all()[1]));
    assert!(logs.lines(&["serialized"]).is_empty());
}

#[apply(async_test)]
async fn a_failed_event_that_cannot_be_serialized_gives_a_record_that_says_so() {
    let host = builder().subscribe("mail", |_: Arc<Opaque>, _| async { fail("smtp") });
    let host = host.start().await.unwrap();
    let bus = host.bus();
    bus.publish(Opaque).await.unwrap();
    assert_counts!(host.shutdown().await.deliveries, failed: 1);
    let record = bus.dead_letters(9).await.unwrap().remove(0);
    assert_mentions(&record.error, &["smtp", "cannot be serialized"]);
    assert_eq!(record.payload, None);
}

/// `roomy` can hold two events, and `full` holds the one that it has room for.
async fn host_with_a_full_subscriber(seen: &Seen<u32>) -> Host {
    let host = builder()
        .subscribe_with("roomy", Settings::new().capacity(2), seen.numbers())
        .subscribe_with("full", Settings::new().capacity(1), seen.numbers());
    let host = host.start().await.unwrap();
    host.pause("full").await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    host
}

#[apply(paused_test)]
async fn a_refused_or_dropped_publish_reaches_nobody_and_loses_no_room() {
    let seen = Seen::new();
    let host = host_with_a_full_subscriber(&seen).await;
    let (bus, began) = (host.bus(), Instant::now());
    for _ in 0..5 {
        let error = bus.try_publish(Number(2)).await.unwrap_err();
        assert!(error.is_full());
        assert_mentions(error, &["\"full\""]);
        assert!(is_pending(&mut Box::pin(bus.publish(Number(3)))).await);
    }
    assert_eq!(began.elapsed(), secs(0));
    host.resume("full").await.unwrap();
    settle().await;
    bus.try_publish(Number(4)).await.unwrap();
    assert_counts!(host.shutdown().await.deliveries, succeeded: 4);
    assert_eq!(seen.all(), [1, 1, 4, 4]);
}

#[apply(paused_test)]
async fn a_publish_that_shutdown_interrupts_reaches_nobody() {
    let host = host_with_a_full_subscriber(&Seen::new()).await;
    let bus = host.bus();
    let publisher = tokio::spawn(async move { bus.publish(Number(2)).await });
    settle().await;
    let began = Instant::now();
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1, never_started: 1);
    assert!(publisher.await.unwrap().unwrap_err().is_closed());
    assert_eq!(began.elapsed(), secs(0));
}

#[apply(paused_test)]
async fn a_hundred_times_the_capacity_reaches_a_slow_subscriber() {
    let settings = Settings::new().capacity(5).concurrency(2);
    let host = builder().subscribe_with("slow", settings, |_: Arc<Number>, _| sleep(secs(9)));
    let host = host.start().await.unwrap();
    let began = Instant::now();
    for n in 0..500 {
        host.bus().publish(Number(n)).await.unwrap();
        assert!(host.stats().get("slow").unwrap().waiting <= 5);
        assert!(n >= 7 || began.elapsed().is_zero(), "it waited although there was room");
    }
    sleep(secs(60)).await;
    assert_counts!(host.shutdown().await.deliveries, succeeded: 500);
}

#[apply(paused_test)]
async fn a_handler_can_publish_to_its_own_full_line() {
    let splits = async |number: Arc<Number>, cx: Context| {
        if number.0 > 0 {
            cx.bus().publish_all([Number(number.0 - 1); 2]).await?;
        }
        Ok(())
    };
    let host =
        builder().subscribe_with("splits", Settings::new().capacity(1).concurrency(1), splits);
    let host = host.start().await.unwrap();
    host.bus().publish(Number(7)).await.unwrap();
    assert_counts!(host.shutdown().await.deliveries, succeeded: 255);
}

#[apply(paused_test)]
async fn events_published_during_start_up_are_not_lost() {
    let seen = Seen::new();
    let host = builder()
        .provide_with(|handle| {
            let bus = handle.bus();
            let mut publish = std::pin::pin!(tokio::task::unconstrained(bus.publish(Number(1))));
            let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
            assert!(publish.as_mut().poll(&mut cx).is_ready());
        })
        .service("early", async |cx| drop(cx.bus().publish(Number(2)).await))
        .subscribe("late", seen.numbers());
    host.start().await.unwrap().shutdown().await;
    assert_eq!(seen.all(), [1, 2]);
}

#[apply(async_test)]
async fn an_event_with_no_subscriber_is_accepted_counted_and_warned_about_once() {
    let (logs, host) = (Logs::text(), builder().start().await.unwrap());
    assert_eq!(host.bus().publish_all((0..3).map(Number)).await.unwrap().len(), 3);
    assert_eq!(host.stats().unheard_events, 3);
    logs.one(&["WARN", "number"]);
}

#[apply(async_test)]
async fn two_types_cannot_share_an_event_name() {
    #[derive(Serialize, Deserialize)]
    struct Twin;
    impl Event for Twin {
        const NAME: &'static str = Number::NAME;
    }
    let host = || builder().subscribe("one", Seen::new().numbers());
    let error = host().subscribe("two", |_: Arc<Twin>, _| async {}).start().await.unwrap_err();
    assert_mentions(error, &["Number", "Twin"]);
    let error = host().start().await.unwrap().bus().publish(Twin).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Setup);
}
