//! Dead letters in memory.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use crate::event::{Cursor, ErrorGroup, EventId, FailureRecord, Filter, GroupCounter};

/// The most that payloads and errors may take up in all.
const MOST_BYTES: usize = 64 << 20;

pub(super) struct DeadLetters {
    most_records: usize,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    records: BTreeMap<Cursor, FailureRecord>,
    by_id: BTreeSet<(EventId, Cursor)>,
    bytes: usize,
    serial: i64,
    evicted: u64,
}

impl Kept {
    fn remove(&mut self, cursor: Cursor) -> Option<FailureRecord> {
        let record = self.records.remove(&cursor)?;
        self.by_id.remove(&(record.id, cursor));
        self.bytes -= size(&record);
        Some(record)
    }

    /// Oldest first.
    fn matching(&self, filter: &Filter) -> Vec<Cursor> {
        let is_match = |cursor: &Cursor| filter.matches(&self.records[cursor]);
        match filter.id.zip(self.records.keys().next()) {
            Some((id, &oldest)) => {
                let of_event =
                    self.by_id.range((id, oldest)..).take_while(|(other, _)| *other == id);
                of_event.map(|(_, cursor)| *cursor).filter(is_match).collect()
            }
            None => self.records.keys().copied().filter(is_match).collect(),
        }
    }
}

fn size(record: &FailureRecord) -> usize {
    let optional = [&record.payload, &record.key].into_iter().flatten();
    record.error.len() + optional.map(String::len).sum::<usize>()
}

impl DeadLetters {
    pub(super) fn new(most_records: usize) -> Self {
        Self { most_records, kept: Mutex::default() }
    }

    /// Keeps a record that has been logged, unless the `to_come` after it would evict it anyway.
    pub(super) fn keep_unless_evicted(
        &self,
        to_come: usize,
        record: impl FnOnce() -> FailureRecord,
    ) {
        if to_come < self.most_records {
            self.keep(record());
        } else {
            self.kept.lock().evicted += 1;
        }
    }

    /// Evicts the oldest if it must.
    fn keep(&self, mut record: FailureRecord) {
        let mut kept = self.kept.lock();
        kept.serial += 1;
        // The system's clock may step back; the order must not.
        let newest =
            kept.records.keys().next_back().map_or(record.cursor.time, |cursor| cursor.time);
        record.cursor = Cursor { time: record.cursor.time.max(newest), serial: kept.serial };
        kept.bytes += size(&record);
        kept.by_id.insert((record.id, record.cursor));
        kept.records.insert(record.cursor, record);
        while kept.records.len() > 1
            && (kept.records.len() > self.most_records || kept.bytes > MOST_BYTES)
            && let Some(&oldest) = kept.records.keys().next()
        {
            kept.remove(oldest);
            kept.evicted += 1;
        }
    }

    pub(super) fn list(&self, filter: &Filter, limit: usize) -> Vec<FailureRecord> {
        let kept = self.kept.lock();
        kept.records
            .values()
            .rev()
            .filter(|record| filter.matches(record))
            .take(limit)
            .cloned()
            .collect()
    }

    pub(super) fn groups(&self, filter: &Filter) -> Vec<ErrorGroup> {
        let mut groups = GroupCounter::default();
        self.kept
            .lock()
            .records
            .values()
            .filter(|it| filter.matches(it))
            .for_each(|it| groups.add(it));
        groups.into_groups()
    }

    /// Oldest first.
    pub(super) fn cursors(&self, filter: &Filter) -> Vec<Cursor> {
        self.kept.lock().matching(filter)
    }

    pub(super) fn get(&self, cursor: Cursor) -> Option<FailureRecord> {
        self.kept.lock().records.get(&cursor).cloned()
    }

    /// Whether it was still there.
    pub(super) fn remove(&self, cursor: Cursor) -> bool {
        self.kept.lock().remove(cursor).is_some()
    }

    /// Removes the dead letters that one run of a record stands for: one for each subscriber, with
    /// the same payload or else the oldest.
    pub(super) fn forget(&self, filter: &Filter, payload: &str) {
        let mut kept = self.kept.lock();
        let mut cursors = kept.matching(filter);
        cursors.sort_by_key(|cursor| kept.records[cursor].payload.as_deref() != Some(payload));
        let mut subscribers = BTreeSet::new();
        cursors.retain(|cursor| subscribers.insert(kept.records[cursor].subscriber.clone()));
        cursors.into_iter().for_each(|cursor| drop(kept.remove(cursor)));
    }

    pub(super) fn discard(&self, filter: &Filter) -> u64 {
        let mut kept = self.kept.lock();
        kept.matching(filter).into_iter().filter_map(|cursor| kept.remove(cursor)).count() as u64
    }

    pub(super) fn evicted(&self) -> u64 {
        self.kept.lock().evicted
    }
}
