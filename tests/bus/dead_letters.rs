//! Listing, replaying and discarding dead letters.

use std::sync::Arc;

use sidework::{FailureRecord, Filter, Host};

use crate::support::*;

/// `mail` and `sms` have failed on numbers `0..events`. They succeed once the gate is open.
async fn after_failures(events: u32, max_dead_letters: usize, works: &Gate) -> Host {
    let host = configured(|config| {
        (config.bus.concurrency, config.bus.max_dead_letters) = (1, max_dead_letters);
    });
    let host = ["mail", "sms"].into_iter().fold(host, |host, name| {
        let works = works.clone();
        host.subscribe(name, move |number: Arc<Number>, _| {
            let error = format!("{name} {} refused", number.0);
            std::future::ready(if works.is_open() { Ok(()) } else { fail(&error) })
        })
    });
    let host = host.start().await.unwrap();
    for n in 0..events {
        host.bus().publish(Number(n)).await.unwrap();
        settle().await;
    }
    host
}

fn numbers(records: &[FailureRecord]) -> Vec<u32> {
    records.iter().map(|record| record.payload.as_ref().unwrap().parse().unwrap()).collect()
}

#[apply(paused_test)]
async fn pages_of_one_subscriber_go_from_the_newest_to_the_oldest() {
    let host = after_failures(7, 100, &Gate::default()).await;
    let (mut filter, mut pages) = (Filter::all().subscriber("sms"), Vec::new());
    while let page = host.bus().find_dead_letters(&filter, 3).await.unwrap()
        && let Some(last) = page.last()
    {
        filter = filter.before(last.cursor.to_string().parse().unwrap());
        pages.push(numbers(&page));
    }
    assert_eq!(pages, [vec![6, 5, 4], vec![3, 2, 1], vec![0]]);
}

#[apply(paused_test)]
async fn filters_and_groups_pick_by_id_text_and_error() {
    let host = after_failures(4, 100, &Gate::default()).await;
    let bus = host.bus();
    let find = async |filter| numbers(&bus.find_dead_letters(&filter, 99).await.unwrap());
    let newest = bus.dead_letters(1).await.unwrap().remove(0);
    assert_eq!(find(Filter::all().id(newest.id)).await, [3, 3]);
    assert_eq!(find(Filter::all().containing("mail 2")).await, [2]);
    assert!(find(Filter::all().event("other")).await.is_empty());
    let groups = bus.dead_letter_groups(&Filter::all(), 9).await.unwrap();
    assert_eq!(Vec::from_iter(groups.iter().map(|group| group.count)), [4, 4]);
    assert_eq!(find(Filter::all().error_group(&groups[0].error)).await, [3, 2, 1, 0]);
}

#[apply(paused_test)]
async fn a_bulk_replay_sends_each_record_once_and_a_discard_sends_none() {
    let works = Gate::default();
    let host = after_failures(300, 1000, &works).await;
    let (bus, mail) = (host.bus(), Filter::all().subscriber("mail"));
    assert_eq!(bus.replay(&mail).await.unwrap().replayed, 300, "they fail again meanwhile");
    settle().await;
    works.open();
    let (one, other) = tokio::join!(bus.replay(&mail), bus.replay(&mail));
    assert_eq!(one.unwrap().replayed + other.unwrap().replayed, 300);
    assert_eq!(bus.discard(&Filter::all()).await.unwrap(), 300);
    assert_eq!(bus.dead_letters(9).await.unwrap(), []);
    assert_counts!(host.shutdown().await.deliveries, failed: 900, succeeded: 300);
}

#[apply(paused_test)]
async fn replaying_one_record_keeps_that_of_the_other_subscriber() {
    let works = Gate::default();
    let host = after_failures(1, 100, &works).await;
    let records = host.bus().dead_letters(9).await.unwrap();
    works.open();
    host.bus().publish_json(&records[0].to_string()).await.unwrap();
    assert_eq!(host.bus().dead_letters(9).await.unwrap(), records[1..]);
}

#[apply(paused_test)]
async fn a_refused_replay_keeps_its_record() {
    let host = after_failures(1, 100, &Gate::default()).await;
    let bus = host.bus();
    let records = bus.dead_letters(9).await.unwrap();
    host.shutdown().await;
    assert!(bus.publish_json(&records[0].to_string()).await.unwrap_err().is_closed());
    assert!(bus.replay(&Filter::all()).await.unwrap_err().is_closed());
    assert_eq!(bus.dead_letters(9).await.unwrap(), records);
}

#[apply(paused_test)]
async fn the_oldest_are_pushed_out_logged_and_counted() {
    let logs = Logs::text();
    let host = after_failures(10, 4, &Gate::default()).await;
    assert_eq!(numbers(&host.bus().dead_letters(99).await.unwrap()), [9, 9, 8, 8]);
    assert_eq!((host.stats().evicted_dead_letters, logs.records().len()), (16, 20));
}
