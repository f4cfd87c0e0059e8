//! A dashboard, a JSON API, a health endpoint and Prometheus metrics, as one axum [`Router`].
//!
//! There is no open form of it: it is built [with a token](with_token) or
//! [with the application's own auth layer](with_auth).
//!
//! ```
//! # fn app(host: sidework::Handle, token: &str) -> Result<axum::Router, sidework::Error> {
//! let dashboard = sidework::admin::with_token(host, token)?;
//! let app = axum::Router::new().nest_service("/jobs", dashboard);
//! # Ok(app) }
//! ```

mod api;
mod cache;
mod guard;
mod history;
mod letters;
mod page;
mod prometheus;
mod status;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::Request;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::IntoResponse;
use axum::routing::{Route, get};
use tower::{Layer, Service};

use crate::{Backlog, Error, ErrorKind, Handle};
use cache::Cache;
use history::History;
use letters::{Groups, Search};

/// The dashboard, for those who send `Authorization: Bearer TOKEN`. The page asks for the token.
///
/// Only the page's static files and `health`, which says no more than ready or not, need none.
///
/// # Errors
///
/// If the token has fewer than 16 characters, or any that is not visible ASCII. White space around
/// it, such as the end of a file's line, is ignored.
///
/// # Panics
///
/// Outside a tokio runtime.
pub fn with_token(host: Handle, token: &str) -> Result<Router, Error> {
    let token = guard::Token::new(token).map_err(|why| Error::new(ErrorKind::Config, why))?;
    let api = api::routes().route_layer(from_fn_with_state(token, guard::require_token));
    Ok(assemble(host, api))
}

/// The dashboard behind the application's own authentication, which sees every request.
///
/// Whoever `auth` lets through can read every payload and make every change. Cross-site requests
/// are refused all the same, so a cookie is a safe credential.
///
/// # Panics
///
/// Outside a tokio runtime.
pub fn with_auth<L>(host: Handle, auth: L) -> Router
where
    L: Layer<Route> + Clone + Send + Sync + 'static,
    L::Service: Service<Request, Response: IntoResponse, Error: Into<Infallible>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    assemble(host, api::routes()).route_layer(auth)
}

fn assemble(host: Handle, api: Router<Arc<Admin>>) -> Router {
    let admin = Arc::new(Admin {
        host,
        backlogs: Cache::default(),
        groups: Cache::default(),
        counts: Cache::default(),
        history: History::default(),
    });
    history::keep(&admin);
    api.merge(page::routes())
        .route("/health", get(api::health))
        .route_layer(from_fn(guard::protect))
        .with_state(admin)
}

/// What all requests share.
struct Admin {
    host: Handle,
    backlogs: Cache<(), Vec<Backlog>>,
    groups: Cache<Search, Groups>,
    counts: Cache<(), BTreeMap<Option<String>, u64>>,
    history: History,
}

impl Admin {
    /// Makes a change, even if the client goes away meanwhile, and lets the next request see it.
    async fn change<T, Fut>(
        self: Arc<Self>,
        change: impl FnOnce(Handle) -> Fut,
    ) -> api::ApiResult<T>
    where
        T: Send + 'static,
        Fut: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let change = change(self.host.clone());
        let task = tokio::spawn(async move {
            let result = change.await;
            self.backlogs.clear();
            self.groups.clear();
            self.counts.clear();
            result
        });
        Ok(axum::Json(task.await.map_err(api::ApiError::internal)??))
    }
}

/// RFC 3339. A time that it cannot hold becomes the nearest one that it can.
fn timestamp(time: SystemTime) -> String {
    const END_OF_9999: Duration = Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(UNIX_EPOCH, UNIX_EPOCH + END_OF_9999)).to_string()
}
