//! What was acknowledged and what was handled, in a file that outlives `kill -9`.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sidework::FailureRecord;

use crate::worker::{Ping, SUBSCRIBERS};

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
}

pub struct Audit {
    /// Deliveries of acknowledged events that were neither handled nor kept as dead letters.
    pub lost: u64,
    /// Those that were kept and not handled.
    pub dead: u64,
    /// Runs of a delivery after its first success.
    pub repeats: u64,
}

impl Ledger {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join("ledger"), read_to: 0, events: HashMap::new(), acknowledged: 0 }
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
            self.events.entry(entry >> 2).or_default()[(entry & 3) as usize] += 1;
            self.acknowledged += u64::from(entry & 3 == ACKNOWLEDGED);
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
        let mut audit = Audit { lost: 0, dead: 0, repeats: 0 };
        for (number, [handled @ .., acknowledged]) in &self.events {
            for (subscriber, &runs) in SUBSCRIBERS.into_iter().zip(handled) {
                audit.repeats += u64::from(runs.saturating_sub(1));
                if runs == 0 && *acknowledged > 0 {
                    let is_kept =
                        kept.get(number).is_some_and(|records| records.contains(&Some(subscriber)));
                    *(if is_kept { &mut audit.dead } else { &mut audit.lost }) += 1;
                }
            }
        }
        Ok(audit)
    }
}
