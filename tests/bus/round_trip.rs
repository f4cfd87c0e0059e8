//! Any payload survives the log and a replay unchanged.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use sidework::{Event, FailureRecord, Settings};
use tracing::{Instrument, info_span};

use crate::support::*;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Payload {
    Nothing,
    Text(String),
    Signed(i128),
    Unsigned(u128),
    Double(f64),
    Single(f32),
    Maybe(Option<f64>),
    List(Vec<Payload>),
    Table(BTreeMap<String, Payload>),
}

impl Event for Payload {
    const NAME: &'static str = "payload";
}

fn text(rng: &mut Rng) -> String {
    const AWKWARD: [&str; 14] = [
        "\"",
        "\\",
        "\\u0041",
        "\r\n",
        " ",
        "\x1b[31m",
        "\u{2028}",
        "\u{feff}",
        "{}",
        "%s",
        "🦀",
        "}",
        "sidework::failure: {\"v\":1}",
        "\0",
    ];
    let pieces = (0..rng.usize(..8)).map(|_| match rng.u8(..4) {
        0 => rng.char(..).to_string(),
        1 => rng.char(..'\u{a0}').to_string(),
        _ => AWKWARD[rng.usize(..AWKWARD.len())].to_owned(),
    });
    pieces.collect()
}

fn payload(rng: &mut Rng, depth: u8) -> Payload {
    let width = rng.usize(..5);
    match rng.u8(..if depth == 0 { 7 } else { 12 }) {
        0 => Payload::Nothing,
        1 => Payload::Signed(rng.i128(..) >> rng.u8(..128)),
        2 => Payload::Unsigned(rng.u128(..) >> rng.u8(..128)),
        3 => Payload::Double(
            Some(f64::from_bits(rng.u64(..))).filter(|n| n.is_finite()).unwrap_or(-0.0),
        ),
        4 => Payload::Single(
            Some(f32::from_bits(rng.u32(..))).filter(|n| n.is_finite()).unwrap_or(-0.0),
        ),
        5 | 6 => Payload::Text(text(rng)),
        7..10 => Payload::List((0..width).map(|_| payload(rng, depth - 1)).collect()),
        _ => Payload::Table((0..width).map(|_| (text(rng), payload(rng, depth - 1))).collect()),
    }
}

/// Fails each payload with its text as the error, and gives the lines that were logged.
async fn log_failures(logs: &Logs, failures: Vec<(Payload, String)>) -> Vec<String> {
    let (payloads, errors): (Vec<_>, Vec<_>) = failures.into_iter().unzip();
    let span = info_span!("request", path = errors[0].as_str());
    let errors = parking_lot::Mutex::new(errors.into_iter());
    let fails = move |_: Arc<Payload>, _| std::future::ready(fail(&errors.lock().next().unwrap()));
    let host = builder().subscribe_with("mail", Settings::new().concurrency(1), fails);
    let host = host.start().await.unwrap();
    host.bus().publish_all(payloads).instrument(span).await.unwrap();
    host.shutdown().await;
    logs.records()
}

/// Replays the lines that a later host accepts, and gives what reached the subscriber that failed.
async fn replay(lines: &[String]) -> Vec<Arc<Payload>> {
    let (mail, other) = (Seen::new(), Seen::<Arc<Payload>>::new());
    let host = builder()
        .subscribe_with("mail", Settings::new().concurrency(1), mail.handler(|event, _| event))
        .subscribe("other", other.handler(|event, _| event));
    let host = host.start().await.unwrap();
    for line in lines {
        let _ =
            host.bus().publish_json(line).await.inspect_err(|error| println!("{error}: {line}"));
    }
    host.shutdown().await;
    assert_eq!(other.count(), 0);
    mail.all()
}

#[apply(sync_test)]
fn any_payload_survives_the_text_log_and_the_json_log() {
    for_each_seed(100, async |mut rng| {
        let logs = if rng.bool() { Logs::text() } else { Logs::json() };
        let failures: Vec<_> = (0..10).map(|_| (payload(&mut rng, 3), text(&mut rng))).collect();
        // `Debug` tells apart all numbers, also 0.0 from -0.0.
        let sent = format!("{:?}", Vec::from_iter(failures.iter().map(|(payload, _)| payload)));
        let lines = log_failures(&logs, failures).await;
        assert_eq!(format!("{:?}", replay(&lines).await), sent);
        let cut_out = |line: &String| FailureRecord::find_in_log_line(line).unwrap().into_owned();
        assert_eq!(format!("{:?}", replay(&Vec::from_iter(lines.iter().map(cut_out))).await), sent);
    });
}

#[apply(async_test)]
async fn a_megabyte_of_payload_comes_back_whole_beside_a_huge_error() {
    let huge = "é\"".repeat(350_000);
    let lines =
        log_failures(&Logs::text(), vec![(Payload::Text(huge.clone()), huge.clone())]).await;
    assert!(matches!(&*replay(&lines).await[0], Payload::Text(text) if *text == huge));
}

#[apply(async_test)]
async fn a_number_that_json_lacks_never_replays_as_another_value() {
    for number in [f64::NAN, f64::INFINITY] {
        let sent = Payload::Maybe(Some(number));
        let lines = log_failures(&Logs::text(), vec![(sent.clone(), "smtp".into())]).await;
        match replay(&lines).await.first() {
            Some(replayed) => assert_eq!(format!("{replayed:?}"), format!("{sent:?}")),
            None => assert_mentions(&lines[0], &["cannot be serialized"]),
        }
    }
}
