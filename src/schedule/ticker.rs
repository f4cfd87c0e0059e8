//! Fires one schedule in this process.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Schedule, Tick};
use crate::bus::{Bus, Delivery, EventId, SubscriberLine};
use crate::error::{Error, ErrorKind};
use crate::queue::line::Control;

/// How soon a cron line notices that the system's clock has jumped.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) type WallClock = Arc<dyn Fn() -> SystemTime + Send + Sync>;

pub(crate) struct Ticker {
    pub(crate) schedule: Schedule,
    pub(crate) line: SubscriberLine,
    clock: WallClock,
    next: Mutex<SystemTime>,
}

impl Ticker {
    pub(crate) fn new(
        schedule: Schedule,
        line: SubscriberLine,
        clock: &WallClock,
    ) -> Result<Self, Error> {
        let mut clock = Arc::clone(clock);
        if schedule.period().is_some() {
            // An interval counts elapsed time, whatever is done to the system's clock.
            let (wall, steady) = (clock(), Instant::now());
            clock = Arc::new(move || wall + steady.elapsed());
        }
        let named =
            |error| Error::new(ErrorKind::Config, format!("schedule {:?}: {error}", line.name));
        let next = Mutex::new(schedule.next_after(clock()).map_err(named)?);
        Ok(Self { schedule, line, clock, next })
    }

    pub(crate) fn next_tick(&self) -> SystemTime {
        *self.next.lock()
    }

    pub(crate) async fn run(&self, bus: &Bus) {
        loop {
            let tick = self.next_tick();
            let now = self.wait_until(tick).await;
            self.fire(bus, tick).await;
            match self.schedule.next_to_come(tick, now) {
                Ok(next) => *self.next.lock() = next,
                Err(error) => {
                    return tracing::error!(target: "sidework", schedule = &*self.line.name, %error, "schedule ended");
                }
            }
        }
    }

    async fn wait_until(&self, tick: SystemTime) -> SystemTime {
        loop {
            let now = (self.clock)();
            let left = tick.duration_since(now).unwrap_or_default();
            if left.is_zero() {
                return now;
            }
            let is_steady = self.schedule.period().is_some();
            tokio::time::sleep(if is_steady { left } else { left.min(LONGEST_SLEEP) }).await;
        }
    }

    async fn fire(&self, bus: &Bus, tick: SystemTime) {
        let (schedule, stats) = (&*self.line.name, self.line.stats());
        if !self.schedule.overlaps && stats.waiting + stats.deferred + stats.running > 0 {
            return tracing::info!(target: "sidework", schedule, "tick skipped: the last run has not ended");
        }
        let published_at = tick.into();
        let delivery =
            Delivery { id: EventId::new(published_at), published_at, event: Arc::new(Tick) };
        if let Err(error) = bus.deliver_to(&self.line, delivery).await {
            tracing::warn!(target: "sidework", schedule, %error, "tick skipped");
        }
    }
}
