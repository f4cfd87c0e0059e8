//! From a builder to a running host.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::handle::Parts;
use super::service::Services;
use super::{Builder, Handle, Host, shutdown};
use crate::bus::{Bus, Dependencies, Registration, Routes, Subscription, Wiring};
use crate::config::{Config, Policy, Settings, check_name};
use crate::error::{Error, ErrorKind};
use crate::queue::{Queue, Runtime};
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
        remotes,
    } = builder;
    let mut config = config.map_or_else(Config::from_env, Ok)?;
    config.validate()?;
    subscriptions.extend(Registration::discover(&discover)?);
    subscriptions.extend(remotes.outbox_relay(&config));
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

    let runtime = Runtime::current();
    let bus = Bus {
        routes: Arc::new(Routes::new(
            &config,
            &subscriptions,
            remotes.has_store(&config),
            remotes.brokered(&config)?,
            &runtime,
        )?),
    };
    let queues = queues
        .into_iter()
        .map(|(name, policy)| (name.clone(), Queue::new(&name, policy, &runtime)));
    let parts = Arc::new(Parts::new(config.shutdown.clone(), queues.collect(), bus, runtime));
    // From here on there are lines, and dropping the host on an error accounts for what is in them.
    let (report, finished) = oneshot::channel();
    let host = Host { handle: Handle { parts: Arc::clone(&parts) }, finished };

    let clock: WallClock = wall_clock.unwrap_or_else(|| Arc::new(wall_time));
    let ticker = |(name, schedule): (String, _)| {
        Ticker::new(schedule, Arc::clone(parts.bus.routes.subscriber(&name)?), &clock).map(Arc::new)
    };
    let tickers = schedules.into_iter().map(ticker).collect::<Result<Vec<_>, _>>()?;

    remotes.open(&config, &parts.bus.routes).await?;
    let mut dependencies = Dependencies::default();
    providers.into_iter().try_for_each(|provide| provide(&host, &mut dependencies))?;
    let dependencies = Arc::new(dependencies);
    for subscription in subscriptions {
        let handler = (subscription.make_handler)(&dependencies)?;
        let wiring = Wiring { handler, queue: host.queue(), bus: host.bus() };
        parts.bus.routes.subscriber(&subscription.name)?.source.wire(wiring);
    }

    let watched = Arc::downgrade(&parts);
    parts.runtime.start_pulse(move || watched.upgrade().is_some_and(|parts| parts.is_busy()))?;
    parts.open(tickers, config.store.consume);
    let services = Services::start(services, &host);
    tokio::spawn(async move { report.send(shutdown::conduct(&parts, services).await) });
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
