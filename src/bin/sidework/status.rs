//! `status`.

use serde_json::Value;

use crate::exit::{CliResult, Code};
use crate::failed::group_table;
use crate::output::{Output, counted, items, plain, table, time};
use crate::target::Target;

pub(crate) async fn read(target: &Target<'_>) -> CliResult<Value> {
    let mut status = target.get("status").await?;
    if target.is_store() {
        if let Some(error) = status["store_error"].as_str() {
            return Err(Code::Unreachable.because(error));
        }
        // The command's own health, such as under a role that may only read, is not the store's.
        (status["ready"], status["problems"]) = (true.into(), Value::Array(Vec::new()));
        if let Some(lines) = status["lines"].as_array_mut() {
            lines.retain(|line| !line["shared"].is_null());
        }
    }
    Ok(status)
}

pub(crate) async fn run(target: &Target<'_>, output: Output) -> CliResult {
    let status = read(target).await?;
    let lines = items(&status["lines"]);
    let mut text = table(
        ["NAME", "KIND", "STATE", ">WAITING", ">DEFERRED", ">ACTIVE", ">PROCESSES", ">DEAD"],
        lines.iter().map(row),
    );

    let schedules = lines.iter().filter(|line| line["kind"] == "schedule");
    let schedules: Vec<_> = schedules
        .map(|line| [plain(&line["name"]), plain(&line["schedule"]), time(&line["next_run"])])
        .collect();
    if !schedules.is_empty() {
        text.push(String::new());
        text.extend(table(["SCHEDULE", "RULE", "NEXT RUN"], schedules));
    }

    let dead = status["dead_letters"].as_u64().unwrap_or_default();
    if status["store_error"].is_null() {
        let or_more = if status["dead_letters_partial"] == true { " or more" } else { "" };
        text.extend([String::new(), format!("{}{or_more}", counted(dead, "dead letter"))]);
    }
    if dead > 0 && !output.json {
        text.extend(group_table(&target.get("dead-letters/groups").await?, 5));
    }

    let problems = items(&status["problems"]).iter().chain([&status["store_error"]]);
    let problems: Vec<_> = problems.filter_map(Value::as_str).collect();
    text.extend(problems.iter().map(|problem| format!("Problem: {problem}")));
    text.extend(items(&status["warnings"]).iter().map(|it| format!("Warning: {}", plain(it))));
    output.print(&status, text)?;
    Ok(Code::done_if(problems.is_empty()))
}

fn row(line: &Value) -> [String; 8] {
    let shared = &line["shared"];
    let (figures, active) =
        if shared.is_null() { (&line["local"], "running") } else { (shared, "claimed") };
    let state = match () {
        () if shared["retired"] == true => "retired",
        () if line["paused"] == true => "paused",
        () if shared["processes"] == 0 => "no process",
        () if figures["waiting"] == 0 && figures[active] == 0 => "idle",
        () => "working",
    };
    [
        plain(&line["name"]),
        plain(&line["kind"]),
        state.to_owned(),
        plain(&figures["waiting"]),
        plain(&figures["deferred"]),
        plain(&figures[active]),
        plain(&shared["processes"]),
        plain(&line["dead_letters"]),
    ]
}
