//! Much that is left undone, for many subscribers.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidework::{Builder, Event, Publication, Settings};

use crate::support::*;

const SUBSCRIBERS: u32 = 8;
const EVENTS: u32 = 40;

#[derive(Serialize, Deserialize)]
struct Report(u32, String);

impl Event for Report {
    const NAME: &'static str = "report";
}

fn subscribed(ran: &Seen<(u32, u32)>) -> Builder {
    (0..SUBSCRIBERS).fold(builder(), |builder, subscriber| {
        let handler = ran.handler(move |report: Arc<Report>, _| (subscriber, report.0));
        builder.subscribe_with(subscriber.to_string(), Settings::new().concurrency(1), handler)
    })
}

#[apply(sync_test)]
fn an_event_is_logged_and_reported_once_and_replays_in_order_to_those_that_missed_it() {
    for_each_seed(3, async |mut random| {
        let (logs, ran) = (Logs::text(), Seen::new());
        let host = subscribed(&ran).start().await.unwrap();
        // Each subscriber gets a different way through the events.
        let stops: Vec<_> = (0..SUBSCRIBERS).map(|_| random.u32(..EVENTS / 4)).collect();
        for number in 0..EVENTS {
            for subscriber in (0..SUBSCRIBERS).filter(|&at| stops[at as usize] == number) {
                host.pause(&subscriber.to_string()).await.unwrap();
            }
            let event = Publication::new(Report(number, "x".repeat(50_000)));
            host.bus().publish(event.key((number % 3).to_string())).await.unwrap();
            settle().await;
        }
        let report = host.shutdown().await;
        let left = EVENTS - stops.iter().min().unwrap();
        assert_eq!((report.undone.len(), logs.records().len()), (left as usize, left as usize));

        let next = subscribed(&ran).start().await.unwrap();
        for line in logs.records() {
            next.bus().publish_json(&line).await.unwrap();
        }
        assert_eq!(next.shutdown().await.deliveries.succeeded, report.deliveries.never_started);
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        for (subscriber, number) in ran.all() {
            by_key.entry((subscriber, number % 3)).or_default().push(number);
        }
        assert_eq!(by_key.len() as u32, 3 * SUBSCRIBERS);
        for ((_, key), numbers) in by_key {
            assert_eq!(numbers, Vec::from_iter((key..EVENTS).step_by(3)));
        }
    });
}
