//! The API's dead letters.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::api::{AdminState, ApiError, ApiResult, Body};
use super::cache::Cached;
use super::{Admin, timestamp};
use crate::{Bus, Cursor, Error, ErrorGroup, EventId, FailureRecord, Filter, Replayed};

const COUNTED_GROUPS: usize = 10_000;
const SHOWN_GROUPS: usize = 100;
const LARGEST_PAGE: usize = 1_000;
/// How many bytes of payloads are read at once, and about the most that a page holds.
const PAGE_BYTES: usize = 8 << 20;
/// How many bytes of a payload a listing shows.
const PREVIEW: usize = 4 << 10;

/// A filter, as a client words it. A misspelt key is refused: ignoring it would pick too much.
#[derive(Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    subscriber: Option<String>,
    event: Option<String>,
    id: Option<EventId>,
    group: Option<String>,
    text: Option<String>,
    #[serde(default, deserialize_with = "cursor")]
    cursor: Option<Cursor>,
    #[serde(default, deserialize_with = "cursor")]
    until: Option<Cursor>,
}

fn cursor<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Cursor>, D::Error> {
    let text = Option::<String>::deserialize(input)?;
    text.map(|text| text.parse().map_err(serde::de::Error::custom)).transpose()
}

impl Search {
    fn filter(&self) -> Filter {
        let Self { subscriber, event, id, group, text, cursor, until } = self;
        let filter = id.iter().copied().fold(Filter::all(), Filter::id);
        let filter = cursor.iter().copied().fold(filter, Filter::at);
        let filter = until.iter().copied().fold(filter, Filter::until);
        let filter = subscriber.iter().fold(filter, Filter::subscriber);
        let filter = event.iter().fold(filter, Filter::event);
        let filter = group.iter().fold(filter, Filter::error_group);
        text.iter().fold(filter, Filter::containing)
    }
}

/// The largest groups.
pub(super) struct Groups {
    pub(super) largest: Vec<ErrorGroup>,
    /// Whether the count may have stopped short. A change goes on to the end all the same.
    pub(super) is_partial: bool,
}

impl Groups {
    async fn count(bus: Bus, filter: Filter) -> Result<Self, Error> {
        let largest = bus.dead_letter_groups(&filter, COUNTED_GROUPS).await?;
        let is_partial = largest.len() == COUNTED_GROUPS || bus.unlisted_dead_letters().await? > 0;
        Ok(Self { largest, is_partial })
    }

    pub(super) fn total(&self) -> u64 {
        self.largest.iter().map(|group| group.count).sum()
    }
}

impl Admin {
    pub(super) async fn read_groups(&self, search: Search) -> Option<Arc<Cached<Groups>>> {
        let query = Groups::count(self.host.bus(), search.filter());
        self.groups.get(search, query).await
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    // Not a flattened `Search`: serde cannot both flatten and deny unknown fields.
    subscriber: Option<String>,
    event: Option<String>,
    id: Option<EventId>,
    group: Option<String>,
    text: Option<String>,
    #[serde(default, deserialize_with = "cursor")]
    cursor: Option<Cursor>,
    #[serde(default, deserialize_with = "cursor")]
    until: Option<Cursor>,
    #[serde(default, deserialize_with = "cursor")]
    before: Option<Cursor>,
    limit: Option<usize>,
    #[serde(default)]
    whole: bool,
}

pub(super) async fn list(
    State(admin): AdminState,
    query: Result<Query<Listing>, QueryRejection>,
) -> ApiResult {
    let Listing { subscriber, event, id, group, text, cursor, until, before, limit, whole } =
        query?.0;
    let filter = Search { subscriber, event, id, group, text, cursor, until }.filter();
    let limit = limit.unwrap_or(50);
    if !(1..=LARGEST_PAGE).contains(&limit) {
        return Err(ApiError::invalid(format!("\"limit\" must be from 1 to {LARGEST_PAGE}")));
    }
    let (mut records, mut last, mut shown_bytes) = (Vec::new(), before, 0);
    // A few megabytes at a time, since a page shows only the start of each payload.
    let next = 'page: loop {
        let filter = last.into_iter().fold(filter.clone().page_bytes(PAGE_BYTES), Filter::before);
        let found = admin.host.bus().find_dead_letters(&filter, limit + 1 - records.len()).await?;
        let mut read_bytes = 0;
        for record in &found {
            if records.len() == limit || shown_bytes >= PAGE_BYTES {
                break 'page last.map(|cursor| cursor.to_string());
            }
            let size = record.payload.as_ref().map_or(0, String::len);
            read_bytes += size;
            shown_bytes += if whole { size } else { 0 };
            records.push(describe(record, whole));
            last = Some(record.cursor);
        }
        if read_bytes < PAGE_BYTES {
            break None;
        }
    };
    let partial = admin.host.bus().unlisted_dead_letters().await? > 0;
    let mut page = json!({ "next": next, "partial": partial });
    page["dead_letters"] = Value::Array(records);
    Ok(Json(page))
}

/// The payload stays text, so that no client's JSON parser rounds its numbers.
fn describe(record: &FailureRecord, whole: bool) -> Value {
    let payload = record.payload.as_deref();
    let longest = if whole { usize::MAX } else { PREVIEW };
    let mut described = json!({
        "id": record.id,
        "cursor": record.cursor.to_string(),
        "event": record.event,
        "subscriber": record.subscriber,
        "published_at": timestamp(record.published_at),
        "failed_at": timestamp(record.failed_at()),
        "due_at": record.due_at.map(timestamp),
        "attempts": record.attempts,
        "error": record.error,
        "key": record.key,
        "payload": payload.map(|json| &json[..json.floor_char_boundary(longest)]),
        "payload_is_cut": payload.is_some_and(|json| json.len() > longest),
    });
    if whole {
        described["record"] = record.to_string().into();
    }
    described
}

pub(super) async fn groups(
    State(admin): AdminState,
    query: Result<Query<Search>, QueryRejection>,
) -> ApiResult {
    let cached = admin.read_groups(query?.0).await;
    let cached = cached.ok_or_else(|| ApiError::internal("the count was interrupted"))?;
    let groups = cached.result.as_ref().map_err(Error::clone)?;
    let shown = groups.largest.iter().take(SHOWN_GROUPS).map(|group| {
        json!({ "subscriber": group.subscriber, "group": group.error, "count": group.count })
    });
    Ok(Json(json!({
        "total": groups.total(),
        "partial": groups.is_partial,
        "age_seconds": cached.taken.elapsed().as_secs_f64(),
        "groups": shown.collect::<Vec<_>>(),
    })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Bulk {
    filters: Vec<Search>,
    #[serde(default)]
    dry_run: bool,
}

impl Bulk {
    fn filter(&self) -> Filter {
        match &self.filters[..] {
            [only] => only.filter(),
            several => Filter::any(several.iter().map(Search::filter)),
        }
    }

    /// Counted afresh, since someone is about to decide by it. `until` bounds what was counted.
    async fn count(&self, admin: &Admin) -> ApiResult {
        let (bus, now) = (admin.host.bus(), Cursor::from(SystemTime::now()));
        let newest = bus.find_dead_letters(&self.filter(), 1).await?.pop().map(|it| it.cursor);
        // What a broker's listing does not reach may be newer than all that it does.
        let partial = bus.unlisted_dead_letters().await? > 0;
        let until = if partial { newest.max(Some(now)) } else { newest };
        // With no match, a bound that nothing can meet.
        let until = until.unwrap_or(Cursor::from(SystemTime::UNIX_EPOCH));
        let groups = Groups::count(bus, self.filter().until(until)).await?;
        let (matched, partial) = (groups.total(), partial || groups.is_partial);
        Ok(Json(json!({ "matched": matched, "partial": partial, "until": until.to_string() })))
    }
}

pub(super) async fn replay(State(admin): AdminState, body: Body<Bulk>) -> ApiResult {
    let bulk = body?.0;
    if bulk.dry_run {
        return bulk.count(&admin).await;
    }
    let replay = async move |host: crate::Handle| {
        let Replayed { replayed, skipped } = host.bus().replay(&bulk.filter()).await?;
        Ok(json!({ "replayed": replayed, "skipped": skipped }))
    };
    admin.change(replay).await
}

pub(super) async fn discard(State(admin): AdminState, body: Body<Bulk>) -> ApiResult {
    let bulk = body?.0;
    if bulk.dry_run {
        return bulk.count(&admin).await;
    }
    let discard = async move |host: crate::Handle| {
        Ok(json!({ "discarded": host.bus().discard(&bulk.filter()).await? }))
    };
    admin.change(discard).await
}
