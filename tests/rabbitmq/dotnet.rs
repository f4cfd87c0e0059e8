//! .NET's types, in the shapes that EasyNetQ 7 and 8 give them.

use std::collections::BTreeMap;
use std::sync::Arc;

use lapin::types::{AMQPValue, DecimalValue, FieldTable};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sidework::{Event, Filter};

use crate::easynetq::{ERROR_TYPE, properties, their_error};
use crate::support::rabbitmq::Site;
use crate::support::{Seen, dead_letters};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Basket {
    labels: Vec<String>,
    shelves: BTreeMap<String, Vec<Vec<u8>>>,
    total: Box<RawValue>,
    photo: String,
}

impl Event for Basket {
    const NAME: &'static str = "basket";
}

fn list(of: &str, values: Value) -> Value {
    json!({"$type": format!("System.Collections.Generic.List`1[[{of}]], System.Private.CoreLib"), "$values": values})
}

fn bytes(base64: &str) -> Value {
    json!({"$type": "System.Byte[], System.Private.CoreLib", "$value": base64})
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn collections_that_version_7_wraps_are_read_and_no_number_is_rounded() {
    let (site, seen) = (Site::new(), Seen::new());
    let report = seen.handler(|basket: Arc<Basket>, _| serde_json::to_string(&*basket).unwrap());
    let builder = site.unrouted("shop", |_| ()).rabbitmq::<Basket>(&*site.type_name);
    let host = builder.subscribe("mail", report).start().await.unwrap();
    let labels = list("System.String", json!(["new", "\"$values\":"]));
    let shelves =
        json!({"top": list("System.Int32[]", json!([list("System.Int32", json!([4, 2]))]))});
    let photo = bytes("AAE=");
    let body = format!(
        r#"{{"Labels":{labels},"Shelves":{shelves},"Total":98765432109876543.210,"Photo":{photo}}}"#
    );
    site.peer().await.send(&site.type_name, "", properties(&site.type_name), body).await;
    let plain = r#"{"Labels":["new","\"$values\":"],"Shelves":{"top":[[4,2]]},"Total":98765432109876543.210,"Photo":"AAE="}"#;
    assert_eq!(seen.wait_for(1).await, [plain]);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_replay_keeps_the_types_of_headers_as_far_as_the_error_message_tells_them() {
    let text = |text: &str| AMQPValue::LongString(text.into());
    let typed = |kind: u8, value: Value| json!({"Type": kind, "Value": value});
    let array = |items: Vec<AMQPValue>| AMQPValue::FieldArray(items.into());
    let time = json!({"$type": "RabbitMQ.Client.AmqpTimestamp, RabbitMQ.Client", "UnixTime": 1_800_000_000});
    let nested = BTreeMap::from([("n".into(), AMQPValue::ShortInt(-3))]);
    let version_8 = vec![
        (typed(1, json!(null)), AMQPValue::Void),
        (typed(2, json!(false)), AMQPValue::Boolean(false)),
        (typed(3, json!(200)), AMQPValue::ShortShortUInt(200)),
        (typed(4, json!(-2)), AMQPValue::ShortShortInt(-2)),
        (typed(6, json!(9)), AMQPValue::LongInt(9)),
        (typed(7, json!(9)), AMQPValue::LongUInt(9)),
        (typed(8, json!(9)), AMQPValue::LongLongInt(9)),
        (typed(9, json!(4)), AMQPValue::Float(4.0)),
        (typed(10, json!(4)), AMQPValue::Double(4.0)),
        (typed(11, json!(7.75)), AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 775 })),
        (typed(12, json!(1_800_000_000)), AMQPValue::Timestamp(1_800_000_000)),
        (typed(13, json!("Zoë")), text("Zoë")),
        (
            typed(15, json!([typed(14, json!("aGk=")), typed(6, json!(1))])),
            array(vec![text("hi"), AMQPValue::LongInt(1)]),
        ),
        (typed(16, json!({"n": typed(5, json!(-3))})), AMQPValue::FieldTable(nested.into())),
    ];
    let version_7 = vec![
        (json!(4.0), AMQPValue::Double(4.0)),
        (json!(9), AMQPValue::LongLongInt(9)),
        (json!("Zoë"), text("Zoë")),
        (time, AMQPValue::Timestamp(1_800_000_000)),
        (
            list("System.Object", json!([bytes("aGk="), true])),
            array(vec![text("hi"), AMQPValue::Boolean(true)]),
        ),
    ];

    let site = Site::new();
    let (host, peer) = (site.host("shop").start().await.unwrap(), site.peer().await);
    let queue = site.own(format!("{}_billing", site.type_name));
    peer.declare_queue(&queue, amqprs::FieldTable::new()).await;
    // The other client cannot make a decimal to compare with.
    let connection = lapin::Connection::connect(&site.url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    for (version, headers) in [(8, version_8), (7, version_7)] {
        let mut error: Value =
            serde_json::from_str(&their_error(&site, &queue, version, "7")).unwrap();
        let named = || headers.iter().enumerate().map(|(index, it)| (format!("h{index}"), it));
        error["BasicProperties"]["Headers"] =
            named().map(|(name, it)| (name, it.0.clone())).collect();
        peer.send("", &site.errors, properties(ERROR_TYPE), error.to_string()).await;
        dead_letters(&host, 1).await;
        host.bus().replay(&Filter::all().subscriber(&queue)).await.unwrap();

        let for_good = lapin::options::BasicGetOptions { no_ack: true };
        let got = channel.basic_get(queue.as_str().into(), for_good).await.unwrap().unwrap();
        let expected = BTreeMap::from_iter(named().map(|(name, it)| (name.into(), it.1.clone())));
        assert_eq!(got.delivery.properties.headers(), &Some(FieldTable::from(expected)));
    }
    host.shutdown().await;
}
