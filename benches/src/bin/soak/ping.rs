//! The event of the soak test.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use sidework::Event;

/// A publisher sends one event alone, and then this many at once.
pub const BULK: u64 = 24;

const LARGE_PAYLOAD: usize = 1 << 20;
const STORM_EVERY: Duration = Duration::from_secs(15);
const STORM: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub struct Ping {
    /// The upper half tells its publisher, and the lower counts that publisher's events.
    pub number: u64,
    /// It was published during a storm: `flaky` fails it for good, with a message of its own.
    pub is_doomed: bool,
    padding: String,
}

impl Event for Ping {
    const NAME: &'static str = "soak.ping";
}

impl Ping {
    pub fn new(number: u64) -> Self {
        // All processes share the clock, so their storms coincide.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let is_doomed = now.as_millis() % STORM_EVERY.as_millis() < STORM.as_millis();
        let padding = "x".repeat(if lot(number) % 5_000 == 3 { LARGE_PAYLOAD } else { 0 });
        Self { number, is_doomed, padding }
    }
}

pub fn publisher_of(number: u64) -> u64 {
    number >> 32
}

/// Events that are sent alone have a key. Four in a row share one, also with other publishers.
pub fn key_of(number: u64) -> Option<u64> {
    let count = number & u64::from(u32::MAX);
    count.is_multiple_of(1 + BULK).then(|| (publisher_of(number) + count / (1 + BULK) / 4) % 97)
}

/// A random number that every process draws alike for an event.
pub fn lot(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..)
}
