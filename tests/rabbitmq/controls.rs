//! Retries, timeouts, rate limits and pauses on the broker.

use std::sync::Arc;
use std::time::Instant;

use sidework::{Context, ErrorKind, Priority, Publication, QueueType, Retry, Settings};

use crate::support::rabbitmq::{Site, failing, publish};
use crate::support::{Number, Seen, assert_mentions, dead_letters, fail, ms, secs, sorted};

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn retries_wait_out_their_backoff_and_reach_only_the_subscriber_that_failed() {
    for queue_type in [QueueType::Classic, QueueType::Quorum] {
        let (site, tries, audit) = (Site::new(), Seen::new(), Seen::new());
        let handler = {
            let tries = tries.clone();
            move |_: Arc<Number>, cx: Context| {
                tries.push((cx.attempt(), cx.event_id(), cx.published_at(), Instant::now()));
                async { fail("smtp: timed out") }
            }
        };
        let builder = site
            .host_with("shop", |config| config.rabbitmq.queue_type = queue_type)
            .subscribe_with("mail", site.retrying(3, 128), handler)
            .subscribe("audit", audit.numbers());
        let host = builder.start().await.unwrap();
        let id = host.bus().publish(Publication::new(Number(1)).topic("eu.de")).await.unwrap();

        let record = dead_letters(&host, 1).await.remove(0);
        assert_eq!((record.id, record.attempts, &*record.error), (id, 3, "smtp: timed out"));
        let tries = tries.all();
        let expected = [1, 2, 3].map(|attempt| (attempt, id, record.published_at));
        assert_eq!(Vec::from_iter(tries.iter().map(|each| (each.0, each.1, each.2))), expected);
        // The broker's clock has whole milliseconds.
        assert!(tries.windows(2).all(|pair| pair[1].3 - pair[0].3 >= ms(127)));
        host.shutdown().await;
        assert_eq!(audit.all(), [1]);
        let peer = site.peer().await;
        assert_eq!(peer.take(&site.errors).await.json()["RoutingKey"], "eu.de");
        assert_eq!(peer.ready(&site.queue("shop", "mail")).await, 0);
    }
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn the_broker_holds_a_retry_while_the_process_restarts() {
    let site = Site::new();
    let never_succeeds = |_: Arc<Number>, cx: Context| async move {
        if cx.attempt() > 1 {
            cx.token().cancelled().await;
        }
        fail("smtp: timed out")
    };
    let builder = site.host_with("shop", |config| config.shutdown.drain_timeout = ms(0));
    let builder = builder.subscribe_with("mail", site.retrying(2, 1024), never_succeeds);
    let (host, peer) = (builder.start().await.unwrap(), site.peer().await);
    publish(&host, 1..2).await;
    let has_returned = || host.stats().get("mail").unwrap().counts.accepted > 1;
    let waiting = site.waiting_queue("quorum", 1024);
    eventually!(peer.ready(&waiting).await == 1 || has_returned());
    host.shutdown().await;

    let attempts = Seen::new();
    let handler = attempts.handler(|_: Arc<Number>, cx| cx.attempt());
    let host = site.host("shop").subscribe("mail", handler).start().await.unwrap();
    assert_eq!(attempts.wait_for(1).await, [2]);
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_long_wait_holds_up_neither_a_short_one_nor_new_events() {
    let (site, slow, quick) = (Site::new(), Seen::new(), Seen::new());
    let hours = 1 << 24;
    let long_wait = site.retrying(2, hours).concurrency(1);
    let builder = site
        .host("shop")
        .subscribe_with("audit", long_wait, failing(&slow, usize::MAX))
        .subscribe_with("mail", site.retrying(2, 64), failing(&quick, 10));
    let host = builder.start().await.unwrap();
    publish(&host, 0..10).await;

    quick.wait_for(20).await;
    site.peer().await.has_ready(&site.waiting_queue("quorum", hours), 10).await;
    host.shutdown().await;
    assert_eq!(slow.count(), 10);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_retry_with_no_backoff_needs_no_waiting_queue() {
    let (site, seen) = (Site::new(), Seen::new());
    let at_once = Settings::new().retry(Retry::attempts(3).backoff(ms(0), ms(0)));
    let builder = site.host("shop").subscribe_with("mail", at_once, failing(&seen, usize::MAX));
    let host = builder.start().await.unwrap();
    publish(&host, 1..2).await;
    assert_eq!(dead_letters(&host, 1).await[0].attempts, 3);
    host.shutdown().await;
    assert_eq!(site.peer().await.inspect(&site.waiting_queue("quorum", 16)).await, None);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_rate_limit_holds_deliveries_back_and_shutdown_returns_them() {
    let (site, seen) = (Site::new(), Seen::new());
    let limited = Settings::new().rate_limit(3, secs(3600));
    let host = site.host("shop").subscribe_with("mail", limited, seen.numbers()).start().await;
    let host = host.unwrap();
    publish(&host, 0..10).await;
    seen.wait_for(3).await;
    eventually!(host.stats().get("mail").unwrap().waiting == 7);

    assert_counts!(host.shutdown().await.deliveries, succeeded: 3, never_started: 7);
    site.peer().await.has_ready(&site.queue("shop", "mail"), 7).await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_pause_holds_in_every_replica_and_across_a_restart() {
    let (site, seen) = (Site::new(), Seen::new());
    let (peer, queue) = (site.peer().await, site.queue("shop", "mail"));
    let replica = || site.host("shop").subscribe("mail", seen.numbers()).start();
    let (first, second) = (replica().await.unwrap(), replica().await.unwrap());
    peer.has_consumers(&queue, 2).await;
    first.pause("mail").await.unwrap();
    peer.has_consumers(&queue, 0).await;
    publish(&first, 0..10).await;
    first.shutdown().await;

    let third = replica().await.unwrap();
    eventually!(third.stats().get("mail").unwrap().paused);
    let backlog = third.backlogs().await.unwrap().remove(0);
    assert_eq!((backlog.paused, backlog.waiting, backlog.processes), (true, 10, 0));
    assert_eq!(seen.count(), 0);

    third.resume("mail").await.unwrap();
    peer.has_consumers(&queue, 2).await;
    assert_eq!(sorted(seen.wait_for(10).await), Vec::from_iter(0..10));
    second.shutdown().await;
    third.shutdown().await;
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn pausing_in_full_flow_loses_and_repeats_nothing() {
    for queue_type in [QueueType::Classic, QueueType::Quorum] {
        let (site, seen) = (Site::new(), Seen::new());
        let settings = Settings::new().queue_type(queue_type);
        let host = site.host("shop").subscribe_with("mail", settings, seen.numbers()).start().await;
        let host = host.unwrap();
        let toggle = async {
            while seen.count() < 4000 {
                let so_far = seen.count();
                host.pause("mail").await.unwrap();
                host.resume("mail").await.unwrap();
                seen.wait_for((so_far + 100).min(4000)).await;
            }
        };
        tokio::join!(publish(&host, 0..4000), toggle);
        host.shutdown().await;
        assert_eq!(sorted(seen.all()), Vec::from_iter(0..4000));
    }
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_publication_that_the_broker_cannot_honour_is_refused_by_name() {
    let (site, seen) = (Site::new(), Seen::new());
    let builder = site.host_with("shop", |config| config.bus.max_payload = 3);
    let host = builder.subscribe("mail", seen.numbers()).start().await.unwrap();
    let event = || Publication::new(Number(1));
    for (refused, name) in [
        (event().delay(secs(1)), "`delay`"),
        (event().key("user"), "`key`"),
        (event().unique("user"), "`unique`"),
        (event().priority(Priority::High), "`priority`"),
        (event().topic("é".repeat(128)), "255 bytes"),
        (Publication::new(Number(1000)), "bus.max_payload"),
    ] {
        let error = host.bus().publish_all::<Number>([event(), refused]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_mentions(error, &[name]);
    }
    host.bus().publish(Publication::new(Number(2)).topic("x".repeat(255))).await.unwrap();
    assert_eq!(seen.wait_for(1).await, [2]);
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1);
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_tool_with_none_of_the_code_sees_pauses_publishes_and_retires() {
    let (site, seen) = (Site::new(), Seen::new());
    let host = site.host("shop").subscribe("mail", seen.numbers()).start().await.unwrap();
    // At once: a service is known by the time that it has started.
    let tool = site.unrouted("shop", |_| ()).start().await.unwrap();
    tool.bus().publish_json(r#"{"event":"number","payload":1}"#).await.unwrap();
    seen.wait_for(1).await;
    assert_mentions(tool.retire("mail").await.unwrap_err(), &["still has consumers"]);

    tool.pause("mail").await.unwrap();
    eventually!(tool.backlogs().await.unwrap()[0].processes == 0);
    publish(&host, 2..5).await;
    host.shutdown().await;
    assert_eq!(tool.retire("mail").await.unwrap(), 3);
    assert_mentions(&dead_letters(&tool, 3).await[0].error, &["retired"]);
    assert_eq!(tool.backlogs().await.unwrap(), []);
    tool.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn a_retry_that_is_pending_when_its_subscriber_retires_is_not_lost() {
    let (site, seen) = (Site::new(), Seen::new());
    let settings = Settings::new().retry(Retry::attempts(2).backoff(secs(3), secs(3)));
    let host = site.host("shop").subscribe_with("mail", settings, failing(&seen, 1));
    let host = host.start().await.unwrap();
    let tool = site.unrouted("shop", |_| ()).start().await.unwrap();
    let id = host.bus().publish(Number(1)).await.unwrap();
    seen.wait_for(1).await;
    host.shutdown().await;

    let mut buried = tool.retire("mail").await.unwrap();
    if buried == 0 {
        let is_back = async || tool.backlogs().await.unwrap().iter().any(|each| each.retired);
        eventually!(is_back().await);
        buried = tool.retire("mail").await.unwrap();
    }
    assert_eq!((buried, dead_letters(&tool, 1).await[0].id), (1, id));
    tool.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn builds_that_start_together_all_become_known_to_tools() {
    let (site, seen) = (Site::new(), Seen::new());
    let build = |name| site.host("shop").subscribe(name, seen.numbers()).start();
    let hosts = tokio::try_join!(build("mail"), build("audit"), build("cache")).unwrap();
    let tool = site.unrouted("shop", |_| ()).start().await.unwrap();
    eventually!(tool.backlogs().await.unwrap().len() == 3);
    for host in [hosts.0, hosts.1, hosts.2, tool] {
        host.shutdown().await;
    }
}
