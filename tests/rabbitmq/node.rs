//! What may not be done to a shared broker. One node serves it all, because it starts slowly.

use std::mem::ManuallyDrop;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use amqprs::FieldTable;
use sidework::{Config, ErrorKind, Filter, Publication, RabbitMqConfig};
use tempfile::TempDir;

use crate::easynetq::{hosepipe_retry, properties, their_error};
use crate::faults::is_ready;
use crate::peer::Peer;
use crate::site::{SITE_VARIABLE, Site, dead_letters, eventually, failing, publish, sorted};
use crate::support::{Child, Gate, Number, Seen, assert_mentions, block_on, fail, ms};

const NODE_URL: &str = "TEST_NODE_URL";

struct Process(std::process::Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A broker with its own ports, port mapper and folder.
struct Node {
    server: Option<Process>,
    mapper: Option<Process>,
    folder: TempDir,
    /// AMQP, TLS, Erlang's distribution, and its port mapper.
    ports: [u16; 4],
}

impl Node {
    async fn start() -> Self {
        let listeners = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        let mut node = Self { server: None, mapper: None, folder: TempDir::new().unwrap(), ports };
        let key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        node.run("openssl", &format!("{key} -subj /CN=test-ca -keyout ca.key -out ca.pem"));
        let signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 \
            -addext basicConstraints=critical,CA:FALSE -keyout node.key -out node.pem";
        node.run("openssl", &format!("{key} -subj /CN=node {signed}"));
        let ([amqp, tls, ..], folder) = (ports, node.folder.path().display());
        let settings = format!(
            "listeners.tcp.1 = 127.0.0.1:{amqp}\nlisteners.ssl.1 = 127.0.0.1:{tls}\n\
             ssl_options.certfile = {folder}/node.pem\nssl_options.keyfile = {folder}/node.key\n\
             ssl_options.verify = verify_none\nmax_message_size = 65536\n"
        );
        std::fs::write(node.folder.path().join("rabbitmq.conf"), settings).unwrap();
        node.mapper = Some(Process(node.command("epmd").spawn().unwrap()));
        node.boot().await;
        node
    }

    async fn boot(&mut self) {
        // With input allowed, the script becomes the server, which ends if this process does.
        let mut server = self.command("rabbitmq-server");
        server.env("RABBITMQ_ALLOW_INPUT", "1").stdin(Stdio::piped()).stdout(Stdio::null());
        self.server = Some(Process(server.spawn().unwrap()));
        eventually("the node", async || Peer::try_connect(&self.url()).await.is_some()).await;
    }

    fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.ports[0])
    }

    fn command(&self, program: &str) -> Command {
        // Debian's wrappers on the PATH would switch to the user and folders of the system's node.
        let unwrapped = Path::new("/usr/lib/rabbitmq/bin").join(program);
        let mut command = Command::new(if unwrapped.exists() { unwrapped } else { program.into() });
        let folder = self.folder.path();
        command.current_dir(folder).env("HOME", folder);
        for (variable, name) in [
            ("RABBITMQ_CONF_ENV_FILE", "env.conf"),
            ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
            ("RABBITMQ_ADVANCED_CONFIG_FILE", "advanced.config"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "plugins"),
            ("RABBITMQ_MNESIA_BASE", "data"),
            ("RABBITMQ_LOG_BASE", "log"),
        ] {
            command.env(variable, folder.join(name));
        }
        let on_loopback = "-kernel inet_dist_use_interface {127,0,0,1}";
        command
            .env("RABBITMQ_NODENAME", "scratch@localhost")
            .env("RABBITMQ_DIST_PORT", self.ports[2].to_string())
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", on_loopback)
            .env("RABBITMQ_CTL_ERL_ARGS", on_loopback)
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("ERL_EPMD_PORT", self.ports[3].to_string());
        command
    }

    fn run(&self, program: &str, arguments: &str) {
        let output = self.command(program).args(arguments.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    }

    fn set_memory_alarm(&self, raised: bool) {
        let fraction = if raised { "0" } else { "0.6" };
        self.run("rabbitmqctl", &format!("set_vm_memory_high_watermark {fraction}"));
    }
}

#[test]
#[ignore = "needs RabbitMQ's programs and openssl"]
fn on_a_node_of_its_own() {
    if let Ok(url) = std::env::var(NODE_URL) {
        return block_on(publish_until_terminated(&ManuallyDrop::new(Site::at(url))));
    }
    block_on(async {
        let mut node = Node::start().await;
        tls_needs_a_trusted_certificate(&node).await;
        a_refused_login_shows_no_password(&node).await;
        the_default_error_queue_is_shared_with_easynetq(&node).await;
        a_message_over_the_brokers_limit_fails_and_the_next_passes(&node).await;
        an_alarm_stops_publishers_but_neither_consumers_nor_shutdown(&node).await;
        everything_comes_back_after_an_empty_restart(&mut node).await;
    });
}

async fn tls_needs_a_trusted_certificate(node: &Node) {
    let (site, seen) = (Site::at(node.url()), Seen::new());
    let start = |ca_file| {
        let builder = site.host_with("shop", |config| {
            config.rabbitmq.url = Some(format!("amqps://guest:guest@127.0.0.1:{}", node.ports[1]));
            config.rabbitmq.ca_file = ca_file;
        });
        builder.subscribe("mail", seen.numbers()).start()
    };
    assert_mentions(start(None).await.unwrap_err(), &["certificate"]);
    let host = start(Some(node.folder.path().join("ca.pem"))).await.unwrap();
    publish(&host, 0..100).await;
    seen.wait_for(100).await;
    host.shutdown().await;
}

async fn a_refused_login_shows_no_password(node: &Node) {
    let site = Site::at(node.url());
    let wrong = node.url().replace(":guest", ":hunter2");
    let started = site.host_with("shop", |config| config.rabbitmq.url = Some(wrong)).start().await;
    let error = format!("{:?}", started.unwrap_err());
    assert!(error.contains("ACCESS_REFUSED") && !error.contains("hunter2"), "{error}");
}

async fn the_default_error_queue_is_shared_with_easynetq(node: &Node) {
    const ERRORS: &str = "EasyNetQ_Default_Error_Queue";
    let (site, seen) = (Site::at(node.url()), Seen::new());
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
    assert_eq!(host.bus().replay(&Filter::all().id(id)).await.unwrap().replayed, 1);
    assert_eq!(peer.take("billing").await.json(), 8);
    host.shutdown().await;
}

async fn a_message_over_the_brokers_limit_fails_and_the_next_passes(node: &Node) {
    #[derive(serde::Serialize, serde::Deserialize)]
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
    let builder = site.unrouted("shop", |_| ()).rabbitmq::<Text>(&*site.type_name);
    let host = builder.subscribe("mail", handler).start().await.unwrap();
    let error = host.bus().publish(Text("x".repeat(70_000))).await.unwrap_err();
    assert_mentions(error, &["larger than"]);

    // This fits, but its error message does not. It stays in its queue, and holds up no other.
    host.bus().publish(Text("\"".repeat(30_000))).await.unwrap();
    seen.wait_for(1).await;
    host.bus().publish(Text("small".to_owned())).await.unwrap();
    assert_eq!(dead_letters(&host, 1).await[0].payload.as_deref(), Some("\"small\""));
    host.shutdown().await;
    site.peer().await.has_ready(&site.queue("shop", "mail"), 1).await;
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

async fn an_alarm_stops_publishers_but_neither_consumers_nor_shutdown(node: &Node) {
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
    // More than the prefetch, so acknowledgements get through.
    gate.open();
    assert_eq!(sorted(seen.wait_for(100).await)[..100], Vec::from_iter(0..100));
    child.wait_for("publish: ");
    child.signal("TERM");
    assert_mentions(child.succeeds().stdout, &["alarm"]);

    node.set_memory_alarm(false);
    is_ready(&host, true).await;
    publish(&host, 101..102).await;
    eventually("the new event", async || seen.all().contains(&101)).await;
    host.shutdown().await;
}

async fn everything_comes_back_after_an_empty_restart(node: &mut Node) {
    let (site, seen) = (Site::at(node.url()), Seen::new());
    let builder = site.host("shop").subscribe_with("mail", site.retrying(2, 16), failing(&seen, 4));
    let host = builder.start().await.unwrap();
    publish(&host, 1..2).await;
    dead_letters(&host, 1).await;

    node.server = None;
    is_ready(&host, false).await;
    std::fs::remove_dir_all(node.folder.path().join("data")).unwrap();
    node.boot().await;
    is_ready(&host, true).await;

    publish(&host, 2..3).await;
    assert_eq!(dead_letters(&host, 1).await[0].payload.as_deref(), Some("2"));
    assert_eq!(seen.all(), [1, 1, 2, 2]);
    assert_eq!(site.peer().await.inspect(&site.queue("shop", "mail")).await, Some((0, 1)));
    let tool = site.unrouted("shop", |_| ()).start().await.unwrap();
    eventually("the registry", async || tool.backlogs().await.unwrap().len() == 1).await;
    tool.shutdown().await;
    host.shutdown().await;
}
