//! No part of a URL is misread, or ignored in silence.

use crate::load;
use crate::support::assert_mentions;

#[apply(sync_test)]
fn a_part_that_cannot_work_is_named_and_no_value_is() {
    for (url, cause) in [
        ("postgres://me:hunter2@db/shop?sslrootcert=system", "`sslrootcert`"),
        ("postgres://me:hunter2@db/shop?sslmode=no-verify", "`sslmode`"),
        ("postgres://me:hunter2@one,other/shop", "several hosts"),
        ("postgres://me:hunter2@one:5432,other:5433/shop", "several hosts"),
        ("postgres:///shop?host=one,other&password=hunter2", "several hosts"),
        ("postgres://db/shop?port=hunter2", "`port`"),
        ("postgres://me:1234/hunter2@db/shop", "percent-encoded"),
        ("postgres://me:1234?hunter2@db/shop", "percent-encoded"),
        ("postgres://me:1234#hunter2@db/shop", "percent-encoded"),
        ("postgres://me:hunter2@db/shop\\nstaging", "one line"),
        ("sqlite://shop.db?journal=hunter2", "\"journal\""),
    ] {
        let error = load("app.toml", format!("store.url = \"{url}\"")).unwrap_err().to_string();
        assert_mentions(&error, &["app.toml: store.url", cause]);
        assert!(!error.contains("hunter2"), "{error}");
    }
    let error = load("app.toml", "store.listen_url = \"db:5432\"").unwrap_err();
    assert_mentions(error, &["store.listen_url", "postgres://"]);
}

#[apply(sync_test)]
fn a_parameter_that_has_no_effect_is_a_warning() {
    let text = r#"
        store.url = "postgres://me:a,b@db/shop?sslmode=require&user=a@b&sslpassword=hunter2"
        rabbitmq = { url = "amqp://me:what?no@mq/?heartbeat=5&verify=hunter2", service = "shop" }"#;
    assert_eq!(
        load("app.toml", text).unwrap().warnings(),
        [
            r#"store.url: the parameter "sslpassword" is ignored"#,
            r#"rabbitmq.url: the parameter "verify" is ignored"#
        ]
    );
}
