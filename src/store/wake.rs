//! Telling consumers that there is work, in this process and in others.
//!
//! Wakes only save time: a consumer that misses one finds the work at its next poll.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Shared;
use super::driver::Arg;
use super::lane::Lane;
use crate::bus::Message;
use crate::health::Severity;

/// A transaction that notifies holds a lock of the whole server while it commits. So publishers
/// never do, and one task announces for all of them, at most this often.
const ANNOUNCE_EVERY: Duration = Duration::from_millis(5);
/// An announcement waits this long if a consumer in this process has been woken too, whose claim
/// it would slow down.
const HEAD_START: Duration = Duration::from_millis(1);
/// The waits between wakes for an event in the application's transaction, whose commit is unseen.
const FIRST_ECHO: Duration = Duration::from_millis(2);
const LAST_ECHO: Duration = Duration::from_millis(256);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wake {
    /// Deliveries of this event have entered this lane.
    Arrival(Lane, String),
    Anything,
}

impl Wake {
    fn encode(&self) -> String {
        match self {
            Self::Arrival(lane, event) => format!("{lane} {event}"),
            Self::Anything => String::new(),
        }
    }

    #[cfg(feature = "postgres")]
    pub(super) fn decode(news: &str) -> Self {
        let arrival = news.split_once(' ').and_then(|(lane, event)| {
            Some(Self::Arrival(Lane::numbered(lane.parse().ok()?)?, event.to_owned()))
        });
        arrival.unwrap_or(Self::Anything)
    }

    fn for_messages<'a>(messages: impl Iterator<Item = &'a Message>) -> Vec<Self> {
        let arrivals: BTreeSet<_> =
            messages.map(|each| (Lane::first_of(&each.placement), &*each.event)).collect();
        arrivals.into_iter().map(|(lane, event)| Self::Arrival(lane, event.to_owned())).collect()
    }
}

/// Wakes that wait to be sent.
#[derive(Default)]
pub(super) struct Pending {
    wakes: Mutex<BTreeSet<Wake>>,
    added: Notify,
}

impl Pending {
    fn add(&self, wake: Wake) {
        self.wakes.lock().insert(wake);
        self.added.notify_one();
    }

    fn take(&self) -> BTreeSet<Wake> {
        std::mem::take(&mut self.wakes.lock())
    }
}

impl Shared {
    pub(super) fn wake(&self, wake: Wake) {
        self.hear(&wake);
        if self.connections.database.announce().is_some() {
            self.announcements.add(wake);
        }
    }

    /// Deliveries of these subscribers, by their ids, have entered these lanes.
    pub(super) fn wake_lanes(&self, mut lanes: Vec<(i64, Lane)>) {
        lanes.sort_unstable();
        lanes.dedup();
        let wakes: BTreeSet<_> = lanes
            .into_iter()
            .filter_map(|(subscriber, lane)| {
                let event = self.feed(subscriber)?.line.source.event.name;
                Some(Wake::Arrival(lane, event.to_owned()))
            })
            .collect();
        wakes.into_iter().for_each(|wake| self.wake(wake));
    }

    /// Acts on a wake in this process.
    pub(super) fn hear(&self, wake: &Wake) {
        let signals = &self.signals;
        // Only the store knows when a deferred delivery is due.
        let Wake::Arrival(
            lane @ (Lane::High | Lane::Normal | Lane::Low | Lane::Arriving | Lane::Suspect),
            event,
        ) = wake
        else {
            signals.wants_poll.store(true, Ordering::Relaxed);
            return signals.pump.notify_one();
        };
        for feed in self.feeds.iter().filter(|feed| feed.line.source.event.name == event) {
            feed.state.lock().lanes[*lane as usize].may_have_work = true;
            if *lane == Lane::Arriving { &signals.scheduler } else { &signals.pump }.notify_one();
        }
    }

    fn has_feed_for(&self, wake: &Wake) -> bool {
        let Wake::Arrival(_, event) = wake else { return false };
        self.feeds.iter().any(|feed| feed.line.source.event.name == event)
    }

    pub(super) fn wake_for<'a>(&self, messages: impl Iterator<Item = &'a Message>) {
        Wake::for_messages(messages).into_iter().for_each(|wake| self.wake(wake));
    }

    /// For messages that become visible when someone else commits.
    pub(super) fn wake_later_for(&self, messages: &[&Message]) {
        Wake::for_messages(messages.iter().copied())
            .into_iter()
            .for_each(|wake| self.echoes.add(wake));
    }

    pub(super) async fn announce_pending(&self) {
        let news: Vec<String> = self.announcements.take().iter().map(Wake::encode).collect();
        if let Some((announce, signature)) =
            self.connections.database.announce().filter(|_| !news.is_empty())
        {
            // A failure costs time and nothing else, and the lease task reports outages.
            let _ = self.connections.read(announce, &[Arg::Texts(&news), signature.into()]).await;
        }
    }
}

pub(super) async fn announce(shared: Arc<Shared>) {
    loop {
        shared.announcements.added.notified().await;
        if shared.announcements.wakes.lock().iter().all(|wake| shared.has_feed_for(wake)) {
            sleep(HEAD_START).await;
        }
        shared.announce_pending().await;
        sleep(ANNOUNCE_EVERY).await;
    }
}

pub(super) async fn echo(shared: Arc<Shared>) {
    loop {
        shared.echoes.added.notified().await;
        let (mut wakes, mut wait) = (BTreeSet::new(), FIRST_ECHO);
        while wait <= LAST_ECHO {
            wakes.extend(shared.echoes.take());
            let has_more = tokio::time::timeout(wait, shared.echoes.added.notified()).await.is_ok();
            if has_more {
                sleep(FIRST_ECHO).await;
            }
            wakes.iter().for_each(|wake| shared.wake(wake.clone()));
            wait = if has_more { FIRST_ECHO } else { wait * 2 };
        }
    }
}

pub(super) async fn listen(shared: Arc<Shared>) {
    const TASK: &str = "listen for new deliveries, so they are found by polling";
    let heard = |wake| {
        shared.tasks.succeeded(TASK);
        shared.hear(&wake);
    };
    loop {
        if let Err(error) = shared.connections.database.listen(&heard).await {
            shared.tasks.failed(TASK, Severity::Warning, &shared.connections.error(&error));
        }
        sleep(Duration::from_secs(1)).await;
    }
}
