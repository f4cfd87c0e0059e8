//! The page and its files. They hold no data.

use axum::Router;
use axum::extract::OriginalUri;
use axum::http::header;
use axum::response::Html;
use axum::routing::get;

const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const ASSETS: [(&str, &str, &str); 9] = [
    ("/assets/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/assets/style.css", CSS, include_str!("assets/style.css")),
    ("/assets/api.js", SCRIPT, include_str!("assets/api.js")),
    ("/assets/app.js", SCRIPT, include_str!("assets/app.js")),
    ("/assets/charts.js", SCRIPT, include_str!("assets/charts.js")),
    ("/assets/dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("/assets/letters.js", SCRIPT, include_str!("assets/letters.js")),
    ("/assets/overview.js", SCRIPT, include_str!("assets/overview.js")),
    ("/assets/work.js", SCRIPT, include_str!("assets/work.js")),
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    ASSETS.into_iter().fold(Router::new().route("/", get(index)), |router, (path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    })
}

/// Links are relative, so that they survive a proxy that strips a prefix. At `/jobs`, unlike at
/// `/jobs/`, they must repeat the last segment.
async fn index(OriginalUri(uri): OriginalUri) -> Html<String> {
    let base = match uri.path().rsplit('/').next().unwrap_or_default() {
        "" => ".".to_owned(),
        last => format!("./{}", last.replace('&', "&amp;").replace('"', "&quot;")),
    };
    Html(include_str!("assets/index.html").replace("{base}", &base))
}
