//! A user with few permissions, on a [node of the test's own](crate::node).

use sidework::{Builder, RabbitMqConfig};

use crate::nodes::Nodes;
use crate::support::rabbitmq::{Site, failing, publish};
use crate::support::{Seen, assert_mentions, dead_letters};

const PERMISSIONS: [&str; 3] = ["configure", "write", "read"];

/// The manual's patterns for the site's service, each less the names that match `without`.
fn grant(node: &Nodes, site: &Site, without: [&str; 3]) {
    let manual = include_str!("../../docs/rabbitmq.md");
    let command = manual.split_once("set_permissions mailer").unwrap().1;
    let patterns = command.split('\'').skip(1).step_by(2).zip(without).map(|(pattern, without)| {
        let pattern = pattern.replace("mailer", &site.service("shop")).replace("Shop\\.", "");
        if without.is_empty() { pattern } else { format!("^(?!.*({without})){pattern}") }
    });
    let patterns = Vec::from_iter(patterns);
    node.control(&["set_permissions", "mailer", &patterns[0], &patterns[1], &patterns[2]]);
}

fn mailer(site: &Site, seen: &Seen<u32>) -> Builder {
    let builder = site.host_with("shop", |config| {
        config.rabbitmq.url = Some(site.url.replace("guest:guest", "mailer:secret"));
        config.rabbitmq.error_queue = RabbitMqConfig::default().error_queue;
    });
    builder.subscribe_with("mail", site.retrying(2, 16), failing(seen, 2))
}

pub(crate) async fn each_that_is_missing_is_named_at_start(node: &Nodes) {
    node.control(&["add_user", "mailer", "secret"]);
    let (site, seen) = (Site::at(node.url()), Seen::new());
    for (permission, name) in
        [(1, "amq.default"), (2, "shop.mail"), (2, "Error_Queue"), (0, "wait"), (0, "paused")]
    {
        let mut without = [""; 3];
        without[permission] = name;
        grant(node, &site, without);
        let error = mailer(&site, &seen).start().await.unwrap_err();
        assert_mentions(error, &[&format!("`{}`", PERMISSIONS[permission]), name]);
    }

    // It is enough for everything.
    grant(node, &site, [""; 3]);
    node.control(&["set_topic_permissions", "mailer", &site.type_name, ".*", "^#$"]);
    let host = mailer(&site, &seen).start().await.unwrap();
    publish(&host, 7..8).await;
    dead_letters(&host, 1).await;
    host.pause("mail").await.unwrap();
    assert_eq!(host.bus().replay(&sidework::Filter::all()).await.unwrap().replayed, 1);
    host.resume("mail").await.unwrap();
    seen.wait_for(3).await;
    assert_eq!(host.health(), sidework::Health::default());
    host.shutdown().await;
}

pub(crate) async fn one_that_is_taken_away_shows_in_the_health(node: &Nodes) {
    let (site, seen) = (Site::at(node.url()), Seen::new());
    grant(node, &site, [""; 3]);
    let host = mailer(&site, &seen).start().await.unwrap();
    grant(node, &site, ["", "wait", ""]);
    publish(&host, 7..8).await;
    eventually!(!host.health().is_ready());
    assert_mentions(host.health().problems.join("\n"), &["retry", "ACCESS_REFUSED", "wait"]);

    grant(node, &site, [""; 3]);
    dead_letters(&host, 1).await;
    assert!(host.health().is_ready());
    host.bus().discard(&sidework::Filter::all()).await.unwrap();
    host.shutdown().await;
}
