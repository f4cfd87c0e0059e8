//! Recording results, in batches, and until it succeeds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::connections::{Access, Session};
use super::driver::{Arg, SqlResult};
use super::feed::{Feed, Receipt};
use super::lane::{CRASHES_TO_ISOLATE, Lane};
use super::wake::Wake;
use super::{Shared, micros, order};
use crate::bus::{Verdict, error_group};

const RETRY_AFTER: Duration = Duration::from_millis(200);

type Results = Vec<(Receipt, Verdict)>;

pub(super) async fn run(shared: Arc<Shared>) {
    loop {
        shared.signals.recorder.notified().await;
        // Lets the rest of a batch of quick deliveries end, and share this commit.
        tokio::task::yield_now().await;
        while let Err(error) = shared.record_results().await {
            shared.note_failure("cannot record results", &error);
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
}

/// Puts results back if their transaction fails or is abandoned. Recording one twice does no harm.
struct Batch<'a>(Vec<(&'a Arc<Feed>, Results)>);

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(feed, results)| feed.state.lock().results.extend(results));
    }
}

impl Shared {
    pub(super) async fn record_results(&self) -> SqlResult<()> {
        let _alone = self.recording.lock().await;
        if self.feeds.iter().all(|feed| feed.state.lock().results.is_empty()) {
            return Ok(());
        }
        let mut session = self.connections.open(Access::WriteTransaction).await?;
        // Feeds are sorted by id, so all processes take subscribers' locks in the same order.
        let taken = self.feeds.iter().map(|feed| (feed, feed.state.lock().take_results()));
        let mut batch = Batch(taken.filter(|(_, results)| !results.is_empty()).collect());
        let mut ready = Vec::new();
        for (feed, results) in &batch.0 {
            ready.push(record(&mut session, feed.id, results).await?);
        }
        session.end().await?;

        for ((feed, results), mut ready) in batch.0.drain(..).zip(ready) {
            let mut state = feed.state.lock();
            for (receipt, _) in &results {
                state.held.remove(&(receipt.row, receipt.claim));
            }
            drop(state);
            if results.iter().any(|(_, verdict)| matches!(verdict, Verdict::Retry { .. })) {
                ready.push(Lane::Deferred);
            }
            self.wake_lanes(feed, ready);
            if results.iter().any(|(_, verdict)| *verdict == Verdict::Return) {
                self.wake(Wake::Anything);
            }
        }
        self.signals.pump.notify_one();
        Ok(())
    }
}

/// Gives the lanes that deliveries have entered because a key came free.
async fn record(
    session: &mut Session<'_>,
    subscriber: i64,
    results: &Results,
) -> SqlResult<Vec<Lane>> {
    let mut alike: BTreeMap<(i64, &Verdict), Vec<i64>> = BTreeMap::new();
    let mut freed_keys = Vec::new();
    for (receipt, verdict) in results {
        alike.entry((receipt.owner, verdict)).or_default().push(receipt.row);
        if matches!(verdict, Verdict::Done | Verdict::Dead { .. }) {
            freed_keys.extend(receipt.key.clone());
        }
    }
    if !freed_keys.is_empty() {
        session.lock(subscriber).await?;
    }
    let (mine, now) = (format!("{} AND owner = $4", session.dialect.picked), session.dialect.now);
    for ((owner, verdict), ids) in alike {
        let args = [subscriber.into(), Lane::Claimed.into(), Arg::Ints(&ids), owner.into()];
        match verdict {
            Verdict::Done => {
                session
                    .execute(&format!("DELETE FROM sidework_deliveries WHERE {mine}"), &args)
                    .await?
            }
            Verdict::Return => {
                session.execute(&format!("{} WHERE {mine}", give_back(0)), &args).await?
            }
            Verdict::Dead { attempts, error } => {
                bury(session, &mine, args, Some(*attempts), error).await?
            }
            Verdict::Retry { attempts, delay } => {
                let defer = format!(
                    "UPDATE sidework_deliveries SET lane = {}, owner = 0, crashes = 0, attempts = $5, due_at = {now} + $6
                     WHERE {mine}",
                    Lane::Deferred
                );
                let args =
                    [&args[..], &[i64::from(*attempts).into(), micros(*delay).into()]].concat();
                session.execute(&defer, &args).await?
            }
        };
    }
    order::pass_keys_on(session, subscriber, freed_keys).await
}

/// The start of the statement that frees claimed deliveries, with their attempts unchanged.
pub(super) fn give_back(new_crashes: u8) -> String {
    format!(
        "UPDATE sidework_deliveries SET owner = 0, crashes = crashes + {new_crashes},
             lane = CASE WHEN crashes + {new_crashes} >= {CRASHES_TO_ISOLATE} THEN {} ELSE priority END",
        Lane::Suspect
    )
}

/// Moves the deliveries of subscriber `$1` that `which` picks to the dead letters.
pub(super) async fn bury(
    session: &mut Session<'_>,
    which: &str,
    args: [Arg<'_>; 4],
    attempts: Option<u32>,
    error: &str,
) -> SqlResult<u64> {
    let copy = format!(
        "INSERT INTO sidework_dead_letters
             (failed_at, published_at, attempts, event_id, priority, event, subscriber, error_group, error, key, payload)
         SELECT {}, published_at, coalesce($5, attempts), event_id, priority,
                (SELECT event FROM sidework_subscribers WHERE id = $1),
                (SELECT name FROM sidework_subscribers WHERE id = $1), $6, $7, key, payload
         FROM sidework_deliveries WHERE {which} ORDER BY id {}",
        session.dialect.now, session.dialect.for_update
    );
    // PostgreSQL's text cannot hold a NUL.
    let error = error.replace('\0', "\u{fffd}");
    let group = error_group(&error);
    let more = [Arg::Int(attempts.map(i64::from)), group.as_str().into(), error.as_str().into()];
    session.execute(&copy, &[&args[..], &more].concat()).await?;
    session.execute(&format!("DELETE FROM sidework_deliveries WHERE {which}"), &args).await
}
