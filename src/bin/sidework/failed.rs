//! `failed list`, `show`, `replay`, `discard` and `export`.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::args::{Bulk, FailedCommand, Search};
use crate::exit::{CliResult, Code};
use crate::output::{self, Output, confirm, counted, inert, items, plain, progress, table, time};
use crate::target::Target;

pub(crate) async fn run(target: &Target<'_>, output: Output, command: FailedCommand) -> CliResult {
    match command {
        FailedCommand::List { search, limit, groups: false } => {
            list(Pages::new(target, &search, false), output, limit).await
        }
        FailedCommand::List { search, limit, groups: true } => {
            let mut groups = target.get(&format!("dead-letters/groups?{}", query(&search))).await?;
            groups["groups"] = items(&groups["groups"]).iter().take(limit).cloned().collect();
            output.print(&groups, group_table(&groups, limit))?;
            if groups["partial"] == true {
                output::note("Partial: there are more dead letters than were counted.");
            }
            Ok(Code::done_if(groups["partial"] != true))
        }
        FailedCommand::Show { id, subscriber } => {
            show(Pages::new(target, &Search::one(id, subscriber), true), output).await
        }
        FailedCommand::Replay(bulk) => change(target, output, "replay", bulk).await,
        FailedCommand::Discard(bulk) => change(target, output, "discard", bulk).await,
        FailedCommand::Export { search, output: file } => {
            export(target, output, &search, file).await
        }
    }
}

fn query(search: &Search) -> String {
    serde_urlencoded::to_string(search).expect("a search is a flat struct of texts")
}

/// The dead letters that match, a few megabytes at a time.
struct Pages<'a> {
    target: &'a Target<'a>,
    path: String,
    /// The parameter that leads to the next page, if there is one.
    next: Option<String>,
    size: usize,
    is_partial: bool,
}

impl<'a> Pages<'a> {
    fn new(target: &'a Target<'a>, search: &Search, whole: bool) -> Self {
        let path = format!("dead-letters?whole={whole}&{}", query(search));
        Self {
            target,
            path,
            next: Some(String::new()),
            size: if whole { 1 } else { 100 },
            is_partial: false,
        }
    }

    async fn next(&mut self) -> CliResult<Option<Vec<Value>>> {
        const PAGE_BYTES: usize = 2 << 20;
        let Some(before) = &self.next else { return Ok(None) };
        let path = format!("{}&limit={}{before}", self.path, self.size);
        let mut page = self.target.get(&path).await?;
        self.next = page["next"].as_str().map(|cursor| format!("&before={cursor}"));
        self.is_partial |= page["partial"] == true;
        let Value::Array(letters) = page["dead_letters"].take() else { return Ok(None) };
        let largest = letters.iter().filter_map(|it| it["record"].as_str()).map(str::len).max();
        self.size = (PAGE_BYTES / largest.unwrap_or(1)).clamp(1, (self.size * 8).min(1_000));
        Ok(Some(letters))
    }

    /// Says so if the pages may have missed some.
    fn code(&self) -> Code {
        if self.is_partial {
            output::note(
                "Partial: the error queue is too long to be read whole, so newer dead letters may be missing.",
            );
        }
        Code::done_if(!self.is_partial)
    }

    async fn take(&mut self, most: usize) -> CliResult<Vec<Value>> {
        let mut letters = Vec::new();
        while letters.len() < most
            && let Some(page) = self.next().await?
        {
            letters.extend(page);
        }
        letters.truncate(most);
        Ok(letters)
    }
}

async fn list(mut pages: Pages<'_>, output: Output, limit: usize) -> CliResult {
    const LONGEST_ERROR: usize = 70;
    let letters = pages.take(limit).await?;
    let row = |letter: &Value| {
        let error = plain(&letter["error"]);
        let mut start: String = error.chars().take(LONGEST_ERROR).collect();
        start.extend((start.len() < error.len()).then_some('…'));
        let [id, subscriber, event] = ["id", "subscriber", "event"].map(|it| plain(&letter[it]));
        [id, time(&letter["failed_at"]), subscriber, event, start]
    };
    let text = if letters.is_empty() {
        Vec::from_iter((!pages.is_partial).then(|| "No dead letters match.".to_owned()))
    } else {
        table(["ID", "FAILED", "SUBSCRIBER", "EVENT", "ERROR"], letters.iter().map(row))
    };
    output.print(&letters.into(), text).map(|_| pages.code())
}

pub(crate) fn group_table(groups: &Value, most: usize) -> Vec<String> {
    let row = |group: &Value| ["count", "subscriber", "group"].map(|field| plain(&group[field]));
    table([">COUNT", "SUBSCRIBER", "ERROR"], items(&groups["groups"]).iter().take(most).map(row))
}

async fn show(mut pages: Pages<'_>, output: Output) -> CliResult {
    let letters = pages.take(usize::MAX).await?;
    if letters.is_empty() && !pages.is_partial {
        return Err(Code::NotFound.because("no dead letter has that id"));
    }
    let mut text = Vec::new();
    for letter in &letters {
        text.extend((!text.is_empty()).then(String::new));
        let fields = "id cursor event subscriber key published_at failed_at attempts error payload";
        for field in fields.split(' ') {
            // Later lines are indented, so that none can pass for a field.
            for (index, line) in plain(&letter[field]).lines().enumerate() {
                text.push(format!("{:14}{line}", if index == 0 { field } else { "" }));
            }
        }
    }
    output.print(&letters.into(), text).map(|_| pages.code())
}

/// How many match, whether there may be more, and the cursor that bounds them.
async fn count(target: &Target<'_>, filters: &[Search]) -> CliResult<(u64, bool, Option<String>)> {
    let request = json!({ "filters": filters, "dry_run": true });
    let answer = target.post("dead-letters/replay", request).await?;
    let until = answer["until"].as_str().map(str::to_owned);
    Ok((answer["matched"].as_u64().unwrap_or_default(), answer["partial"] == true, until))
}

async fn change(target: &Target<'_>, output: Output, verb: &str, bulk: Bulk) -> CliResult {
    let Bulk { mut ids, search, all, consent } = bulk;
    if ids.is_empty() && search == Search::default() && !all {
        return Err(Code::Usage.because("say which: give ids, a condition, or --all"));
    }
    let mut seen = std::collections::HashSet::new();
    ids.retain(|id| seen.insert(*id));
    let mut filters: Vec<_> = ids.iter().map(|id| search.clone().with_id(*id)).collect();
    filters.extend(ids.is_empty().then_some(search));

    let (matched, partial, until) = count(target, &filters).await?;
    // Each id is checked only if the total is off, since a count reads a broker's error queue.
    for (id, filter) in ids.iter().zip(filters.chunks(1)).filter(|_| matched != ids.len() as u64) {
        if let (0, false, _) = count(target, filter).await? {
            return Err(Code::NotFound.because(format!("no dead letter matches the id {id}")));
        }
    }
    // Nobody has agreed to change what fails after the count.
    filters.iter_mut().for_each(|filter| filter.until.clone_from(&until));
    let at_least = if partial { "at least " } else { "" };
    let action = format!("{verb} {at_least}{}", counted(matched, "dead letter"));
    if consent.dry_run {
        let answer = json!({ "matched": matched, "partial": partial, "until": until });
        return output.print(&answer, [format!("Would {action}.")]);
    }
    if (matched > 0 || partial) && (matched > 1 || ids.len() != 1) {
        confirm(consent, &action)?;
    }

    let bar = progress(if verb == "replay" { "Replaying" } else { "Discarding" }, Some(matched));
    let path = format!("dead-letters/{verb}");
    let answer = tokio::select! {
        answer = target.post(&path, json!({ "filters": filters })) => answer?,
        never = follow(target, &filters, &bar), if !bar.is_hidden() => match never {},
    };
    drop(bar);
    let done = answer[format!("{verb}ed")].as_u64().unwrap_or_default();
    let past = if verb == "replay" { "Replayed" } else { "Discarded" };
    let mut text = vec![format!("{past} {}.", counted(done, "dead letter"))];
    let kept = matched.saturating_sub(done).max(answer["skipped"].as_u64().unwrap_or_default());
    if kept > 0 {
        text.push(format!(
            "Left {}: with no subscriber or payload, another service's, or taken meanwhile.",
            counted(kept, "other")
        ));
    }
    output.print(&answer, text)?;
    Ok(Code::done_if(kept == 0))
}

/// A bulk change is one call, so its progress is read from what is left.
async fn follow(
    target: &Target<'_>,
    filters: &[Search],
    bar: &ProgressBar,
) -> std::convert::Infallible {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Ok((left, ..)) = count(target, filters).await {
            bar.set_position(bar.length().unwrap_or_default().saturating_sub(left));
        }
    }
}

async fn export(
    target: &Target<'_>,
    output: Output,
    search: &Search,
    file: Option<PathBuf>,
) -> CliResult {
    let mut pages = Pages::new(target, search, true);
    // Before the file is made, so that a store out of reach leaves none behind.
    let mut page = pages.next().await?;
    let sink: Box<dyn Write> = match &file {
        // An earlier export may be the only copy of what was discarded since.
        Some(path) => Box::new(File::create_new(path).map_err(|error| {
            Code::Usage.because(format!("cannot create {}: {error}", path.display()))
        })?),
        None => Box::new(io::stdout()),
    };
    let mut sink = BufWriter::new(sink);
    let is_on_screen = file.is_none() && io::stdout().is_terminal();
    let bar = if is_on_screen { ProgressBar::hidden() } else { progress("Exporting", None) };
    while let Some(letters) = page {
        for letter in letters {
            writeln!(sink, "{}", inert(letter["record"].as_str().unwrap_or_default()))?;
            bar.inc(1);
        }
        page = pages.next().await?;
    }
    sink.flush()?;
    let exported = bar.position();
    drop(bar);
    let summary = format!("Exported {}.", counted(exported, "dead letter"));
    if file.is_some() {
        return output.print(&json!({ "exported": exported }), [summary]).map(|_| pages.code());
    }
    output::note(&summary);
    Ok(pages.code())
}
