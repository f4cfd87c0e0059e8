//! `rabbitmq.url`: one node, or several of a cluster.

use lapin::uri::AMQPUri;

use crate::error::{Error, ErrorKind, Result};

/// As in EasyNetQ. A connection that is silent for two of these counts as lost.
const HEARTBEAT_SECONDS: u16 = 10;

/// Commas separate whole URLs, or the hosts of one.
pub(super) fn parse(list: &str) -> Result<Vec<AMQPUri>> {
    let starts_url = |at: &usize| {
        ["amqp://", "amqps://"].iter().any(|scheme| list[at + 1..].trim_start().starts_with(scheme))
    };
    let ends = list.match_indices(',').map(|(at, _)| at).filter(starts_url).chain([list.len()]);
    let (mut nodes, mut start) = (Vec::new(), 0);
    for end in ends {
        let url = list[start..end].trim();
        let authority = url.find("://").map_or(0, |at| at + 3);
        let path = url[authority..].find(['/', '?']).map_or(url.len(), |at| authority + at);
        let hosts = url[..path].rfind('@').map_or(authority, |at| at + 1);
        for host in url[hosts..path].split(',').map(str::trim) {
            if host.is_empty() && hosts < path {
                return Err(invalid("a host is missing beside a comma"));
            }
            nodes.push(parse_one(&format!("{}{host}{}", &url[..hosts], &url[path..]))?);
        }
        start = end + 1;
    }
    // Otherwise a reconnection would move the service to other queues.
    if nodes.iter().any(|node| node.vhost != nodes[0].vhost) {
        return Err(invalid("its URLs name different virtual hosts"));
    }
    Ok(nodes)
}

pub(super) fn host_of(node: &AMQPUri) -> String {
    format!("{}:{}", node.authority.host, node.authority.port)
}

fn parse_one(url: &str) -> Result<AMQPUri> {
    // The parser's own message may quote the URL.
    let mut uri: AMQPUri = url.parse().map_err(|_| {
        invalid(
            "not a valid URL; expected amqp://USER:PASSWORD@HOST:PORT/VHOST, with special \
             characters percent-encoded",
        )
    })?;
    // A password with a `/` in it would pass for a host, and be named in errors.
    if uri.vhost.contains('@') && !url.contains("%40") {
        return Err(invalid("percent-encode the special characters in it"));
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    if uri.vhost.is_empty() {
        // A URL that ends in a slash means the default to nearly everyone who writes one.
        uri.vhost = "/".to_owned();
    }
    Ok(uri)
}

fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::Config, format!("rabbitmq.url: {why}"))
}
