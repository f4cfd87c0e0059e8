//! The order in which waiting work starts: priorities, keys, delays and uniqueness.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque, hash_map};
use std::sync::Arc;

use tokio::time::Instant;

use super::{Entry, Limit};
use crate::work::Priority;

/// How often a priority is passed over before it gets a turn.
const MOST_PASSES: u8 = 16;

/// Where to look for a waiting job that has a handle.
#[derive(Clone, Debug)]
pub(crate) struct Locator {
    pub(crate) key: Option<Arc<str>>,
    pub(crate) priority: Priority,
}

type DeferredKey = (Instant, u64);

/// Fields written for every item come first, as they do in `State`.
#[repr(C)]
pub(super) struct WaitingItems<T> {
    len: usize,
    /// How many items hold a permit of each [`Limit`].
    permits: [usize; 2],
    /// Free to start, for each priority. Each keyed item here holds its key.
    ready: [VecDeque<Entry<T>>; 3],
    passed_over: [u8; 3],
    /// Keys that are held, each with the work that waits for it.
    keys: HashMap<Arc<str>, VecDeque<Entry<T>>>,
    deferred: BTreeMap<DeferredKey, Entry<T>>,
    /// Deferred work by the id of its handle.
    by_handle: HashMap<u64, DeferredKey>,
    unique: HashSet<Arc<str>>,
    deferrals: u64,
}

impl<T> Default for WaitingItems<T> {
    fn default() -> Self {
        Self {
            ready: Default::default(),
            passed_over: [0; 3],
            keys: HashMap::new(),
            deferred: BTreeMap::new(),
            by_handle: HashMap::new(),
            unique: HashSet::new(),
            deferrals: 0,
            len: 0,
            permits: [0; 2],
        }
    }
}

impl<T> WaitingItems<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The items that are not yet due.
    pub(super) fn deferred(&self) -> usize {
        self.deferred.len()
    }

    pub(super) fn waiting(&self) -> usize {
        self.len - self.deferred.len()
    }

    pub(super) fn permits(&self, limit: Limit) -> usize {
        self.permits[limit as usize]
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

    /// Adds what came through the channel.
    #[inline]
    pub(super) fn extend_plain(&mut self, entries: impl ExactSizeIterator<Item = Entry<T>>) {
        self.len += entries.len();
        self.permits[Limit::Capacity as usize] += entries.len();
        self.ready[Priority::Normal as usize].extend(entries);
    }

    pub(super) fn insert(&mut self, mut entry: Entry<T>, due: Option<Instant>) {
        self.len += 1;
        if let Some(limit) = entry.limit {
            self.permits[limit as usize] += 1;
        }
        if let Some(unique) = entry.unique() {
            self.unique.insert(Arc::clone(unique));
        }
        let Some(due) = due else { return self.make_ready(entry) };
        self.deferrals += 1;
        if let Some(completion) = entry.completion() {
            self.by_handle.insert(completion.id(), (due, self.deferrals));
        }
        entry.controls.get_or_insert_default().due = Some(due);
        self.deferred.insert((due, self.deferrals), entry);
    }

    /// Moves the deferred work that has fallen due to the back of the backlog, at most `limit`
    /// items of it.
    pub(super) fn promote(&mut self, now: Instant, limit: usize) {
        for _ in 0..limit {
            let Some(first) = self.deferred.first_entry().filter(|first| first.key().0 <= now)
            else {
                return;
            };
            let entry = first.remove();
            if let Some(completion) = entry.completion() {
                self.by_handle.remove(&completion.id());
            }
            self.make_ready(entry);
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
    /// That one goes to the back of the backlog, so a key with a deep backlog starves no other.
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
    pub(super) fn remove(&mut self, id: u64, locator: &Locator) -> Option<Entry<T>> {
        let (mut entry, holds_key) = if let Some(key) = self.by_handle.remove(&id) {
            let entry = self.deferred.remove(&key)?;
            let is_retry = entry.last_failure().is_some();
            (entry, is_retry)
        } else {
            let followers = locator.key.as_ref().and_then(|key| self.keys.get_mut(key));
            match followers.and_then(|followers| remove_from(followers, id)) {
                Some(entry) => (entry, false),
                None => (remove_from(&mut self.ready[locator.priority as usize], id)?, true),
            }
        };
        if holds_key {
            self.release_key(&entry);
        }
        self.forget(&mut entry);
        Some(entry)
    }

    /// Everything, with the items of each key in their order.
    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry<T>> {
        let (retries, delayed): (Vec<_>, Vec<_>) =
            self.deferred.into_values().partition(|entry| entry.last_failure().is_some());
        let ready = self.ready.into_iter().flatten();
        retries.into_iter().chain(ready).chain(self.keys.into_values().flatten()).chain(delayed)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry<T>> {
        self.ready.iter().chain(self.keys.values()).flatten().chain(self.deferred.values())
    }

    fn make_ready(&mut self, entry: Entry<T>) {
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
        if let Some(limit) = entry.limit {
            self.permits[limit as usize] -= 1;
        }
        if let Some(unique) = entry.controls.as_mut().and_then(|c| c.placement.unique.take()) {
            self.unique.remove(&unique);
        }
    }
}

/// Searches from both ends, since it is mostly the oldest or the newest work that is cancelled.
fn remove_from<T>(entries: &mut VecDeque<Entry<T>>, id: u64) -> Option<Entry<T>> {
    let len = entries.len();
    let index = (0..len.div_ceil(2)).flat_map(|step| [step, len - 1 - step]).find(|&index| {
        entries[index].completion().is_some_and(|completion| completion.id() == id)
    })?;
    entries.remove(index)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::engine::Controls;
    use crate::work::Placement;

    fn entry(item: u32, priority: Priority, key: Option<&str>) -> Entry<u32> {
        let placement = Placement { priority, key: key.map(Arc::from), ..Placement::default() };
        Entry::new(item, Controls::placed(&placement), None)
    }

    fn pop(backlog: &mut WaitingItems<u32>) -> Option<Entry<u32>> {
        let mut slot = None;
        backlog.pop_into(&mut slot);
        slot
    }

    #[test]
    fn a_low_priority_starts_after_it_is_passed_over_16_times() {
        let mut backlog = WaitingItems::default();
        backlog.insert(entry(99, Priority::Low, None), None);
        (0..20).for_each(|item| backlog.insert(entry(item, Priority::High, None), None));
        let order = std::iter::from_fn(|| pop(&mut backlog)).map(|entry| entry.item);
        assert!(order.eq((0..16).chain([99]).chain(16..20)));
    }

    #[test]
    fn deferred_work_waits_for_its_time_and_then_for_its_key() {
        let (mut backlog, due) = (WaitingItems::default(), Instant::now() + Duration::from_secs(1));
        backlog.insert(entry(1, Priority::High, Some("k")), Some(due));
        backlog.insert(entry(0, Priority::Low, Some("k")), None);
        backlog.promote(due - Duration::from_nanos(1), 9);
        assert_eq!((backlog.waiting(), backlog.deferred()), (1, 1));
        backlog.promote(due, 9);
        assert_eq!((backlog.waiting(), backlog.deferred()), (2, 0));
        let holder = pop(&mut backlog).unwrap();
        assert!(holder.item == 0 && !backlog.has_ready());
        backlog.release_key(&holder);
        assert_eq!(pop(&mut backlog).unwrap().item, 1);
    }
}
