//! From a builder to a running host.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::inner::HostInner;
use super::service::Services;
use super::{Builder, Handle, Host, shutdown};
use crate::bus::{Bus, Dependencies, Registration, Subscription};
use crate::config::{Config, Policy, Settings, check_name};
use crate::engine::Runtime;
use crate::error::{Error, ErrorKind};
use crate::queue::Queue;
use crate::schedule::{Ticker, WallClock};
use crate::work::wall_time;

pub(super) async fn start(builder: Builder) -> Result<Host, Error> {
    let Builder {
        config,
        queues,
        mut subscriptions,
        discover,
        providers,
        schedules,
        services,
        wall_clock,
        backends,
    } = builder;
    let mut config = config.map_or_else(Config::from_env, Ok)?;
    config.validate()?;
    subscriptions.extend(Registration::discover(&discover)?);
    subscriptions
        .extend(backends.has_outbox(&config).then(|| Subscription::of_outbox(&config.rabbitmq)));
    config.warnings().iter().for_each(|warning| tracing::warn!(target: "sidework", "{warning}"));
    config.adopt_spellings(
        &Vec::from_iter(queues.iter().map(|(name, _)| name.as_str())),
        &Vec::from_iter(subscriptions.iter().map(|each| each.name.as_str())),
    );
    let queues = queue_policies(&config, queues)?;
    if let Some(Subscription { name, .. }) =
        subscriptions.iter().find(|each| queues.iter().any(|(queue, _)| *queue == each.name))
    {
        return Err(Error::new(
            ErrorKind::Setup,
            format!("a queue and a subscriber are both named {name:?}"),
        ));
    }
    Services::check(&services)?;

    let runtime = Runtime::current(crate::new_meter);
    let bus = Bus::new(&config, &subscriptions, &backends, &runtime)?;
    let queues = queues
        .into_iter()
        .map(|(name, policy)| (name.clone(), Queue::new(&name, policy, &runtime)));
    let inner = Arc::new(HostInner::new(config.shutdown.clone(), queues.collect(), bus, runtime));
    // From here on there are executors, and dropping the host on an error accounts for what is in
    // them.
    let (report, finished) = oneshot::channel();
    let host = Host { handle: Handle { inner: Arc::clone(&inner) }, finished };

    let clock: WallClock = wall_clock.unwrap_or_else(|| Arc::new(wall_time));
    let ticker = |(name, schedule): (String, _)| {
        Ticker::new(schedule, inner.bus.0.inboxes[&name].clone(), &clock).map(Arc::new)
    };
    let tickers = schedules.into_iter().map(ticker).collect::<Result<Vec<_>, _>>()?;

    let inboxes = inner.bus.0.inboxes.values().cloned().collect();
    let remotes = backends.open(&config, inner.runtime.host, inboxes).await?;
    inner.bus.0.router.remotes.get_or_init(|| remotes);
    let mut dependencies = Dependencies::default();
    providers.into_iter().try_for_each(|provide| provide(&host, &mut dependencies))?;
    let dependencies = Arc::new(dependencies);
    for subscription in subscriptions {
        subscription.connect(&dependencies, host.queue(), &inner.bus)?;
    }

    let watched = Arc::downgrade(&inner);
    inner.runtime.start_watchdog(move || watched.upgrade().is_some_and(|inner| inner.is_busy()))?;
    inner.open(tickers);
    let services = Services::start(services, &host);
    tokio::spawn(async move { report.send(shutdown::run(&inner, services).await) });
    Ok(host)
}

/// The default queue, those named in code, and those that only the configuration names.
fn queue_policies(
    config: &Config,
    in_code: Vec<(String, Settings)>,
) -> Result<Vec<(String, Policy)>, Error> {
    let mut queues = BTreeMap::new();
    for (name, settings) in in_code {
        if queues.contains_key(&name) {
            return Err(Error::new(ErrorKind::Setup, format!("two queues are named {name:?}")));
        }
        queues.insert(name, settings);
    }
    queues.entry(Queue::DEFAULT_NAME.to_owned()).or_default();
    for key in config.queues.keys() {
        if !queues.keys().any(|name| Config::same_name(key, name)) {
            queues.insert(key.clone(), Settings::new());
        }
    }
    let policy = |(name, settings): (String, Settings)| {
        check_name("queue", &name)?;
        let policy = config.queue_policy(&name, &settings)?;
        Ok((name, policy))
    };
    queues.into_iter().map(policy).collect()
}
