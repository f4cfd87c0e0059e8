//! The steps of shutdown, numbered as in docs/shutdown.md.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::ShutdownReport;
use super::inner::HostInner;
use super::service::Services;
use crate::engine::AnyExecutor;
use crate::work::must_log;

/// How long aborted tasks get to run their destructors. One that blocks its thread never does.
const ABORT_GRACE: Duration = Duration::from_millis(100);
/// How long a store or broker has to take the last results when shutdown's own time is up.
const LAST_FLUSH: Duration = Duration::from_millis(500);

/// How far shutdown has been told to go. It only rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    None,
    Drain,
    Cancel,
    Abort,
    Done,
}

/// Waits for shutdown to be asked for, and carries it out.
pub(super) async fn run(inner: &HostInner, mut services: Services) -> ShutdownReport {
    // Step 1, cancelling the services' tokens, is done by whoever asks.
    reaches(inner, Stage::Drain).await;
    tracing::info!(target: "sidework", "shutting down");
    let drained_by = Instant::now() + inner.timeouts.drain_timeout;

    // Steps 2 and 3.
    let drain = async {
        services.ended().await;
        close_intake(inner);
        inner.idle(false).await;
    };
    within(inner, inner.timeouts.drain_timeout, Stage::Cancel, drain).await;

    // Step 4.
    let cancelled_at = Instant::now();
    close_intake(inner);
    inner.executors().for_each(AnyExecutor::cancel_all);
    let wind_down = async {
        services.ended().await;
        inner.idle(false).await;
    };
    within(inner, inner.timeouts.cancel_timeout, Stage::Abort, wind_down).await;

    // Step 5.
    services.abort();
    inner.halt();
    // A publisher that already held its permits may still be recording what it could not deliver.
    let settled = async { tokio::join!(services.ended(), inner.runtime.join(), inner.idle(false)) };
    let _ = timeout(ABORT_GRACE, settled).await;

    // Step 6.
    let time_is_up = async {
        let was_escalated = *inner.stage.borrow() >= Stage::Cancel;
        let end =
            if was_escalated { cancelled_at } else { drained_by } + inner.timeouts.cancel_timeout;
        // Any further signal ends the wait.
        let next = if was_escalated { Stage::Abort } else { Stage::Cancel };
        within(inner, end - Instant::now(), next, std::future::pending()).await;
        sleep(LAST_FLUSH).await;
    };
    inner.bus.0.router.close(time_is_up).await;
    inner.escalate(Stage::Done);

    let report = inner.report();
    for service in &report.aborted_services {
        must_log!(WARN, "sidework", "service {service:?} did not return in time, and was aborted");
    }
    tracing::info!(target: "sidework", "shut down; {report}");
    report
}

fn close_intake(inner: &HostInner) {
    inner.bus.0.close();
    inner.executors().for_each(AnyExecutor::close);
}

/// Runs a step until it is done, its time is up, or shutdown is told to go on to `next`.
async fn within(inner: &HostInner, limit: Duration, next: Stage, step: impl Future<Output = ()>) {
    // Even a timer that is due would let tasks run first, and "0s" means at once.
    if limit.is_zero() {
        return;
    }
    let deadline = Instant::now() + limit;
    tokio::select! {
        biased;
        () = reaches(inner, next) => {}
        () = step => {}
        () = sleep_until(deadline) => {}
    }
}

async fn reaches(inner: &HostInner, stage: Stage) {
    // `inner` holds the sender, so the wait cannot fail.
    let _ = inner.stage.subscribe().wait_for(|current| *current >= stage).await;
}
