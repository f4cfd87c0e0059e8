//! Which subscribers an event has, and whether the bus still takes events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::delivery::Deliveries;
use super::event::EventType;
use super::memory::MemoryLetters;
use super::subscriber::Subscription;
use super::undone::Undone;
use super::{Store, SubscriberLine};
use crate::config::{BusConfig, Config, Policy, check_name};
use crate::error::{Error, ErrorKind};
use crate::queue::Runtime;
use crate::queue::line::Line;
use crate::work::{HostId, Scope};

pub(crate) struct Routes {
    pub(crate) config: BusConfig,
    pub(crate) subscribers: BTreeMap<String, SubscriberLine>,
    pub(crate) letters: Arc<MemoryLetters>,
    pub(crate) undone: Arc<Undone>,
    pub(super) topics: BTreeMap<&'static str, Topic>,
    /// Set before anything can publish.
    pub(crate) store: OnceLock<Arc<dyn Store>>,
    /// With the names of the events that it carries.
    pub(crate) broker: OnceLock<(BTreeSet<String>, Arc<dyn Store>)>,
    brokered: BTreeSet<&'static str>,
    pub(crate) host: HostId,
    closed: AtomicBool,
    halted: AtomicBool,
    unheard: AtomicU64,
    warned_of: Mutex<BTreeSet<String>>,
    /// Where a recording bus keeps what is published.
    #[cfg(feature = "testing")]
    pub(crate) recording: Option<Mutex<Vec<(&'static str, super::AnyEvent)>>>,
}

/// An event type and its subscribers in this process.
pub(super) struct Topic {
    pub(super) event: EventType,
    /// Those whose deliveries wait in memory.
    pub(super) local: Vec<SubscriberLine>,
}

impl Routes {
    pub(crate) fn new(
        config: &Config,
        subscriptions: &[Subscription],
        has_store: bool,
        brokered: BTreeSet<&'static str>,
        runtime: &Arc<Runtime>,
    ) -> Result<Self, Error> {
        let policies = check(config, subscriptions, &brokered)?;
        let letters = Arc::new(MemoryLetters::new(config.bus.max_dead_letters));
        let undone = Arc::<Undone>::default();
        let (mut subscribers, mut topics) = (BTreeMap::new(), BTreeMap::new());
        for (Subscription { name, event, .. }, policy) in subscriptions.iter().zip(policies) {
            let line = Line::new(
                name,
                policy,
                Deliveries::new(*event, Arc::clone(&letters), Arc::clone(&undone)),
                runtime,
            );
            let topic =
                topics.entry(event.name).or_insert(Topic { event: *event, local: Vec::new() });
            if line.policy.local || !(has_store || brokered.contains(event.name)) {
                topic.local.push(Arc::clone(&line));
            }
            subscribers.insert(name.clone(), line);
        }
        Ok(Self {
            config: config.bus.clone(),
            subscribers,
            letters,
            undone,
            topics,
            store: OnceLock::new(),
            broker: OnceLock::new(),
            brokered,
            host: runtime.host,
            closed: AtomicBool::new(false),
            halted: AtomicBool::new(false),
            unheard: AtomicU64::new(0),
            warned_of: Mutex::default(),
            #[cfg(feature = "testing")]
            recording: None,
        })
    }

    pub(crate) fn subscriber(&self, name: &str) -> Result<&SubscriberLine, Error> {
        self.subscribers
            .get(name)
            .ok_or_else(|| Error::unknown("subscriber", name, self.subscribers.keys()))
    }

    /// The store or broker that an event goes through.
    #[inline]
    pub(crate) fn remote_for(&self, event: &str) -> Option<&Arc<dyn Store>> {
        self.broker_for(event).or_else(|| self.store.get())
    }

    #[inline]
    pub(crate) fn broker_for(&self, event: &str) -> Option<&Arc<dyn Store>> {
        self.broker.get().filter(|(events, _)| events.contains(event)).map(|(_, broker)| broker)
    }

    pub(crate) fn remotes(&self) -> impl Iterator<Item = &Arc<dyn Store>> + Send {
        self.store.get().into_iter().chain(self.broker.get().map(|(_, broker)| broker))
    }

    /// The store or broker that feeds a subscriber.
    pub(crate) fn remote_of(&self, line: &SubscriberLine) -> Option<&Arc<dyn Store>> {
        self.remote_for(line.source.event.name).filter(|_| !line.policy.local)
    }

    /// The subscribers that the broker feeds, or else those that the store does.
    #[cfg_attr(
        not(any(feature = "sqlite", feature = "postgres", feature = "rabbitmq")),
        allow(dead_code)
    )]
    pub(crate) fn remote_lines(&self, on_broker: bool) -> Vec<SubscriberLine> {
        let is_wanted = |line: &&SubscriberLine| {
            !line.policy.local && self.brokered.contains(line.source.event.name) == on_broker
        };
        self.subscribers.values().filter(is_wanted).cloned().collect()
    }

    /// Refuses all but the follow-ups of running work.
    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub(crate) fn halt(&self) {
        self.close();
        self.halted.store(true, Ordering::Release);
    }

    /// Lines check for themselves, and without a race. This covers events that reach none.
    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        let is_follow_up = || Scope::current().is_some_and(|scope| scope.host == self.host);
        if self.closed.load(Ordering::Acquire)
            && (self.halted.load(Ordering::Acquire) || !is_follow_up())
        {
            return Err(Error::new(
                ErrorKind::Closed,
                "the bus is closed: the host is shutting down",
            ));
        }
        Ok(())
    }

    pub(crate) fn note_unheard(&self, event: &str) {
        self.unheard.fetch_add(1, Ordering::Relaxed);
        let mut warned_of = self.warned_of.lock();
        if !warned_of.contains(event) && warned_of.insert(event.to_owned()) {
            drop(warned_of);
            tracing::warn!(target: "sidework", event, "an event was published that has no subscriber");
        }
    }

    pub(crate) fn unheard(&self) -> u64 {
        self.unheard.load(Ordering::Relaxed)
    }
}

/// Finds every mistake before the first line is made, and gives each subscriber's policy.
fn check(
    config: &Config,
    subscriptions: &[Subscription],
    brokered: &BTreeSet<&str>,
) -> Result<Vec<Policy>, Error> {
    let (mut names, mut events) = (BTreeSet::new(), BTreeMap::new());
    for Subscription { name, event, .. } in subscriptions {
        check_name("subscriber", name)?;
        check_name("event", event.name)?;
        if !names.insert(name) {
            return Err(Error::new(
                ErrorKind::Setup,
                format!("two subscribers are named {name:?}"),
            ));
        }
        let first = events.entry(event.name).or_insert(event);
        if first.id != event.id {
            return Err(first.clash(event.rust_name));
        }
    }
    let is_known = |key: &&String| names.iter().any(|name| Config::same_name(key, name));
    if let Some(key) = config.subscribers.keys().find(|key| !is_known(key)) {
        let unknown = Error::unknown("subscriber", key, &names);
        return Err(Error::new(
            ErrorKind::Config,
            format!("subscribers.{}: {unknown}", key.escape_debug()),
        ));
    }
    let policy = |Subscription { name, event, settings, .. }: &Subscription| {
        let policy = config.subscriber_policy(name, settings)?;
        match policy
            .settings
            .broker_key()
            .filter(|_| policy.local || !brokered.contains(event.name))
        {
            None => Ok(policy),
            Some(key) => Err(Error::new(
                ErrorKind::Config,
                format!("subscribers.{name}.{key}: this subscriber is not on RabbitMQ"),
            )),
        }
    };
    subscriptions.iter().map(policy).collect()
}
