//! From the command line to a host that only looks; `migrate` and `config check`.

use std::path::{Path, PathBuf};

use serde_json::json;
use sidework::{Config, Host};

use crate::args::Place;
use crate::exit::{CliResult, Code};
use crate::output::{Output, note};

impl Place {
    /// The address of a running service's dashboard, if that is what the URL is.
    pub(crate) fn service_url(&self) -> Option<&str> {
        self.url.as_deref().map(str::trim).filter(|url| matches!(scheme(url), "http" | "https"))
    }

    pub(crate) fn token(&self) -> CliResult<Option<String>> {
        let Some(file) = &self.token_file else {
            return Ok(std::env::var("SIDEWORK_ADMIN_TOKEN").ok());
        };
        let token = std::fs::read_to_string(file)
            .map_err(|error| Code::Usage.because(format!("cannot read --token-file: {error}")))?;
        Ok(Some(token))
    }

    /// A host that runs no deliveries, and neither creates nor changes tables.
    pub(crate) async fn attach(&self) -> CliResult<Host> {
        let config = self.settings()?;
        config.warnings().iter().for_each(|warning| note(&format!("warning: {warning}")));
        Ok(Host::builder().config(config).start().await?)
    }

    fn settings(&self) -> CliResult<Config> {
        let mut config = load(self.config.as_deref())?;
        if let Some(url) = &self.url {
            (config.store.url, config.store.listen_url) = (None, None);
            config.rabbitmq.url = None;
            match scheme(url) {
                "sqlite" | "postgres" | "postgresql" => config.store.url = Some(url.clone()),
                "amqp" | "amqps" => config.rabbitmq.url = Some(url.clone()),
                "http" | "https" => {
                    let message = "this command needs a store or broker, not a service's address";
                    return Err(Code::Usage.because(message));
                }
                _ => {
                    return Err(Code::Usage.because(
                        "--url must start with sqlite://, postgres://, amqp:// or http(s)://",
                    ));
                }
            }
        }
        config.rabbitmq.service = self.service.clone().or(config.rabbitmq.service);
        if config.rabbitmq.url.is_some() && config.rabbitmq.service.is_none() {
            return Err(Code::Usage.because("an amqp:// URL needs --service NAME"));
        }
        if config.store.url.is_none() && config.rabbitmq.url.is_none() {
            return Err(Code::Usage.because(
                "no store or broker is named; pass --url or --config. \
                 For a service that keeps its work in memory, pass its dashboard's address as --url",
            ));
        }
        config.subscribers.clear();
        config.queues.clear();
        config.store.consume = false;
        config.store.migrate = false;
        config.rabbitmq.consume = false;
        Ok(config)
    }
}

fn load(file: Option<&Path>) -> CliResult<Config> {
    Ok(file.map_or_else(Config::from_env, Config::load)?)
}

fn scheme(url: &str) -> &str {
    url.trim().split_once(':').map_or("", |(scheme, _)| scheme)
}

pub(crate) async fn migrate(place: &Place, output: Output) -> CliResult {
    let mut config = place.settings()?;
    if config.store.url.is_none() {
        return Err(Code::Usage.because("only a SQL store has tables to migrate"));
    }
    config.store.migrate = true;
    config.rabbitmq = Default::default();
    Host::builder().config(config).start().await?.shutdown().await;
    output.print(&json!({ "migrated": true }), ["The store is up to date.".to_owned()])
}

pub(crate) fn check(place: &Place, output: Output, file: Option<PathBuf>) -> CliResult {
    let config = load(file.as_deref().or(place.config.as_deref()))?;
    let store = config.store.url.as_deref().map_or("memory", scheme);
    let queues: Vec<_> = config.queues.keys().map(String::as_str).collect();
    let subscribers: Vec<_> = config.subscribers.keys().map(String::as_str).collect();
    let mut lines = vec!["The configuration is valid.".to_owned(), format!("Store: {store}")];
    let warnings = config.warnings();
    lines.extend(warnings.iter().map(|warning| format!("Warning: {warning}")));
    let service = config.rabbitmq.url.and(config.rabbitmq.service);
    lines.extend(service.as_ref().map(|name| format!("RabbitMQ service: {name}")));
    if !queues.is_empty() {
        lines.push(format!("Queues: {}", queues.join(", ")));
    }
    if !subscribers.is_empty() {
        lines.push(format!("Subscribers, which the program must have: {}", subscribers.join(", ")));
    }
    let summary = json!({
        "valid": true, "store": store, "rabbitmq_service": service,
        "queues": queues, "subscribers": subscribers, "warnings": warnings,
    });
    output.print(&summary, lines)
}
