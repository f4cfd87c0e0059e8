//! A message that kills its process becomes a dead letter, and no other does.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use sidework::{Host, Settings};

use crate::support::rabbitmq::{SITE_VARIABLE, Site, publish, stuck, table};
use crate::support::{
    Child, Number, Proxy, Seen, assert_mentions, block_on, dead_letters, ms, sorted,
};

#[apply(sync_test)]
#[ignore = "needs RabbitMQ"]
fn a_handler_that_kills_its_process_is_given_up_alone() {
    let handler = async |number: Arc<Number>, _| {
        // The others are running, or have been fetched ahead, when it strikes.
        tokio::time::sleep(ms(if number.0 == 2 { 5 } else { 50 })).await;
        if number.0 == 2 {
            std::process::exit(70);
        }
        println!("done {}.", number.0);
    };
    let worker = || {
        let site = ManuallyDrop::new(Site::new());
        let settings = Settings::new().concurrency(4);
        block_on(site.host("shop").subscribe_with("mail", settings, handler).run()).unwrap();
    };
    if std::env::var(SITE_VARIABLE).is_ok() {
        return worker();
    }
    let site = Site::new();
    block_on(async {
        let web = site.host_with("shop", |config| config.rabbitmq.consume = false);
        let web = web.subscribe("mail", handler).start().await.unwrap();
        publish(&web, 0..8).await;
        let (variables, mut output) = ([(SITE_VARIABLE, &site.id)], String::new());
        for _ in 0..5 {
            let ended = Child::with_env(&variables, || ()).finish();
            assert_eq!(ended.status.code(), Some(70));
            output += &ended.stdout;
            site.peer().await.has_consumers(&site.queue("shop", "mail"), 0).await;
        }
        let mut last = Child::with_env(&variables, || ());
        let record = dead_letters(&web, 1).await.remove(0);
        assert_eq!(record.payload.as_deref(), Some("2"));
        assert_mentions(record.error, &["crashed"]);
        for done in [0, 1, 3, 4, 5, 6, 7].map(|number| format!("done {number}.")) {
            if !output.contains(&done) {
                last.wait_for(&done);
            }
        }
        last.signal("TERM");
        last.succeeds();
        assert_eq!(web.bus().dead_letters(9).await.unwrap().len(), 1);
    });
}

/// In a queue with the broker's limit on returns, which is 20 from RabbitMQ 4.
#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn pauses_shutdowns_and_lost_connections_neither_drop_a_message_nor_give_it_up() {
    let (site, seen) = (Site::new(), Seen::new());
    let (peer, queue) = (site.peer().await, site.own(format!("{}.shared", site.id)));
    peer.declare_queue(&queue, table([("x-queue-type", "quorum".into())])).await;
    let proxy = Proxy::start(site.address()).await;
    let settings = Settings::new().queue_name(&queue).queue_type(sidework::QueueType::Quorum);
    let start = async || -> Host {
        let builder = site.behind(&proxy, |config| config.shutdown.drain_timeout = ms(0));
        let one = settings.clone().concurrency(1);
        builder.subscribe_with("mail", one, stuck(&seen)).start().await.unwrap()
    };
    let mut host = start().await;
    publish(&host, 0..2).await;
    seen.wait_for(1).await;
    for _ in 0..24 {
        host.pause("mail").await.unwrap();
        peer.has_ready(&queue, 1).await;
        host.resume("mail").await.unwrap();
        eventually!(host.stats().get("mail").unwrap().waiting == 1);
    }
    for round in 0..24 {
        let runs = seen.count();
        if round % 4 == 0 {
            proxy.cut();
            proxy.mend();
        } else {
            host.shutdown().await;
            host = start().await;
        }
        seen.wait_for(runs + 1).await;
    }
    host.shutdown().await;

    // Nor are they suspects, which would run one at a time.
    let last = Seen::new();
    let builder = site.host_with("shop", |config| config.shutdown.drain_timeout = ms(0));
    let host = builder.subscribe_with("mail", settings, stuck(&last)).start().await.unwrap();
    eventually!(BTreeSet::from_iter(last.all()).len() == 2);
    assert_eq!(host.bus().dead_letters(9).await.unwrap(), []);
    host.shutdown().await;
}

#[apply(async_test)]
#[ignore = "needs RabbitMQ"]
async fn what_a_shutdown_returned_runs_first_and_in_order() {
    let (site, first, seen) = (Site::new(), Seen::new(), Seen::new());
    let builder = || site.host_with("shop", |config| config.shutdown.drain_timeout = ms(0));
    let one = || Settings::new().concurrency(1);
    let host = builder().subscribe_with("mail", one(), stuck(&first)).start().await.unwrap();
    publish(&host, 0..10).await;
    first.wait_for(1).await;
    host.shutdown().await;
    site.peer().await.has_ready(&site.queue("shop", "mail"), 10).await;

    let host = builder().subscribe_with("mail", one(), seen.numbers()).start().await.unwrap();
    let all = seen.wait_for(10).await;
    assert_eq!((&all, all.len()), (&sorted(all.clone()), 10));
    host.shutdown().await;
}

#[apply(two_thread_test)]
#[ignore = "needs RabbitMQ"]
async fn shutdowns_amid_a_quorum_queues_backlog_repeat_nothing() {
    let (site, seen) = (Site::new(), Seen::new());
    let start = async |consumes| {
        let builder = site.host_with("shop", |config| config.rabbitmq.consume = consumes);
        let quorum = Settings::new().queue_type(sidework::QueueType::Quorum);
        builder.subscribe_with("mail", quorum, seen.numbers()).start().await.unwrap()
    };
    let web = start(false).await;
    publish(&web, 0..6000).await;
    while BTreeSet::from_iter(seen.all()).len() < 6000 {
        let (goal, host) = ((seen.count() + 500).min(6000), start(true).await);
        seen.wait_for(goal).await;
        host.shutdown().await;
    }
    assert_eq!(seen.count(), 6000);
    web.shutdown().await;
}

#[apply(sync_test)]
#[ignore = "needs RabbitMQ"]
fn a_clean_shutdown_logs_no_error() {
    // In a process of its own, since the client library logs from its own threads.
    let role = || {
        let (site, seen, mut config) = (Site::new(), Seen::new(), sidework::Config::default());
        config.log.init().unwrap();
        (config.rabbitmq.url, config.rabbitmq.service) =
            (Some(site.url.clone()), Some(site.service("shop")));
        config.rabbitmq.error_queue = site.errors.clone();
        let builder =
            || Host::builder().config(config.clone()).rabbitmq::<Number>(&*site.type_name);
        block_on(async {
            for round in 0..25 {
                let host = builder().subscribe("mail", seen.numbers()).start().await.unwrap();
                publish(&host, 0..1).await;
                seen.wait_for(round + 1).await;
                if round % 2 == 0 {
                    host.backlogs().await.unwrap();
                }
                host.shutdown().await;
            }
        });
        println!("all have shut down");
    };
    let log = Child::spawn(role).succeeds().stdout;
    let (log, _) = log.split_once("all have shut down").unwrap();
    assert_eq!(Vec::from_iter(log.lines().filter(|line| line.contains("ERROR"))), [""; 0]);
}
