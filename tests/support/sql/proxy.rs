//! The proxy in front of the test's database, with the faults that only PostgreSQL has.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use sidework::{Builder, Config};
use sqlx::ConnectOptions;
use sqlx::postgres::PgSslMode;

use crate::support::{self, Backend, Chunk, Treatment};

pub(crate) struct PostgresProxy {
    pub(crate) url: String,
    relay: support::Proxy,
    faults: Arc<Mutex<Faults>>,
}

#[derive(Default)]
struct Faults {
    stalls_listeners: bool,
    /// The server's answer that is to be swallowed next, after an earlier one on its connection.
    loses: Option<[&'static str; 2]>,
    listeners: usize,
}

impl PostgresProxy {
    pub(crate) async fn start(store: &Backend) -> Self {
        let options = store.postgres();
        let server = (options.get_host().to_owned(), options.get_port());
        let faults = Arc::<Mutex<Faults>>::default();
        let relay = support::Proxy::judging(server, judge(Arc::clone(&faults))).await;
        let options = options.host("127.0.0.1").port(relay.port);
        let url = options.ssl_mode(PgSslMode::Disable).to_url_lossy().to_string();
        Self { url, relay, faults }
    }

    /// A host that reaches the store through this proxy.
    pub(crate) fn builder(&self, change: impl FnOnce(&mut Config)) -> Builder {
        support::configured(|config| {
            config.store.url = Some(self.url.clone());
            change(config);
        })
    }

    pub(crate) fn stall_listeners(&self) {
        self.faults.lock().stalls_listeners = true;
    }

    /// Swallows the answer to the next commit of a transaction that had this answer.
    pub(crate) fn lose_commit_after(&self, answer: &'static str) {
        self.faults.lock().loses = Some([answer, "COMMIT"]);
    }

    pub(crate) fn has_lost(&self) -> bool {
        self.faults.lock().loses.is_none()
    }

    pub(crate) fn listeners(&self) -> usize {
        self.faults.lock().listeners
    }
}

impl Deref for PostgresProxy {
    type Target = support::Proxy;

    fn deref(&self) -> &Self::Target {
        &self.relay
    }
}

fn judge(faults: Arc<Mutex<Faults>>) -> impl FnMut(Chunk<'_>) -> Treatment + Clone {
    let (mut listens, mut is_marked) = (false, false);
    move |chunk| {
        let says = |text: &str| chunk.is_answer && chunk.find(text.as_bytes()).is_some();
        let mut faults = faults.lock();
        let was_listening = listens;
        listens |= says("LISTEN");
        faults.listeners += usize::from(listens && !was_listening);
        is_marked |= faults.loses.is_some_and(|[first, _]| says(first));
        let stalls = faults.loses.take_if(|[_, second]| is_marked && says(second)).is_some()
            || was_listening && faults.stalls_listeners;
        if stalls { Treatment::Stall } else { Treatment::Pass }
    }
}
