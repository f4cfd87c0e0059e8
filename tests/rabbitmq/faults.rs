//! Lost connections, closed channels, deleted topology and a killed process.

use std::collections::BTreeSet;
use std::error::Error;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use sidework::{Context, ErrorKind, Handle, Settings};

use crate::easynetq::ERROR_TYPE;
use crate::support::rabbitmq::{SITE_VARIABLE, Site, failing, publish, stuck};
use crate::support::{
    Child, Chunk, Gate, Logs, Number, Proxy, Seen, Treatment, assert_mentions, block_on,
    dead_letters, ms, sorted,
};

/// The size, class and method of a `basic.ack` frame. Its delivery tag follows.
const ACK: &[u8] = &[0, 0, 0, 13, 0, 60, 0, 80];

pub(crate) async fn is_ready(host: &Handle, ready: bool) {
    eventually!(host.health().is_ready() == ready, "ready to be {ready}");
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn a_drop_with_confirms_pending_ends_every_call_and_loses_no_success() {
    let (site, muted) = (Site::new(), Arc::new(AtomicBool::new(false)));
    let is_muted = Arc::clone(&muted);
    let judge = move |chunk: Chunk<'_>| match chunk.is_answer && is_muted.load(Ordering::SeqCst) {
        true => Treatment::Swallow,
        false => Treatment::Pass,
    };
    let proxy = Proxy::judging(site.address(), judge).await;
    let builder = site.behind(&proxy, |config| config.rabbitmq.consume = false);
    let host = builder.subscribe("mail", Seen::new().numbers()).start().await.unwrap();
    let (peer, queue, bus) = (site.peer().await, site.queue("shop", "mail"), host.bus());
    let calls = |numbers: std::ops::Range<u32>| join_all(numbers.map(|n| bus.publish(Number(n))));
    publish(&host, 0..1).await;

    muted.store(true, Ordering::SeqCst);
    let (pending, ()) = tokio::join!(calls(1..1001), async {
        peer.has_ready(&queue, 1001).await;
        proxy.cut();
        muted.store(false, Ordering::SeqCst);
        proxy.mend();
    });
    for error in pending.into_iter().map(Result::unwrap_err) {
        assert_eq!((error.kind(), error.may_have_been_stored()), (ErrorKind::Store, true));
        assert!(error.source().unwrap().is::<lapin::Error>(), "{error}");
    }

    // Now with the cut at no particular moment.
    let (racing, ()) = tokio::join!(calls(1001..6000), async {
        while peer.ready(&queue).await == 1001 {}
        proxy.cut();
        proxy.mend();
    });
    let numbers = peer.take_all(&queue).await.into_iter().map(|each| each.json().as_u64().unwrap());
    let queued = BTreeSet::from_iter(numbers);
    assert!((1001..).zip(&racing).all(|(n, call)| call.is_err() || queued.contains(&n)));
    assert!(racing.iter().any(Result::is_ok));
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn an_outage_shows_in_the_health_and_is_outlasted() {
    let (site, seen, logs) = (Site::new(), Seen::new(), Logs::text());
    let proxy = Proxy::start(site.address()).await;
    let builder = site.behind(&proxy, |config| config.rabbitmq.timeout = ms(2000));
    let host = builder.subscribe("mail", seen.numbers()).start().await.unwrap();
    proxy.cut();
    is_ready(&host, false).await;
    assert_mentions(host.health().problems.join("\n"), &["the broker is out of reach"]);
    let error = host.bus().publish(Number(1)).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_been_stored()), (ErrorKind::Store, false));
    assert!(host.bus().dead_letters(1).await.is_err());
    // lapin's own recovery would have given up after 16.
    eventually!(proxy.accepted() > 18);

    proxy.mend();
    is_ready(&host, true).await;
    publish(&host, 2..3).await;
    assert_eq!(seen.wait_for(1).await, [2], "a publish that failed is not sent later");
    eventually!(!logs.lines(&["the broker is back"]).is_empty());
    logs.one(&["ERROR", "the broker is out of reach"]);
    assert!(proxy.accepted() < 60, "it backs off");
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_connection_that_falls_silent_is_given_up() {
    let (site, seen) = (Site::new(), Seen::new());
    let proxy = Proxy::start(site.address()).await;
    let builder = site.behind(&proxy, |config| {
        config.rabbitmq.url = Some(format!("{}?heartbeat=1", site.url_of(&proxy)));
        config.rabbitmq.timeout = ms(2000);
    });
    let host = builder.subscribe("mail", seen.numbers()).start().await.unwrap();
    proxy.fall_silent();
    assert_eq!(host.bus().publish(Number(1)).await.unwrap_err().kind(), ErrorKind::Store);
    is_ready(&host, false).await;

    proxy.mend();
    eventually!(host.bus().publish(Number(2)).await.is_ok());
    assert_eq!(seen.wait_for(1).await[0], 2);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn shutdown_ends_although_the_broker_is_silent() {
    let (site, seen, logs) = (Site::new(), Seen::new(), Logs::text());
    let proxy = Proxy::start(site.address()).await;
    let builder = site.behind(&proxy, |config| config.shutdown.drain_timeout = ms(0));
    let host = builder.subscribe("mail", stuck(&seen)).start().await.unwrap();
    publish(&host, 0..5).await;
    seen.wait_for(5).await;
    proxy.fall_silent();

    assert_eq!(host.shutdown().await.deliveries.cancelled, 5);
    logs.one(&["WARN", "they run again later"]);
    proxy.cut();
    site.peer().await.has_ready(&site.queue("shop", "mail"), 5).await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_dropped_host_gives_its_messages_back() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", stuck(&seen)).start().await.unwrap();
    publish(&host, 0..5).await;
    seen.wait_for(5).await;
    let _handle_that_outlives_it = Handle::clone(&host);
    drop(host);

    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    peer.has_ready(&queue, 5).await;
    peer.has_consumers(&queue, 0).await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn handlers_that_outlive_their_connection_acknowledge_nothing() {
    let (site, seen, gate) = (Site::new(), Seen::new(), Gate::default());
    let handler = {
        let (seen, gate) = (seen.clone(), gate.clone());
        move |number: Arc<Number>, cx: Context| {
            let (is_first_run, gate) = (!seen.all().contains(&number.0), gate.wait());
            seen.push(number.0);
            async move { if is_first_run { gate.await } else { cx.token().cancelled().await } }
        }
    };
    let proxy = Proxy::start(site.address()).await;
    let builder = site.behind(&proxy, |config| config.shutdown.drain_timeout = ms(0));
    let host = builder.subscribe("mail", handler).start().await.unwrap();
    publish(&host, 0..5).await;
    seen.wait_for(5).await;
    proxy.cut();
    proxy.mend();

    // The second runs have the delivery tags that the first runs had.
    seen.wait_for(10).await;
    gate.open();
    eventually!(host.stats().get("mail").unwrap().running == 5);
    assert_counts!(host.shutdown().await.deliveries, succeeded: 5, cancelled: 5);
    site.peer().await.has_ready(&site.queue("shop", "mail"), 5).await;
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn repeated_cuts_lose_no_event_retry_or_failure() {
    let (site, done) = (Site::new(), Seen::new());
    let handler = {
        let done = done.clone();
        move |number: Arc<Number>, cx: Context| {
            let done = done.clone();
            async move {
                tokio::time::sleep(ms(2)).await;
                if number.0.is_multiple_of(50) || number.0.is_multiple_of(5) && cx.attempt() == 1 {
                    return crate::support::fail("no luck");
                }
                done.push(number.0);
                Ok(())
            }
        }
    };
    let proxy = Proxy::start(site.address()).await;
    let builder = site.behind(&proxy, |_| ()).subscribe_with("mail", site.retrying(2, 16), handler);
    let (host, other) = (builder.start().await.unwrap(), site.host("crm").start().await.unwrap());
    let cuts = async {
        for round in 1..=8 {
            done.wait_for(round * 200).await;
            proxy.cut();
            proxy.mend();
        }
    };
    tokio::join!(publish(&other, 0..2000), cuts);

    // Every fifth succeeds only if it is retried, and every fiftieth not even then.
    let (hopeless, others): (BTreeSet<_>, _) = (0..2000).partition(|n| n % 50 == 0);
    let parked = async || {
        let records = other.bus().dead_letters(usize::MAX).await.unwrap();
        assert!(records.iter().all(|record| record.attempts == 2), "{records:?}");
        BTreeSet::from_iter(records.into_iter().map(|it| it.payload.unwrap().parse().unwrap()))
    };
    eventually!(parked().await == hopeless && BTreeSet::from_iter(done.all()) == others);
    site.peer().await.has_consumers(&site.queue("shop", "mail"), 1).await;
    host.shutdown().await;
    other.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_channel_that_the_broker_closes_comes_back_on_the_same_connection() {
    let (site, seen, logs) = (Site::new(), Seen::new(), Logs::text());
    let mut is_spoilt = false;
    let spoil_first_ack = move |chunk: Chunk<'_>| {
        if let Some(at) = chunk.find(ACK).filter(|_| !chunk.is_answer && !is_spoilt)
            && chunk.bytes[at + ACK.len()..][..8] != [0; 8]
        {
            chunk.bytes[at + ACK.len()] = 1;
            is_spoilt = true;
        }
        Treatment::Pass
    };
    let proxy = Proxy::judging(site.address(), spoil_first_ack).await;
    let builder = site.behind(&proxy, |_| ()).subscribe("mail", seen.numbers());
    let host = builder.start().await.unwrap();
    publish(&host, 7..8).await;

    assert_eq!(seen.wait_for(2).await, [7, 7]);
    logs.one(&["lost the subscriber's channel", "unknown delivery tag"]);
    site.peer().await.has_consumers(&site.queue("shop", "mail"), 1).await;
    assert!(host.health().is_ready());
    assert_eq!(proxy.accepted(), 2);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn deleted_queues_are_declared_again() {
    let (site, seen) = (Site::new(), Seen::new());
    let builder = site.host("shop").subscribe_with("mail", site.retrying(2, 16), failing(&seen, 4));
    let host = builder.start().await.unwrap();
    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    publish(&host, 1..2).await;
    dead_letters(&host, 1).await;
    for queue in [&queue, &site.errors, &site.waiting_queue("quorum", 16)] {
        peer.delete_queue(queue).await;
    }

    peer.has_consumers(&queue, 1).await;
    publish(&host, 2..3).await;
    assert_eq!(dead_letters(&host, 1).await[0].attempts, 2);
    assert_eq!(peer.inspect(&queue).await, Some((0, 1)));
    host.shutdown().await;
    assert_eq!(seen.all(), [1, 1, 2, 2]);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_deleted_exchange_comes_back_and_no_accepted_event_vanishes() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", seen.numbers()).start().await.unwrap();
    publish(&host, 1..2).await;
    site.peer().await.delete_exchange(&site.type_name).await;

    // The broker closes the channel of the first try. Until the binding is back, the event is parked.
    eventually!(host.bus().publish(Number(2)).await.is_ok());
    eventually!({
        host.bus().replay(&sidework::Filter::all()).await.unwrap();
        seen.count() == 2
    });
    host.shutdown().await;
    assert_eq!(sorted(seen.all()), [1, 2]);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_consumer_that_the_broker_refuses_shows_in_the_health() {
    let (site, seen, logs) = (Site::new(), Seen::new(), Logs::text());
    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    // Only a classic queue takes an exclusive consumer.
    peer.declare_queue(
        &queue,
        crate::support::rabbitmq::table([("x-queue-type", "classic".into())]),
    )
    .await;
    peer.consume_exclusively(&queue).await;
    let refusals = Seen::new();
    let noted = refusals.clone();
    let note = move |chunk: Chunk<'_>| {
        chunk.find(b"ACCESS_REFUSED").inspect(|_| noted.push(()));
        Treatment::Pass
    };
    let proxy = Proxy::judging(site.address(), note).await;
    let builder = site.behind(&proxy, |_| ()).subscribe("mail", seen.numbers());
    let host = builder.start().await.unwrap();
    refusals.wait_for(4).await;
    assert_mentions(host.health().problems.join("\n"), &["\"mail\" is not consuming", "exclusive"]);
    logs.one(&["lost the subscriber's channel"]);

    peer.close().await;
    is_ready(&host, true).await;
    publish(&host, 1..2).await;
    seen.wait_for(1).await;
    host.shutdown().await;
}

#[apply(sync_test)]
#[ignore = "needs RabbitMQ"]
fn a_process_killed_between_a_failure_and_its_ack_loses_nothing() {
    const URL: &str = "TEST_PROXY_URL";
    if let Ok(url) = std::env::var(URL) {
        let site = ManuallyDrop::new(Site::at(url));
        let handler = failing(&Seen::new(), usize::MAX);
        let builder = site.host("shop").subscribe_with("mail", Settings::new(), handler);
        block_on(builder.run()).unwrap();
    }
    // It dies as it sends the error message, or as it sends the acknowledgement after that.
    for (last_words, parked) in
        [(ERROR_TYPE.as_bytes(), 0), (&[ACK, &1_u64.to_be_bytes()].concat(), 1)]
    {
        let (site, said) = (Site::new(), Gate::default());
        let (last_words, has_said) = (last_words.to_vec(), said.clone());
        let judge = move |chunk: Chunk<'_>| {
            if chunk.is_answer || chunk.find(&last_words).is_none() {
                return Treatment::Pass;
            }
            has_said.open();
            Treatment::Stall
        };
        block_on(async {
            let proxy = Proxy::judging(site.address(), judge).await;
            let variables = [(URL, site.url_of(&proxy)), (SITE_VARIABLE, site.id.clone())];
            let child = Child::with_env(&variables, || ());
            let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
            peer.has_consumers(&queue, 1).await;
            peer.send("", &queue, crate::easynetq::properties(&site.type_name), "7").await;
            eventually!(said.is_open());
            drop(child);
            proxy.cut();

            assert_eq!(peer.take(&queue).await.json(), 7);
            assert_eq!(peer.ready(&site.errors).await, parked);
        });
    }
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn the_start_waits_for_a_late_broker_and_then_names_it() {
    let site = Site::new();
    let proxy = Proxy::start(site.address()).await;
    proxy.cut();
    let hasty = site.behind(&proxy, |config| config.rabbitmq.timeout = ms(700));
    assert_mentions(hasty.start().await.unwrap_err(), &[&format!("127.0.0.1:{}", proxy.port)]);

    let tries = proxy.accepted();
    let come_up = async {
        eventually!(proxy.accepted() > tries + 5);
        proxy.mend();
    };
    let (host, ()) = tokio::join!(site.behind(&proxy, |_| ()).start(), come_up);
    is_ready(&host.unwrap(), true).await;
}
