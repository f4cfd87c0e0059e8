//! The trace context that work inherits.

use std::sync::Arc;

use sidework::{Job, Retry, Settings};
use tracing::{Instrument, info, info_span};

use crate::support::*;

#[apply(paused_test)]
async fn a_job_carries_the_context_of_its_enqueuer_and_none_of_the_last_job() {
    let (logs, host) = (Logs::text(), start(Settings::new()).await);
    let queue = host.queue();
    let first = queue.enqueue(|_| async {
        tokio::task::yield_now().await;
        info!("first");
        fail("broken")
    });
    first.instrument(info_span!("request", user = 7)).await.unwrap();
    queue.submit(Job::new(|_| async { info!("second") }).name("plain")).await.unwrap();
    host.shutdown().await;
    logs.one(&["request{user=7}", "trace.rs:", "first"]);
    logs.one(&["request{user=7}", "ERROR", "broken"]);
    assert!(!logs.one(&["second", "plain"]).contains("request"));
}

#[apply(paused_test)]
async fn retries_and_blocking_jobs_keep_the_context() {
    let (logs, host) = (Logs::text(), start(Settings::new()).await);
    let (blocking, span) =
        Job::blocking(|_| Ok(tracing::Span::current().metadata().map(|span| span.name())))
            .with_handle();
    info_span!("request").in_scope(|| {
        let retried = Job::retrying(Retry::attempts(2), |_| async {
            info!("trying");
            fail("broken")
        });
        host.queue().try_submit(retried).unwrap();
        host.queue().try_submit(blocking).unwrap();
    });
    assert_eq!(span.await, Ok(Some("job")));
    tokio::time::sleep(secs(5)).await;
    assert_eq!(logs.lines(&["request", "trying"]).len(), 2);
}

#[apply(paused_test)]
async fn a_delivery_carries_the_context_of_its_publisher() {
    let logs = Logs::text();
    let handler = |number: Arc<Number>, _| async move { info!("got {}", number.0) };
    let host = builder().subscribe_with("audit", Settings::new().concurrency(1), handler);
    let host = host.start().await.unwrap();
    let id = host.bus().publish(Number(1)).instrument(info_span!("request")).await.unwrap();
    host.bus().publish(Number(2)).await.unwrap();
    host.shutdown().await;
    logs.one(&["request", "audit", &id.to_string(), "got 1"]);
    assert!(!logs.one(&["got 2"]).contains("request"));
}
