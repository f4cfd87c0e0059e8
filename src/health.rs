//! Whether a process should be sent work.

use serde::Serialize;

/// Whether a process should be sent work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// Why not: it is starting or shutting down, a service waits to restart, a subscriber is
    /// stalled, or the store or broker keeps failing.
    pub problems: Vec<String>,
    /// Faults that leave it ready, such as one delivery whose result the database refuses.
    pub warnings: Vec<String>,
}

impl Health {
    /// Whether there is no problem.
    pub fn is_ready(&self) -> bool {
        self.problems.is_empty()
    }
}
