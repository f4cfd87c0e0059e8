use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};

use crate::support::shop::{Shop, TOKEN, http, serve};
use crate::support::{Backend, Kind};

const JSON: (&str, &str) = ("content-type", "application/json");
const PAUSE: &str = r#"{"name":"ship"}"#;
const READS: &str = "api/status api/history api/running api/dead-letters api/dead-letters/groups \
    metrics";
const CHANGES: &str = "api/pause api/resume api/retire api/cancel api/publish \
    api/dead-letters/replay api/dead-letters/discard";

#[apply(threaded_test)]
async fn all_data_needs_the_token() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    let wrong = ["", "Bearer", "Bearer a-token-of-some-lengtH", "Bearer a-token", TOKEN];
    for (method, paths, body) in [("GET", READS, ""), ("POST", CHANGES, PAUSE)] {
        for path in paths.split(' ') {
            let url = format!("{}/{path}", shop.url);
            assert_eq!(http(method, &format!("{url}?token={TOKEN}"), &[JSON], body).status, 401);
            for given in wrong {
                let reply = http(method, &url, &[JSON, ("authorization", given)], body);
                assert_eq!(reply.status, 401, "{path} with {given:?}");
            }
        }
    }
    assert!(!shop.is_paused());
}

#[apply(threaded_test)]
async fn a_weak_token_is_refused_and_not_echoed() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    for token in ["", "hunter2", "                    ", "hunter2 hunter2 hunter2"] {
        let error = sidework::admin::with_token(shop.host.handle(), token).unwrap_err().to_string();
        assert!(error.contains("16 characters") && !error.contains("hunter2"), "{error}");
    }
}

#[apply(threaded_test)]
async fn health_is_open_and_says_only_whether_it_is_ready() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    let health = || http("GET", &format!("{}/health", shop.url), &[], "");
    assert_eq!((health().status, &*health().text), (200, r#"{"ready":true}"#));
    shop.host.request_shutdown();
    assert_eq!((health().status, &*health().text), (503, r#"{"ready":false}"#));
}

#[apply(threaded_test)]
async fn a_cookie_layer_guards_everything_and_cross_site_changes_are_refused() {
    const COOKIE: (&str, &str) = ("cookie", "session=ada");
    let auth = from_fn(async |request: Request, next: Next| {
        if request.headers().get(COOKIE.0).is_some_and(|cookie| cookie == COOKIE.1) {
            Ok(next.run(request).await)
        } else {
            Err(StatusCode::UNAUTHORIZED)
        }
    });
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    let dashboard = sidework::admin::with_auth(shop.host.handle(), auth);
    let (origin, _server) = serve(Router::new().nest("/a", dashboard)).await;
    for path in ["/a", "/a/assets/app.js", "/a/health", "/a/metrics", "/a/api/status"] {
        assert_eq!(http("GET", &format!("{origin}{path}"), &[], "").status, 401, "{path}");
        assert_eq!(http("GET", &format!("{origin}{path}"), &[COOKIE], "").status, 200, "{path}");
    }

    let url = format!("{origin}/a/api/pause");
    for (headers, status) in [
        (&[COOKIE, JSON, ("sec-fetch-site", "cross-site")][..], 403),
        (&[COOKIE, JSON, ("sec-fetch-site", "same-site")], 403),
        (&[COOKIE, JSON, ("origin", "http://other.example")], 403),
        (&[COOKIE, JSON, ("origin", "null")], 403),
        (&[COOKIE, ("content-type", "text/plain")], 415),
        (&[COOKIE], 415),
    ] {
        assert_eq!(http("POST", &url, headers, PAUSE).status, status, "{headers:?}");
    }
    assert_eq!(http("GET", &url, &[COOKIE], "").status, 405);
    assert!(!shop.is_paused());
    assert_eq!(http("POST", &url, &[COOKIE, JSON, ("origin", &origin)], PAUSE).status, 200);
    assert!(shop.is_paused());
}

#[apply(threaded_test)]
async fn the_page_is_confined_and_finds_its_files_under_any_path() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    for (end, script) in [("", "\"./jobs/assets/app.js\""), ("/", "\"./assets/app.js\"")] {
        let page = http("GET", &format!("{}{end}", shop.url), &[], "");
        assert!(page.text.contains(script), "{page:?}");
        let policy = page.headers["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
    }
}
