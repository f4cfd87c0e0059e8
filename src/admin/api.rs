//! The routes of the JSON API, its errors, and its small handlers.

use std::fmt::Display;
use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, QueryRejection, StringRejection};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admin, history, letters, prometheus, status};
use crate::{Error, ErrorKind};

/// Room for a log line that holds the largest payload that can be replayed, escaped.
const LARGEST_RECORD: usize = 513 << 20;

pub(super) type AdminState = State<Arc<Admin>>;
pub(super) type Body<T> = Result<Json<T>, JsonRejection>;
pub(super) type ApiResult<T = Value> = Result<Json<T>, ApiError>;

pub(super) fn routes() -> Router<Arc<Admin>> {
    Router::new()
        .route("/api/status", get(status::get))
        .route("/api/history", get(history::get))
        .route("/api/running", get(running))
        .route("/api/dead-letters", get(letters::list))
        .route("/api/dead-letters/groups", get(letters::groups))
        .route("/api/dead-letters/replay", post(letters::replay))
        .route("/api/dead-letters/discard", post(letters::discard))
        .route("/api/publish", post(publish).layer(DefaultBodyLimit::max(LARGEST_RECORD)))
        .route("/api/pause", post(pause))
        .route("/api/resume", post(resume))
        .route("/api/retire", post(retire))
        .route("/api/cancel", post(cancel))
        .route("/metrics", get(prometheus::get))
}

pub(super) async fn health(State(admin): AdminState) -> impl IntoResponse {
    let ready = admin.host.health().is_ready();
    let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "ready": ready })))
}

/// The work that has run longest.
async fn running(State(admin): AdminState) -> ApiResult {
    const MOST: usize = 200;
    let stats = admin.host.stats();
    let mut all = Vec::new();
    for row in stats.queues.iter().chain(&stats.subscribers).filter(|row| row.running > 0) {
        all.extend(admin.host.running(&row.name)?.into_iter().map(|work| (&row.name, work)));
    }
    all.sort_by_key(|(_, work)| std::cmp::Reverse(work.running_for));
    let shown = all.iter().take(MOST).map(|(name, work)| {
        json!({
            "name": name,
            // As text, because JavaScript rounds large numbers.
            "id": work.id.to_string(),
            "work": work.name,
            "attempt": work.attempt,
            "seconds": work.running_for.as_secs_f64(),
        })
    });
    Ok(Json(json!({ "total": all.len(), "running": shown.collect::<Vec<_>>() })))
}

async fn publish(State(admin): AdminState, record: Result<String, StringRejection>) -> ApiResult {
    let record = record?;
    let id = admin.change(async move |host| host.bus().publish_json(&record).await).await?;
    Ok(Json(json!({ "id": id.0 })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Named {
    name: String,
}

async fn pause(State(admin): AdminState, body: Body<Named>) -> ApiResult {
    let name = body?.0.name;
    admin.change(async move |host| host.pause(&name).await.map(|()| json!({"paused": true}))).await
}

async fn resume(State(admin): AdminState, body: Body<Named>) -> ApiResult {
    let name = body?.0.name;
    let resumed = |()| json!({ "paused": false });
    admin.change(async move |host| host.resume(&name).await.map(resumed)).await
}

async fn retire(State(admin): AdminState, body: Body<Named>) -> ApiResult {
    let name = body?.0.name;
    let retired = |count| json!({ "dead_letters": count });
    admin.change(async move |host| host.retire(&name).await.map(retired)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Work {
    name: String,
    id: String,
}

async fn cancel(State(admin): AdminState, body: Body<Work>) -> ApiResult {
    let Work { name, id } = body?.0;
    let id = id.parse().map_err(|_| ApiError::invalid("\"id\" is not the id of running work"))?;
    Ok(Json(json!({ "cancelled": admin.host.cancel_anywhere(&name, id).await? })))
}

/// An answer of the form `{"error": ".."}`.
pub(super) struct ApiError {
    status: StatusCode,
    message: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "error": self.message }))).into_response()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Duplicate => StatusCode::CONFLICT,
            ErrorKind::Elsewhere => StatusCode::MISDIRECTED_REQUEST,
            ErrorKind::Full | ErrorKind::Closed | ErrorKind::Store => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

impl From<StringRejection> for ApiError {
    fn from(rejection: StringRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}
