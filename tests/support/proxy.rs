//! A TCP proxy on loopback, in front of a database or broker: a network that is slow, stalls or is
//! cut. The benchmarks use it too.

#![allow(dead_code, reason = "each program uses a part of this")]

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sidework::CancellationToken;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

/// How many reads may be on their way in each direction, if there is a delay.
const MOST_IN_FLIGHT: usize = 256;

pub(crate) struct Proxy {
    pub(crate) port: u16,
    faults: Arc<Mutex<Faults>>,
    _accepting: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Faults {
    /// Added to every answer, so it is the time of a round trip.
    delay: Duration,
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
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut faults = shared.lock().unwrap();
                faults.accepted += 1;
                let relay = Relay {
                    faults: Arc::clone(&shared),
                    judge: Mutex::new(Box::new(judge.clone())),
                    was_answer: AtomicBool::new(true),
                    is_stalled: AtomicBool::new(false),
                };
                tokio::spawn(
                    faults.cut.clone().run_until_cancelled_owned(relay.run(client, server.clone())),
                );
            }
        });
        Self { port, faults, _accepting: AbortOnDropHandle::new(accepting) }
    }

    fn faults(&self) -> MutexGuard<'_, Faults> {
        self.faults.lock().unwrap()
    }

    /// For the connections that are made from now on.
    pub(crate) fn delay(&self, round_trip: Duration) {
        self.faults().delay = round_trip;
    }

    pub(crate) fn cut(&self) {
        self.faults().cut.cancel();
    }

    /// Connections stay open and carry nothing. One that has swallowed something never recovers.
    pub(crate) fn fall_silent(&self) {
        self.faults().is_silent = true;
    }

    /// Holds everything up until it is mended, and loses nothing.
    pub(crate) fn freeze(&self) {
        self.faults().thaw.get_or_insert_default();
    }

    pub(crate) fn freeze_for(&self, time: Duration) {
        let thaw = self.faults().thaw.insert(CancellationToken::new()).clone();
        tokio::spawn(async move {
            sleep(time).await;
            thaw.cancel();
        });
    }

    /// Slows each connection down.
    pub(crate) fn throttle(&self, bytes_per_second: u32) {
        self.faults().bytes_per_second = Some(bytes_per_second);
    }

    pub(crate) fn round_trips(&self) -> usize {
        self.faults().round_trips
    }

    pub(crate) fn mend(&self) {
        let mut faults = self.faults();
        faults.is_silent = false;
        faults.thaw.take().inspect(|thaw| thaw.cancel());
        if faults.cut.is_cancelled() {
            faults.cut = CancellationToken::new();
        }
    }

    pub(crate) fn accepted(&self) -> usize {
        self.faults().accepted
    }
}

type Judge = Box<dyn FnMut(Chunk<'_>) -> Treatment + Send>;

/// One connection.
struct Relay {
    faults: Arc<Mutex<Faults>>,
    judge: Mutex<Judge>,
    was_answer: AtomicBool,
    is_stalled: AtomicBool,
}

impl Relay {
    async fn run(self, client: TcpStream, server: (String, u16)) -> io::Result<()> {
        let server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (client, server) = (client.into_split(), server.into_split());
        let (up, down) =
            (self.carry(client.0, server.1, false), self.carry(server.0, client.1, true));
        tokio::try_join!(up, down).map(drop)
    }

    async fn carry(
        &self,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
        is_answer: bool,
    ) -> io::Result<()> {
        let round_trip = self.faults.lock().unwrap().delay;
        let delay = if is_answer { round_trip } else { Duration::ZERO };
        let (sender, mut in_flight) =
            mpsc::channel(if round_trip.is_zero() { 1 } else { MOST_IN_FLIGHT });
        let read = async move {
            let mut buffer = vec![0; 1 << 16];
            loop {
                let count = from.read(&mut buffer).await;
                let bytes = &mut buffer[..*count.as_ref().unwrap_or(&0)];
                match self.judge(bytes, is_answer) {
                    Treatment::Stall => std::future::pending().await,
                    _ if bytes.is_empty() => return count.map(drop),
                    Treatment::Pass => {
                        drop(sender.send((Instant::now() + delay, bytes.to_vec())).await)
                    }
                    Treatment::Swallow => {}
                }
            }
        };
        let write = async {
            while let Some((arrival, bytes)) = in_flight.recv().await {
                let (thaw, rate) = {
                    let faults = self.faults.lock().unwrap();
                    (faults.thaw.clone(), faults.bytes_per_second)
                };
                if let Some(thaw) = thaw {
                    thaw.cancelled().await;
                }
                if let Some(rate) = rate {
                    sleep(Duration::from_secs(bytes.len() as u64) / rate).await;
                } else if arrival > Instant::now() {
                    sleep_until(arrival).await;
                }
                to.write_all(&bytes).await?;
            }
            to.shutdown().await
        };
        tokio::try_join!(read, write).map(drop)
    }

    /// No bytes stand for the end of the stream, which a stalled connection does not pass on either.
    fn judge(&self, bytes: &mut [u8], is_answer: bool) -> Treatment {
        if self.is_stalled.load(Ordering::Relaxed) {
            return Treatment::Stall;
        } else if bytes.is_empty() {
            return Treatment::Pass;
        }
        let treatment = (self.judge.lock().unwrap())(Chunk { bytes, is_answer });
        let mut faults = self.faults.lock().unwrap();
        faults.round_trips +=
            usize::from(self.was_answer.swap(is_answer, Ordering::Relaxed) && !is_answer);
        if faults.is_silent || matches!(treatment, Treatment::Stall) {
            self.is_stalled.store(true, Ordering::Relaxed);
            return Treatment::Stall;
        }
        treatment
    }
}
