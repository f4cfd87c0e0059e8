//! What may not be done to a shared broker. One node serves it all, because it starts slowly.

use std::mem::ManuallyDrop;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use amqprs::FieldTable;
use serde::{Deserialize, Serialize};
use sidework::{Config, Context, ErrorKind, Filter, Publication, RabbitMqConfig};

use crate::easynetq::{hosepipe_retry, properties, their_error};
use crate::faults::is_ready;
use crate::nodes::{Nodes, Version};
use crate::support::rabbitmq::{SITE_VARIABLE, Site, failing, publish};
use crate::support::{
    Child, Gate, Number, Seen, assert_mentions, block_on, dead_letters, fail, ms, sorted,
};
use crate::{listing, permissions};

const NODE_URL: &str = "TEST_NODE_URL";

fn make_certificate(folder: &Path) {
    let key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 \
        -addext basicConstraints=critical,CA:FALSE -keyout node.key -out node.pem";
    for rest in ["/CN=test-ca -keyout ca.key -out ca.pem", &format!("/CN=node {signed}")] {
        let arguments = format!("{key} -subj {rest}");
        let mut openssl = Command::new("openssl");
        let made = openssl.args(arguments.split_whitespace()).current_dir(folder).output().unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    }
}

impl Nodes {
    pub(crate) fn url(&self) -> String {
        self.urls[0].clone()
    }

    fn set_memory_alarm(&self, raised: bool) {
        self.control(&["set_vm_memory_high_watermark", if raised { "0" } else { "0.6" }]);
    }

    fn set(&self, setting: &str, value: impl std::fmt::Display) {
        self.control(&["eval", &format!("application:set_env(rabbit, {setting}, {value}).")]);
    }
}

#[apply(long_test)]
#[ignore = "needs RabbitMQ's programs and openssl"]
fn on_a_node_of_the_systems_version() {
    on_a_node_of_its_own(Version::System);
}

#[apply(long_test)]
#[ignore = "needs micromamba and openssl"]
fn on_a_node_of_version_4() {
    on_a_node_of_its_own(Version::CondaForge);
}

fn on_a_node_of_its_own(version: Version) {
    if let Ok(url) = std::env::var(NODE_URL) {
        return block_on(publish_until_terminated(&ManuallyDrop::new(Site::at(url))));
    }
    let node = Nodes::start(version, 1, |folder| {
        make_certificate(folder);
        std::fs::write(folder.join("extra.conf"), "max_message_size = 16777216\n").unwrap();
    });
    block_on(async {
        tls_needs_a_trusted_certificate(&node).await;
        a_refused_login_shows_no_password(&node).await;
        permissions::each_that_is_missing_is_named_at_start(&node).await;
        permissions::one_that_is_taken_away_shows_in_the_health(&node).await;
        the_default_error_queue_is_shared_with_easynetq(&node, "%2f").await;
        if version == Version::CondaForge {
            node.control(&["add_vhost", "rented", "--default-queue-type", "quorum"]);
            node.control(&["set_permissions", "-p", "rented", "guest", ".*", ".*", ".*"]);
            the_default_error_queue_is_shared_with_easynetq(&node, "rented").await;
            // A declaration as a classic queue then succeeds too.
            node.set("quorum_relaxed_checks_on_redeclaration", true);
            the_default_error_queue_is_shared_with_easynetq(&node, "rented").await;
        }
        a_large_failure_is_parked_and_a_larger_event_refused(&node).await;
        a_handler_that_outlasts_the_consumer_timeout_is_given_up(&node).await;
        an_alarm_stops_publishers_but_neither_consumers_nor_shutdown(&node).await;
        everything_comes_back_after_an_empty_restart(&node).await;
    });
}

/// The tests are built with both of rustls's providers, between which it does not choose by itself.
async fn tls_needs_a_trusted_certificate(node: &Nodes) {
    let port = std::fs::read_to_string(node.path().join("1/tls")).unwrap();
    let (site, seen) = (Site::at(node.url()), Seen::new());
    let start = |ca_file| {
        let builder = site.host_with("shop", |config| {
            config.rabbitmq.url = Some(format!("amqps://guest:guest@127.0.0.1:{}", port.trim()));
            config.rabbitmq.ca_file = ca_file;
        });
        builder.subscribe("mail", seen.numbers()).start()
    };
    assert_mentions(start(None).await.unwrap_err(), &["certificate"]);
    let host = start(Some(node.path().join("ca.pem"))).await.unwrap();
    publish(&host, 0..100).await;
    seen.wait_for(100).await;
    host.shutdown().await;
}

async fn a_refused_login_shows_no_password(node: &Nodes) {
    let site = Site::at(node.url());
    let wrong = node.url().replace(":guest", ":hunter2");
    let started = site.host_with("shop", |config| config.rabbitmq.url = Some(wrong)).start().await;
    let error = format!("{:?}", started.unwrap_err());
    assert!(error.contains("ACCESS_REFUSED") && !error.contains("hunter2"), "{error}");
}

async fn the_default_error_queue_is_shared_with_easynetq(node: &Nodes, virtual_host: &str) {
    const ERRORS: &str = "EasyNetQ_Default_Error_Queue";
    let (site, seen) = (Site::at(node.url().replace("%2f", virtual_host)), Seen::new());
    let usual = |config: &mut Config| {
        config.rabbitmq.error_queue = RabbitMqConfig::default().error_queue;
    };
    let host = site.host_with("shop", usual).subscribe("mail", failing(&seen, 3)).start().await;
    let (host, peer) = (host.unwrap(), site.peer().await);
    for topic in ["", "eu.de", &"k".repeat(255)] {
        host.bus().publish(Publication::new(Number(7)).topic(topic)).await.unwrap();
        let error = peer.take(ERRORS).await;
        let mut exchange = format!("ErrorExchange_{topic}");
        exchange.truncate(255);
        assert_eq!((&error.exchange, error.routing_key.as_str()), (&exchange, topic));
        peer.declare_exchange(&exchange, "direct").await;
        if topic.len() == 255 {
            hosepipe_retry(&peer, &error).await;
        }
    }
    seen.wait_for(4).await;

    for queue in [ERRORS, "billing"] {
        peer.declare_queue(queue, FieldTable::new()).await;
    }
    let theirs = their_error(&site, "billing", 8, "8");
    peer.send("ErrorExchange_", "", properties(crate::easynetq::ERROR_TYPE), theirs).await;
    let id = dead_letters(&host, 1).await[0].id;
    listing::lists_again_and_again(&host, 1).await;
    assert_eq!(host.bus().replay(&Filter::all().id(id)).await.unwrap().replayed, 1);
    assert_eq!(peer.take("billing").await.json(), 8);
    host.shutdown().await;
}

async fn a_large_failure_is_parked_and_a_larger_event_refused(node: &Nodes) {
    #[derive(Serialize, Deserialize)]
    struct Text(String);
    impl sidework::Event for Text {
        const NAME: &'static str = "text";
    }

    let (site, seen) = (Site::at(node.url()), Seen::new());
    let handler = {
        let seen = seen.clone();
        move |text: Arc<Text>, _| {
            seen.push(text.0.len());
            async { fail("no luck") }
        }
    };
    let builder = site.unrouted("shop", |config| config.bus.max_payload = 32 << 20);
    let builder = builder.rabbitmq::<Text>(&*site.type_name).subscribe("mail", handler);
    let host = builder.start().await.unwrap();
    let error = host.bus().publish(Text("x".repeat(17 << 20))).await.unwrap_err();
    assert_mentions(error, &["larger than"]);

    // Its JSON has 11 MiB, and its error message would have twice that.
    let large = "\"".repeat(11 << 19);
    let id = host.bus().publish(Publication::new(Text(large.clone())).topic("eu")).await.unwrap();
    let record = dead_letters(&host, 1).await.remove(0);
    assert_eq!(
        (record.id, record.subscriber.as_deref(), &*record.error),
        (id, Some("mail"), "no luck")
    );
    assert!(record.payload == serde_json::to_string(&large).ok());
    assert!(host.health().is_ready());
    assert_eq!(host.bus().replay(&Filter::all()).await.unwrap().replayed, 1);
    assert_eq!(seen.wait_for(2).await, [large.len(); 2]);
    dead_letters(&host, 1).await;
    host.shutdown().await;
    assert_eq!(site.peer().await.ready(&site.queue("shop", "mail")).await, 0);
}

async fn a_handler_that_outlasts_the_consumer_timeout_is_given_up(node: &Nodes) {
    node.set("consumer_timeout", 700);
    let (site, seen) = (Site::at(node.url()), Seen::new());
    let report = seen.clone();
    let handler = move |number: Arc<Number>, cx: Context| {
        report.push(number.0);
        async move {
            if number.0 == 0 {
                cx.token().cancelled().await;
            }
        }
    };
    let settings = sidework::Settings::new().concurrency(1);
    let host = site.host("shop").subscribe_with("mail", settings, handler).start().await.unwrap();
    publish(&host, 0..3).await;
    eventually!(seen.all().contains(&2));
    let record = dead_letters(&host, 1).await.remove(0);
    assert_eq!(record.payload.as_deref(), Some("0"));
    assert_mentions(record.error, &["consumer timeout"]);
    assert_eq!(sorted(seen.all()), [0, 0, 0, 0, 0, 1, 2]);
    host.shutdown().await;
    node.set("consumer_timeout", 1_800_000);
}

/// The child of the next check.
async fn publish_until_terminated(site: &Site) {
    let builder = site.host_with("crm", |config| config.rabbitmq.timeout = ms(2000));
    let builder = builder.service("publisher", |cx| async move {
        println!("started");
        tokio::task::spawn_blocking(Child::wait_for_parent).await.unwrap();
        println!("publish: {}", cx.bus().publish(Number(100)).await.unwrap_err());
    });
    builder.run().await.unwrap();
}

async fn an_alarm_stops_publishers_but_neither_consumers_nor_shutdown(node: &Nodes) {
    let (site, seen, gate) = (Site::at(node.url()), Seen::new(), Gate::default());
    let handler = {
        let (seen, gate) = (seen.clone(), gate.clone());
        move |number: Arc<Number>, _| {
            seen.push(number.0);
            gate.wait()
        }
    };
    let builder = site.host_with("shop", |config| config.rabbitmq.timeout = ms(2000));
    let host = builder.subscribe("mail", handler).start().await.unwrap();
    let variables = [(NODE_URL, node.url()), (SITE_VARIABLE, site.id.clone())];
    let mut child = Child::with_env(&variables, || ());
    child.wait_for("started");
    publish(&host, 0..100).await;

    node.set_memory_alarm(true);
    child.release();
    let error = host.bus().publish(Number(100)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    assert_mentions(error, &["alarm"]);
    assert_mentions(host.health().problems.join("\n"), &["alarm"]);
    assert_eq!(host.bus().discard(&Filter::all()).await.unwrap(), 0);
    // More than the prefetch, so acknowledgements get through.
    gate.open();
    assert_eq!(sorted(seen.wait_for(100).await)[..100], Vec::from_iter(0..100));
    child.wait_for("publish: ");
    child.signal("TERM");
    assert_mentions(child.succeeds().stdout, &["alarm"]);

    node.set_memory_alarm(false);
    is_ready(&host, true).await;
    publish(&host, 101..102).await;
    eventually!(seen.all().contains(&101));
    host.shutdown().await;
}

async fn everything_comes_back_after_an_empty_restart(node: &Nodes) {
    let (site, seen) = (Site::at(node.url()), Seen::new());
    let builder = site.host("shop").subscribe_with("mail", site.retrying(2, 16), failing(&seen, 4));
    let host = builder.start().await.unwrap();
    publish(&host, 1..2).await;
    dead_letters(&host, 1).await;

    node.halt(1, "KILL");
    is_ready(&host, false).await;
    std::fs::remove_dir_all(node.path().join("1/data")).unwrap();
    node.boot(1);
    is_ready(&host, true).await;

    publish(&host, 2..3).await;
    assert_eq!(dead_letters(&host, 1).await[0].payload.as_deref(), Some("2"));
    assert_eq!(seen.all(), [1, 1, 2, 2]);
    assert_eq!(site.peer().await.inspect(&site.queue("shop", "mail")).await, Some((0, 1)));
    let tool = site.unrouted("shop", |_| ()).start().await.unwrap();
    eventually!(tool.backlogs().await.unwrap().len() == 1);
    tool.shutdown().await;
    host.shutdown().await;
}
