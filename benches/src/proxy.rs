//! A TCP proxy on loopback: a network that is slow, stalls or is cut.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

/// How many reads may be on their way in each direction.
const MOST_IN_FLIGHT: usize = 256;

pub struct Proxy {
    pub port: u16,
    faults: Arc<Faults>,
    _accepting: AbortOnDropHandle<()>,
}

struct Faults {
    /// Added to every answer, so it is the time of a round trip.
    delay: Duration,
    stalled_until: Mutex<Instant>,
    cut: Notify,
}

impl Proxy {
    pub async fn start(server: (String, u16), delay: Duration) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let stalled_until = Mutex::new(Instant::now());
        let faults = Arc::new(Faults { delay, stalled_until, cut: Notify::new() });
        let shared = Arc::clone(&faults);
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (server, faults) = (server.clone(), Arc::clone(&shared));
                tokio::spawn(async move {
                    tokio::select! {
                        _ = relay(client, server, &faults) => {}
                        () = faults.cut.notified() => {}
                    }
                });
            }
        });
        Ok(Self { port, faults, _accepting: AbortOnDropHandle::new(accepting) })
    }

    pub fn cut(&self) {
        self.faults.cut.notify_waiters();
    }

    /// Holds everything up for this long, and loses nothing.
    pub fn stall(&self, time: Duration) {
        *self.faults.stalled_until.lock().unwrap() = Instant::now() + time;
    }
}

async fn relay(client: TcpStream, server: (String, u16), faults: &Faults) -> Result<()> {
    let server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    tokio::try_join!(
        carry(from_client, to_server, Duration::ZERO, faults),
        carry(from_server, to_client, faults.delay, faults)
    )?;
    Ok(())
}

async fn carry(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
    faults: &Faults,
) -> Result<()> {
    let (sender, mut in_flight) = mpsc::channel(MOST_IN_FLIGHT);
    let read = async move {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = from.read(&mut buffer).await? {
            sender.send((Instant::now() + delay, buffer[..count].to_vec())).await?;
        }
        anyhow::Ok(())
    };
    let write = async {
        while let Some((arrival, bytes)) = in_flight.recv().await {
            let arrival = arrival.max(*faults.stalled_until.lock().unwrap());
            if arrival > Instant::now() {
                sleep_until(arrival).await;
            }
            to.write_all(&bytes).await?;
        }
        Ok(to.shutdown().await?)
    };
    tokio::try_join!(read, write).map(drop)
}
