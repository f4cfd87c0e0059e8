//! One connection to the broker, made again whenever it is needed and gone.
//!
//! lapin's own recovery is off: it gives up, and does not bring back a channel that the broker closed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lapin::tcp::OwnedTLSConfig;
use lapin::uri::{AMQPAuthority, AMQPUri};
use lapin::{Channel, Connection, ConnectionProperties};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::failure;
use crate::config::{RabbitMqConfig, Retry};
use crate::error::{Error, ErrorKind};

/// As in EasyNetQ. A connection that is silent for two of these counts as lost.
const HEARTBEAT_SECONDS: u16 = 10;

pub(super) fn backoff(failures: u32) -> Duration {
    Retry::attempts(u32::MAX)
        .backoff(Duration::from_millis(50), Duration::from_secs(2))
        .delay_after(failures)
}

pub(super) struct Link {
    uri: AMQPUri,
    tls: OwnedTLSConfig,
    name: String,
    timeout: Duration,
    /// The last try found nobody to answer it, as opposed to being refused by the broker.
    is_down: AtomicBool,
    connection: Mutex<Result<Arc<Connection>, Error>>,
    /// Failures in a row, and the time of the next try. Whoever holds this connects for all.
    connecting: tokio::sync::Mutex<(u32, Instant)>,
}

impl Link {
    pub(super) fn new(config: &RabbitMqConfig, role: &str) -> Result<Self, Error> {
        let invalid = |message: String| Error::new(ErrorKind::Config, message);
        // The parser's own message may quote the URL.
        let mut uri: AMQPUri =
            config.url.as_deref().unwrap_or_default().trim().parse().map_err(|_| {
                let form =
                    "amqp://USER:PASSWORD@HOST:PORT/VHOST, with special characters percent-encoded";
                invalid(format!("rabbitmq.url: not a valid URL; expected {form}"))
            })?;
        // A password with a `/` in it would pass for a host, and be named in errors.
        if uri.vhost.contains('@') && !config.url.iter().any(|url| url.contains("%40")) {
            return Err(invalid(
                "rabbitmq.url: percent-encode the special characters in it".to_owned(),
            ));
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        if uri.vhost.is_empty() {
            // A URL that ends in a slash means the default to nearly everyone who writes one.
            uri.vhost = "/".to_owned();
        }
        let read = |path: &std::path::PathBuf| {
            let unusable = |why: &dyn std::fmt::Display| {
                invalid(format!("rabbitmq.ca_file: cannot read {}: {why}", path.display()))
            };
            let pem = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
            let has_certificate = pem.contains("-----BEGIN CERTIFICATE-----");
            has_certificate.then_some(pem).ok_or_else(|| unusable(&"it holds no PEM certificate"))
        };
        Ok(Self {
            uri,
            tls: OwnedTLSConfig {
                identity: None,
                cert_chain: config.ca_file.as_ref().map(read).transpose()?,
            },
            name: format!("{} ({role})", config.service()),
            timeout: config.timeout,
            is_down: AtomicBool::new(false),
            connection: Mutex::new(Err(failure("not connected yet"))),
            connecting: tokio::sync::Mutex::new((0, Instant::now())),
        })
    }

    /// A new channel, after at most one try at connecting.
    pub(super) async fn channel(&self) -> Result<Channel, Error> {
        let connection = self.connect().await?;
        self.in_time(connection.create_channel()).await
    }

    /// The first connection. It waits for a broker that is still coming up.
    pub(super) async fn reach(&self) -> Result<(), Error> {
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
        let AMQPAuthority { host, port, .. } = &self.uri.authority;
        Err(Error::new(ErrorKind::Store, format!("{error} (at {host}:{port})")))
    }

    pub(super) async fn connect(&self) -> Result<Arc<Connection>, Error> {
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        let mut connecting = self.connecting.lock().await;
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        let (failures, next_try) = *connecting;
        sleep_until(next_try).await;
        let connect = async {
            let properties =
                ConnectionProperties::default().with_connection_name(self.name.as_str().into());
            let runtime = lapin::runtime::default_runtime()?;
            Connection::connect_uri_with_config(
                self.uri.clone(),
                properties,
                self.tls.clone(),
                runtime,
            )
            .await
            .inspect_err(|error| self.is_down.store(is_down(error), Ordering::Relaxed))
        };
        let connection = self.in_time(connect).await.map(Arc::new);
        let failures = if connection.is_ok() { 0 } else { failures.saturating_add(1) };
        *connecting = (failures, Instant::now() + backoff(failures));
        self.connection.lock().clone_from(&connection);
        connection
    }

    pub(super) async fn in_time<T>(
        &self,
        call: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T, Error> {
        timeout(self.timeout, call).await.map_err(|_| super::timed_out())?.map_err(failure)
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

    /// Takes the connection away. It closes when its last channel is dropped.
    pub(super) fn disconnect(&self) -> Option<Arc<Connection>> {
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

/// A certificate that fails the check is an I/O error too, and waiting does not mend it.
fn is_down(error: &lapin::Error) -> bool {
    matches!(error.kind(), lapin::ErrorKind::IOError(io) if io.kind() != std::io::ErrorKind::InvalidData)
}
