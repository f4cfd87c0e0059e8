//! The time of day, as seen from tokio's clock.

use std::time::{Instant, SystemTime};

/// The system's time, moved along with tokio's clock while a test has paused or advanced it.
pub(crate) fn wall_time() -> SystemTime {
    let before = Instant::now();
    let tokio = tokio::time::Instant::now().into_std();
    let system = SystemTime::now();
    let after = Instant::now();
    // A clock that runs normally reads between the two, and moves nothing.
    system + tokio.saturating_duration_since(after) - before.saturating_duration_since(tokio)
}
