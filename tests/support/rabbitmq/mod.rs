//! One test's share of the broker.

mod peer;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use sidework::{Builder, Config, Context, Handle, JobResult, Retry, Settings};

use crate::support::{Chunk, Number, Proxy, Seen, Treatment, configured, fail, ms};
pub(crate) use peer::{Peer, Taken, table};

const SUBSCRIBERS: [&str; 3] = ["mail", "audit", "cache"];
const SERVICES: [&str; 2] = ["shop", "crm"];
/// Hands a site to a child process.
pub(crate) const SITE_VARIABLE: &str = "TEST_SITE";

/// Names that no other test uses. Dropping this deletes whatever bears them.
///
/// AMQP cannot list queues. So services must be among those above, and subscribers among those above
/// or in their service's registry.
pub(crate) struct Site {
    pub(crate) url: String,
    pub(crate) id: String,
    /// Of [`Number`], and so the name of its exchange.
    pub(crate) type_name: String,
    pub(crate) errors: String,
    /// Further queues and exchanges.
    extras: Mutex<BTreeSet<String>>,
}

pub(crate) fn broker_url() -> String {
    std::env::var("SIDEWORK_TEST_AMQP_URL").expect("set SIDEWORK_TEST_AMQP_URL; see .ci/rabbitmq")
}

impl Site {
    pub(crate) fn new() -> Self {
        Self::at(broker_url())
    }

    pub(crate) fn at(url: String) -> Self {
        let fresh = |_| format!("test{:016x}", fastrand::u64(..));
        let id = std::env::var(SITE_VARIABLE).unwrap_or_else(fresh);
        let (type_name, errors) = (format!("Contracts.Number, {id}"), format!("{id}.errors"));
        Self { url, id, type_name, errors, extras: Mutex::default() }
    }

    pub(crate) async fn peer(&self) -> Peer {
        Peer::connect(&self.url).await
    }

    pub(crate) fn service(&self, service: &str) -> String {
        assert!(SERVICES.contains(&service));
        format!("{}-{service}", self.id)
    }

    pub(crate) fn queue(&self, service: &str, subscriber: &str) -> String {
        assert!(SUBSCRIBERS.contains(&subscriber));
        format!("{}_{}.{subscriber}", self.type_name, self.service(service))
    }

    /// Has a further queue or exchange deleted at the end.
    pub(crate) fn own(&self, name: String) -> String {
        self.extras.lock().insert(name.clone());
        name
    }

    /// A service in which [`Number`] travels through the broker.
    pub(crate) fn host(&self, service: &str) -> Builder {
        self.host_with(service, |_| ())
    }

    pub(crate) fn host_with(&self, service: &str, change: impl FnOnce(&mut Config)) -> Builder {
        self.unrouted(service, change).rabbitmq::<Number>(self.type_name.as_str())
    }

    /// The same, with its connections going through `proxy`.
    pub(crate) fn behind(&self, proxy: &Proxy, change: impl FnOnce(&mut Config)) -> Builder {
        self.host_with("shop", |config| {
            config.rabbitmq.url = Some(self.url_of(proxy));
            change(config);
        })
    }

    /// A proxy, and how often these bytes have come through it from the broker.
    pub(crate) async fn counting(
        &self,
        bytes: &'static [u8],
    ) -> (impl Fn() -> usize + use<>, Proxy) {
        let count = Arc::new(Mutex::new(0));
        let counted = Arc::clone(&count);
        let judge = move |chunk: Chunk<'_>| {
            let found =
                chunk.bytes.windows(bytes.len()).filter(|it| chunk.is_answer && *it == bytes);
            *counted.lock() += found.count();
            Treatment::Pass
        };
        (move || *count.lock(), Proxy::judging(self.address(), judge).await)
    }

    pub(crate) fn url_of(&self, proxy: &Proxy) -> String {
        let (host, port) = self.address();
        let url = self.url.replace(&format!("{host}:{port}"), &format!("127.0.0.1:{}", proxy.port));
        assert_ne!(url, self.url, "the broker's URL must name its port");
        url
    }

    pub(crate) fn address(&self) -> (String, u16) {
        let authority = self.url.parse::<lapin::uri::AMQPUri>().unwrap().authority;
        (authority.host, authority.port)
    }

    pub(crate) fn unrouted(&self, service: &str, change: impl FnOnce(&mut Config)) -> Builder {
        configured(|config| {
            self.configure(service, config);
            change(config);
        })
    }

    pub(crate) fn configure(&self, service: &str, config: &mut Config) {
        config.rabbitmq.url = Some(self.url.clone());
        config.rabbitmq.service = Some(self.service(service));
        config.rabbitmq.error_queue = self.errors.clone();
    }

    /// Retries for the service `shop` that all wait `millis`, which must be a power of two.
    pub(crate) fn retrying(&self, attempts: u32, millis: u64) -> Settings {
        for kind in ["classic", "quorum"] {
            self.own(self.waiting_queue(kind, millis));
        }
        Settings::new().retry(Retry::attempts(attempts).backoff(ms(millis), ms(millis)))
    }

    pub(crate) fn waiting_queue(&self, kind: &str, millis: u64) -> String {
        format!("sidework.{}.wait.{kind}.{millis}ms", self.service("shop"))
    }

    async fn clean(&self) {
        let Some(peer) = Peer::try_connect(&self.url).await else { return };
        let mut names = std::mem::take(&mut *self.extras.lock());
        names.extend([self.type_name.clone(), self.errors.clone()]);
        let (shop, mut queues) = (format!("sidework.{}", self.service("shop")), Vec::new());
        if peer.ready(&format!("{shop}.registry")).await > 0 {
            for registry in peer.take_all(&format!("{shop}.registry")).await {
                for (name, entry) in registry.json()["subscribers"].as_object().unwrap() {
                    queues.extend([
                        format!("{shop}.paused.{name}"),
                        entry["queue"].as_str().unwrap().to_owned(),
                    ]);
                }
            }
        }
        // The waits that the conformance suite uses: up to 64 ms, and the longest.
        let tiers = [16, 20, 24, 28, 32, 40, 48, 56, 64, 1 << 32];
        names.extend(tiers.map(|millis| self.waiting_queue("quorum", millis)));
        for name in &names {
            peer.delete_exchange(name).await;
        }
        names.extend(queues);
        names.insert(format!("sidework.lock.{}", self.errors));
        for service in SERVICES {
            let own = format!("sidework.{}", self.service(service));
            names.extend(["registry", "crashes", "parked"].map(|each| format!("{own}.{each}")));
            names.extend(SUBSCRIBERS.map(|each| format!("{own}.paused.{each}")));
            names.extend(SUBSCRIBERS.map(|each| self.queue(service, each)));
        }
        for name in &names {
            peer.delete_queue(name).await;
        }
        peer.close().await;
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let clean = || crate::support::block_on(self.clean());
        let cleaned = std::thread::scope(|scope| scope.spawn(clean).join());
        assert!(cleaned.is_ok() || std::thread::panicking(), "cannot clean up");
    }
}

pub(crate) async fn publish(host: &Handle, numbers: Range<u32>) {
    host.bus().publish_all::<Number>(numbers.map(Number)).await.unwrap();
}

/// A handler that reports each number, and fails until it has been called `failures` times.
pub(crate) fn failing(
    seen: &Seen<u32>,
    failures: usize,
) -> impl Fn(Arc<Number>, Context) -> std::future::Ready<JobResult> + use<> {
    let (seen, calls) = (seen.clone(), Mutex::new(0));
    move |number, _| {
        let mut calls = calls.lock();
        *calls += 1;
        seen.push(number.0);
        std::future::ready(if *calls <= failures { fail("smtp: timed out") } else { Ok(()) })
    }
}

/// A handler that reports each number, and then waits until its token is cancelled.
pub(crate) fn stuck(
    seen: &Seen<u32>,
) -> impl Fn(Arc<Number>, Context) -> tokio_util::sync::WaitForCancellationFutureOwned + use<> {
    let seen = seen.clone();
    move |number, cx| {
        seen.push(number.0);
        cx.token().clone().cancelled_owned()
    }
}
