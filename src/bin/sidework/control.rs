//! `publish`, `pause`, `resume` and `retire`.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::args::{Consent, Publish};
use crate::exit::{CliResult, Code};
use crate::output::{Output, confirm, counted, items, plain};
use crate::status;
use crate::target::Target;

pub(crate) async fn publish(target: &Target<'_>, output: Output, args: Publish) -> CliResult {
    let Publish { event, mut payload, subscriber, key } = args;
    if payload == "-" {
        payload = std::io::read_to_string(std::io::stdin())
            .map_err(|error| Code::Usage.because(format!("cannot read the payload: {error}")))?;
    }
    let payload: &RawValue = serde_json::from_str(&payload)
        .map_err(|error| Code::Usage.because(format!("the payload is not JSON: {error}")))?;
    // Spliced in as text, so that its numbers stay as they were written. A record has one line.
    let payload = payload.get().replace(['\r', '\n'], " ");
    let (event, subscriber, key) = (json!(event), json!(subscriber), json!(key));
    let record =
        format!(r#"{{"event":{event},"subscriber":{subscriber},"key":{key},"payload":{payload}}}"#);
    let answer = target.post("publish", record).await?;
    output.print(&answer, [plain(&answer["id"])])
}

pub(crate) async fn set_paused(
    target: &Target<'_>,
    output: Output,
    name: &str,
    paused: bool,
) -> CliResult {
    // Or `pause default` would pause this command's own queue, and call that a success.
    find(target, name).await?;
    let (path, done) = if paused { ("pause", "Paused") } else { ("resume", "Resumed") };
    let answer = target.post(path, json!({ "name": name })).await?;
    output.print(&answer, [format!("{done} {name}.")])
}

pub(crate) async fn retire(
    target: &Target<'_>,
    output: Output,
    name: &str,
    consent: Consent,
) -> CliResult {
    let shared = find(target, name).await?["shared"].take();
    let count = |field: &str| shared[field].as_u64().unwrap_or_default();
    let (backlog, processes) = (count("waiting") + count("deferred"), count("processes"));
    let in_use = if processes > 0 { ", which a living process still runs," } else { "" };
    let action = format!("retire {name}{in_use} and make {}", counted(backlog, "dead letter"));
    if consent.dry_run {
        let answer = json!({ "matched": backlog, "processes": processes });
        return output.print(&answer, [format!("Would {action}.")]);
    }
    confirm(consent, &action)?;
    let answer = target.post("retire", json!({ "name": name })).await?;
    let made = counted(answer["dead_letters"].as_u64().unwrap_or_default(), "dead letter");
    output.print(&answer, [format!("Retired {name}, and made {made}.")])
}

async fn find(target: &Target<'_>, name: &str) -> CliResult<Value> {
    let status = status::read(target).await?;
    let lines = items(&status["lines"]);
    lines.iter().find(|line| line["name"] == name).cloned().ok_or_else(|| {
        let known: Vec<_> = lines.iter().map(|line| plain(&line["name"])).collect();
        match status["store_error"].as_str() {
            Some(error) => Code::Unreachable.because(error),
            None => Code::NotFound.because(format!("unknown name {name:?}; there are {known:?}")),
        }
    })
}
