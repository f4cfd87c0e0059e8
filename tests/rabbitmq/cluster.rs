//! Three nodes of RabbitMQ 4, of which one stops.

use std::collections::BTreeSet;

use sidework::{Config, Filter, QueueType, RabbitMqConfig};

use crate::faults::is_ready;
use crate::nodes::{Nodes, Version};
use crate::support::rabbitmq::{Peer, Site, failing, publish};
use crate::support::{Seen, assert_mentions, block_on, dead_letters, secs, sorted};

#[apply(long_test)]
#[ignore = "needs micromamba"]
fn on_three_nodes() {
    let nodes = Nodes::start(Version::CondaForge, 3, |_| ());
    block_on(async {
        retries_outlast_the_node_of_their_queue(&nodes).await;
        quorum_queues_go_on_without_the_node_that_declared_them(&nodes).await;
    });
}

async fn retries_outlast_the_node_of_their_queue(nodes: &Nodes) {
    let (site, seen) = (Site::at(nodes.urls[0].clone()), Seen::new());
    let on = |node: usize| {
        let url = Some(nodes.urls[node - 1].clone());
        let builder = site.host_with("shop", |config| {
            (config.rabbitmq.url, config.rabbitmq.timeout) = (url, secs(3))
        });
        builder.subscribe_with("mail", site.retrying(2, 4096), failing(&seen, 5)).start()
    };
    // A classic queue lives on the node through which it was declared.
    on(3).await.unwrap().shutdown().await;
    let (host, peer) = (on(1).await.unwrap(), site.peer().await);
    publish(&host, 0..5).await;
    let waiting = site.waiting_queue("quorum", 4096);
    peer.has_ready(&waiting, 5).await;
    nodes.halt(3, "KILL");
    is_ready(&host, false).await;
    assert!(host.backlogs().await.is_err() && host.bus().dead_letters(1).await.is_err());
    host.bus().publish(crate::support::Number(9)).await.unwrap_err();
    peer.has_ready(&waiting, 0).await;
    assert_eq!(seen.count(), 5);

    nodes.boot(3);
    let twice = async || (0..5).all(|n| seen.all().iter().filter(|it| **it == n).count() > 1);
    eventually!(twice().await);
    is_ready(&host, true).await;
    host.shutdown().await;
}

async fn quorum_queues_go_on_without_the_node_that_declared_them(nodes: &Nodes) {
    let (site, seen, audited) = (Site::at(nodes.urls[0].clone()), Seen::new(), Seen::new());
    // The node that will stop comes first.
    let hosts = nodes.urls.iter().rev().map(|url| url.split(['@', '/']).nth(3).unwrap());
    let url = format!("amqp://guest:guest@{}/%2f", Vec::from_iter(hosts).join(","));
    let start = |is_shared: bool| {
        let change = |config: &mut Config| {
            (config.rabbitmq.url, config.rabbitmq.queue_type) =
                (Some(url.clone()), QueueType::Quorum);
            config.rabbitmq.timeout = secs(5);
            if is_shared {
                config.rabbitmq.error_queue = RabbitMqConfig::default().error_queue;
            }
        };
        site.host_with(if is_shared { "crm" } else { "shop" }, change)
    };
    let shop = || {
        let builder = start(false).subscribe("audit", audited.numbers());
        builder.subscribe_with("mail", site.retrying(2, 16), failing(&seen, usize::MAX)).start()
    };
    let (host, failed) = (shop().await.unwrap(), Seen::new());
    // EasyNetQ's error queue is a classic one, whatever the service's own are.
    let crm = start(true).subscribe("mail", failing(&failed, usize::MAX)).start().await.unwrap();
    host.pause("audit").await.unwrap();
    publish(&host, 0..3).await;
    dead_letters(&host, 3).await;
    dead_letters(&crm, 3).await;

    // As a process does whose node dies while it lists the dead letters.
    let holder = Peer::connect(&nodes.urls[2]).await;
    holder.consume(&format!("sidework.lock.{}", site.errors)).await;
    nodes.halt(3, "KILL");
    let other = start(true).subscribe("mail", failing(&failed, usize::MAX)).start().await.unwrap();
    let replica = shop().await.unwrap();
    // More than the prefetch, so that failures which could not be stored would stall the subscriber.
    publish(&replica, 3..103).await;
    let payloads = |records: Vec<sidework::FailureRecord>| records.into_iter().map(|it| it.payload);
    let all_parked = async || {
        let records = host.bus().dead_letters(usize::MAX).await.unwrap();
        BTreeSet::from_iter(payloads(records)).len() == 103
    };
    eventually!(all_parked().await);
    eventually!(BTreeSet::from_iter(failed.all()).len() == 103);
    let error = crm.bus().dead_letters(1).await.unwrap_err();
    assert_mentions(error, &["EasyNetQ_Default_Error_Queue"]);
    assert!(crm.bus().dead_letter_counts().await.is_err());
    for each in [&host, &replica, &crm, &other] {
        is_ready(each, true).await;
    }
    assert_eq!(audited.count(), 0, "it is still paused");
    replica.resume("audit").await.unwrap();
    assert_eq!(sorted(audited.wait_for(103).await), Vec::from_iter(0..103));

    nodes.boot(3);
    let records = crm.bus().find_dead_letters(&Filter::all(), usize::MAX).await.unwrap();
    assert_eq!(BTreeSet::from_iter(payloads(records)).len(), 103);
    for each in [host, replica, crm, other] {
        each.shutdown().await;
    }
}
