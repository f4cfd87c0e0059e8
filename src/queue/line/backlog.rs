//! The order in which waiting work starts: priorities, keys, delays and uniqueness.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque, hash_map};
use std::sync::Arc;

use tokio::time::Instant;

use super::{Entry, Pool, Priority};

/// How often a priority is passed over before it gets a turn.
const MOST_PASSES: u8 = 16;

/// Where to look for a waiting job that has a handle.
#[derive(Clone, Debug, Default)]
pub(crate) struct Whereabouts {
    pub(crate) key: Option<Arc<str>>,
    pub(crate) priority: Priority,
}

type DeferredKey = (Instant, u64);

/// What every item writes comes first, as in the state that holds this.
#[repr(C)]
pub(super) struct Backlog<T> {
    len: usize,
    /// How many items hold a ticket of each [`Pool`].
    tickets: [usize; 2],
    /// Free to start, for each priority. Each keyed item here holds its key.
    ready: [VecDeque<Entry<T>>; 3],
    passed_over: [u8; 3],
    /// Keys that are held, each with the work that waits for it.
    keys: HashMap<Arc<str>, VecDeque<Entry<T>>>,
    deferred: BTreeMap<DeferredKey, Entry<T>>,
    /// Deferred work by the id of its handle.
    watched: HashMap<u64, DeferredKey>,
    unique: HashSet<Arc<str>>,
    deferrals: u64,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self {
            ready: Default::default(),
            passed_over: [0; 3],
            keys: HashMap::new(),
            deferred: BTreeMap::new(),
            watched: HashMap::new(),
            unique: HashSet::new(),
            deferrals: 0,
            len: 0,
            tickets: [0; 2],
        }
    }
}

impl<T> Backlog<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn tickets(&self, pool: Pool) -> usize {
        self.tickets[pool as usize]
    }

    #[inline]
    pub(super) fn has_ready(&self) -> bool {
        self.ready.iter().any(|level| !level.is_empty())
    }

    #[inline]
    pub(super) fn has_normal(&self) -> bool {
        !self.ready[Priority::Normal as usize].is_empty()
    }

    pub(super) fn holds_unique(&self, unique: &str) -> bool {
        self.unique.contains(unique)
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.deferred.first_key_value().map(|((due, _), _)| *due)
    }

    /// Takes in what came through the channel.
    #[inline]
    pub(super) fn extend_plain(&mut self, entries: impl ExactSizeIterator<Item = Entry<T>>) {
        self.len += entries.len();
        self.tickets[Pool::Capacity as usize] += entries.len();
        self.ready[Priority::Normal as usize].extend(entries);
    }

    pub(super) fn insert(&mut self, mut entry: Entry<T>, due: Option<Instant>) {
        self.len += 1;
        if let Some(pool) = entry.pool {
            self.tickets[pool as usize] += 1;
        }
        if let Some(unique) = entry.unique() {
            self.unique.insert(Arc::clone(unique));
        }
        let Some(due) = due else { return self.line_up(entry) };
        self.deferrals += 1;
        if let Some(watch) = entry.watch() {
            self.watched.insert(watch.id(), (due, self.deferrals));
        }
        entry.controls.get_or_insert_default().due = Some(due);
        self.deferred.insert((due, self.deferrals), entry);
    }

    /// Lines up the deferred work that has fallen due, at most `limit` items of it.
    pub(super) fn promote(&mut self, now: Instant, limit: usize) {
        for _ in 0..limit {
            let Some(first) = self.deferred.first_entry().filter(|first| first.key().0 <= now)
            else {
                return;
            };
            let entry = first.remove();
            if let Some(watch) = entry.watch() {
                self.watched.remove(&watch.id());
            }
            self.line_up(entry);
        }
    }

    /// Moves the next item to start into `place`.
    #[inline]
    pub(super) fn pop_into<'a>(
        &mut self,
        place: &'a mut Option<Entry<T>>,
    ) -> Option<&'a mut Entry<T>> {
        let [high, _, low] = &self.ready;
        let level = if high.is_empty() && low.is_empty() {
            Priority::Normal as usize
        } else {
            self.next_level()
        };
        *place = self.ready[level].pop_front();
        let entry = place.as_mut()?;
        self.forget(entry);
        Some(entry)
    }

    /// Passes the key of an item that has ended to the next that waits for it.
    ///
    /// That one goes to the back of the line, so a key with a deep backlog starves no other.
    #[inline]
    pub(super) fn release_key(&mut self, ended: &Entry<T>) {
        let Some(key) = ended.key() else { return };
        if let hash_map::Entry::Occupied(mut held) = self.keys.entry(Arc::clone(key)) {
            match held.get_mut().pop_front() {
                Some(next) => self.ready[next.priority() as usize].push_back(next),
                None => drop(held.remove()),
            }
        }
    }

    /// Takes out the waiting job whose handle has this id.
    pub(super) fn remove(&mut self, id: u64, place: &Whereabouts) -> Option<Entry<T>> {
        let (mut entry, holds_key) = if let Some(key) = self.watched.remove(&id) {
            let entry = self.deferred.remove(&key)?;
            let is_retry = entry.last_failure().is_some();
            (entry, is_retry)
        } else {
            let followers = place.key.as_ref().and_then(|key| self.keys.get_mut(key));
            match followers.and_then(|followers| remove_from(followers, id)) {
                Some(entry) => (entry, false),
                None => (remove_from(&mut self.ready[place.priority as usize], id)?, true),
            }
        };
        if holds_key {
            self.release_key(&entry);
        }
        self.forget(&mut entry);
        Some(entry)
    }

    /// Takes out the ready items that `matches` picks. They must have no key.
    #[cfg(any(feature = "sqlite", feature = "postgres", feature = "rabbitmq"))]
    pub(super) fn remove_ready(&mut self, matches: impl Fn(&T) -> bool) -> Vec<Entry<T>> {
        let mut removed = Vec::new();
        for level in &mut self.ready {
            let (picked, kept): (VecDeque<_>, _) =
                level.drain(..).partition(|entry| matches(&entry.item));
            *level = kept;
            removed.extend(picked);
        }
        removed.iter_mut().for_each(|entry| self.forget(entry));
        removed
    }

    /// Everything, with the items of each key in their order.
    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry<T>> {
        let (retries, delayed): (Vec<_>, Vec<_>) =
            self.deferred.into_values().partition(|entry| entry.last_failure().is_some());
        let ready = self.ready.into_iter().flatten();
        retries.into_iter().chain(ready).chain(self.keys.into_values().flatten()).chain(delayed)
    }

    #[cfg(feature = "testing")]
    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry<T>> {
        self.ready.iter().chain(self.keys.values()).flatten().chain(self.deferred.values())
    }

    fn line_up(&mut self, entry: Entry<T>) {
        // A retry has held its key since its first attempt.
        if let Some(key) = entry.key().filter(|_| entry.last_failure().is_none()) {
            match self.keys.entry(Arc::clone(key)) {
                hash_map::Entry::Occupied(held) => return held.into_mut().push_back(entry),
                hash_map::Entry::Vacant(free) => drop(free.insert(VecDeque::new())),
            }
        }
        self.ready[entry.priority() as usize].push_back(entry);
    }

    fn next_level(&mut self) -> usize {
        let waits = |level: &usize| !self.ready[*level].is_empty();
        let overdue = (0..3).filter(waits).find(|&level| self.passed_over[level] >= MOST_PASSES);
        let chosen = overdue.or_else(|| (0..3).find(waits)).unwrap_or_default();
        for level in 0..3 {
            if level == chosen || self.ready[level].is_empty() {
                self.passed_over[level] = 0;
            } else if level > chosen {
                self.passed_over[level] = self.passed_over[level].saturating_add(1);
            }
        }
        chosen
    }

    #[inline]
    fn forget(&mut self, entry: &mut Entry<T>) {
        self.len -= 1;
        if let Some(pool) = entry.pool {
            self.tickets[pool as usize] -= 1;
        }
        if let Some(unique) = entry.controls.as_mut().and_then(|c| c.placement.unique.take()) {
            self.unique.remove(&unique);
        }
    }
}

/// Searches from both ends, since it is mostly the oldest or the newest work that is cancelled.
fn remove_from<T>(entries: &mut VecDeque<Entry<T>>, id: u64) -> Option<Entry<T>> {
    let len = entries.len();
    let index = (0..len.div_ceil(2))
        .flat_map(|step| [step, len - 1 - step])
        .find(|&index| entries[index].watch().is_some_and(|watch| watch.id() == id))?;
    entries.remove(index)
}
