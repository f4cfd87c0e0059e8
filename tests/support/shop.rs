//! A service with dead letters to look at, on any backend: for the dashboard's and the command's tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sidework::{Builder, Event, EventId, Host, JobResult};
use tokio_util::task::AbortOnDropHandle;

use super::{Backend, PATIENCE};

pub(crate) const TOKEN: &str = "a-token-of-some-length";

/// Fails with its own text as the error, until the shop is mended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) number: u64,
    pub(crate) text: String,
}

impl Event for Order {
    const NAME: &'static str = "order";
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
    pub(crate) async fn open(backend: &Backend) -> Self {
        Self::open_with(backend, |builder| builder).await
    }

    pub(crate) async fn open_with(
        backend: &Backend,
        more: impl FnOnce(Builder) -> Builder,
    ) -> Self {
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
        let host =
            more(backend.builder_for::<Order>()).subscribe("ship", ship).start().await.unwrap();
        let dashboard = sidework::admin::with_token(host.handle(), TOKEN).unwrap();
        let (origin, _server) = serve(Router::new().nest_service("/ops/jobs", dashboard)).await;
        Self {
            host,
            url: format!("{origin}/ops/jobs"),
            is_mended,
            shipped,
            _server,
            backend: backend.clone(),
        }
    }

    /// Makes one dead letter for each text, oldest first. Orders are numbered from 1.
    pub(crate) async fn fail(&self, texts: &[&str]) -> Vec<EventId> {
        let mut ids = Vec::new();
        for (number, text) in (1..).zip(texts) {
            let expected = self.dead().await + 1;
            let order = Order { number, text: (*text).to_owned() };
            ids.push(self.host.bus().publish(order).await.unwrap());
            eventually!(self.dead().await == expected);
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
        eventually!(self.shipped.lock().len() >= numbers.len());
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
    let agent: ureq::Agent = config.timeout_global(Some(PATIENCE)).build().into();
    let request = axum::http::Request::builder().method(method).uri(url);
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
    let text = body.read_to_string().unwrap();
    let json = serde_json::from_str(&text).unwrap_or_default();
    Reply { status: head.status.as_u16(), headers: head.headers, text, json }
}
