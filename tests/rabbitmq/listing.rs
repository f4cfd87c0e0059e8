//! Looking at the error queue loses nothing, and misses nothing.

use amqprs::{BasicProperties, FieldValue};
use futures_util::future::join_all;
use sidework::{Filter, Handle, QueueType};

use crate::easynetq::{hosepipe_retry, properties, their_error};
use crate::support::rabbitmq::{Site, failing, publish, table};
use crate::support::{Number, Seen, assert_mentions, dead_letters};

/// More often than a quorum queue lets a message be returned.
pub(crate) async fn lists_again_and_again(host: &Handle, count: usize) {
    let first = host.bus().dead_letters(usize::MAX).await.unwrap();
    assert_eq!(first.len(), count);
    for _ in 0..23 {
        assert!(host.bus().dead_letters(usize::MAX).await.unwrap() == first);
    }
}

/// Adds failures of another service, whose payloads are these numbers.
async fn add_theirs(site: &Site, numbers: std::ops::Range<u32>) {
    let (peer, end) = (site.peer().await, numbers.end);
    for number in numbers {
        let error = their_error(site, "billing", 8, &number.to_string());
        peer.send("", &site.errors, BasicProperties::default(), error).await;
    }
    peer.has_ready(&site.errors, end).await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_queue_that_sidework_declared_can_always_be_listed() {
    for queue_type in [QueueType::Classic, QueueType::Quorum] {
        let (site, seen) = (Site::new(), Seen::new());
        let builder = site.host_with("shop", |config| config.rabbitmq.queue_type = queue_type);
        let host = builder.subscribe("mail", failing(&seen, 50)).start().await.unwrap();
        publish(&host, 0..50).await;
        dead_letters(&host, 50).await;
        lists_again_and_again(&host, 50).await;
        host.shutdown().await;
    }
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_quorum_queue_with_the_brokers_limit_keeps_its_messages_and_their_order() {
    let site = Site::new();
    let peer = site.peer().await;
    peer.declare_queue(&site.errors, table([("x-queue-type", "quorum".into())])).await;
    add_theirs(&site, 0..40).await;
    let mut odd = properties("other");
    odd.with_headers(table([("tenant", "acme".into())]));
    peer.send("", &site.errors, odd, *b"\xff not an error message").await;
    peer.has_ready(&site.errors, 41).await;

    let host = site.host("shop").start().await.unwrap();
    lists_again_and_again(&host, 40).await;
    // Each of these fails, since its queue is gone.
    for _ in 0..23 {
        host.bus().replay(&Filter::all().subscriber("billing")).await.unwrap_err();
    }
    let mut left = peer.take_all(&site.errors).await;
    let odd = left.pop().unwrap();
    assert_eq!(odd.body, b"\xff not an error message");
    assert_eq!(
        odd.properties.headers().unwrap().get(&"tenant".try_into().unwrap()),
        Some(&"acme".into())
    );
    let payloads = left.iter().map(|each| each.json()["Message"].as_str().unwrap().to_owned());
    assert_eq!(Vec::from_iter(payloads), Vec::from_iter((0..40).map(|n| n.to_string())));
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_queue_that_listing_could_harm_takes_failures_and_is_counted_but_not_read() {
    let (site, seen) = (Site::new(), Seen::new());
    let peer = site.peer().await;
    let strict = [("x-queue-type", "quorum".into()), ("x-delivery-limit", FieldValue::I(0))];
    peer.declare_queue(&site.errors, table(strict)).await;
    let host = site.host("shop").subscribe("mail", failing(&seen, 3)).start().await.unwrap();
    publish(&host, 0..3).await;
    peer.has_ready(&site.errors, 3).await;

    assert_mentions(host.bus().dead_letters(1).await.unwrap_err(), &[&site.errors, "could drop"]);
    assert_mentions(host.bus().discard(&Filter::all()).await.unwrap_err(), &[&site.errors]);
    assert_eq!(host.bus().dead_letter_counts().await.unwrap(), [(None, 3)].into());
    // In this queue, one return would drop a message.
    #[cfg(all(feature = "admin", feature = "postgres", feature = "sqlite"))]
    {
        use crate::support::shop::{TOKEN, http, serve};
        let (url, _server) = serve(sidework::admin::with_token(host.clone(), TOKEN).unwrap()).await;
        let scrape = move || {
            http(
                "GET",
                &format!("{url}/metrics"),
                &[("Authorization", &format!("Bearer {TOKEN}"))],
                "",
            )
        };
        let metrics = tokio::task::spawn_blocking(scrape).await.unwrap().text;
        assert_mentions(metrics, &["sidework_store_up 1", "\nsidework_dead_letters 3\n"]);
    }
    assert_eq!(peer.ready(&site.errors).await, 3);
    host.shutdown().await;
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn services_that_look_at_once_each_get_the_whole_answer() {
    let site = Site::new();
    let hosts = [site.host("shop"), site.host("shop"), site.host("crm")];
    let hosts = join_all(hosts.map(async |builder| builder.start().await.unwrap())).await;
    add_theirs(&site, 0..500).await;
    let look = async |host: &sidework::Host| {
        for _ in 0..5 {
            assert_eq!(
                host.bus().dead_letter_groups(&Filter::all(), 9).await.unwrap()[0].count,
                500
            );
            assert_eq!(host.bus().dead_letter_counts().await.unwrap()[&None], 500);
        }
    };
    join_all(hosts.iter().map(look)).await;
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn the_newest_of_many_is_found_and_a_selection_takes_one_pass() {
    let (site, seen) = (Site::new(), Seen::new());
    let (delivered, proxy) = site.counting(b"billing").await;
    let host =
        site.behind(&proxy, |_| ()).subscribe("mail", failing(&seen, 1)).start().await.unwrap();
    add_theirs(&site, 0..10_094).await;
    let id = host.bus().publish(Number(7)).await.unwrap();
    site.peer().await.has_ready(&site.errors, 10_095).await;
    let found = host.bus().find_dead_letters(&Filter::all().containing("smtp"), 9).await.unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|record| record.id)), [id]);
    assert_eq!(host.bus().unlisted_dead_letters().await.unwrap(), 0);

    let all = host.bus().dead_letters(usize::MAX).await.unwrap();
    let selected = all.iter().step_by(200).take(50).map(|it| Filter::all().at(it.cursor));
    let before = delivered();
    assert_eq!(host.bus().discard(&Filter::any(selected)).await.unwrap(), 50);
    assert!((10_000..=10_094).contains(&(delivered() - before)), "{}", delivered() - before);
    assert_eq!(site.peer().await.ready(&site.errors).await, 10_045);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_cursor_stands_for_one_of_several_that_are_the_same() {
    let site = Site::new();
    let (host, peer) = (site.host("shop").start().await.unwrap(), site.peer().await);
    for _ in 0..4 {
        let error = their_error(&site, "billing", 8, "7");
        peer.send("", &site.errors, BasicProperties::default(), error).await;
    }
    let one = Filter::all().at(dead_letters(&host, 4).await[0].cursor);
    assert_eq!(host.bus().discard(&one).await.unwrap(), 1);
    assert_eq!(host.bus().discard(&Filter::any([one.clone(), one])).await.unwrap(), 2);
    assert_eq!(peer.ready(&site.errors).await, 1);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn hosepipe_can_retry_an_event_that_had_no_subscriber() {
    let (site, seen) = (Site::new(), Seen::new());
    let (publisher, peer) = (site.host("shop").start().await.unwrap(), site.peer().await);
    let id = publisher.bus().publish(Number(7)).await.unwrap();
    let error = peer.take(&site.errors).await;
    // Hosepipe aborts unless this queue exists.
    assert!(peer.inspect(error.json()["Queue"].as_str().unwrap()).await.is_some());
    hosepipe_retry(&peer, &error).await;

    let record = dead_letters(&publisher, 1).await.remove(0);
    assert_eq!((record.id, &*record.event, record.subscriber), (id, "number", None));
    let host = site.host("crm").subscribe("mail", seen.numbers()).start().await.unwrap();
    assert_eq!(publisher.bus().replay(&Filter::all()).await.unwrap().replayed, 1);
    assert_eq!(seen.wait_for(1).await, [7]);
    host.shutdown().await;
    publisher.shutdown().await;
}
