//! Cancelling a delivery that runs in another process, by a request in that process's lease.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::driver::SqlResult;
use super::wake::Wake;
use super::{Common, SqlStore};
use crate::work::HostId;

/// Several of the other process's polls.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(20);

impl SqlStore {
    /// Gives 1 if the work still ran, and else 0. `None` if its process is not on this store, does
    /// not run that subscriber from it, or does not answer.
    pub(super) async fn request_cancel(&self, name: &str, id: u64) -> SqlResult<Option<u64>> {
        let (now, position) = (self.operator.dialect.now, self.operator.dialect.position);
        let request = format!("{id} {name}");
        let args = [i64::from(HostId::of_work(id)).into(), request.as_str().into(), name.into()];
        let runs_it = format!(
            "host = $1 AND expires_at > {now} AND EXISTS (SELECT 1 FROM sidework_subscribers s
                 WHERE name = $3 AND {position}(subscribers, ' ' || s.id || ' ') > 0)"
        );
        // A lease holds one request. The next waits until that has been answered.
        let ask = format!(
            "UPDATE sidework_workers SET cancel_request = $2, cancel_result = NULL
             WHERE {runs_it} AND (cancel_request IS NULL OR cancel_result IS NOT NULL) RETURNING id"
        );
        let look = format!(
            "SELECT CASE WHEN cancel_request = $2 THEN cancel_result END FROM sidework_workers WHERE {runs_it}"
        );
        let (deadline, mut has_asked) = (Instant::now() + LONGEST_WAIT, false);
        while Instant::now() < deadline {
            if !has_asked && !self.operator.write(&ask, &args).await?.is_empty() {
                has_asked = true;
                self.common.wakes.wake(Wake::Anything);
            }
            let Some(row) = self.operator.read(&look, &args).await?.pop() else { break };
            if let Some(result) = row.get::<Option<i64>>(0)?.filter(|_| has_asked) {
                return Ok(Some(result.unsigned_abs()));
            }
            sleep(LOOK_EVERY).await;
        }
        Ok(None)
    }
}

pub(super) async fn answer_request(common: &Common, owner: i64, request: &str) -> SqlResult<()> {
    let still_ran = request.split_once(' ').is_some_and(|(id, name)| {
        let feed = common.feeds.all.iter().find(|feed| feed.inbox.name() == name);
        feed.zip(id.parse().ok()).is_some_and(|(feed, id)| feed.inbox.executor().cancel_running(id))
    });
    let answer =
        "UPDATE sidework_workers SET cancel_result = $3 WHERE id = $1 AND cancel_request = $2";
    let args = [owner.into(), request.into(), i64::from(still_ran).into()];
    common.connections.write(answer, &args).await.map(drop)
}
