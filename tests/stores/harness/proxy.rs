//! A TCP proxy in front of the test's database, to cause faults.

use std::sync::Arc;

use parking_lot::Mutex;
use sidework::CancellationToken;
use sqlx::ConnectOptions;
use sqlx::postgres::PgSslMode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::Store;

pub(crate) struct Proxy {
    pub(crate) url: String,
    faults: Arc<Mutex<Faults>>,
}

#[derive(Default)]
struct Faults {
    /// Ends the connections, and while it is cancelled there are no new ones.
    cut: CancellationToken,
    is_silent: bool,
    stalls_listeners: bool,
    /// The server's answer that is to be swallowed next, after an earlier one on its connection.
    loses: Option<[&'static str; 2]>,
    accepted: usize,
    listeners: usize,
}

impl Proxy {
    pub(crate) async fn start(store: &Store) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let options = store.postgres();
        let server = (options.get_host().to_owned(), options.get_port());
        let options = options.host("127.0.0.1").port(listener.local_addr().unwrap().port());
        let url = options.ssl_mode(PgSslMode::Disable).to_url_lossy().to_string();
        let faults = Arc::<Mutex<Faults>>::default();
        let shared = Arc::clone(&faults);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                shared.lock().accepted += 1;
                let cut = shared.lock().cut.clone();
                let relay = relay(client, server.clone(), Arc::clone(&shared));
                tokio::spawn(cut.run_until_cancelled_owned(relay));
            }
        });
        Self { url, faults }
    }

    pub(crate) fn cut(&self) {
        self.faults.lock().cut.cancel();
    }

    /// Connections stay open and carry nothing. One that has swallowed something never recovers.
    pub(crate) fn fall_silent(&self) {
        self.faults.lock().is_silent = true;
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

    pub(crate) fn mend(&self) {
        let mut faults = self.faults.lock();
        faults.is_silent = false;
        if faults.cut.is_cancelled() {
            faults.cut = CancellationToken::new();
        }
    }

    pub(crate) fn accepted(&self) -> usize {
        self.faults.lock().accepted
    }

    pub(crate) fn listeners(&self) -> usize {
        self.faults.lock().listeners
    }
}

async fn relay(
    mut client: TcpStream,
    server: (String, u16),
    faults: Arc<Mutex<Faults>>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let (mut listens, mut is_marked) = (false, false);
    loop {
        let (bytes, is_answer) = tokio::select! {
            count = client.read(&mut up) => (&up[..count?], false),
            count = server.read(&mut down) => (&down[..count?], true),
        };
        if bytes.is_empty() {
            return Ok(());
        }
        let says = |text| is_answer && String::from_utf8_lossy(bytes).contains(text);
        let stalls = {
            let mut faults = faults.lock();
            let was_listening = listens;
            listens |= says("LISTEN");
            faults.listeners += usize::from(listens && !was_listening);
            is_marked |= faults.loses.is_some_and(|[first, _]| says(first));
            faults.loses.take_if(|[_, second]| is_marked && says(second)).is_some()
                || faults.is_silent
                || was_listening && faults.stalls_listeners
        };
        if stalls {
            return std::future::pending().await;
        }
        if is_answer { &mut client } else { &mut server }.write_all(bytes).await?;
    }
}
