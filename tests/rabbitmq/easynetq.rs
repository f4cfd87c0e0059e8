//! EasyNetQ 7 and 8 on the other side, played by the independent client.

use std::sync::Arc;

use amqprs::{BasicProperties, FieldTable, FieldValue};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sidework::{Event, Filter, Publication, Settings};

use crate::support::rabbitmq::{Peer, Site, Taken, failing, publish, table};
use crate::support::{Number, Seen, dead_letters};

pub(crate) const ERROR_TYPE: &str = "EasyNetQ.SystemMessages.Error, EasyNetQ";
const GUID: &str = "0f8fad5b-d9cb-469f-a165-70867728950e";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct OrderPaid {
    order_id: u64,
    customer: String,
}

impl Event for OrderPaid {
    const NAME: &'static str = "order.paid";
}

/// All that EasyNetQ sets.
pub(crate) fn properties(type_name: &str) -> BasicProperties {
    let mut properties = BasicProperties::default();
    properties.with_message_type(type_name).with_correlation_id(GUID).with_delivery_mode(2).finish()
}

/// What `SubscribeAsync` declares. Gives the queue.
async fn subscribe(site: &Site, peer: &Peer, topic: &str) -> String {
    let queue = site.own(format!("{}_billing", site.type_name));
    peer.declare_exchange(&site.type_name, "topic").await;
    peer.declare_queue(&queue, FieldTable::new()).await;
    peer.bind(&queue, &site.type_name, topic).await;
    queue
}

/// The error message of a .NET subscriber that threw.
pub(crate) fn their_error(site: &Site, queue: &str, version: u8, body: &str) -> String {
    let properties = match version {
        7 => json!({
            "ContentType": null, "ContentEncoding": null,
            "Headers": {"tenant": "acme", "hops": 3},
            "DeliveryMode": 2, "Priority": 0, "CorrelationId": GUID, "ReplyTo": null,
            "Expiration": null, "MessageId": null, "Timestamp": 0, "Type": site.type_name,
            "UserId": null, "AppId": null, "ClusterId": null,
            "ContentTypePresent": false, "ContentEncodingPresent": false, "HeadersPresent": true,
            "DeliveryModePresent": true, "PriorityPresent": false, "CorrelationIdPresent": true,
            "ReplyToPresent": false, "ExpirationPresent": false, "MessageIdPresent": false,
            "TimestampPresent": false, "TypePresent": true, "UserIdPresent": false,
            "AppIdPresent": false, "ClusterIdPresent": false,
        }),
        _ => json!({
            "DeliveryMode": 2, "CorrelationId": GUID, "Type": site.type_name,
            "Headers": {
                "tenant": {"Type": 14, "Value": "YWNtZQ=="},
                "hops": {"Type": 8, "Value": 3},
            },
        }),
    };
    let error = json!({
        "RoutingKey": "", "Exchange": site.type_name, "Queue": queue,
        "Exception": "System.InvalidOperationException: no card\r\n   at Billing.Charge()",
        "Message": body, "DateTime": "2026-03-04T05:06:07.1234567Z", "BasicProperties": properties,
    });
    error.to_string()
}

/// Hosepipe's `retry`, as strict about the properties as EasyNetQ 8 is.
pub(crate) async fn hosepipe_retry(peer: &Peer, error: &Taken) {
    assert_eq!(error.properties.message_type().unwrap(), ERROR_TYPE);
    let (error, mut properties) = (error.json(), BasicProperties::default());
    for (name, value) in error["BasicProperties"].as_object().unwrap() {
        let (text, number) = (|| value.as_str().unwrap(), || value.as_u64().unwrap());
        match name.as_str() {
            "Type" => properties.with_message_type(text()),
            "MessageId" => properties.with_message_id(text()),
            "CorrelationId" => properties.with_correlation_id(text()),
            "DeliveryMode" => properties.with_delivery_mode(number().try_into().unwrap()),
            "Timestamp" => properties.with_timestamp(number()),
            _ => panic!("{name} may not suit both versions"),
        };
    }
    let text = |name| error[name].as_str().unwrap();
    peer.send("", text("Queue"), properties, text("Message")).await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn they_read_what_we_publish() {
    let site = Site::new();
    let builder = site.unrouted("shop", |_| ()).rabbitmq::<OrderPaid>(&*site.type_name);
    let (host, peer) = (builder.start().await.unwrap(), site.peer().await);
    let queue = subscribe(&site, &peer, "#").await;
    let event = OrderPaid { order_id: 42, customer: "Zoë".into() };
    let id = host.bus().publish(event.clone()).await.unwrap();
    host.bus().publish(Publication::new(event).topic("eu.de")).await.unwrap();

    // With no wait: `publish` has returned.
    let taken = peer.take_all(&queue).await;
    let Taken { exchange, routing_key, properties, body } = &taken[0];
    assert_eq!((exchange, routing_key.as_str()), (&site.type_name, ""));
    assert_eq!(body, r#"{"OrderId":42,"Customer":"Zoë"}"#.as_bytes());
    assert_eq!(properties.message_type(), Some(&site.type_name));
    assert_eq!(properties.correlation_id(), Some(&id.to_string()));
    assert_eq!((properties.delivery_mode(), properties.headers()), (Some(2), None));
    assert_eq!(taken[1].routing_key, "eu.de");
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn we_read_what_they_publish_and_can_take_over_their_queue() {
    let (site, seen) = (Site::new(), Seen::new());
    let peer = site.peer().await;
    let queue = subscribe(&site, &peer, "#").await;
    let subtype = "Contracts.RushOrderPaid, Contracts";
    for (type_name, body) in [
        (&*site.type_name, r#"{"OrderId":42,"Customer":"Zoë"}"#),
        // Version 8 escapes all but ASCII, and 7 may add `$type`.
        (&*site.type_name, r#"{"OrderId":42,"Customer":"Zo\u00EB"}"#),
        (subtype, r#"{"$type":"Contracts.RushOrderPaid","OrderId":42,"Customer":"Zoë","Fee":1.5}"#),
    ] {
        peer.send(&site.type_name, "", properties(type_name), body).await;
    }

    let report = seen.handler(|event: Arc<OrderPaid>, cx| ((*event).clone(), cx.event_id()));
    let builder = site.unrouted("shop", |_| ()).rabbitmq::<OrderPaid>(&*site.type_name);
    let builder = builder.subscribe_with("mail", Settings::new().queue_name(queue), report);
    let host = builder.start().await.unwrap();
    let expected = (OrderPaid { order_id: 42, customer: "Zoë".into() }, GUID.parse().unwrap());
    assert_eq!(seen.wait_for(3).await, vec![expected; 3]);
    assert_counts!(host.shutdown().await.deliveries, succeeded: 3);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn they_can_declare_our_queue_and_exchange_as_their_own() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", seen.numbers()).start().await.unwrap();
    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    peer.has_consumers(&queue, 1).await;
    peer.declare_exchange(&site.type_name, "topic").await;
    peer.declare_queue(&queue, FieldTable::new()).await;
    peer.send(&site.type_name, "any.topic", properties(&site.type_name), "7").await;
    assert_eq!(seen.wait_for(1).await, [7]);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn hosepipe_replays_our_failure_to_the_subscriber_that_failed() {
    let (site, mail, audit) = (Site::new(), Seen::new(), Seen::new());
    let builder = site.host("shop").subscribe("audit", audit.numbers());
    let host = builder.subscribe("mail", failing(&mail, 2)).start().await.unwrap();
    let (peer, id) = (site.peer().await, host.bus().publish(Number(7)).await.unwrap());

    let error = peer.take(&site.errors).await;
    assert_eq!(error.properties.delivery_mode(), Some(2));
    let json = error.json();
    let members = ["RoutingKey", "Exchange", "Queue", "Exception", "Message"].map(|key| &json[key]);
    let queue = site.queue("shop", "mail");
    assert_eq!(members, ["", &site.type_name, &queue, "smtp: timed out", "7"]);
    let time = json["DateTime"].as_str().unwrap();
    assert!(time.ends_with('Z') && time.parse::<jiff::Timestamp>().is_ok(), "{time}");
    assert_eq!(json["BasicProperties"]["Type"], *site.type_name);

    hosepipe_retry(&peer, &error).await;
    assert_eq!(dead_letters(&host, 1).await[0].id, id);
    hosepipe_retry(&peer, &peer.take(&site.errors).await).await;
    assert_eq!(mail.wait_for(3).await, [7; 3]);
    host.shutdown().await;
    assert_eq!(audit.all(), [7]);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn we_list_and_replay_their_failures() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", seen.numbers()).start().await.unwrap();
    let peer = site.peer().await;
    let queue = subscribe(&site, &peer, "none").await;
    for (version, by_json) in [(7, false), (8, false), (7, true), (8, true)] {
        let envelope = BasicProperties::default().with_message_type(ERROR_TYPE).finish();
        peer.send("", &site.errors, envelope, their_error(&site, &queue, version, "7")).await;
        let record = dead_letters(&host, 1).await.remove(0);
        let line: Value = serde_json::from_str(&record.to_string()).unwrap();
        let expected = json!({
            "v": 1, "id": GUID, "event": "number", "subscriber": queue, "attempts": 1, "payload": 7,
            "published_at": "2026-03-04T05:06:07.123456Z",
            "error": "System.InvalidOperationException: no card\r\n   at Billing.Charge()",
        });
        assert_eq!(line, expected);

        if by_json {
            host.bus().publish_json(&record.to_string()).await.unwrap();
        } else {
            let done = host.bus().replay(&Filter::all().subscriber(&queue)).await.unwrap();
            assert_eq!((done.replayed, done.skipped), (1, 0));
        }
        let Taken { exchange, properties: sent, body, .. } = peer.take(&queue).await;
        assert_eq!((exchange.as_str(), body.as_slice()), ("", &b"7"[..]));
        assert_eq!(sent.message_type(), Some(&site.type_name));
        assert_eq!(sent.correlation_id().unwrap(), GUID);
        assert_eq!((sent.priority(), sent.timestamp()), (None, None));
        let headers = table([("tenant", "acme".into()), ("hops", FieldValue::l(3))]);
        assert_eq!(sent.headers(), Some(&headers));
        dead_letters(&host, 0).await;
    }
    publish(&host, 8..9).await;
    assert_eq!(seen.wait_for(1).await, [8]);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn their_headers_survive_a_retry_a_failure_and_our_replay() {
    let (site, seen) = (Site::new(), Seen::new());
    let builder = site.host("shop").subscribe_with("mail", site.retrying(2, 16), failing(&seen, 2));
    let (host, peer) = (builder.start().await.unwrap(), site.peer().await);
    let headers = table([("tenant", "acme".into())]);
    let sent = properties(&site.type_name).with_headers(headers.clone()).finish();
    peer.send(&site.type_name, "", sent, "7").await;
    dead_letters(&host, 1).await;

    let queue = site.queue("shop", "mail");
    host.pause("mail").await.unwrap();
    peer.has_consumers(&queue, 0).await;
    host.bus().replay(&Filter::all()).await.unwrap();
    assert_eq!(peer.take(&queue).await.properties.headers(), Some(&headers));
    host.shutdown().await;
}
