//! The same work gives the same figures.

use std::future::ready;
use std::sync::Arc;

use sidework::{Context, Publication};

use crate::support::{Backend, Number, Seen, backlog, dead_letters, fail, ms, retrying, secs};

suite! {
    any: [a_delivery_counts_once_however_often_it_is_retried],
    placement: [work_that_has_fallen_due_is_waiting],
}

async fn a_delivery_counts_once_however_often_it_is_retried(backend: &Backend) {
    let handler = |failures: Arc<Number>, cx: Context| {
        ready(if cx.attempt() <= failures.0 { fail("no") } else { Ok(()) })
    };
    let host = backend.builder().subscribe_with("a", retrying(3, ms(1)), handler);
    let host = host.start().await.unwrap();
    host.bus().publish_all([0, 2, 3].map(Number)).await.unwrap();
    dead_letters(&host, 1).await;
    eventually!(host.stats().get("a").unwrap().counts.succeeded == 2);
    assert_eq!(host.stats().get("a").unwrap().retries, 4);
    assert_counts!(host.shutdown().await.deliveries, succeeded: 2, failed: 1);
}

async fn work_that_has_fallen_due_is_waiting(backend: &Backend) {
    // On a store, no process is there to make it ready.
    let host = backend.configured(|config| config.store.consume = !backend.is_durable());
    let host = host.subscribe("a", Seen::new().numbers()).start().await.unwrap();
    host.pause("a").await.unwrap();
    let delays = [ms(20), ms(30), secs(3600)];
    host.bus().publish_all(delays.map(|it| Publication::new(Number(0)).delay(it))).await.unwrap();
    let depth = async || {
        if backend.is_durable() {
            let backlog = backlog(&host, "a").await;
            return (backlog.waiting as usize, backlog.deferred as usize);
        }
        host.stats().get("a").map(|stats| (stats.waiting, stats.deferred)).unwrap()
    };
    eventually!(depth().await == (2, 1));
}
