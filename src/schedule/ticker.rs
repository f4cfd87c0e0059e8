//! Fires one schedule in this process, or once among all the processes of a store.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Schedule, Tick};
use crate::bus::{
    Bus, Calendar, Delivery, Event, EventId, Message, Micros, Payload, SubscriberLine, TickChange,
};
use crate::error::{Error, ErrorKind};
use crate::queue::line::{Control, Placement};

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
        match bus.routes.remote_of(&self.line).and_then(|store| store.calendar()) {
            Some(calendar) => self.run_in_fleet(calendar).await,
            None => self.run_alone(bus).await,
        }
    }

    async fn run_in_fleet(&self, calendar: &dyn Calendar) {
        let mut is_starting = true;
        loop {
            // The store reports its own outages.
            let wait = self.step_in_fleet(calendar, &mut is_starting).await;
            tokio::time::sleep(wait.unwrap_or(Duration::from_secs(1)).min(LONGEST_SLEEP)).await;
        }
    }

    /// Fires the stored tick if it is due, and gives the time to wait before looking again.
    async fn step_in_fleet(
        &self,
        calendar: &dyn Calendar,
        is_starting: &mut bool,
    ) -> Result<Duration, Error> {
        let state = calendar.read_tick(&self.message(Micros::now())).await?;
        let (rule, now) = (self.schedule.to_string(), SystemTime::from(state.now));
        let is_own_rule = state.rule.as_ref() == Some(&rule);
        *is_starting &= !is_own_rule;
        // A process sets its rule at start. Later it only brings a tick forward: the two builds of a
        // rolling deploy must not keep resetting each other, nor the one that leaves delay the other.
        let holds = |tick: &Micros| {
            let is_sooner = |own: SystemTime| Micros::from(own) < *tick;
            is_own_rule || !(*is_starting || self.schedule.next_after(now).is_ok_and(is_sooner))
        };
        let stored = state.next.filter(holds);
        let pause = state.paused_until.filter(|until| stored.is_some_and(|tick| tick <= *until));
        let to = match stored.map(SystemTime::from) {
            Some(tick) if tick > now => {
                *self.next.lock() = tick;
                return Ok(tick.duration_since(now).unwrap_or_default());
            }
            // Ticks that fall in a pause are skipped. Those missed after it still give one run.
            Some(tick) => self.schedule.next_to_come(tick, pause.map_or(now, SystemTime::from))?,
            None => self.schedule.next_after(now)?,
        };
        let overlaps = self.schedule.overlaps;
        let change = TickChange {
            rule: &rule,
            from: state.next,
            to: to.into(),
            fires: stored.is_some() && pause.is_none(),
            overlaps,
        };
        calendar.change_tick(&self.message(stored.unwrap_or(state.now)), &change).await?;
        Ok(Duration::ZERO)
    }

    fn message(&self, tick: Micros) -> Message {
        Message {
            id: EventId::new(tick),
            event: Tick::NAME.into(),
            subscriber: Some(self.line.name.to_string()),
            published_at: tick,
            payload: "null".to_owned(),
            placement: Placement::default(),
            keep_unheard: false,
        }
    }

    async fn run_alone(&self, bus: &Bus) {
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
        if stats.paused {
            return tracing::info!(target: "sidework", schedule, "tick skipped: the schedule is paused");
        }
        if !self.schedule.overlaps && stats.waiting + stats.deferred + stats.running > 0 {
            return tracing::info!(target: "sidework", schedule, "tick skipped: the last run has not ended");
        }
        let published_at = tick.into();
        let delivery = Delivery {
            id: EventId::new(published_at),
            published_at,
            payload: Payload::Shared(Arc::new(Tick)),
        };
        if let Err(error) = bus.deliver_to(&self.line, delivery).await {
            tracing::warn!(target: "sidework", schedule, %error, "tick skipped");
        }
    }
}
