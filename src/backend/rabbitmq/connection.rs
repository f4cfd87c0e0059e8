//! One connection to the broker, made again whenever it is needed and gone.
//!
//! lapin's own recovery is off: it gives up, and does not bring back a channel that the broker
//! closed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use lapin::tcp::OwnedTLSConfig;
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{address, client_error, failure};
use crate::config::{RabbitMqConfig, Retry};
use crate::error::{Error, ErrorKind, Result};

pub(super) fn backoff(failures: u32) -> Duration {
    Retry::attempts(u32::MAX)
        .backoff(Duration::from_millis(50), Duration::from_secs(2))
        .delay_after(failures)
}

pub(super) struct BrokerConnection {
    /// The nodes of a cluster, and which of them to try next.
    nodes: Vec<AMQPUri>,
    next_node: AtomicUsize,
    tls: OwnedTLSConfig,
    name: String,
    timeout: Duration,
    /// The last try found nobody to answer it, as opposed to being refused by the broker.
    is_down: AtomicBool,
    is_closed: AtomicBool,
    connection: Mutex<Result<Arc<Connection>>>,
    /// Failures in a row, and the time of the next try. Whoever holds this connects for all.
    connecting: tokio::sync::Mutex<(u32, Instant)>,
}

impl BrokerConnection {
    pub(super) fn new(config: &RabbitMqConfig, role: &str) -> Result<Self> {
        let invalid = |message: String| Error::new(ErrorKind::Config, message);
        let nodes = address::parse(config.url.as_deref().unwrap_or_default())?;
        let read = |path: &std::path::PathBuf| {
            let unusable = |why: &dyn std::fmt::Display| {
                invalid(format!("rabbitmq.ca_file: cannot read {}: {why}", path.display()))
            };
            let pem =
                std::fs::read_to_string(path).map_err(|error| unusable(&error).caused_by(error))?;
            let has_certificate = pem.contains("-----BEGIN CERTIFICATE-----");
            has_certificate.then_some(pem).ok_or_else(|| unusable(&"it holds no PEM certificate"))
        };
        Ok(Self {
            nodes,
            next_node: AtomicUsize::new(0),
            tls: OwnedTLSConfig {
                identity: None,
                cert_chain: config.ca_file.as_ref().map(read).transpose()?,
            },
            name: format!("{} ({role})", config.service()),
            timeout: config.timeout,
            is_down: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            connection: Mutex::new(Err(failure("not connected yet"))),
            connecting: tokio::sync::Mutex::new((0, Instant::now())),
        })
    }

    /// A new channel, after at most one try at connecting.
    pub(super) async fn channel(&self) -> Result<Channel> {
        let connection = self.connect().await?;
        self.in_time(connection.create_channel()).await
    }

    /// The first connection. It waits for a broker that is still coming up.
    pub(super) async fn reach(&self) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        let mut error = super::timed_out();
        while let Ok(connected) = timeout_at(deadline, self.connect()).await {
            match connected {
                Ok(_) => return Ok(()),
                Err(cause) => error = cause,
            }
            if !self.is_down.load(Ordering::Relaxed) {
                break;
            }
        }
        let hosts: Vec<_> = self.nodes.iter().map(address::host_of).collect();
        Err(error.reworded(|cause| format!("{cause} (at {})", hosts.join(", "))))
    }

    pub(super) async fn connect(&self) -> Result<Arc<Connection>> {
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        let mut connecting = self.connecting.lock().await;
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        let (failures, next_try) = *connecting;
        sleep_until(next_try).await;
        if self.is_closed.load(Ordering::Relaxed) {
            return Err(failure("the host has shut down"));
        }
        let connection = self.connect_to_any_node().await.map(Arc::new);
        let failures = if connection.is_ok() { 0 } else { failures.saturating_add(1) };
        *connecting = (failures, Instant::now() + backoff(failures));
        self.connection.lock().clone_from(&connection);
        connection
    }

    /// The nodes share the timeout, so that one which is silent leaves time for the others.
    async fn connect_to_any_node(&self) -> Result<Connection> {
        let (mut error, mut is_any_down) = (super::timed_out(), false);
        for _ in &self.nodes {
            // Always the next node: a lost connection suggests that its node is down.
            let node = self.next_node.fetch_add(1, Ordering::Relaxed) % self.nodes.len();
            let connect = async {
                let properties =
                    ConnectionProperties::default().with_connection_name(self.name.as_str().into());
                let (uri, runtime) = (self.nodes[node].clone(), lapin::runtime::default_runtime()?);
                Connection::connect_uri_with_config(uri, properties, self.tls.clone(), runtime)
                    .await
            };
            match timeout(self.timeout / self.nodes.len() as u32, connect).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(cause)) => {
                    (is_any_down, error) = (is_any_down | is_down(&cause), client_error(cause))
                }
                Err(_) => is_any_down = true,
            }
        }
        self.is_down.store(is_any_down, Ordering::Relaxed);
        Err(error)
    }

    /// lapin closes a dropped channel too, but later, and logs an error if the connection has
    /// closed by then.
    pub(super) async fn close(&self, channel: Channel) {
        if channel.status().connected() {
            let _ = self.in_time(channel.close(200, "done".into())).await;
        }
    }

    pub(super) async fn in_time<T>(
        &self,
        call: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T> {
        timeout(self.timeout, call).await.map_err(|_| super::timed_out())?.map_err(client_error)
    }

    /// Why nothing can be sent now, if so.
    pub(super) fn problem(&self) -> Option<String> {
        match &*self.connection.lock() {
            Err(error) => Some(error.to_string()),
            Ok(connection) if !connection.status().connected() => {
                Some(failure("the connection was lost").to_string())
            }
            Ok(connection) if connection.status().blocked() => {
                Some(failure("publishing is blocked by a memory or disk alarm").to_string())
            }
            Ok(_) => None,
        }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.live().is_some_and(|connection| connection.status().blocked())
    }

    /// Takes the connection away for good. It closes when its last channel is dropped.
    pub(super) fn disconnect(&self) -> Option<Arc<Connection>> {
        self.is_closed.store(true, Ordering::Relaxed);
        std::mem::replace(&mut *self.connection.lock(), Err(failure("the host has shut down"))).ok()
    }

    fn live(&self) -> Option<Arc<Connection>> {
        self.connection
            .lock()
            .as_ref()
            .ok()
            .filter(|connection| connection.status().connected())
            .cloned()
    }
}

/// A certificate that fails the check is an I/O error too, and waiting does not help.
fn is_down(error: &lapin::Error) -> bool {
    matches!(error.kind(), lapin::ErrorKind::IOError(io) if io.kind() != std::io::ErrorKind::InvalidData)
}
