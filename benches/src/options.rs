//! The command line of every benchmark program.

use anyhow::{Context, Result, bail};

const USAGE: &str = "arguments: [WORKLOAD-SUBSTRING] [--rounds N] [--only CONTENDER[,CONTENDER]]";

/// Which workloads and contenders to run, and how often.
#[derive(Debug, Default)]
pub struct Options {
    filter: Option<String>,
    rounds: Option<usize>,
    only: Vec<String>,
}

impl Options {
    pub fn from_command_line() -> Result<Self> {
        let mut options = Self::default();
        let mut arguments = std::env::args().skip(1);
        while let Some(argument) = arguments.next() {
            match argument.as_str() {
                "--rounds" => {
                    let rounds = arguments.next().and_then(|text| text.parse().ok());
                    let rounds = rounds.filter(|&rounds| rounds > 0);
                    options.rounds = Some(rounds.context("--rounds needs a number above zero")?);
                }
                "--only" => {
                    let names = arguments.next().context("--only needs a contender's name")?;
                    options.only = names.split(',').map(str::to_owned).collect();
                }
                _ if argument.starts_with('-') || options.filter.is_some() => {
                    bail!("unexpected `{argument}`; {USAGE}")
                }
                _ => options.filter = Some(argument),
            }
        }
        Ok(options)
    }

    pub fn selects_workload(&self, name: &str) -> bool {
        self.filter.as_ref().is_none_or(|part| name.contains(part))
    }

    /// Whether the filter holds `word`. Workloads too long for every run must be asked for so.
    pub fn asks_for(&self, word: &str) -> bool {
        self.filter.as_ref().is_some_and(|part| part.contains(word))
    }

    pub fn selects_contender(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|only| only == name)
    }

    pub fn rounds_or(&self, default: usize) -> usize {
        self.rounds.unwrap_or(default)
    }
}
