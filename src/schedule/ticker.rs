//! Fires one schedule once among all the processes of its backend.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Schedule, Tick};
use crate::backend::{Backend, Fire, Inbox, TickState};
use crate::error::{Error, ErrorKind};
use crate::event::{Envelope, Event, Message, Micros};

/// How soon a cron line notices that the system's clock has jumped.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) type WallClock = Arc<dyn Fn() -> SystemTime + Send + Sync>;

pub(crate) struct Ticker {
    pub(crate) schedule: Schedule,
    pub(crate) inbox: Inbox,
    clock: WallClock,
    next: Mutex<SystemTime>,
}

impl Ticker {
    pub(crate) fn new(schedule: Schedule, inbox: Inbox, clock: &WallClock) -> Result<Self, Error> {
        let mut clock = Arc::clone(clock);
        if schedule.period().is_some() {
            // An interval counts elapsed time, whatever is done to the system's clock.
            let (wall, steady) = (clock(), Instant::now());
            clock = Arc::new(move || wall + steady.elapsed());
        }
        let named =
            |error| Error::wrap(ErrorKind::Config, format!("schedule {:?}", inbox.name()), error);
        let next = Mutex::new(schedule.next_after(clock()).map_err(named)?);
        Ok(Self { schedule, inbox, clock, next })
    }

    pub(crate) fn next_tick(&self) -> SystemTime {
        *self.next.lock()
    }

    pub(crate) async fn run(&self, backend: &dyn Backend) {
        // Only this process's own interval is safe from clocks that jump and from other processes.
        let is_steady = self.schedule.period().is_some() && !self.inbox.is_leased();
        let mut is_starting = true;
        loop {
            match self.step(backend, &mut is_starting).await {
                Ok(Duration::ZERO) => tokio::task::coop::consume_budget().await,
                Ok(wait) => sleep(if is_steady { wait } else { wait.min(LONGEST_SLEEP) }).await,
                // The store reports its own outages.
                Err(error) if error.kind() == ErrorKind::Store => {
                    sleep(Duration::from_secs(1)).await
                }
                Err(error) => {
                    return tracing::error!(target: "sidework", schedule = self.inbox.name(), %error, "schedule ended");
                }
            }
        }
    }

    /// Fires the next tick if it is due, and gives the time to wait before looking again.
    async fn step(&self, backend: &dyn Backend, is_starting: &mut bool) -> Result<Duration, Error> {
        let rule = self.schedule.to_string();
        let own = |now: SystemTime, next: SystemTime| TickState {
            now: now.into(),
            rule: Some(rule.clone()),
            next: Some(next.into()),
            paused_until: None,
        };
        let known = own((self.clock)(), self.next_tick());
        let state = backend.read_tick(&self.message(known.now), known).await?;
        let (now, is_own_rule) = (SystemTime::from(state.now), state.rule.as_ref() == Some(&rule));
        *is_starting &= !is_own_rule;
        // A process sets its rule at start. Later it only brings a tick forward: the two builds of
        // a rolling deploy must not keep resetting each other, nor may the old build delay the
        // other.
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
        let fire = match (stored, pause) {
            (None, _) => Fire::No,
            // Every process of a store would log it.
            (_, Some(_)) if self.inbox.is_leased() => Fire::No,
            (_, Some(_)) => {
                tracing::info!(target: "sidework", schedule = self.inbox.name(), "tick skipped: the schedule is paused");
                Fire::No
            }
            _ if self.schedule.overlaps => Fire::Always,
            _ => Fire::IfIdle,
        };
        let tick = self.message(stored.unwrap_or(state.now));
        backend.change_tick(tick, &state, &own(now, to), fire).await?;
        *self.next.lock() = to;
        Ok(Duration::ZERO)
    }

    fn message(&self, tick: Micros) -> Message {
        let schedule = Some(self.inbox.name().to_owned());
        Message::new(Envelope::new(tick, None), Tick::NAME, schedule, "null".to_owned())
    }
}
