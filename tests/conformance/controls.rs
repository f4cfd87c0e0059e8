//! Retries, timeouts, delays, keys, uniqueness, priority, pause and rate limits, in one process.

use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use sidework::{Context, Filter, Host, JobError, Priority, Publication, Settings};

use crate::support::{
    Backend, Gate, Number, Seen, assert_mentions, dead_letters, fail, ms, retrying, secs, sorted,
};

suite! {
    any: [
        retries_wait_and_run_out,
        a_handler_can_give_up_or_choose_its_wait,
        a_timeout_fails_and_a_cancel_is_final,
        a_pause_holds_one_subscriber,
        a_rate_limit_spaces_starts,
    ],
    placement: [
        delays_are_kept_however_far_off,
        a_key_keeps_its_order_across_retries,
        a_deep_key_starves_no_other,
        a_delayed_event_joins_its_key_when_due,
        a_unique_key_is_taken_until_its_work_starts,
        a_unique_event_goes_to_those_that_lack_it,
        priorities_come_in_order,
        a_low_priority_does_not_starve,
        a_replay_keeps_its_priority,
    ],
}

fn event(number: u32) -> Publication<Number> {
    Publication::new(Number(number))
}

/// One subscriber, "a", with one worker.
async fn single_file(backend: &Backend) -> (Host, Seen<u32>) {
    let seen = Seen::new();
    let host =
        backend.builder().subscribe_with("a", Settings::new().concurrency(1), seen.numbers());
    (host.start().await.unwrap(), seen)
}

async fn retries_wait_and_run_out(backend: &Backend) {
    let seen = Seen::new();
    let report = seen.clone();
    let host =
        backend.builder().subscribe_with("a", retrying(3, ms(50)), move |_: Arc<Number>, cx| {
            report.push((cx.attempt(), Instant::now()));
            ready(fail(&format!("attempt {}", cx.attempt())))
        });
    let host = host.start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    let letter = dead_letters(&host, 1).await.remove(0);
    assert_eq!((letter.attempts, &*letter.error), (3, "attempt 3"));
    let (attempts, times): (Vec<_>, Vec<_>) = seen.all().into_iter().unzip();
    assert_eq!(attempts, [1, 2, 3]);
    // SQLite's clock counts whole milliseconds.
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= ms(49)), "{times:?}");
}

async fn a_handler_can_give_up_or_choose_its_wait(backend: &Backend) {
    let handler = |number: Arc<Number>, cx: Context| {
        ready(match number.0 {
            0 => Err::<(), _>(JobError::retry_after(Duration::MAX, "never")),
            _ if cx.attempt() == 1 => Err(JobError::retry_after(ms(1), "soon")),
            _ => Err(JobError::permanent("hopeless")),
        })
    };
    let settings = retrying(9, secs(3600)).concurrency(1);
    let host = backend.builder().subscribe_with("a", settings, handler).start().await.unwrap();
    host.bus().publish_all([0, 1].map(Number)).await.unwrap();
    let letter = dead_letters(&host, 1).await.remove(0);
    assert_eq!((letter.attempts, &*letter.error), (2, "hopeless"));
}

async fn a_timeout_fails_and_a_cancel_is_final(backend: &Backend) {
    let waits = |_: Arc<Number>, cx: Context| cx.token().clone().cancelled_owned();
    let host = backend
        .builder()
        .subscribe_with("slow", retrying(2, ms(1)).timeout(ms(20)), waits)
        .subscribe_with("endless", retrying(2, ms(1)), waits);
    let host = host.start().await.unwrap();
    host.bus().publish(Number(1)).await.unwrap();
    let letter = dead_letters(&host, 1).await.remove(0);
    assert_eq!((letter.attempts, &*letter.error), (2, "timed out after 20ms"));
    eventually!(host.running("endless").unwrap().len() == 1);
    assert!(host.cancel("endless", host.running("endless").unwrap()[0].id).unwrap());
    let letter = dead_letters(&host, 2).await.remove(0);
    assert_eq!((letter.attempts, &*letter.error), (1, "cancelled by request"));
}

async fn delays_are_kept_however_far_off(backend: &Backend) {
    let seen = Seen::new();
    let report = seen.handler(|number: Arc<Number>, _| (number.0, SystemTime::now()));
    let host = backend.builder().subscribe("a", report).start().await.unwrap();
    let (began, aeon) = (SystemTime::now(), secs(1 << 50));
    let events = [
        event(0).at(UNIX_EPOCH - aeon),
        event(1).delay(ms(150)),
        event(2).at(began + ms(150)),
        event(3).delay(Duration::MAX),
        event(4).at(began + aeon),
    ];
    host.bus().publish_all(events).await.unwrap();
    let ran = sorted(seen.wait_for(3).await);
    assert_eq!(Vec::from_iter(ran.iter().map(|run| run.0)), [0, 1, 2]);
    assert!(ran[1..].iter().all(|run| run.1 >= began + ms(149)), "{began:?} {ran:?}");
    host.shutdown().await;
    assert_eq!(seen.count(), 3);
}

async fn a_key_keeps_its_order_across_retries(backend: &Backend) {
    let seen = Seen::new();
    let report = seen.clone();
    let handler = move |number: Arc<Number>, cx: Context| {
        report.push(number.0);
        let fails = number.0 == 1 || number.0 == 0 && cx.attempt() == 1;
        ready(if fails { fail("no") } else { Ok(()) })
    };
    let host = backend.builder().subscribe_with("a", retrying(3, ms(10)), handler);
    let host = host.start().await.unwrap();
    let events =
        [event(0), event(1), event(2).priority(Priority::Low), event(3).priority(Priority::High)];
    host.bus().publish_all(events.map(|event| event.key("k"))).await.unwrap();
    assert_eq!(seen.wait_for(7).await, [0, 0, 1, 1, 1, 2, 3]);
}

async fn a_deep_key_starves_no_other(backend: &Backend) {
    let (seen, gate) = (Seen::new(), Gate::default());
    let report = seen.clone();
    let handler = move |number: Arc<Number>, _| {
        report.push(number.0);
        let wait = (number.0 == 0).then(|| gate.wait());
        async { futures_util::future::OptionFuture::from(wait).await.unwrap_or_default() }
    };
    let host = backend.builder().subscribe_with("a", Settings::new().concurrency(2), handler);
    let host = host.start().await.unwrap();
    host.bus().publish_all((0..5000).map(|n| event(n).key("deep"))).await.unwrap();
    host.bus().publish_all([event(5000).key("other"), event(5001)]).await.unwrap();
    assert_eq!(sorted(seen.wait_for(3).await), [0, 5000, 5001]);
}

async fn a_delayed_event_joins_its_key_when_due(backend: &Backend) {
    let (host, seen) = single_file(backend).await;
    let events = [event(0).delay(secs(3600)), event(1).delay(ms(20)), event(2)];
    host.bus().publish_all(events.map(|event| event.key("k"))).await.unwrap();
    assert_eq!(sorted(seen.wait_for(2).await), [1, 2]);
}

async fn a_unique_key_is_taken_until_its_work_starts(backend: &Backend) {
    let (seen, gate) = (Seen::new(), Gate::default());
    let (report, held) = (seen.clone(), gate.clone());
    let handler = move |number: Arc<Number>, _| {
        report.push(number.0);
        held.wait()
    };
    let host = backend.builder().subscribe_with("a", Settings::new().concurrency(1), handler);
    let host = host.start().await.unwrap();
    let bus = host.bus();
    bus.publish(event(0).unique("u")).await.unwrap();
    seen.wait_for(1).await;
    bus.publish(event(1).unique("u")).await.unwrap();
    let error = bus.publish(event(2).unique("u")).await.unwrap_err();
    assert!(error.is_duplicate());
    assert_mentions(error, &["unique key"]);
    let batch = [event(3).unique("u"), event(4).unique("v"), event(5).unique("v"), event(6)];
    assert_eq!(bus.publish_all(batch).await.unwrap().len(), 2);
    gate.open();
    assert_eq!(seen.wait_for(4).await, [0, 1, 4, 6]);
}

async fn a_unique_event_goes_to_those_that_lack_it(backend: &Backend) {
    let (quick, held) = (Seen::new(), Seen::new());
    let host =
        backend.builder().subscribe("quick", quick.numbers()).subscribe("held", held.numbers());
    let host = host.start().await.unwrap();
    host.pause("held").await.unwrap();
    for number in 1..=2 {
        host.bus().publish(event(number).unique("u")).await.unwrap();
        quick.wait_for(number as usize).await;
    }
    host.bus().publish(event(3)).await.unwrap();
    host.resume("held").await.unwrap();
    assert_eq!(sorted(held.wait_for(2).await), [1, 3]);
}

async fn priorities_come_in_order(backend: &Backend) {
    let (host, seen) = single_file(backend).await;
    host.pause("a").await.unwrap();
    let priorities = [Priority::Low, Priority::Normal, Priority::High];
    let events = (0..9).map(|n| event(n).priority(priorities[n as usize % 3]));
    host.bus().publish_all(events).await.unwrap();
    host.resume("a").await.unwrap();
    assert_eq!(seen.wait_for(9).await, [2, 5, 8, 1, 4, 7, 0, 3, 6]);
}

async fn a_low_priority_does_not_starve(backend: &Backend) {
    let (host, seen) = single_file(backend).await;
    host.pause("a").await.unwrap();
    host.bus().publish(event(0).priority(Priority::Low)).await.unwrap();
    host.bus().publish_all((1..1000).map(|n| event(n).priority(Priority::High))).await.unwrap();
    host.resume("a").await.unwrap();
    let place = seen.wait_for(1000).await.iter().position(|&number| number == 0).unwrap();
    assert!((16..200).contains(&place), "{place}");
}

async fn a_replay_keeps_its_priority(backend: &Backend) {
    let (seen, mended) = (Seen::new(), Gate::default());
    let (report, gate) = (seen.clone(), mended.clone());
    let handler = move |number: Arc<Number>, _| {
        ready(gate.is_open().then(|| report.push(number.0)).ok_or("no".into()))
    };
    let host = backend.builder().subscribe_with("a", Settings::new().concurrency(1), handler);
    let host = host.start().await.unwrap();
    for (number, priority) in (0..).zip([Priority::Low, Priority::Normal, Priority::High]) {
        host.bus().publish(event(number).priority(priority)).await.unwrap();
        dead_letters(&host, number as usize + 1).await;
    }
    host.pause("a").await.unwrap();
    mended.open();
    assert_eq!(host.bus().replay(&Filter::all()).await.unwrap().replayed, 3);
    host.resume("a").await.unwrap();
    assert_eq!(seen.wait_for(3).await, [2, 1, 0]);
}

async fn a_pause_holds_one_subscriber(backend: &Backend) {
    let (paused, free) = (Seen::new(), Seen::new());
    let host = backend.builder().subscribe("a", paused.numbers()).subscribe("b", free.numbers());
    let host = host.start().await.unwrap();
    for round in 0..20 {
        host.pause("a").await.unwrap();
        host.bus().publish(Number(0)).await.unwrap();
        free.wait_for(round + 1).await;
        assert!(host.stats().get("a").unwrap().paused);
        assert_eq!(paused.count(), round);
        host.resume("a").await.unwrap();
        paused.wait_for(round + 1).await;
    }
}

async fn a_rate_limit_spaces_starts(backend: &Backend) {
    let seen = Seen::new();
    let report = seen.handler(|_: Arc<Number>, _| Instant::now());
    let host = backend.builder().subscribe_with("a", Settings::new().rate_limit(2, ms(60)), report);
    let host = host.start().await.unwrap();
    let began = Instant::now();
    host.bus().publish_all((0..8).map(Number)).await.unwrap();
    for (index, start) in (0..).zip(sorted(seen.wait_for(8).await)) {
        assert!(start - began >= ms(60) * (index / 2), "start {index} came too soon");
    }
}
