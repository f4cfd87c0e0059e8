//! The admin API: of a running service, or of a router in this process.

use std::fmt::Display;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{Method, Request, StatusCode, header};
use serde_json::Value;
use sidework::Host;
use tokio::sync::OnceCell;
use tower::ServiceExt;
use tower::layer::util::Identity;

use crate::args::Place;
use crate::exit::{CliError, CliResult, Code};

/// Connects when it is first used.
pub(crate) struct Target<'a> {
    place: &'a Place,
    link: OnceCell<Link>,
}

enum Link {
    Store { host: Host, router: Router },
    Service { agent: ureq::Agent, token: Option<String> },
}

impl<'a> Target<'a> {
    pub(crate) fn new(place: &'a Place) -> Self {
        Self { place, link: OnceCell::new() }
    }

    /// Whether this command opens the store or broker itself, and calls no running service.
    pub(crate) fn is_store(&self) -> bool {
        self.place.service_url().is_none()
    }

    pub(crate) async fn get(&self, path: &str) -> CliResult<Value> {
        self.call(Method::GET, path, String::new()).await
    }

    pub(crate) async fn post(&self, path: &str, body: impl Display) -> CliResult<Value> {
        self.call(Method::POST, path, body.to_string()).await
    }

    pub(crate) async fn connect(&self) -> CliResult<()> {
        self.link().await.map(drop)
    }

    pub(crate) async fn close(self) {
        if let Some(Link::Store { host, .. }) = self.link.into_inner() {
            host.shutdown().await;
        }
    }

    async fn link(&self) -> CliResult<&Link> {
        let open = async || {
            if self.is_store() {
                let host = self.place.attach().await?;
                // Nothing listens: only this process can call the router.
                let router = sidework::admin::with_auth(host.handle(), Identity::new());
                return Ok(Link::Store { host, router });
            }
            // ring, as the stores use: with a second provider compiled in, rustls has no default.
            #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
            let ring = rustls::crypto::ring::default_provider().into();
            let tls = ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(ring);
            let config = ureq::Agent::config_builder()
                .tls_config(tls.build())
                .http_status_as_error(false)
                .max_redirects(0)
                .timeout_connect(Some(Duration::from_secs(10)));
            Ok(Link::Service { agent: config.build().into(), token: self.place.token()? })
        };
        self.link.get_or_try_init(open).await
    }

    async fn call(&self, method: Method, path: &str, body: String) -> CliResult<Value> {
        let link = self.link().await?;
        let base = self.place.service_url().and_then(|url| url.split('#').next());
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}/api/{path}", base.unwrap_or_default().trim_end_matches('/')))
            .header(header::CONTENT_TYPE, "application/json");
        if let Link::Service { token: Some(token), .. } = link {
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        }
        let request =
            request.body(body).map_err(|_| Code::Usage.because("the URL or token is not valid"))?;
        let (status, answer) = match link {
            Link::Store { router, .. } => {
                let Ok(response) = router.clone().oneshot(request.map(Body::from)).await;
                let status = response.status();
                let bytes = axum::body::to_bytes(response.into_body(), usize::MAX).await;
                (status, bytes.map_err(unreachable)?.into())
            }
            Link::Service { agent, .. } => {
                let agent = agent.clone();
                let sent = tokio::task::spawn_blocking(move || send(&agent, request));
                sent.await.map_err(unreachable)?.map_err(unreachable)?
            }
        };
        interpret(status, &answer)
    }
}

fn send(
    agent: &ureq::Agent,
    request: Request<String>,
) -> Result<(StatusCode, Vec<u8>), ureq::Error> {
    let mut response = if request.method() == Method::GET {
        // Only a change may take as long as it needs.
        let request = agent.configure_request(request.map(drop));
        agent.run(request.timeout_global(Some(Duration::from_secs(60))).build())?
    } else {
        agent.run(request)?
    };
    Ok((response.status(), response.body_mut().with_config().read_to_vec()?))
}

fn unreachable(error: impl Display) -> CliError {
    // Some of the client's errors quote the URL, which may hold a password.
    let error = error.to_string();
    let cause = if error.contains('@') { "the URL is not valid" } else { &error };
    Code::Unreachable.because(format!("no answer from the service: {cause}"))
}

fn interpret(status: StatusCode, answer: &[u8]) -> CliResult<Value> {
    let answer = serde_json::from_slice::<Value>(answer).unwrap_or_default();
    if status.is_success() && answer.is_object() {
        return Ok(answer);
    }
    Err(match (status.as_u16(), answer["error"].as_str()) {
        (401 | 403, _) => Code::Unreachable.because(
            "the service refused access; set SIDEWORK_ADMIN_TOKEN or --token-file to its token",
        ),
        (400 | 409, Some(error)) => Code::Usage.because(error),
        (404, Some(error)) => Code::NotFound.because(error),
        (_, Some(error)) => Code::Unreachable.because(error),
        (_, None) => Code::Unreachable
            .because(format!("no admin API answers at this URL (HTTP status {status})")),
    })
}
