//! `replay`: from a file to a store, broker or service.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;

use crate::args::{Replay, Search};
use crate::exit::{CliError, CliResult, Code};
use crate::output::{Output, confirm, counted, note, progress};
use crate::records::{Line, Lines, Record};
use crate::target::Target;

#[derive(Default, Serialize)]
struct Totals {
    records: u64,
    repeats: u64,
    other_lines: u64,
    bad_lines: u64,
    /// The line at which the target was lost. None after it was sent.
    stopped_at: Option<u64>,
    dry_run: bool,
}

#[derive(Clone, Copy)]
enum Mode<'a> {
    Count,
    Check,
    Send(&'a Target<'a>),
}

pub(crate) async fn run(target: &Target<'_>, output: Output, args: Replay) -> CliResult {
    let dry_run = args.consent.dry_run;
    if !dry_run {
        target.connect().await?;
    }
    if !dry_run && !args.consent.yes {
        // A pipe can be read only once.
        let what = if args.size().is_some() {
            counted(read(&args, Mode::Count).await?.records, "record")
        } else {
            "every record in the input".to_owned()
        };
        confirm(args.consent, &format!("replay {what}"))?;
    }
    let mut totals = read(&args, if dry_run { Mode::Check } else { Mode::Send(target) }).await?;
    totals.dry_run = dry_run;

    let verb = if dry_run { "Would replay" } else { "Replayed" };
    let mut summary = format!("{verb} {}", counted(totals.records, "record"));
    for (count, noun, result) in [
        (totals.bad_lines, "bad line", "reported"),
        (totals.repeats, "repeat", "left out"),
        (totals.other_lines, "other line", "passed over"),
    ] {
        summary.extend((count > 0).then(|| format!("; {} {result}", counted(count, noun))));
    }
    output.print(&json!(totals), [format!("{summary}.")])?;
    match totals {
        Totals { stopped_at: Some(_), .. } => Ok(Code::Unreachable),
        Totals { records: 0, bad_lines: 0, .. } => {
            Err(Code::NotFound.because("the input holds no failure record"))
        }
        Totals { bad_lines, .. } => Ok(Code::done_if(bad_lines == 0)),
    }
}

impl Replay {
    fn is_stdin(&self) -> bool {
        self.file.as_os_str() == "-"
    }

    /// `None` for a pipe.
    fn size(&self) -> Option<u64> {
        let metadata = self.file.metadata().ok().filter(|it| it.is_file() && !self.is_stdin());
        metadata.map(|metadata| metadata.len())
    }

    fn open(&self, bar: &ProgressBar) -> io::Result<Lines> {
        let input: Box<dyn Read> = if self.is_stdin() {
            Box::new(io::stdin())
        } else {
            // A live log grows by the replay's own failures, which must not be read in turn.
            Box::new(File::open(&self.file)?.take(self.size().unwrap_or(u64::MAX)))
        };
        Lines::new(bar.wrap_read(input), self.format)
    }
}

async fn read(args: &Replay, mode: Mode<'_>) -> CliResult<Totals> {
    let unreadable =
        |error| Code::Usage.because(format!("cannot read {}: {error}", args.file.display()));
    let bar = progress("Reading", args.size());
    let mut totals = Totals::default();
    // A delivery that failed, was replayed and failed again is in the log twice.
    let mut seen = HashSet::new();
    // What is wrong with a log's format is said once, at the first line that shows it.
    let mut reasons = HashSet::new();
    for line in args.open(&bar).map_err(unreadable)? {
        let (number, line) = line.map_err(unreadable)?;
        let result = match line {
            Line::Other => {
                totals.other_lines += 1;
                continue;
            }
            Line::Refused(why) if !reasons.insert(why.clone()) => {
                totals.bad_lines += 1;
                continue;
            }
            Line::Bad(why) | Line::Refused(why) => Err(Code::Usage.because(why)),
            Line::Record(record) => {
                let delivery = record.id.map(|id| (id, record.subscriber.clone(), record.payload));
                if delivery.as_ref().is_some_and(|delivery| seen.contains(delivery)) {
                    totals.repeats += 1;
                    continue;
                }
                let sent = if let Mode::Send(to) = mode { send(to, record).await } else { Ok(()) };
                sent.map(|()| seen.extend(delivery))
            }
        };
        match result {
            Ok(()) => totals.records += 1,
            Err(_) if matches!(mode, Mode::Count) => {}
            Err(CliError { code: Code::Unreachable, message }) => {
                bar.suspend(|| note(&format!("error: stopped at line {number}: {message}")));
                totals.stopped_at = Some(number);
                break;
            }
            Err(CliError { message, .. }) => {
                bar.suspend(|| note(&format!("line {number}: {message}")));
                totals.bad_lines += 1;
            }
        }
    }
    Ok(totals)
}

async fn send(target: &Target<'_>, record: Record) -> CliResult<()> {
    let Some(id) = record.id.filter(|_| record.payload.is_none()) else {
        return target.post("publish", record.json).await.map(drop);
    };
    // The log of a durable store leaves payloads out, because the dead letter has them.
    let filters = json!({ "filters": [Search::one(id, record.subscriber)] });
    if target.post("dead-letters/replay", filters).await?["replayed"] == 0 {
        let message = "the record has no \"payload\", and no dead letter with its id can be sent";
        return Err(Code::NotFound.because(message));
    }
    Ok(())
}
