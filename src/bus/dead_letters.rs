//! Listing, replaying and discarding dead letters.

use std::cmp::Reverse;

use super::json::Request;
use super::{Bus, ErrorGroup, FailureRecord, Filter, Replayed, WhenFull};
use crate::error::Error;

impl Bus {
    /// The newest dead letters, newest first.
    ///
    /// In memory, at most `bus.max_dead_letters` are kept, in at most 64 MiB. Older ones are pushed
    /// out; each has been logged, and is counted in the host's statistics.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn dead_letters(&self, limit: usize) -> Result<Vec<FailureRecord>, Error> {
        self.find_dead_letters(&Filter::all(), limit).await
    }

    /// A page of the dead letters that match, newest first. For the next page, pass the last
    /// record's cursor to [`Filter::before`].
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn find_dead_letters(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<FailureRecord>, Error> {
        Ok(self.routes.letters.list(filter, limit))
    }

    /// The dead letters that match, counted by subscriber and error, the largest groups first.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn dead_letter_groups(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<ErrorGroup>, Error> {
        let mut groups = self.routes.letters.groups(filter);
        groups.sort_by_key(|group| Reverse(group.count));
        groups.truncate(limit);
        Ok(groups)
    }

    /// Sends each dead letter that matches to its subscriber again, oldest first.
    ///
    /// One that fails again becomes a new dead letter, which this call leaves alone.
    ///
    /// # Errors
    ///
    /// If the host is shutting down, or the store or broker fails. What was not sent is kept.
    pub async fn replay(&self, filter: &Filter) -> Result<Replayed, Error> {
        self.routes.check_open()?;
        let letters = &self.routes.letters;
        let mut done = Replayed::default();
        for cursor in letters.cursors(filter) {
            tokio::task::coop::consume_budget().await;
            let Some(record) = letters.get(cursor) else { continue };
            let Some(Ok((lines, delivery, placement))) =
                request_of(record).map(|request| self.resolve(&request))
            else {
                done.skipped += 1;
                continue;
            };
            let reservation = self.reserve(lines, &placement, WhenFull::Wait).await?;
            // Of two replays at once, only the one that removes the record sends it.
            if letters.remove(cursor) {
                reservation.deliver(delivery, &placement);
                done.replayed += 1;
            }
        }
        Ok(done)
    }

    /// Deletes the dead letters that match, and gives their number.
    ///
    /// # Errors
    ///
    /// If the store or broker fails.
    pub async fn discard(&self, filter: &Filter) -> Result<u64, Error> {
        Ok(self.routes.letters.discard(filter))
    }
}

fn request_of(record: FailureRecord) -> Option<Request> {
    Some(Request {
        id: Some(record.id),
        event: record.event,
        subscriber: record.subscriber,
        published_at: Some(record.published_at.into()),
        key: record.key,
        payload: record.payload?,
    })
}
