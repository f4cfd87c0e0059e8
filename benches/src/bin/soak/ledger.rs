//! What was acknowledged and what was handled, in a file that outlives `kill -9`.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sidework::FailureRecord;

use crate::ping::{Ping, key_of, publisher_of};
use crate::worker::SUBSCRIBERS;

/// An entry is eight bytes: an event's number, and in its lowest two bits one of these.
pub const ACKNOWLEDGED: u64 = SUBSCRIBERS.len() as u64;
const ENTRY: usize = 8;

/// All processes append to one file. Each entry is one write, so none is torn or mixed.
pub struct Pen(File);

impl Pen {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self(OpenOptions::new().create(true).append(true).open(folder.join("ledger"))?))
    }

    /// `what` is [`ACKNOWLEDGED`], or the index of the subscriber that has handled the event.
    pub fn note(&self, number: u64, what: u64) -> std::io::Result<()> {
        (&self.0).write_all(&(number << 2 | what).to_le_bytes())
    }
}

pub struct Ledger {
    path: PathBuf,
    read_to: u64,
    /// How often each thing was noted of each event.
    events: HashMap<u64, [u16; SUBSCRIBERS.len() + 1]>,
    acknowledged: u64,
    /// The first run of each delivery with a key, in order: its event and its subscriber.
    keyed_runs: Vec<(u64, u64)>,
    /// Publishers above this one came after [`Self::expect_no_repeats`].
    last_harmed: u64,
}

pub struct Audit {
    /// Deliveries of acknowledged events that were neither handled nor kept as dead letters.
    pub lost: u64,
    /// Those that were kept and not handled.
    pub dead: u64,
    /// Runs of a delivery after its first success.
    pub repeats: u64,
    /// Those of events that were published once SIGTERM was the only fault. An earlier event may
    /// have been stored twice, when a cut lost the answer to its publish.
    pub graceful_repeats: u64,
    /// Deliveries that first ran after a later one of their key and publisher.
    pub overtaken: u64,
}

impl Ledger {
    pub fn new(folder: &Path) -> Self {
        Self {
            path: folder.join("ledger"),
            read_to: 0,
            events: HashMap::new(),
            acknowledged: 0,
            keyed_runs: Vec::new(),
            last_harmed: u64::MAX,
        }
    }

    /// From here on, processes end only gracefully. None may be running.
    pub fn expect_no_repeats(&mut self) -> Result<()> {
        self.read()?;
        self.last_harmed = self.events.keys().copied().map(publisher_of).max().unwrap_or(0);
        Ok(())
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub fn read(&mut self) -> Result<()> {
        let mut file = OpenOptions::new().create(true).append(true).read(true).open(&self.path)?;
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(self.read_to))?;
        file.read_to_end(&mut bytes)?;
        for entry in bytes.as_chunks::<ENTRY>().0.iter().copied().map(u64::from_le_bytes) {
            let (number, what) = (entry >> 2, entry & 3);
            let count = &mut self.events.entry(number).or_default()[what as usize];
            *count += 1;
            self.acknowledged += u64::from(what == ACKNOWLEDGED);
            if what != ACKNOWLEDGED && *count == 1 && key_of(number).is_some() {
                self.keyed_runs.push((number, what));
            }
            self.read_to += ENTRY as u64;
        }
        Ok(())
    }

    pub fn audit(&self, dead_letters: &[FailureRecord]) -> Result<Audit> {
        let mut kept = HashMap::<u64, Vec<Option<&str>>>::new();
        for record in dead_letters {
            let ping: Ping = serde_json::from_str(
                record.payload.as_deref().context("a record has no payload")?,
            )?;
            kept.entry(ping.number).or_default().push(record.subscriber.as_deref());
        }
        let mut audit = Audit {
            lost: 0,
            dead: 0,
            repeats: 0,
            graceful_repeats: 0,
            overtaken: self.overtaken(),
        };
        for (number, [handled @ .., acknowledged]) in &self.events {
            for (subscriber, &runs) in SUBSCRIBERS.into_iter().zip(handled) {
                let repeats = u64::from(runs.saturating_sub(1));
                audit.repeats += repeats;
                if publisher_of(*number) > self.last_harmed {
                    audit.graceful_repeats += repeats;
                }
                if runs == 0 && *acknowledged > 0 {
                    let is_kept =
                        kept.get(number).is_some_and(|records| records.contains(&Some(subscriber)));
                    *(if is_kept { &mut audit.dead } else { &mut audit.lost }) += 1;
                }
            }
        }
        Ok(audit)
    }

    /// A publish that failed may still commit, at any time, so only acknowledged events count.
    fn overtaken(&self) -> u64 {
        let mut latest = HashMap::new();
        let is_overtaken = |&&(number, subscriber): &&(u64, u64)| {
            let latest = latest.entry((publisher_of(number), key_of(number), subscriber));
            let latest = latest.or_insert(number);
            *latest = number.max(*latest);
            number < *latest
        };
        let is_acknowledged = |run: &&(u64, u64)| self.events[&run.0][ACKNOWLEDGED as usize] > 0;
        self.keyed_runs.iter().filter(is_acknowledged).filter(is_overtaken).count() as u64
    }
}
