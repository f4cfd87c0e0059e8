//! A service with dead letters to look at, on any backend: for the dashboard's and the command's tests.

#![allow(dead_code, unused_imports, unused_macros, reason = "each binary uses a part of this")]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sidework::{Builder, Config, Event, EventId, Host, JobResult};
use tempfile::TempDir;
use tokio_util::task::AbortOnDropHandle;

pub(crate) const TOKEN: &str = "a-token-of-some-length";
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// Fails with its own text as the error, until the shop is mended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) number: u64,
    pub(crate) text: String,
}

impl Event for Order {
    const NAME: &'static str = "order";
}

/// Where a test's deliveries wait. What it made is removed when it is dropped.
pub(crate) struct Backend {
    pub(crate) config: Config,
    pub(crate) folder: TempDir,
    name: String,
}

impl Backend {
    pub(crate) async fn memory() -> Self {
        let name = format!("sidework_tools_{:016x}", fastrand::u64(..));
        Self { config: Config::default(), folder: TempDir::new().unwrap(), name }
    }

    #[cfg(feature = "sqlite")]
    pub(crate) async fn sqlite() -> Self {
        let mut backend = Self::memory().await;
        let file = backend.folder.path().join("shop.db");
        backend.config.store.url = Some(format!("sqlite://{}", file.display()));
        backend
    }

    #[cfg(feature = "postgres")]
    pub(crate) async fn postgres() -> Self {
        let mut backend = Self::memory().await;
        on_postgres(format!("CREATE DATABASE {}", backend.name)).await;
        let server = variable("SIDEWORK_TEST_POSTGRES_URL");
        let joint = if server.contains('?') { '&' } else { '?' };
        backend.config.store.url = Some(format!("{server}{joint}dbname={}", backend.name));
        backend
    }

    #[cfg(feature = "rabbitmq")]
    pub(crate) async fn rabbitmq() -> Self {
        let mut backend = Self::memory().await;
        backend.config.rabbitmq.url = Some(variable("SIDEWORK_TEST_AMQP_URL"));
        backend.config.rabbitmq.service = Some(backend.name.clone());
        backend.config.rabbitmq.error_queue = format!("{}.errors", backend.name);
        backend
    }

    pub(crate) fn is_memory(&self) -> bool {
        self.config.store.url.is_none() && self.config.rabbitmq.url.is_none()
    }

    fn builder(&self) -> Builder {
        let builder = Host::builder().config(self.config.clone());
        #[cfg(feature = "rabbitmq")]
        if self.config.rabbitmq.url.is_some() {
            return builder.rabbitmq::<Order>(self.name.as_str());
        }
        builder
    }

    async fn remove(&self) {
        #[cfg(feature = "postgres")]
        if self.config.store.url.as_ref().is_some_and(|url| url.starts_with("postgres")) {
            on_postgres(format!("DROP DATABASE {} WITH (FORCE)", self.name)).await;
        }
        #[cfg(feature = "rabbitmq")]
        if let Some(url) = &self.config.rabbitmq.url {
            let connection = lapin::Connection::connect(url, Default::default()).await.unwrap();
            let channel = connection.create_channel().await.unwrap();
            let own = ["lock.@.errors", "@.registry", "@.crashes", "@.parked", "@.paused.ship"];
            let own = own.map(|name| format!("sidework.{name}"));
            for queue in own.iter().map(String::as_str).chain(["@.errors", "@_@.ship"]) {
                let queue = queue.replace('@', &self.name).into();
                channel.queue_delete(queue, Default::default()).await.unwrap();
            }
            channel.exchange_delete(self.name.as_str().into(), Default::default()).await.unwrap();
        }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        let remove = || tokio::runtime::Runtime::new().unwrap().block_on(self.remove());
        let _ = std::thread::scope(|scope| scope.spawn(remove).join());
    }
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("this test needs {name}"))
}

#[cfg(feature = "postgres")]
async fn on_postgres(statement: String) {
    let pool = sqlx::PgPool::connect(&variable("SIDEWORK_TEST_POSTGRES_URL")).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(&pool).await.unwrap();
}

/// A host with the subscriber `ship`, and its dashboard at `url`.
pub(crate) struct Shop {
    pub(crate) host: Host,
    pub(crate) url: String,
    is_mended: Arc<AtomicBool>,
    shipped: Arc<Mutex<Vec<u64>>>,
    _server: AbortOnDropHandle<()>,
    pub(crate) backend: Backend,
}

impl Shop {
    pub(crate) async fn open(backend: Backend) -> Self {
        Self::open_with(backend, |builder| builder).await
    }

    pub(crate) async fn open_with(backend: Backend, more: impl FnOnce(Builder) -> Builder) -> Self {
        let _ = tracing_subscriber::fmt().with_test_writer().try_init();
        let (is_mended, shipped) = <(Arc<AtomicBool>, Arc<Mutex<Vec<u64>>>)>::default();
        let (works, log) = (Arc::clone(&is_mended), Arc::clone(&shipped));
        let ship = move |order: Arc<Order>, _| {
            let result: JobResult = if works.load(Ordering::SeqCst) {
                log.lock().push(order.number);
                Ok(())
            } else {
                Err(order.text.clone().into())
            };
            async { result }
        };
        let host = more(backend.builder()).subscribe("ship", ship).start().await.unwrap();
        let dashboard = sidework::admin::with_token(host.handle(), TOKEN).unwrap();
        let (origin, _server) = serve(Router::new().nest_service("/ops/jobs", dashboard)).await;
        Self { host, url: format!("{origin}/ops/jobs"), is_mended, shipped, _server, backend }
    }

    /// Makes one dead letter for each text, oldest first. Orders are numbered from 1.
    pub(crate) async fn fail(&self, texts: &[&str]) -> Vec<EventId> {
        let mut ids = Vec::new();
        for (number, text) in (1..).zip(texts) {
            let expected = self.dead().await + 1;
            let order = Order { number, text: (*text).to_owned() };
            ids.push(self.host.bus().publish(order).await.unwrap());
            until("the dead letter", async || self.dead().await == expected).await;
        }
        ids
    }

    pub(crate) async fn dead(&self) -> usize {
        self.host.bus().dead_letters(10_000).await.unwrap().len()
    }

    pub(crate) fn mend(&self) {
        self.is_mended.store(true, Ordering::SeqCst);
    }

    /// Waits until exactly these orders have been shipped, in any order.
    pub(crate) async fn ships(&self, numbers: &[u64]) {
        until("the shipments", async || self.shipped.lock().len() >= numbers.len()).await;
        let mut shipped = self.shipped.lock().clone();
        shipped.sort_unstable();
        assert_eq!(shipped, numbers);
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.host.stats().get("ship").unwrap().paused
    }
}

/// Serves on loopback until the handle is dropped, and gives the origin.
pub(crate) async fn serve(app: Router) -> (String, AbortOnDropHandle<()>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let server = tokio::spawn(async { axum::serve(listener, app).await.unwrap() });
    (origin, AbortOnDropHandle::new(server))
}

/// Waits for a state that sends no signal.
pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: axum::http::HeaderMap,
    pub(crate) text: String,
    pub(crate) json: Value,
}

/// Blocks, so the test needs the multi-thread runtime.
pub(crate) fn http(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Reply {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    let agent: ureq::Agent = config.timeout_global(Some(2 * PATIENCE)).build().into();
    let request = axum::http::Request::builder().method(method).uri(url);
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
    let text = body.read_to_string().unwrap();
    let json = serde_json::from_str(&text).unwrap_or_default();
    Reply { status: head.status.as_u16(), headers: head.headers, text, json }
}

/// Runs each named `async fn(Backend)` on every backend that the features allow.
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::shop::Backend;

            #[tokio::test(flavor = "multi_thread")]
            async fn memory() {
                super::$test(Backend::memory().await).await;
            }

            #[cfg(feature = "sqlite")]
            #[tokio::test(flavor = "multi_thread")]
            async fn sqlite() {
                super::$test(Backend::sqlite().await).await;
            }

            #[cfg(feature = "postgres")]
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs PostgreSQL at SIDEWORK_TEST_POSTGRES_URL"]
            async fn postgres() {
                super::$test(Backend::postgres().await).await;
            }

            #[cfg(feature = "rabbitmq")]
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs RabbitMQ at SIDEWORK_TEST_AMQP_URL"]
            async fn rabbitmq() {
                super::$test(Backend::rabbitmq().await).await;
            }
        }
    )+};
}
pub(crate) use on_every_backend;
