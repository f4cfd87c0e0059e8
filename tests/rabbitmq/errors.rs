//! The error queue: what goes into it, and listing and replaying it.

use std::sync::Arc;

use amqprs::{BasicProperties, FieldValue};
use sidework::{ErrorKind, Filter, Settings};

use crate::easynetq::{properties, their_error};
use crate::support::rabbitmq::{Site, failing, publish, table};
use crate::support::{Logs, Number, Seen, assert_mentions, dead_letters, fail, sorted};

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_record_replays_to_its_subscriber_alone() {
    let (site, logs) = (Site::new(), Logs::text());
    let (mail, audit, crm) = (Seen::new(), Seen::new(), Seen::new());
    let other = site.host("crm").subscribe("mail", crm.numbers()).start().await.unwrap();
    let builder = site.host("shop").subscribe("audit", audit.numbers());
    let host = builder.subscribe("mail", failing(&mail, 2)).start().await.unwrap();
    let id = host.bus().publish(Number(7)).await.unwrap();
    let first = dead_letters(&host, 1).await.remove(0);
    assert_eq!((first.id, first.payload.as_deref()), (id, Some("7")));
    assert!(!logs.one(&["sidework::failure"]).contains("payload"));

    // This replay fails into a new record, which must stay.
    assert_eq!(host.bus().publish_json(&first.to_string()).await.unwrap(), id);
    let second = dead_letters(&host, 1).await.remove(0);
    assert!(second.cursor > first.cursor);
    assert_eq!((second.id, second.published_at), (id, first.published_at));

    host.bus().publish_json(&second.to_string()).await.unwrap();
    mail.wait_for(3).await;
    assert_eq!(host.bus().dead_letters(10).await.unwrap(), []);
    // Behind any stray copy.
    publish(&host, 8..9).await;
    assert_eq!(sorted(audit.wait_for(2).await), [7, 8]);
    assert_eq!(sorted(crm.wait_for(2).await), [7, 8]);
    host.shutdown().await;
    other.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn listing_and_replaying_leave_the_messages_of_others_in_their_order() {
    let (site, seen) = (Site::new(), Seen::new());
    let (peer, mut theirs) = (site.peer().await, Vec::new());
    let host = site.host("shop").subscribe("mail", failing(&seen, 10)).start().await.unwrap();
    for n in 0..10 {
        let error = their_error(&site, "billing", 8, &n.to_string());
        for body in [error, format!("not an error message {n}")] {
            peer.send("", &site.errors, BasicProperties::default(), body.clone()).await;
            theirs.push(body.into_bytes());
        }
        publish(&host, n..n + 1).await;
        peer.has_ready(&site.errors, 3 * (n + 1)).await;
    }

    let bus = host.bus();
    let (ours, mut pages) = (Filter::all().subscriber("mail"), Vec::new());
    let mut page = bus.find_dead_letters(&ours, 3).await.unwrap();
    while let Some(last) = page.last() {
        let next = ours.clone().before(last.cursor);
        pages.extend(page.into_iter().map(|record| record.payload.unwrap()));
        page = bus.find_dead_letters(&next, 3).await.unwrap();
    }
    assert_eq!(pages, Vec::from_iter((0..10).rev().map(|n| n.to_string())));
    let (all, groups) = (Filter::all(), bus.dead_letter_groups(&ours, 10));
    let (records, groups) = tokio::try_join!(bus.dead_letters(100), groups).unwrap();
    assert_eq!((records.len(), groups[0].count), (20, 10));

    assert_eq!(bus.discard(&Filter::all().containing("3")).await.unwrap(), 1);
    let done = bus.replay(&all).await.unwrap();
    assert_eq!((done.replayed, done.skipped), (9, 10));
    seen.wait_for(19).await;
    assert_eq!(bus.discard(&all).await.unwrap(), 0);
    host.shutdown().await;
    let left = peer.take_all(&site.errors).await;
    assert_eq!(Vec::from_iter(left.into_iter().map(|each| each.body)), theirs);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_listing_that_is_dropped_gives_everything_back() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", failing(&seen, 300)).start().await.unwrap();
    let (peer, bus) = (site.peer().await, host.bus());
    publish(&host, 0..300).await;
    peer.has_ready(&site.errors, 300).await;
    let is_under_way = async { while peer.ready(&site.errors).await == 300 {} };
    let list = async {
        loop {
            bus.dead_letters(1).await.unwrap();
        }
    };
    tokio::select! {
        () = is_under_way => {}
        () = list => {}
    }
    peer.has_ready(&site.errors, 300).await;
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_replay_to_a_queue_that_is_gone_fails_and_keeps_the_record() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", failing(&seen, 1)).start().await.unwrap();
    publish(&host, 7..8).await;
    let record = dead_letters(&host, 1).await.remove(0);
    host.shutdown().await;
    let queue = site.queue("shop", "mail");
    site.peer().await.delete_queue(&queue).await;

    let host = site.host("shop").start().await.unwrap();
    let by_filter = host.bus().replay(&Filter::all()).await.unwrap_err();
    let by_json = host.bus().publish_json(&record.to_string()).await.unwrap_err();
    for error in [by_filter, by_json] {
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert_mentions(error, &[&queue, "is gone"]);
    }
    assert_eq!(host.bus().dead_letters(10).await.unwrap(), [record]);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn an_unheard_event_is_replayed_once_it_has_a_subscriber() {
    let (site, seen) = (Site::new(), Seen::new());
    let publisher = site.host("shop").start().await.unwrap();
    publish(&publisher, 7..8).await;
    let done = publisher.bus().replay(&Filter::all()).await.unwrap();
    assert_eq!((done.replayed, done.skipped), (0, 1));

    let host = site.host("crm").subscribe("mail", seen.numbers()).start().await.unwrap();
    assert_eq!(publisher.bus().replay(&Filter::all()).await.unwrap().replayed, 1);
    assert_eq!(seen.wait_for(1).await, [7]);
    assert_eq!(publisher.bus().dead_letters(10).await.unwrap(), []);
    host.shutdown().await;
    publisher.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_malformed_message_is_parked_once_with_the_reason() {
    let (site, seen, logs) = (Site::new(), Seen::new(), Logs::text());
    let builder = site.host("shop").subscribe_with("mail", site.retrying(2, 16), seen.numbers());
    let (host, peer) = (builder.start().await.unwrap(), site.peer().await);
    let (typed, deep) = (|| properties(&site.type_name), "[".repeat(100_000));
    let cases: [(_, &[u8], _); 6] = [
        (typed(), b"<xml/>", "expected value"),
        (typed(), b"\xff\xfe7", "not UTF-8"),
        (typed(), br#""seven""#, "expected u32"),
        (typed(), b"", "null"),
        (typed(), deep.as_bytes(), "expected u32"),
        (BasicProperties::default(), b"7", "`type`"),
    ];
    for (properties, body, reason) in cases {
        peer.send(&site.type_name, &"k".repeat(255), properties, body).await;
        let record = dead_letters(&host, 1).await.remove(0);
        assert_mentions(&record.error, &[reason]);
        let error = peer.take(&site.errors).await.json();
        assert_eq!(error["Message"], *String::from_utf8_lossy(body));
    }

    publish(&host, 8..9).await;
    assert_eq!(seen.wait_for(1).await, [8]);
    assert_eq!(logs.lines(&["trying again"]), [""; 0]);
    // The four that have a type and are text are retried, since another build might read them.
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1, failed: 6);
    assert_eq!(peer.ready(&site.errors).await + peer.ready(&site.queue("shop", "mail")).await, 0);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn odd_properties_do_not_keep_a_failure_from_being_parked_and_replayed() {
    let (site, seen) = (Site::new(), Seen::new());
    let builder = site.host("shop").subscribe_with("mail", site.retrying(2, 16), failing(&seen, 1));
    let (host, peer) = (builder.start().await.unwrap(), site.peer().await);
    let attempts = ("sidework-attempts", FieldValue::l(u32::MAX.into()));
    let mut odd = properties(&site.type_name);
    // The time is in milliseconds, as some clients write it.
    odd.with_message_id("order/42").with_timestamp(1_800_000_000_000).with_expiration("60000");
    peer.send(&site.type_name, "", odd.with_headers(table([attempts])).finish(), "7").await;

    let record = dead_letters(&host, 1).await.remove(0);
    assert_eq!(record.published_at, record.failed_at(), "a time that cannot be is no time");
    host.bus().publish_json(&record.to_string()).await.unwrap();
    assert_eq!(seen.wait_for(2).await, [7, 7]);
    assert_eq!(host.bus().dead_letters(10).await.unwrap(), []);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_huge_error_is_cut_and_parked_once() {
    let site = Site::new();
    let handler = |_: Arc<Number>, _| async { fail(&"é".repeat(500_000)) };
    let host = site.host("shop").subscribe_with("mail", Settings::new(), handler).start().await;
    let host = host.unwrap();
    publish(&host, 7..8).await;
    let error = dead_letters(&host, 1).await.remove(0).error;
    assert!(error.starts_with("ééé") && error.len() < 17_000);
    assert!(host.health().is_ready());
    assert_counts!(host.shutdown().await.deliveries, failed: 1);
    assert_eq!(site.peer().await.ready(&site.errors).await, 1);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_replay_keeps_other_failures_that_share_its_correlation_id() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", failing(&seen, 2)).start().await.unwrap();
    let peer = site.peer().await;
    for body in ["1", "2"] {
        peer.send(&site.type_name, "", properties(&site.type_name), body).await;
    }
    let mut records = dead_letters(&host, 2).await;
    assert_eq!(records[0].id, records[1].id);
    host.bus().publish_json(&records.remove(0).to_string()).await.unwrap();
    assert_eq!(host.bus().dead_letters(10).await.unwrap(), records);

    // The only one left, so a corrected payload can mean no other.
    records[0].payload = Some("3".to_owned());
    host.bus().publish_json(&records[0].to_string()).await.unwrap();
    assert_eq!(sorted(seen.wait_for(4).await)[3], 3);
    assert_eq!(host.bus().dead_letters(10).await.unwrap(), []);
    host.shutdown().await;
}
