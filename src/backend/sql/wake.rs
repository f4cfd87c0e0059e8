//! Telling consumers that there is work, in this process and in others.
//!
//! Wakes only save time: a consumer that misses one finds the work at its next poll.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::connections::Connections;
use super::driver::Arg;
use super::feed::Feeds;
use super::keys::Entered;
use super::state::RowState;
use crate::backend::monitor::{Monitor, Severity};
use crate::event::Message;

/// A transaction that notifies holds a lock of the whole server while it commits. So publishers
/// never do, and one task announces for all of them, at most this often.
const ANNOUNCE_EVERY: Duration = Duration::from_millis(5);
/// An announcement waits this long if a consumer in this process has been woken too, whose claim
/// it would slow down.
const HEAD_START: Duration = Duration::from_millis(1);
/// The waits between wakes for an event in the application's transaction, whose commit is unseen.
const FIRST_REPEAT: Duration = Duration::from_millis(2);
const LAST_REPEAT: Duration = Duration::from_millis(256);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wake {
    /// Deliveries of this event have entered this state.
    Arrival(RowState, String),
    Anything,
}

impl Wake {
    fn encode(&self) -> String {
        match self {
            Self::Arrival(state, event) => format!("{state} {event}"),
            Self::Anything => String::new(),
        }
    }

    fn decode(notification: &str) -> Self {
        let arrival = notification.split_once(' ').and_then(|(state, event)| {
            Some(Self::Arrival(RowState::from_number(state.parse().ok()?)?, event.to_owned()))
        });
        arrival.unwrap_or(Self::Anything)
    }
}

/// Wakes that wait to be sent.
#[derive(Default)]
struct PendingWakes {
    wakes: Mutex<HashSet<Wake>>,
    added: Notify,
}

impl PendingWakes {
    fn add(&self, wake: Wake) {
        self.wakes.lock().insert(wake);
        self.added.notify_one();
    }

    fn take(&self) -> HashSet<Wake> {
        std::mem::take(&mut self.wakes.lock())
    }
}

pub(super) struct Wakes {
    feeds: Arc<Feeds>,
    connections: Connections,
    announcements: PendingWakes,
    repeats: PendingWakes,
}

impl Wakes {
    pub(super) fn new(feeds: Arc<Feeds>, connections: Connections) -> Self {
        let (announcements, repeats) = Default::default();
        Self { feeds, connections, announcements, repeats }
    }

    pub(super) fn wake(&self, wake: Wake) {
        self.wake_here(&wake);
        if self.connections.database.announce().is_some() {
            self.announcements.add(wake);
        }
    }

    pub(super) fn wake_entered(&self, mut entered: Entered) {
        entered.dedup();
        let arrival = |(subscriber, state)| {
            Some((state, self.feeds.get(subscriber)?.inbox.event_type().name))
        };
        let arrivals: HashSet<_> = entered.into_iter().filter_map(arrival).collect();
        arrivals
            .into_iter()
            .for_each(|(state, event)| self.wake(Wake::Arrival(state, event.to_owned())));
    }

    pub(super) fn wake_for<'a>(&self, messages: impl IntoIterator<Item = &'a Message>) {
        let mut arrivals = Vec::new();
        for arrival in
            messages.into_iter().map(|it| (RowState::first_of(it.placement()), &*it.event))
        {
            if !arrivals.contains(&arrival) {
                arrivals.push(arrival);
                self.wake(Wake::Arrival(arrival.0, arrival.1.to_owned()));
            }
        }
    }

    /// For a message that becomes visible when the application commits.
    pub(super) fn wake_later_for(&self, message: &Message) {
        self.repeats
            .add(Wake::Arrival(RowState::first_of(message.placement()), message.event.to_string()));
    }

    pub(super) fn wake_here(&self, wake: &Wake) {
        let notifiers = &self.feeds.notifiers;
        let (state, event) = match wake {
            Wake::Arrival(state, event) if RowState::POLLED.contains(state) => (*state, event),
            // Only the store knows when a deferred delivery is due.
            _ => {
                notifiers.wants_poll.store(true, Ordering::Relaxed);
                return notifiers.claimer.notify_one();
            }
        };
        for feed in self.feeds.all.iter().filter(|feed| feed.inbox.event_type().name == event) {
            feed.state.lock().cursors[state].may_have_work = true;
            if state == RowState::Arriving { &notifiers.scheduler } else { &notifiers.claimer }
                .notify_one();
        }
    }

    fn has_feed_for(&self, wake: &Wake) -> bool {
        let Wake::Arrival(_, event) = wake else { return false };
        self.feeds.all.iter().any(|feed| feed.inbox.event_type().name == event)
    }

    pub(super) async fn announce_pending(&self) {
        let notification: Vec<String> =
            self.announcements.take().iter().map(Wake::encode).collect();
        if let Some((announce, signature)) =
            self.connections.database.announce().filter(|_| !notification.is_empty())
        {
            // A failure costs time and nothing else, and the lease reports outages.
            let _ = self
                .connections
                .read(announce, &[Arg::Texts(&notification), signature.into()])
                .await;
        }
    }

    pub(super) async fn announce(self: Arc<Self>) {
        loop {
            self.announcements.added.notified().await;
            if self.announcements.wakes.lock().iter().all(|wake| self.has_feed_for(wake)) {
                sleep(HEAD_START).await;
            }
            self.announce_pending().await;
            sleep(ANNOUNCE_EVERY).await;
        }
    }

    pub(super) async fn repeat(self: Arc<Self>) {
        loop {
            self.repeats.added.notified().await;
            let (mut wakes, mut wait) = (HashSet::new(), FIRST_REPEAT);
            while wait <= LAST_REPEAT {
                wakes.extend(self.repeats.take());
                let has_more =
                    tokio::time::timeout(wait, self.repeats.added.notified()).await.is_ok();
                if has_more {
                    sleep(FIRST_REPEAT).await;
                }
                wakes.iter().for_each(|wake| self.wake(wake.clone()));
                wait = if has_more { FIRST_REPEAT } else { wait * 2 };
            }
        }
    }

    pub(super) async fn listen(self: Arc<Self>, monitor: Arc<Monitor>) {
        const TASK: &str = "listen for new deliveries, so they are found by polling";
        let heard = |notification: &str| {
            monitor.succeeded(TASK);
            self.wake_here(&Wake::decode(notification));
        };
        loop {
            if let Err(error) = self.connections.database.listen(&heard).await {
                monitor.failed(TASK, Severity::Warning, self.connections.describe(&error));
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}
