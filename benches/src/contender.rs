//! One column of a table: a name, and a way to take one measurement.

use std::time::Duration;

use anyhow::Result;

/// How long one self-sized measurement should take.
const MEASUREMENT_TIME: Duration = Duration::from_millis(80);
const FIRST_TRIAL_ITEMS: u64 = 256;

/// A contender's part in the ratio at the end of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The one being judged.
    Subject,
    /// The best of these is what the subject is compared with.
    Peer,
    /// Shown, but not compared: a limit, or a variant with other guarantees.
    Reference,
}

pub struct Contender<'a> {
    pub(crate) name: &'static str,
    pub(crate) role: Role,
    pub(crate) measure: Box<dyn FnMut() -> Result<Vec<f64>> + 'a>,
}

impl<'a> Contender<'a> {
    /// `measure` gives one number for each of the table's figures.
    pub fn new(
        name: &'static str,
        role: Role,
        measure: impl FnMut() -> Result<Vec<f64>> + 'a,
    ) -> Self {
        Self { name, role, measure: Box::new(measure) }
    }

    /// Items per second, where `run(n)` handles about `n` items.
    ///
    /// Trial runs, which also warm up, find the `n` that gives every contender the same time.
    pub fn self_sized(
        name: &'static str,
        role: Role,
        mut run: impl FnMut(u64) -> Result<Timing> + 'a,
    ) -> Self {
        let mut items = None;
        Self::new(name, role, move || {
            let items = match items {
                Some(items) => items,
                None => *items.insert(find_size(&mut run)?),
            };
            Ok(vec![run(items)?.per_second()])
        })
    }
}

fn find_size(run: &mut impl FnMut(u64) -> Result<Timing>) -> Result<u64> {
    let mut items = FIRST_TRIAL_ITEMS;
    loop {
        let trial = run(items)?;
        if trial.elapsed >= MEASUREMENT_TIME / 4 {
            let fitting = trial.per_second() * MEASUREMENT_TIME.as_secs_f64();
            return Ok(FIRST_TRIAL_ITEMS.max(fitting as u64));
        }
        items *= 4;
    }
}

/// How many items were handled, and how long that took.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub items: u64,
    pub elapsed: Duration,
}

impl Timing {
    pub fn per_second(self) -> f64 {
        self.items as f64 / self.elapsed.as_secs_f64()
    }
}
