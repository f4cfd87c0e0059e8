//! Measures workloads in interleaved rounds, and prints the medians as Markdown.

use anyhow::{Context, Result};

use crate::contender::{Contender, Role};
use crate::options::Options;
use crate::statistics::{geometric_mean, median};

const DEFAULT_ROUNDS: usize = 5;

/// What the last column shows.
#[derive(Clone, Copy, Debug)]
pub enum Ratio {
    /// The subject's rate over the highest peer's.
    OfRates,
    /// The shortest peer's time over the subject's, so that above 1 is better here too.
    OfTimes,
    /// The subject's figure over the peer's, under this heading and with no summary.
    Named(&'static str),
}

pub struct Table<'a> {
    options: &'a Options,
    title: &'a str,
    ratio: Ratio,
    figures: &'a [&'a str],
    rounds: usize,
    note: Option<&'a str>,
    columns: Vec<&'static str>,
    rows: Vec<Row>,
}

struct Row {
    name: String,
    cells: Vec<Cell>,
}

struct Cell {
    column: &'static str,
    role: Role,
    median: f64,
}

impl<'a> Table<'a> {
    pub fn new(options: &'a Options, title: &'a str, ratio: Ratio) -> Self {
        Self {
            options,
            title,
            ratio,
            figures: &[""],
            rounds: options.rounds_or(DEFAULT_ROUNDS),
            note: None,
            columns: Vec::new(),
            rows: Vec::new(),
        }
    }

    /// Names the figures of a measurement that gives several. Each gets a row.
    pub fn figures(self, figures: &'a [&'a str]) -> Self {
        Self { figures, ..self }
    }

    pub fn default_rounds(self, rounds: usize) -> Self {
        Self { rounds: self.options.rounds_or(rounds), ..self }
    }

    pub fn note(self, note: &'a str) -> Self {
        Self { note: Some(note), ..self }
    }

    /// Measures `workload`, unless the command line leaves it out.
    pub fn measure(&mut self, workload: &str, mut contenders: Vec<Contender<'_>>) -> Result<()> {
        contenders.retain(|contender| self.options.selects_contender(contender.name));
        if contenders.is_empty() || !self.options.selects_workload(workload) {
            return Ok(());
        }
        eprintln!("measuring {workload}");
        let samples = interleave(&mut contenders, self.rounds).context(workload.to_owned())?;

        for contender in &contenders {
            if !self.columns.contains(&contender.name) {
                self.columns.push(contender.name);
            }
        }
        for (index, figure) in self.figures.iter().enumerate() {
            let cells = contenders.iter().zip(&samples).map(|(contender, rounds)| Cell {
                column: contender.name,
                role: contender.role,
                median: median(&rounds.iter().map(|round| round[index]).collect::<Vec<_>>()),
            });
            let name = format!("{workload} {figure}").trim_end().to_owned();
            self.rows.push(Row { name, cells: cells.collect() });
        }
        Ok(())
    }

    /// Prints nothing if nothing was measured.
    pub fn print(self) {
        if self.rows.is_empty() {
            return;
        }
        let ratios: Vec<f64> = self.rows.iter().filter_map(|row| row.ratio(self.ratio)).collect();
        let ratio_heading = match self.ratio {
            _ if ratios.is_empty() => None,
            Ratio::Named(heading) => Some(heading),
            Ratio::OfRates | Ratio::OfTimes => Some("against the best peer"),
        };

        let headings: Vec<&str> = self.columns.iter().copied().chain(ratio_heading).collect();
        println!("### {}\n", self.title);
        println!("| workload | {} |", headings.join(" | "));
        println!("|---|{}", "--:|".repeat(headings.len()));
        for row in &self.rows {
            let mut cells: Vec<_> = self.columns.iter().map(|column| row.text(column)).collect();
            if ratio_heading.is_some() {
                let ratio = row.ratio(self.ratio).map(|ratio| format!("**{ratio:.2}x**"));
                cells.push(ratio.unwrap_or_default());
            }
            println!("| {} | {} |", row.name, cells.join(" | "));
        }

        print!("\nRounds behind each median: {}.", self.rounds);
        if ratios.len() > 1 && !matches!(self.ratio, Ratio::Named(_)) {
            let lowest = ratios.iter().copied().fold(f64::INFINITY, f64::min);
            print!(" Geometric mean **{:.2}x**, lowest {lowest:.2}x.", geometric_mean(&ratios));
        }
        if let Some(note) = self.note {
            print!(" {note}");
        }
        println!("\n");
    }
}

/// Gives the samples by contender, then by round.
///
/// A machine's speed drifts from one minute to the next, so every round visits every contender.
/// The first place rotates, so that none always inherits the same neighbour's heap and caches.
fn interleave(contenders: &mut [Contender<'_>], rounds: usize) -> Result<Vec<Vec<Vec<f64>>>> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for round in 0..rounds {
        for place in 0..contenders.len() {
            let index = (round + place) % contenders.len();
            let contender = &mut contenders[index];
            samples[index].push((contender.measure)().context(contender.name)?);
        }
    }
    Ok(samples)
}

impl Row {
    fn ratio(&self, ratio: Ratio) -> Option<f64> {
        let medians = |role| {
            let cells = self.cells.iter().filter(move |cell| cell.role == role);
            cells.map(|cell| cell.median)
        };
        let subject = medians(Role::Subject).next()?;
        let peers = medians(Role::Peer);
        Some(match ratio {
            Ratio::OfRates | Ratio::Named(_) => subject / peers.reduce(f64::max)?,
            Ratio::OfTimes => peers.reduce(f64::min)? / subject,
        })
    }

    fn text(&self, column: &str) -> String {
        let cell = self.cells.iter().find(|cell| cell.column == column);
        cell.map(|cell| abbreviate(cell.median)).unwrap_or_default()
    }
}

/// Three significant digits, such as `1.25M`, `48.0k` or `312`.
pub fn abbreviate(number: f64) -> String {
    let (scaled, suffix) = match number.abs() {
        999_500.0.. => (number / 1e6, "M"),
        999.5.. => (number / 1e3, "k"),
        _ => (number, ""),
    };
    let decimals = match scaled.abs() {
        99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{scaled:.decimals$}{suffix}")
}
