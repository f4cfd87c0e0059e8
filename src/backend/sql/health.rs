//! What the store's errors mean for the health of the process.

use std::sync::Arc;

use parking_lot::Mutex;

use super::connections::Connections;
use super::driver::{ErrorClass, SqlResult};
use crate::backend::monitor::{Monitor, Severity};
use crate::health::Health;

pub(super) struct StoreHealth {
    pub(super) monitor: Arc<Monitor>,
    connections: Connections,
    /// Why the database takes no writes, if so.
    outage: Mutex<Option<String>>,
}

impl StoreHealth {
    pub(super) fn new(monitor: Arc<Monitor>, connections: Connections) -> Self {
        Self { monitor, connections, outage: Mutex::default() }
    }

    /// For a task that will try again.
    pub(super) fn failed(&self, task: &str, error: &sqlx::Error) {
        let class = self.connections.dialect.class(error);
        if class == ErrorClass::Unavailable {
            // An old connection may still take writes, and hide this from the next probe.
            self.connections.close_idle();
        }
        let is_minor = matches!(class, ErrorClass::Refused | ErrorClass::Locked);
        let severity = if is_minor { Severity::Warning } else { Severity::Problem };
        self.monitor.failed(task, severity, self.connections.describe(error));
    }

    pub(super) fn succeeded(&self, task: &str) {
        self.monitor.succeeded(task);
    }

    pub(super) fn note<T>(&self, task: &str, result: &SqlResult<T>) {
        result.as_ref().map_or_else(|error| self.failed(task, error), |_| self.succeeded(task));
    }

    /// Takes the result of renewing the lease, or of a probe.
    pub(super) fn note_availability(&self, checked: SqlResult<()>) {
        let Err(error) = checked else {
            if self.outage.lock().take().is_some() {
                self.monitor.outage_ended();
            }
            return;
        };
        let state = match self.connections.dialect.class(&error) {
            ErrorClass::Disconnected | ErrorClass::TimedOut => "is out of reach",
            _ => "takes no writes",
        };
        let error = self.connections.describe(&error);
        if self.outage.lock().replace(format!("the store {state}: {error}")).is_none() {
            tracing::error!(target: "sidework", error, "the store {state}");
        }
    }

    pub(super) fn report(&self, health: &mut Health) {
        health.problems.extend(self.outage.lock().clone());
        self.monitor.report(health);
    }
}
