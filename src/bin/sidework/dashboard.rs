//! `dashboard`: the admin router on a port of its own.

use std::net::SocketAddr;

use serde_json::json;
use tokio::net::TcpListener;

use crate::args::Place;
use crate::exit::{CliResult, Code};
use crate::output::{Output, note};

pub(crate) async fn run(place: &Place, output: Output, address: SocketAddr) -> CliResult {
    let given = place.token()?;
    if !address.ip().is_loopback() {
        if given.is_none() {
            let message = "beyond loopback, set SIDEWORK_ADMIN_TOKEN or --token-file";
            return Err(Code::Usage.because(message));
        }
        note("warning: this is plain HTTP; put a proxy with TLS in front of it");
    }
    // Loopback needs a token too: other users and any web page can reach it.
    let made = given.is_none().then(|| uuid::Uuid::new_v4().simple().to_string());
    let token = given.as_ref().or(made.as_ref()).map_or("", String::as_str);

    let host = place.attach().await?;
    let served = async {
        let router = sidework::admin::with_token(host.handle(), token)?;
        let refused = |error| Code::Usage.because(format!("cannot listen on {address}: {error}"));
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        let url = format!("http://{}/", listener.local_addr().map_err(refused)?);
        let signal = sidework::shutdown_signal();
        let mut text = vec![format!("Dashboard: {url}")];
        text.extend(made.as_ref().map(|token| format!("Token for this run: {token}")));
        output.print(&json!({ "url": url, "token": made }), text)?;
        tokio::select! {
            served = axum::serve(listener, router) => served.map_err(refused)?,
            _ = signal => {}
        }
        Ok(Code::Done)
    };
    let outcome = served.await;
    host.shutdown().await;
    outcome
}
