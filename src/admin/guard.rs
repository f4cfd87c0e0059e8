//! Who may ask, from where, and what a browser may do with the answer.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::api::ApiError;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

#[derive(Clone)]
pub(super) struct Token(Arc<str>);

impl Token {
    pub(super) fn new(token: &str) -> Result<Self, &'static str> {
        let token = token.trim();
        if token.len() < 16 || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("the admin token needs at least 16 characters, all visible ASCII; \
                `openssl rand -hex 16` makes one");
        }
        Ok(Self(token.into()))
    }

    fn admits(&self, request: &Request) -> bool {
        let given = text_of(request, "authorization").and_then(|value| value.split_once(' '));
        given.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer")
                && token.trim().as_bytes().ct_eq(self.0.as_bytes()).into()
        })
    }
}

pub(super) async fn require_token(
    State(token): State<Token>,
    request: Request,
    next: Next,
) -> Response {
    if token.admits(&request) {
        return next.run(request).await;
    }
    let refusal = ApiError::new(StatusCode::UNAUTHORIZED, "the admin token is missing or wrong");
    ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
}

/// Refuses cross-site changes, and sets the headers that confine the page.
pub(super) async fn protect(request: Request, next: Next) -> Response {
    let mut response = match check_change(&request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// No form can send JSON's content type. A script can if the application allows CORS, so the
/// browser's word on where the request comes from is checked too.
fn check_change(request: &Request) -> Result<(), ApiError> {
    if request.method().is_safe() {
        return Ok(());
    }
    let is_foreign = match (text_of(request, "sec-fetch-site"), text_of(request, "origin")) {
        (Some(site), _) => site != "same-origin",
        // Browsers leave `Sec-Fetch-Site` out over plain HTTP.
        (None, Some(origin)) => {
            let authority = request.uri().authority().map(|authority| authority.as_str());
            let host = text_of(request, "host").or(authority);
            origin.split_once("://").is_none_or(|(_, from)| Some(from) != host)
        }
        (None, None) => false,
    };
    if is_foreign {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "cross-site requests are refused"));
    }
    let media_type = text_of(request, "content-type").and_then(|value| value.split(';').next());
    if !media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        let message = "a change needs `Content-Type: application/json`";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    Ok(())
}

fn text_of<'a>(request: &'a Request, header: &str) -> Option<&'a str> {
    request.headers().get(header).map(|value| value.to_str().unwrap_or_default())
}
