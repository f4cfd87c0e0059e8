//! A TCP proxy on loopback, whose connections can be cut.

use std::sync::Arc;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub struct Proxy {
    pub port: u16,
    cut: Arc<Notify>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn start(server: (String, u16)) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (port, cut) = (listener.local_addr()?.port(), Arc::new(Notify::new()));
        let signal = Arc::clone(&cut);
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (server, cut) = (server.clone(), Arc::clone(&signal));
                tokio::spawn(async move {
                    tokio::select! {
                        _ = relay(client, server) => {}
                        () = cut.notified() => {}
                    }
                });
            }
        });
        Ok(Self { port, cut, _accepting: AbortOnDropHandle::new(accepting) })
    }

    pub fn cut(&self) {
        self.cut.notify_waiters();
    }
}

async fn relay(mut client: TcpStream, server: (String, u16)) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}
