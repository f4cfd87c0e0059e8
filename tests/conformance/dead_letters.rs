//! Failure records, and what an operator does with them.

use std::sync::Arc;

use sidework::{ErrorKind, Filter, Host, Publication, Settings};

use crate::support::{
    Backend, Gate, Kind, Number, Seen, assert_mentions, dead_letters, fail, sorted,
};

suite! {
    any: [
        a_record_replays_for_its_subscriber_alone,
        pages_filters_and_groups_agree,
        replay_and_discard_take_what_matches,
        a_replay_that_fails_is_left_alone,
        alternatives_pick_each_letter_once,
        replays_at_once_send_each_letter_once,
        json_reaches_all_subscribers_or_names_its_fault,
    ],
}

/// "mail" fails until `mended` opens. "audit" fails for odd numbers until then.
struct Office {
    host: Host,
    mended: Gate,
    done: Seen<(&'static str, u32)>,
}

async fn office(backend: &Backend) -> Office {
    let (mended, done) = (Gate::default(), Seen::new());
    let mut builder = backend.builder();
    for name in ["mail", "audit"] {
        let (mended, done) = (mended.clone(), done.clone());
        let handler = move |number: Arc<Number>, _| {
            std::future::ready(match (name, number.0) {
                ("mail", n) if !mended.is_open() => fail(&format!("smtp {n} timed out")),
                (_, n) if n % 2 == 1 && !mended.is_open() => fail("100% Odd"),
                handled => {
                    done.push(handled);
                    Ok(())
                }
            })
        };
        builder = builder.subscribe_with(name, Settings::new().concurrency(1), handler);
    }
    Office { host: builder.start().await.unwrap(), mended, done }
}

async fn a_record_replays_for_its_subscriber_alone(backend: &Backend) {
    let Office { host, mended, done } = office(backend).await;
    let key = backend.kind.has("placement").then_some("k");
    let event = key.into_iter().fold(Publication::new(Number(2)), Publication::key);
    let id = host.bus().publish(event).await.unwrap();
    let record = dead_letters(&host, 1).await.remove(0);
    let mut json: serde_json::Value = record.to_string().parse().unwrap();
    assert!(json["published_at"].take().is_string());
    assert_eq!(json.as_object_mut().unwrap().remove("key"), key.map(Into::into));
    let expected = serde_json::json!({
        "v": 1, "id": id, "event": "number", "subscriber": "mail", "published_at": null,
        "attempts": 1, "error": "smtp 2 timed out", "payload": 2,
    });
    assert_eq!(json, expected);

    assert_eq!(host.bus().publish_json(&record.to_string()).await.unwrap(), id);
    let again = dead_letters(&host, 1).await.remove(0);
    assert_ne!(again.cursor, record.cursor);
    assert_eq!(again.to_string(), record.to_string());

    done.wait_for(1).await;
    mended.open();
    host.bus().publish_json(&record.to_string()).await.unwrap();
    done.wait_for(2).await;
    dead_letters(&host, 0).await;
    host.shutdown().await;
    assert_eq!(done.all(), [("audit", 2), ("mail", 2)]);
}

async fn pages_filters_and_groups_agree(backend: &Backend) {
    let Office { host, .. } = office(backend).await;
    let bus = host.bus();
    let ids = bus.publish_all((100..130).map(Number)).await.unwrap();
    let all = dead_letters(&host, 45).await;
    assert!(all.is_sorted_by(|newer, older| newer.cursor > older.cursor));
    let mut paged = bus.dead_letters(7).await.unwrap();
    while paged.len() < all.len() {
        let cursor = paged.last().unwrap().cursor.to_string().parse().unwrap();
        let page = bus.find_dead_letters(&Filter::all().before(cursor), 7).await.unwrap();
        assert!((1..=7).contains(&page.len()));
        paged.extend(page);
    }
    assert_eq!(paged, all);

    let cases = [
        (Filter::all().subscriber("audit"), 15),
        (Filter::all().event("number"), 45),
        (Filter::all().event("other"), 0),
        (Filter::all().id(ids[1]), 2),
        (Filter::all().id(ids[1]).subscriber("mail"), 1),
        (Filter::all().containing("% Odd"), 15),
        (Filter::all().containing("odd"), 0),
        (Filter::all().containing("_"), 0),
        (Filter::all().containing("129"), 2),
        (Filter::all().error_group("smtp # timed out"), 30),
    ];
    for (filter, count) in cases {
        let found = bus.find_dead_letters(&filter, usize::MAX).await.unwrap();
        assert_eq!(found.len(), count, "{filter:?}");
    }
    let groups = bus.dead_letter_groups(&Filter::all(), 9).await.unwrap();
    let brief = groups.iter().map(|each| (each.subscriber.as_deref(), &*each.error, each.count));
    let expected = [(Some("mail"), "smtp # timed out", 30), (Some("audit"), "#% Odd", 15)];
    assert_eq!(Vec::from_iter(brief), expected);
    assert_eq!(bus.dead_letter_groups(&Filter::all(), 1).await.unwrap(), groups[..1]);
}

async fn replay_and_discard_take_what_matches(backend: &Backend) {
    let Office { host, mended, done } = office(backend).await;
    host.bus().publish_all([1, 3, 5].map(Number)).await.unwrap();
    dead_letters(&host, 6).await;
    mended.open();
    assert_eq!(host.bus().discard(&Filter::all().containing("3")).await.unwrap(), 2);
    assert_eq!(host.bus().replay(&Filter::all().subscriber("audit")).await.unwrap().replayed, 2);
    assert_eq!(done.wait_for(2).await, [("audit", 1), ("audit", 5)]);
    let left = dead_letters(&host, 2).await;
    assert!(left.iter().all(|letter| letter.subscriber.as_deref() == Some("mail")));
}

async fn a_replay_that_fails_is_left_alone(backend: &Backend) {
    let host = backend.builder().subscribe("a", |_: Arc<Number>, _| async { fail("no") });
    let host = host.start().await.unwrap();
    // More than a store replays in one transaction.
    host.bus().publish_all((0..2100).map(Number)).await.unwrap();
    dead_letters(&host, 2100).await;
    assert_eq!(host.bus().replay(&Filter::all()).await.unwrap().replayed, 2100);
    dead_letters(&host, 2100).await;
    assert_eq!(host.shutdown().await.deliveries.failed, 4200);
}

async fn replays_at_once_send_each_letter_once(backend: &Backend) {
    let Office { host, mended, done } = office(backend).await;
    host.bus().publish_all((0..100).map(|n| Number(2 * n + 1))).await.unwrap();
    dead_letters(&host, 200).await;
    mended.open();
    let (bus, all) = (host.bus(), Filter::all());
    let replays = futures_util::future::join_all([(); 3].map(|()| bus.replay(&all))).await;
    assert_eq!(replays.into_iter().map(|done| done.unwrap().replayed).sum::<u64>(), 200);
    let mut done = sorted(done.wait_for(200).await);
    done.dedup();
    assert_eq!(done.len(), 200);
}

async fn json_reaches_all_subscribers_or_names_its_fault(backend: &Backend) {
    let Office { host, mended, done } = office(backend).await;
    mended.open();
    let faults = [
        (r#"{"event":"nope","payload":1}"#, ErrorKind::NotFound, "nope"),
        (r#"{"event":"no\u0000pe","payload":1}"#, ErrorKind::NotFound, "pe"),
        (r#"{"event":"number","subscriber":"who","payload":1}"#, ErrorKind::NotFound, "who"),
        (r#"{"event":"number","payload":"one"}"#, ErrorKind::Invalid, "does not fit"),
        (r#"{"event":"number""#, ErrorKind::Invalid, "JSON"),
    ];
    for (json, kind, cause) in faults {
        let error = host.bus().publish_json(json).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert_mentions(error, &[cause]);
    }
    assert_eq!(host.pause("no\0pe").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(host.retire("no\0pe").await.unwrap_err().kind(), ErrorKind::NotFound);
    host.bus().publish_json(r#"{"event":"number","payload":7}"#).await.unwrap();
    assert_eq!(sorted(done.wait_for(2).await), [("audit", 7), ("mail", 7)]);
    dead_letters(&host, 0).await;
}

async fn alternatives_pick_each_letter_once(backend: &Backend) {
    let Office { host, mended, done } = office(backend).await;
    let bus = host.bus();
    bus.publish_all((0..4).map(Number)).await.unwrap();
    let all = dead_letters(&host, 6).await;
    // A broker knows only how long its error queue is.
    let counts = match backend.kind {
        Kind::RabbitMq => [(None, 6)].into(),
        _ => [(Some("audit".to_owned()), 2), (Some("mail".to_owned()), 4)].into(),
    };
    assert_eq!(bus.dead_letter_counts().await.unwrap(), counts);

    let smtp_0 = all.iter().find(|record| record.error.contains("smtp 0")).unwrap();
    let nested = Filter::any([Filter::all().at(smtp_0.cursor), Filter::all().containing("Odd")]);
    let any = Filter::any([Filter::all().subscriber("audit"), nested]);
    assert_eq!(bus.find_dead_letters(&any, 9).await.unwrap().len(), 3);
    let groups = bus.dead_letter_groups(&any, 9).await.unwrap();
    assert_eq!(Vec::from_iter(groups.iter().map(|group| group.count)), [2, 1]);
    assert_eq!(bus.discard(&Filter::any([])).await.unwrap(), 0);
    assert_eq!(bus.discard(&any.clone().subscriber("mail")).await.unwrap(), 1);
    mended.open();
    assert_eq!(bus.replay(&any).await.unwrap().replayed, 2);
    assert_eq!(sorted(done.wait_for(4).await), [0, 1, 2, 3].map(|n| ("audit", n)));
}
