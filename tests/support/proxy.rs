//! A TCP proxy on loopback, in front of the test's database or broker, to cause faults.

use std::sync::Arc;

use parking_lot::Mutex;
use sidework::CancellationToken;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(crate) struct Proxy {
    pub(crate) port: u16,
    faults: Arc<Mutex<Faults>>,
}

#[derive(Default)]
struct Faults {
    /// Ends the connections, and while it is cancelled there are no new ones.
    cut: CancellationToken,
    is_silent: bool,
    /// Cancelled at the end of a freeze.
    thaw: Option<CancellationToken>,
    bytes_per_second: Option<u32>,
    accepted: usize,
    round_trips: usize,
}

/// What one read gave.
pub(crate) struct Chunk<'a> {
    pub(crate) bytes: &'a mut [u8],
    pub(crate) is_answer: bool,
}

impl Chunk<'_> {
    pub(crate) fn find(&self, bytes: &[u8]) -> Option<usize> {
        self.bytes.windows(bytes.len()).position(|window| window == bytes)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Treatment {
    Pass,
    Swallow,
    /// The connection stays open, and never carries anything again.
    Stall,
}

impl Proxy {
    pub(crate) async fn start(server: (String, u16)) -> Self {
        Self::judging(server, |_| Treatment::Pass).await
    }

    /// Each connection gets a clone of `judge`, which may also change the bytes.
    pub(crate) async fn judging(
        server: (String, u16),
        judge: impl FnMut(Chunk<'_>) -> Treatment + Clone + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let faults = Arc::<Mutex<Faults>>::default();
        let shared = Arc::clone(&faults);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                shared.lock().accepted += 1;
                let cut = shared.lock().cut.clone();
                let relay = relay(client, server.clone(), Arc::clone(&shared), judge.clone());
                tokio::spawn(cut.run_until_cancelled_owned(relay));
            }
        });
        Self { port, faults }
    }

    pub(crate) fn cut(&self) {
        self.faults.lock().cut.cancel();
    }

    /// Connections stay open and carry nothing. One that has swallowed something never recovers.
    pub(crate) fn fall_silent(&self) {
        self.faults.lock().is_silent = true;
    }

    /// Holds everything up until it is mended, and loses nothing.
    pub(crate) fn freeze(&self) {
        self.faults.lock().thaw.get_or_insert_default();
    }

    /// Slows each connection down.
    pub(crate) fn throttle(&self, bytes_per_second: u32) {
        self.faults.lock().bytes_per_second = Some(bytes_per_second);
    }

    pub(crate) fn round_trips(&self) -> usize {
        self.faults.lock().round_trips
    }

    pub(crate) fn mend(&self) {
        let mut faults = self.faults.lock();
        faults.is_silent = false;
        faults.thaw.take().inspect(|thaw| thaw.cancel());
        if faults.cut.is_cancelled() {
            faults.cut = CancellationToken::new();
        }
    }

    pub(crate) fn accepted(&self) -> usize {
        self.faults.lock().accepted
    }
}

async fn relay(
    mut client: TcpStream,
    server: (String, u16),
    faults: Arc<Mutex<Faults>>,
    mut judge: impl FnMut(Chunk<'_>) -> Treatment,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut was_answer = true;
    loop {
        let (bytes, is_answer) = tokio::select! {
            count = client.read(&mut up) => (&mut up[..count?], false),
            count = server.read(&mut down) => (&mut down[..count?], true),
        };
        if bytes.is_empty() {
            return Ok(());
        }
        let treatment = judge(Chunk { bytes, is_answer });
        let (is_silent, thaw, rate) = {
            let mut faults = faults.lock();
            faults.round_trips +=
                usize::from(std::mem::replace(&mut was_answer, is_answer) && !is_answer);
            (faults.is_silent, faults.thaw.clone(), faults.bytes_per_second)
        };
        if let Some(thaw) = thaw {
            thaw.cancelled().await;
        }
        if let Some(rate) = rate {
            tokio::time::sleep(std::time::Duration::from_secs(bytes.len() as u64) / rate).await;
        }
        match if is_silent { Treatment::Stall } else { treatment } {
            Treatment::Pass if is_answer => client.write_all(bytes).await?,
            Treatment::Pass => server.write_all(bytes).await?,
            Treatment::Swallow => {}
            Treatment::Stall => return std::future::pending().await,
        }
    }
}
