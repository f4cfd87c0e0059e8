//! `replay`: from a file to a store, broker or service.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;

use crate::args::{Replay, Search};
use crate::exit::{Code, Failure, Outcome};
use crate::output::{Output, confirm, counted, note, progress};
use crate::records::{Line, Lines, Record};
use crate::target::Target;

#[derive(Default, Serialize)]
struct Counter {
    records: u64,
    repeats: u64,
    other_lines: u64,
    bad_lines: u64,
    /// The line at which the target was lost. None after it was sent.
    stopped_at: Option<u64>,
    dry_run: bool,
}

#[derive(Clone, Copy)]
enum Pass<'a> {
    Count,
    Check,
    Send(&'a Target<'a>),
}

pub(crate) async fn run(target: &Target<'_>, output: Output, args: Replay) -> Outcome {
    let dry_run = args.consent.dry_run;
    if !dry_run {
        target.connect().await?;
    }
    if !dry_run && !args.consent.yes {
        // A pipe can be read only once.
        let what = if args.size().is_some() {
            counted(read(&args, Pass::Count).await?.records, "record")
        } else {
            "every record in the input".to_owned()
        };
        confirm(args.consent, &format!("replay {what}"))?;
    }
    let mut counter = read(&args, if dry_run { Pass::Check } else { Pass::Send(target) }).await?;
    counter.dry_run = dry_run;

    let verb = if dry_run { "Would replay" } else { "Replayed" };
    let mut summary = format!("{verb} {}", counted(counter.records, "record"));
    for (count, noun, result) in [
        (counter.bad_lines, "bad line", "reported"),
        (counter.repeats, "repeat", "left out"),
        (counter.other_lines, "other line", "passed over"),
    ] {
        summary.extend((count > 0).then(|| format!("; {} {result}", counted(count, noun))));
    }
    output.print(&json!(counter), [format!("{summary}.")])?;
    match counter {
        Counter { stopped_at: Some(_), .. } => Ok(Code::Unreachable),
        Counter { records: 0, bad_lines: 0, .. } => {
            Err(Code::NotFound.because("the input holds no failure record"))
        }
        Counter { bad_lines, .. } => Ok(Code::done_if(bad_lines == 0)),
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

async fn read(args: &Replay, pass: Pass<'_>) -> Outcome<Counter> {
    let unreadable =
        |error| Code::Usage.because(format!("cannot read {}: {error}", args.file.display()));
    let bar = progress("Reading", args.size());
    let mut counter = Counter::default();
    // A delivery that failed, was replayed and failed again is in the log twice.
    let mut seen = HashSet::new();
    // What is wrong with a log's format is said once, at the first line that shows it.
    let mut reasons = HashSet::new();
    for line in args.open(&bar).map_err(unreadable)? {
        let (number, line) = line.map_err(unreadable)?;
        let result = match line {
            Line::Other => {
                counter.other_lines += 1;
                continue;
            }
            Line::Refused(why) if !reasons.insert(why.clone()) => {
                counter.bad_lines += 1;
                continue;
            }
            Line::Bad(why) | Line::Refused(why) => Err(Code::Usage.because(why)),
            Line::Record(record) => {
                let delivery = record.id.map(|id| (id, record.subscriber.clone(), record.payload));
                if delivery.as_ref().is_some_and(|delivery| seen.contains(delivery)) {
                    counter.repeats += 1;
                    continue;
                }
                let sent = if let Pass::Send(to) = pass { send(to, record).await } else { Ok(()) };
                sent.map(|()| seen.extend(delivery))
            }
        };
        match result {
            Ok(()) => counter.records += 1,
            Err(_) if matches!(pass, Pass::Count) => {}
            Err(Failure { code: Code::Unreachable, message }) => {
                bar.suspend(|| note(&format!("error: stopped at line {number}: {message}")));
                counter.stopped_at = Some(number);
                break;
            }
            Err(Failure { message, .. }) => {
                bar.suspend(|| note(&format!("line {number}: {message}")));
                counter.bad_lines += 1;
            }
        }
    }
    Ok(counter)
}

async fn send(target: &Target<'_>, record: Record) -> Outcome<()> {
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
