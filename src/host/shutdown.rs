//! The steps of shutdown.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::ShutdownReport;
use super::handle::Parts;
use super::service::Services;
use crate::queue::line::{Control, Quiet};
use crate::work::must_log;

/// How long aborted tasks get to run their destructors. One that blocks its thread never does.
const ABORT_GRACE: Duration = Duration::from_millis(100);
/// How long a store or broker has to take the last results when shutdown's own time is up.
const OVERTIME: Duration = Duration::from_millis(500);

/// How far shutdown has been told to go. It only rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    None,
    Drain,
    Cancel,
    Abort,
    Done,
}

/// Waits for shutdown to be asked for, and carries it out.
pub(super) async fn conduct(parts: &Parts, mut services: Services) -> ShutdownReport {
    // Step 1, cancelling the services' tokens, is done by whoever asks.
    reaches(parts, Urgency::Drain).await;
    tracing::info!(target: "sidework", "shutting down");
    let drained_by = Instant::now() + parts.timeouts.drain_timeout;

    // Steps 2 and 3.
    let drain = async {
        services.ended().await;
        close_intake(parts);
        parts.quiet(Quiet::Drained).await;
    };
    within(parts, parts.timeouts.drain_timeout, Urgency::Cancel, drain).await;

    // Step 4.
    let cancelled_at = Instant::now();
    close_intake(parts);
    parts.lines().for_each(Control::cancel_all);
    let wind_down = async {
        services.ended().await;
        parts.quiet(Quiet::Drained).await;
    };
    within(parts, parts.timeouts.cancel_timeout, Urgency::Abort, wind_down).await;

    // Step 5.
    services.abort();
    parts.halt();
    // A publisher that already held its room may still be recording what it could not deliver.
    let settled =
        async { tokio::join!(services.ended(), parts.runtime.join(), parts.quiet(Quiet::Drained)) };
    let _ = timeout(ABORT_GRACE, settled).await;

    // Step 6.
    let time_is_up = async {
        let was_hurried = *parts.urgency.borrow() >= Urgency::Cancel;
        let end =
            if was_hurried { cancelled_at } else { drained_by } + parts.timeouts.cancel_timeout;
        // Any further signal ends the wait.
        let next = if was_hurried { Urgency::Abort } else { Urgency::Cancel };
        within(parts, end - Instant::now(), next, std::future::pending()).await;
        sleep(OVERTIME).await;
    };
    super::remote::close(parts, time_is_up).await;
    parts.hurry(Urgency::Done);

    let report = parts.report();
    for service in &report.aborted_services {
        must_log!(WARN, "sidework", "service {service:?} did not return in time, and was aborted");
    }
    tracing::info!(target: "sidework", "shut down; {report}");
    report
}

fn close_intake(parts: &Parts) {
    parts.bus.routes.close();
    parts.lines().for_each(Control::close);
}

/// Runs a step until it is done, its time is up, or shutdown is told to go on to `next`.
async fn within(parts: &Parts, limit: Duration, next: Urgency, step: impl Future<Output = ()>) {
    // Even a timer that is due would let tasks run first, and "0s" means at once.
    if limit.is_zero() {
        return;
    }
    let deadline = Instant::now() + limit;
    tokio::select! {
        biased;
        () = reaches(parts, next) => {}
        () = step => {}
        () = sleep_until(deadline) => {}
    }
}

async fn reaches(parts: &Parts, urgency: Urgency) {
    // `parts` holds the sender, so the wait cannot fail.
    let _ = parts.urgency.subscribe().wait_for(|current| *current >= urgency).await;
}
