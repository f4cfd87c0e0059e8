//! What is refused at start.

use std::sync::Arc;

use sidework::{
    Builder, Config, Error, ErrorKind, ExchangeKind, QueueType, Retry, Route, Settings,
};

use crate::support::rabbitmq::{Site, table};
use crate::support::{Number, assert_mentions, configured, ms, secs};

/// Takes connections, and never answers.
struct Silent(std::net::TcpListener);

impl Silent {
    fn new() -> Self {
        Self(std::net::TcpListener::bind("127.0.0.1:0").unwrap())
    }

    fn host(&self, change: impl FnOnce(&mut Config)) -> Builder {
        let address = self.0.local_addr().unwrap();
        configured(|config| {
            config.rabbitmq.url = Some(format!("amqp://app:hunter2@{address}/%2f"));
            config.rabbitmq.service = Some("shop".to_owned());
            change(config);
        })
    }
}

async fn refusal(builder: Builder, route: impl Into<Route>, settings: Settings) -> Error {
    let builder = builder.rabbitmq::<Number>(route);
    let builder = builder.subscribe_with("mail", settings, |_: Arc<Number>, _| async {});
    let shown = format!("{builder:?}");
    let error = builder.start().await.unwrap_err();
    assert!(!format!("{shown} {error} {error:?}").contains("hunter2"));
    error
}

#[apply(async_test)]
async fn a_control_that_the_broker_cannot_honour_is_refused_by_name() {
    let (broker, new) = (Silent::new(), Settings::new);
    let fanout = Route::new("Number").exchange("numbers", ExchangeKind::Fanout);
    for (settings, key) in [
        (new().capacity(5), "capacity"),
        (new().max_deferred(5), "max_deferred"),
        (new().retry(Retry::attempts(2).backoff(secs(1), secs(50 * 86_400))), "max_backoff"),
        (new().every_replica(true).queue_name("theirs"), "queue_name"),
        (new().every_replica(true).queue_type(QueueType::Quorum), "queue_type"),
        (new().topics([""; 0]), "topics"),
        (new().topics(["é".repeat(128)]), "topics"),
        (new().local(true).topics(["eu"]), "topics"),
    ] {
        let error = refusal(broker.host(|_| ()), "Number", settings).await;
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_mentions(error, &[&format!("subscribers.mail.{key}")]);
    }
    let error = refusal(broker.host(|_| ()), fanout, new().topics(["eu"])).await;
    assert_mentions(error, &["subscribers.mail.topics", "fanout"]);
}

#[apply(async_test)]
async fn a_name_that_amqp_cannot_carry_is_refused() {
    let (broker, long) = (Silent::new(), "é".repeat(128));
    let exchange = |name: &str| Route::new("Number").exchange(name, ExchangeKind::Topic);
    for (route, settings, what) in [
        (Route::new(&long), Settings::new(), "the type of event"),
        (Route::new(""), Settings::new(), "the type of event"),
        (exchange(&long), Settings::new(), "the exchange of event"),
        (exchange("amq.mine"), Settings::new(), "the exchange of event"),
        (Route::new("x".repeat(250)), Settings::new(), "the queue of subscriber"),
        (Route::new("Number"), Settings::new().queue_name(&long), "the queue of subscriber"),
    ] {
        let error = refusal(broker.host(|_| ()), route, settings).await;
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_mentions(error, &[what, "255"]);
    }
}

#[apply(async_test)]
async fn a_wrong_setting_names_its_key() {
    type Change = fn(&mut sidework::RabbitMqConfig);
    let changes: [(Change, &str); 11] = [
        (|table| table.url = None, "url"),
        (|table| table.url = Some("redis://app:hunter2@localhost".into()), "url"),
        (|table| table.url = Some("amqp://app:hunter2@localhost:port".into()), "url"),
        (|table| table.service = None, "service"),
        (|table| table.service = Some("shop.eu".into()), "service"),
        (|table| table.error_queue = "x".repeat(256), "error_queue"),
        (|table| table.error_queue = "amq.errors".into(), "error_queue"),
        (|table| table.timeout = ms(0), "timeout"),
        (|table| table.ca_file = Some("ca.pem".into()), "ca_file"),
        (|table| trust(table, "no/such/ca.pem"), "ca_file"),
        (|table| trust(table, "Cargo.toml"), "ca_file"),
    ];
    fn trust(table: &mut sidework::RabbitMqConfig, path: &str) {
        table.url = table.url.take().map(|url| url.replace("amqp:", "amqps:"));
        table.ca_file = Some(path.into());
    }
    let broker = Silent::new();
    for (change, key) in changes {
        let builder = broker.host(|config| change(&mut config.rabbitmq));
        let error = refusal(builder, "Number", Settings::new()).await;
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert_mentions(error, &[&format!("rabbitmq.{key}")]);
    }
}

#[apply(async_test)]
async fn an_event_has_one_route_and_broker_keys_need_one() {
    let broker = Silent::new();
    let twice = broker.host(|_| ()).rabbitmq::<Number>("Other");
    assert_mentions(refusal(twice, "Number", Settings::new()).await, &["two routes"]);

    let everywhere = Settings::new().every_replica(true);
    let unrouted =
        broker.host(|_| ()).subscribe_with("mail", everywhere, |_: Arc<Number>, _| async {});
    assert_mentions(unrouted.start().await.unwrap_err(), &["every_replica", "not on RabbitMQ"]);
}

#[apply(async_test)]
async fn a_broker_that_does_not_answer_fails_the_start() {
    let broker = Silent::new();
    let builder = broker.host(|config| config.rabbitmq.timeout = ms(100));
    let error = refusal(builder, "Number", Settings::new()).await;
    assert_eq!(error.kind(), ErrorKind::Store);
    assert_mentions(error, &["RabbitMQ", "rabbitmq.timeout"]);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_queue_that_was_declared_otherwise_fails_the_start() {
    let site = Site::new();
    let queue = site.queue("shop", "mail");
    site.peer()
        .await
        .declare_queue(&queue, table([("x-max-length", amqprs::FieldValue::l(9))]))
        .await;
    let error = refusal(site.unrouted("shop", |_| ()), &*site.type_name, Settings::new()).await;
    assert_mentions(error, &[&queue, "x-max-length"]);
}

#[apply(async_test)]
async fn every_host_of_a_list_is_tried_and_named() {
    let nodes = [(); 3].map(|()| Silent::new());
    let [a, b, c] = nodes.each_ref().map(|node| node.0.local_addr().unwrap().to_string());
    for url in [
        format!("amqp://app:hunter2@{a},{b}, {c}/%2f?heartbeat=5"),
        format!("amqp://app:hunter2@{a},{b}, amqp://app:hunter2,x@{c}/"),
    ] {
        let builder = nodes[0].host(|config| {
            (config.rabbitmq.url, config.rabbitmq.timeout) = (Some(url), crate::support::ms(300));
        });
        assert_mentions(refusal(builder, "T", Settings::new()).await, &[&a, &b, &c]);
    }
    for (url, cause) in
        [("amqp://a,/x", "a host is missing"), ("amqp://a/x,amqp://b/y", "virtual hosts")]
    {
        let builder = nodes[0].host(|config| config.rabbitmq.url = Some(url.to_owned()));
        assert_mentions(refusal(builder, "T", Settings::new()).await, &["rabbitmq.url", cause]);
    }
    let list = serde_json::json!({"rabbitmq": {"url": ["amqp://a", "amqp://b"]}});
    let config: Config = serde_json::from_value(list).unwrap();
    assert_eq!(config.rabbitmq.url.as_deref(), Some("amqp://a,amqp://b"));
}
