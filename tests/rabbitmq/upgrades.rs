//! What earlier settings, and release 0.1.0, have left on the broker.

use amqprs::{BasicProperties, FieldTable, FieldValue};
use serde_json::json;
use sidework::{Filter, Publication, Settings};

use crate::easynetq::{ERROR_TYPE, properties};
use crate::support::rabbitmq::{Site, table};
use crate::support::{Number, Seen, dead_letters, sorted};

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn the_queues_and_messages_of_0_1_0_keep_working() {
    let (site, mail, audit) = (Site::new(), Seen::new(), Seen::new());
    let (peer, service) = (site.peer().await, site.service("shop"));
    let own = |name| format!("sidework.{service}.{name}");
    let queues = ["mail", "audit"].map(|name| site.queue("shop", name));
    // It declared every queue with no type.
    peer.declare_exchange(&site.type_name, "topic").await;
    for queue in queues.iter().chain([
        &site.errors,
        &own("registry"),
        &own("paused.mail"),
        &own("paused.audit"),
    ]) {
        peer.declare_queue(queue, FieldTable::new()).await;
    }
    let binding = |name, queue| json!({"subscriber": name, "event": "number", "queue": queue, "topics": ["#"], "retired": false});
    let name = &site.type_name;
    let registry = json!({
        "routes": {"number": {"type_name": name, "exchange": name, "kind": "topic", "queue_prefix": name}},
        "subscribers": {"mail": binding("mail", &queues[0]), "audit": binding("audit", &queues[1])},
    });
    peer.send("", &own("registry"), BasicProperties::default(), registry.to_string()).await;
    peer.send("", &own("paused.audit"), BasicProperties::default(), "").await;
    for queue in &queues {
        peer.bind(queue, name, "#").await;
    }
    peer.send(name, "", properties(name), "1").await;

    let waiting = site.own(site.waiting_queue("classic", 1024));
    peer.declare_exchange(&waiting, "fanout").await;
    peer.declare_queue(&waiting, table([("x-dead-letter-exchange", "".into())])).await;
    peer.bind(&waiting, &waiting, "").await;
    let mut retry = properties(name);
    retry.with_headers(table([
        ("sidework-attempts", FieldValue::l(2)),
        ("sidework-topic", "".into()),
    ]));
    peer.send(&waiting, &queues[0], retry.with_expiration("1000").finish(), "2").await;

    for (queue, subscriber, payload) in [(&*queues[0], Some("mail"), "3"), ("", None, "4")] {
        let error = json!({
            "RoutingKey": "", "Exchange": name, "Queue": queue, "Exception": "no", "Message": payload,
            "DateTime": "2026-03-04T05:06:07.123456Z", "BasicProperties": {"Type": name, "DeliveryMode": 2},
            "Sidework": {"Service": service, "Event": "number", "Subscriber": subscriber, "Attempts": 1},
        });
        peer.send("", &site.errors, properties(ERROR_TYPE), error.to_string()).await;
    }
    peer.has_ready(&site.errors, 2).await;

    // More often than a quorum queue lets the registry be returned.
    let tool = site.unrouted("shop", |_| ()).start().await.unwrap();
    for _ in 0..23 {
        let backlogs = tool.backlogs().await.unwrap();
        assert_eq!(Vec::from_iter(backlogs.iter().map(|it| it.paused)), [true, false]);
    }
    let report = mail.handler(|number: std::sync::Arc<Number>, cx| (number.0, cx.attempt()));
    let builder = site.host("shop").subscribe_with("mail", site.retrying(5, 16), report);
    let host = builder.subscribe("audit", audit.numbers()).start().await.unwrap();
    crate::listing::lists_again_and_again(&host, 2).await;
    assert_eq!(host.bus().replay(&Filter::all()).await.unwrap().replayed, 2);
    assert_eq!(sorted(mail.wait_for(4).await), [(1, 1), (2, 3), (3, 1), (4, 1)]);
    assert_eq!(audit.count(), 0);
    host.resume("audit").await.unwrap();
    assert_eq!(sorted(audit.wait_for(2).await), [1, 4]);
    host.shutdown().await;
    tool.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn bindings_follow_the_topics_of_the_newest_build() {
    let (site, seen) = (Site::new(), Seen::new());
    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    let start = async |topics: &[&str]| {
        let builder = site.host_with("shop", |config| config.rabbitmq.consume = false);
        let settings = Settings::new().topics(topics.iter().copied());
        builder.subscribe_with("mail", settings, seen.numbers()).start().await.unwrap()
    };
    let reaches_queue = async |host: &sidework::Host, topic: &str| {
        host.bus().publish(Publication::new(Number(0)).topic(topic)).await.unwrap();
        !peer.take_all(&queue).await.is_empty()
    };
    start(&["eu.*", "us.*"]).await.shutdown().await;
    peer.bind(&queue, &site.type_name, "by.hand").await;
    let host = start(&["eu.*"]).await;
    for (topic, is_bound) in [("eu.de", true), ("us.ny", false), ("by.hand", true)] {
        assert_eq!(reaches_queue(&host, topic).await, is_bound, "{topic}");
    }

    // As a process of the older build does, for as long as it runs.
    peer.bind(&queue, &site.type_name, "us.*").await;
    eventually!(!reaches_queue(&host, "us.ny").await);
    peer.bind(&queue, &site.type_name, "us.*").await;
    host.retire("mail").await.unwrap();
    assert!(!reaches_queue(&host, "eu.de").await && !reaches_queue(&host, "us.ny").await);
    host.bus().discard(&Filter::all()).await.unwrap();
    host.shutdown().await;

    let host = start(&["us.*"]).await;
    assert!(reaches_queue(&host, "us.ny").await && !reaches_queue(&host, "eu.de").await);
    dead_letters(&host, 1).await;
    host.shutdown().await;
}
