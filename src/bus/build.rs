//! From subscriptions to a bus with an inbox for each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use super::settle::Settler;
use super::{Bus, BusInner, Subscription};
use crate::backend::memory::{Failures, Memory};
use crate::backend::{Inbox, Router, Setup};
use crate::config::{Config, Policy, check_name};
use crate::engine::Runtime;
use crate::error::{Error, ErrorKind};

impl Bus {
    /// Its router has no remote backends yet, and its inboxes no handlers.
    pub(crate) fn new(
        config: &Config,
        subscriptions: &[Subscription],
        setup: &Setup,
        runtime: &Arc<Runtime>,
    ) -> Result<Self, Error> {
        setup.check(config)?;
        let policies = check(config, subscriptions, &setup.brokered)?;
        let failures = Arc::new(Failures::new(config.bus.max_dead_letters));
        let inbox = |(Subscription { name, event, .. }, policy): (&Subscription, Policy)| {
            let is_leased =
                !policy.local && (setup.has_store(config) || setup.brokered.contains(&event.name));
            let in_memory = (!is_leased).then(|| Arc::clone(&failures));
            let settler = Settler { subscriber: name.clone(), event_type: *event, in_memory };
            let settle = Box::new(move |entry: &_, outcome: &_| settler.settle(entry, outcome));
            Inbox::new(name, policy, *event, is_leased, settle, runtime)
        };
        let inboxes: Vec<_> = subscriptions.iter().zip(policies).map(inbox).collect();
        Ok(Self(Arc::new(BusInner {
            config: config.bus.clone(),
            inboxes: inboxes.iter().map(|it| (it.name().to_owned(), it.clone())).collect(),
            event_types: subscriptions.iter().map(|it| (it.event.name, it.event)).collect(),
            router: Router {
                memory: Arc::new(Memory::new(inboxes, failures, config.bus.stall_timeout)),
                remotes: OnceLock::new(),
            },
            host: runtime.host,
            closed: Default::default(),
            halted: Default::default(),
            unheard: Default::default(),
            warned_of: Default::default(),
        })))
    }
}

/// Finds every mistake before the first inbox is made, and gives each subscriber's policy.
fn check(
    config: &Config,
    subscriptions: &[Subscription],
    brokered: &[&str],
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
            .filter(|_| policy.local || !brokered.contains(&event.name))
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
