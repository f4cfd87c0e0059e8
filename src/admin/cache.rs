//! Answers of the store, shared by all who look.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Error;

/// An answer is kept this many times as long as the quicker of the last two took. That bounds the
/// store's share of the work, and one stall changes nothing.
const LIFETIME_FACTOR: u32 = 250;
const SHORTEST_LIFETIME: Duration = Duration::from_secs(1);
const LONGEST_LIFETIME: Duration = Duration::from_secs(60);
/// How long a request waits for a new answer when there is an older one to give.
const LONGEST_WAIT: Duration = Duration::from_millis(250);
const MOST_KEYS: usize = 32;

pub(super) struct Cached<T> {
    pub(super) result: Result<T, Error>,
    pub(super) taken: Instant,
    took: Duration,
    expires: Instant,
}

impl<T> Cached<T> {
    /// Whether a page that has been polling all along could be showing it.
    fn is_recent(&self) -> bool {
        Instant::now() < self.expires + Duration::from_secs(5)
    }
}

type Latest<T> = Option<Arc<Cached<T>>>;

/// Runs at most one query for each key at a time.
pub(super) struct Cache<K, T> {
    /// A channel's sender lives as long as its query runs.
    slots: Mutex<HashMap<K, watch::Receiver<Latest<T>>>>,
}

impl<K, T> Default for Cache<K, T> {
    fn default() -> Self {
        Self { slots: Mutex::default() }
    }
}

impl<K: Eq + Hash + Default, T: Send + Sync + 'static> Cache<K, T> {
    pub(super) async fn get(
        &self,
        key: K,
        query: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Latest<T> {
        let mut slot = self.slot(key, query);
        let has_older = slot.borrow().is_some();
        let query_ends = async { while slot.changed().await.is_ok() {} };
        if has_older {
            let _ = tokio::time::timeout(LONGEST_WAIT, query_ends).await;
        } else {
            query_ends.await;
        }
        slot.borrow().clone()
    }

    /// The answer that a page which is open now would show. It starts no query.
    pub(super) fn peek(&self, key: &K) -> Latest<T> {
        let latest = self.slots.lock().get(key)?.borrow().clone();
        latest.filter(|cached| cached.is_recent())
    }

    pub(super) fn clear(&self) {
        self.slots.lock().clear();
    }

    fn slot(
        &self,
        key: K,
        query: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> watch::Receiver<Latest<T>> {
        let mut slots = self.slots.lock();
        let mut older = None;
        if let Some(slot) = slots.get(&key) {
            let is_running = slot.has_changed().is_ok();
            older.clone_from(&slot.borrow());
            if is_running || older.as_ref().is_some_and(|older| Instant::now() < older.expires) {
                return slot.clone();
            }
        } else if slots.len() >= MOST_KEYS {
            // The default key is the one that every page asks for.
            slots.retain(|key, _| *key == K::default());
        }
        let took_before = older.as_ref().filter(|it| it.result.is_ok()).map(|older| older.took);
        // Old figures must not stand in for new ones. An old error may, or every scrape during an
        // outage would wait for the store's timeout.
        let older = older.filter(|older| older.is_recent() || older.result.is_err());
        let (sender, slot) = watch::channel(older);
        slots.insert(key, slot.clone());
        // On a task of its own, so that it does not end with the request that began it.
        tokio::spawn(async move {
            let began = Instant::now();
            let result = query.await;
            let taken = Instant::now();
            let took = taken - began;
            let usual = took_before.filter(|_| result.is_ok()).unwrap_or_default().min(took);
            let lifetime = usual * LIFETIME_FACTOR;
            let expires = taken + lifetime.clamp(SHORTEST_LIFETIME, LONGEST_LIFETIME);
            sender.send_replace(Some(Arc::new(Cached { result, taken, took, expires })));
        });
        slot
    }
}
