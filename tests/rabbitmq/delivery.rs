//! Who gets an event, and when its message is acknowledged.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidework::{Context, Event, ExchangeKind, Publication, QueueType, Route, Settings};

use crate::support::rabbitmq::{Site, publish, stuck, table};
use crate::support::{Gate, Number, Seen, dead_letters, ms, sorted};

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn replicas_share_and_services_each_get_a_copy() {
    let (site, gate) = (Site::new(), Gate::default());
    let (first, second, crm) = (Seen::new(), Seen::new(), Seen::new());
    let mut hosts = Vec::new();
    for (service, seen) in [("shop", &first), ("shop", &second), ("crm", &crm)] {
        let (seen, gate) = (seen.clone(), gate.clone());
        let handler = move |number: Arc<Number>, _| {
            seen.push(number.0);
            gate.wait()
        };
        hosts.push(site.host(service).subscribe("mail", handler).start().await.unwrap());
    }
    publish(&hosts[0], 0..200).await;
    first.wait_for(1).await;
    second.wait_for(1).await;
    gate.open();
    crm.wait_for(200).await;
    eventually!(first.count() + second.count() >= 200);
    for host in hosts {
        host.shutdown().await;
    }

    assert_eq!(sorted([first.all(), second.all()].concat()), Vec::from_iter(0..200));
    assert_eq!(sorted(crm.all()), Vec::from_iter(0..200));
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn every_replica_gets_a_copy_in_a_queue_that_ends_with_it() {
    let (site, seen) = (Site::new(), [Seen::new(), Seen::new()]);
    let mut hosts = Vec::new();
    for seen in &seen {
        let builder = site.host_with("shop", |config| config.rabbitmq.consume = hosts.is_empty());
        let everywhere = Settings::new().every_replica(true);
        let builder = builder.subscribe_with("cache", everywhere, seen.numbers());
        hosts.push(builder.start().await.unwrap());
    }
    let publisher = site.host("crm").start().await.unwrap();
    publish(&publisher, 0..10).await;
    for (seen, host) in seen.iter().zip(hosts) {
        assert_eq!(sorted(seen.wait_for(10).await), Vec::from_iter(0..10));
        host.shutdown().await;
    }

    publish(&publisher, 10..11).await;
    assert_eq!(publisher.stats().unheard_events, 1);
    publisher.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn events_wait_in_order_for_a_subscriber_that_is_down() {
    let (site, seen) = (Site::new(), Seen::new());
    let subscriber = |consume| {
        let builder = site.host_with("shop", |config| config.rabbitmq.consume = consume);
        builder.subscribe_with("mail", Settings::new().concurrency(1), seen.numbers()).start()
    };
    let (idle, publisher) = (subscriber(false).await.unwrap(), site.host("crm").start().await);
    let publisher = publisher.unwrap();
    // More than may await their confirms at once.
    publish(&publisher, 0..5000).await;
    assert_eq!(site.peer().await.inspect(&site.queue("shop", "mail")).await, Some((5000, 0)));
    idle.shutdown().await;
    publisher.shutdown().await;

    let host = subscriber(true).await.unwrap();
    assert_eq!(seen.wait_for(5000).await, Vec::from_iter(0..5000));
    assert_counts!(host.shutdown().await.deliveries, succeeded: 5000);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn other_events_and_local_subscribers_stay_in_the_process() {
    #[derive(Serialize, Deserialize)]
    struct Note(#[serde(skip)] u32);
    impl Event for Note {
        const NAME: &'static str = "note";
    }

    let (site, notes, local, remote) = (Site::new(), Seen::new(), Seen::new(), Seen::new());
    let builder = site
        .host("shop")
        .subscribe("audit", notes.handler(|note: Arc<Note>, _| note.0))
        .subscribe_with("cache", Settings::new().local(true), local.numbers())
        .subscribe("mail", remote.numbers());
    let (host, other) = (builder.start().await.unwrap(), site.host("crm").start().await.unwrap());
    host.bus().publish(Note(5)).await.unwrap();
    publish(&other, 1..2).await;
    publish(&host, 2..3).await;

    assert_eq!(notes.wait_for(1).await, [5], "it was never serialized");
    assert_eq!(sorted(remote.wait_for(2).await), [1, 2]);
    host.shutdown().await;
    other.shutdown().await;
    assert_eq!(local.all(), [2]);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn topics_pick_subscribers_and_an_unheard_event_is_kept() {
    let (site, mail, audit) = (Site::new(), Seen::new(), Seen::new());
    let builder = site
        .host("shop")
        .subscribe_with("mail", Settings::new().topics(["eu.*", "vip"]), mail.numbers())
        .subscribe_with("audit", Settings::new().topics(["eu.#"]), audit.numbers());
    let host = builder.start().await.unwrap();
    // Many in flight at once, so that each return must be matched with its own message.
    let topics = ["eu.de", "us", "eu.de.berlin", "vip"];
    let events = (0..200).map(|n| Publication::new(Number(n)).topic(topics[n as usize % 4]));
    host.bus().publish_all::<Number>(events).await.unwrap();

    let those = |kinds: &[u32]| Vec::from_iter((0..200).filter(|n| kinds.contains(&(n % 4))));
    assert_eq!(sorted(mail.wait_for(100).await), those(&[0, 3]));
    assert_eq!(sorted(audit.wait_for(100).await), those(&[0, 2]));
    assert_eq!(host.stats().unheard_events, 50);
    let records = dead_letters(&host, 50).await;
    assert!(records.iter().all(|record| record.subscriber.is_none()));
    let kept = records.iter().map(|record| record.payload.as_ref().unwrap().parse().unwrap());
    assert_eq!(sorted(kept.collect::<Vec<u32>>()), those(&[1]));
    assert_counts!(host.shutdown().await.deliveries, succeeded: 200);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_route_can_name_its_exchange_and_queues() {
    for (kind, name) in [(ExchangeKind::Direct, "direct"), (ExchangeKind::Fanout, "fanout")] {
        let (site, seen) = (Site::new(), Seen::new());
        let exchange = site.own(format!("{}.exchange", site.id));
        let queue = site.own(format!("{}_{}.mail", site.id, site.service("shop")));
        let route = Route::new(&site.type_name).exchange(&exchange, kind).queue_prefix(&site.id);
        let builder = site.unrouted("shop", |_| ()).rabbitmq::<Number>(route);
        let host = builder.subscribe("mail", seen.numbers()).start().await.unwrap();
        publish(&host, 1..2).await;
        seen.wait_for(1).await;

        let peer = site.peer().await;
        peer.declare_exchange(&exchange, name).await;
        peer.has_consumers(&queue, 1).await;
        host.shutdown().await;
    }
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn a_quorum_queue_delivers_each_event_once() {
    let (site, seen) = (Site::new(), Seen::new());
    let quorum = Settings::new().queue_type(QueueType::Quorum);
    let host = site.host("shop").subscribe_with("mail", quorum, seen.numbers()).start().await;
    let host = host.unwrap();
    publish(&host, 0..3000).await;
    seen.wait_for(3000).await;
    host.shutdown().await;

    assert_eq!(sorted(seen.all()), Vec::from_iter(0..3000));
    let limit = amqprs::FieldValue::I(i32::MAX);
    let arguments = table([("x-queue-type", "quorum".into()), ("x-delivery-limit", limit)]);
    site.peer().await.declare_queue(&site.queue("shop", "mail"), arguments).await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn prefetch_follows_concurrency_and_shutdown_returns_the_unfinished() {
    let (site, seen) = (Site::new(), Seen::new());
    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    let builder = site.host_with("shop", |config| config.shutdown.drain_timeout = ms(0));
    let builder = builder.subscribe_with("mail", Settings::new().concurrency(3), stuck(&seen));
    let host = builder.start().await.unwrap();
    publish(&host, 0..20).await;
    seen.wait_for(3).await;
    peer.has_ready(&queue, 14).await;
    eventually!(host.stats().get("mail").unwrap().waiting == 3);

    let report = host.shutdown().await;
    assert_counts!(report.deliveries, cancelled: 3, never_started: 3);
    assert!(report.undone.is_empty());
    peer.has_ready(&queue, 20).await;
    assert_eq!(peer.ready(&site.errors).await, 0);

    let attempts = Seen::new();
    let handler = attempts.handler(|_: Arc<Number>, cx| cx.attempt());
    let host = site.host("shop").subscribe("mail", handler).start().await.unwrap();
    assert_eq!(attempts.wait_for(20).await, [1; 20]);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_grown_prefetch_shrinks_when_the_handlers_slow_down() {
    let (site, seen) = (Site::new(), Seen::new());
    let slowing = {
        let seen = seen.clone();
        move |number: Arc<Number>, cx: Context| {
            seen.push(number.0);
            async move {
                if number.0 >= 3000 {
                    cx.token().cancelled().await;
                }
            }
        }
    };
    let builder = site.host_with("shop", |config| config.shutdown.drain_timeout = ms(0));
    let builder = builder.subscribe_with("mail", Settings::new().concurrency(4), slowing);
    let host = builder.start().await.unwrap();
    publish(&host, 0..5000).await;
    seen.wait_for(3004).await;

    // Those that run, and a prefetch of twice as many.
    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    eventually!(peer.ready(&queue).await >= 1988);
    host.shutdown().await;
    peer.has_ready(&queue, 2000).await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn later_successes_do_not_acknowledge_a_message_that_still_runs() {
    let (site, seen) = (Site::new(), Seen::new());
    let handler = {
        let seen = seen.clone();
        move |number: Arc<Number>, cx: Context| {
            seen.push(number.0);
            async move {
                if number.0.is_multiple_of(100) {
                    cx.token().cancelled().await;
                }
            }
        }
    };
    let builder = site.host_with("shop", |config| config.shutdown.drain_timeout = ms(0));
    let host = builder.subscribe("mail", handler).start().await.unwrap();
    publish(&host, 0..500).await;
    eventually!(host.stats().get("mail").unwrap().counts.succeeded == 495);
    host.shutdown().await;

    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    peer.has_ready(&queue, 5).await;
    let left = peer.take_all(&queue).await;
    let left = left.iter().map(|each| each.json().as_u64().unwrap());
    assert_eq!(sorted(left), [0, 100, 200, 300, 400]);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_replica_that_stops_at_once_leaves_no_queue() {
    let (site, everywhere) = (Site::new(), Settings::new().every_replica(true));
    let builder = site.host("shop").subscribe_with("cache", everywhere, Seen::new().numbers());
    builder.start().await.unwrap().shutdown().await;

    let publisher = site.host("crm").start().await.unwrap();
    publish(&publisher, 1..2).await;
    assert_eq!(publisher.stats().unheard_events, 1);
    publisher.shutdown().await;
}
