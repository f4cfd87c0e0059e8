//! Settings from the environment, which each test sets for a child process.

use sidework::{Config, Host};

use crate::load;
use crate::support::*;

#[apply(sync_test)]
fn a_variable_overrides_a_file_however_that_spells_the_key() {
    let env = [
        ("SIDEWORK__QUEUE__CAPACITY", "7"),
        ("SIDEWORK__SHUTDOWN__DRAIN_TIMEOUT", "1s"),
        ("SIDEWORK__SUBSCRIBERS__WELCOME_EMAIL__CONCURRENCY", "3"),
    ];
    let role = || {
        let text = "[QUEUE]\nCAPACITY = 5\nWORKERS = 2\n[shutdown]\ndrain-timeout = \"9s\"\n\
                    [subscribers.welcome-email]\nworkers = 9";
        let config = load("app.toml", text).unwrap();
        assert_eq!((config.queue.capacity, config.queue.workers), (7, 2));
        assert_eq!(config.shutdown.drain_timeout, secs(1));
        assert_eq!(config.subscribers["welcome-email"].concurrency, Some(3));
    };
    Child::with_env(&env, role).succeeds();
}

#[apply(sync_test)]
fn a_builder_with_no_config_reads_the_environment() {
    let env = [
        ("SIDEWORK__QUEUE__WORKERS", "4"),
        ("SIDEWORK__SUBSCRIBERS__WELCOME_EMAIL__CAPACITY", "3"),
    ];
    let role = async {
        let host = Host::builder().subscribe("welcome-email", Seen::new().numbers());
        let stats = host.start().await.unwrap().stats();
        assert_eq!((stats.queues[0].concurrency, stats.subscribers[0].capacity), (4, 3));
    };
    Child::with_env(&env, || block_on(role)).succeeds();
}

#[cfg(unix)]
#[apply(sync_test)]
fn unrelated_variables_are_ignored() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let env = [
        ("SIDEWORK_PORT", OsStr::new("tcp://localhost:80")),
        ("SIDEWORK_SERVICE_HOST", OsStr::new("localhost")),
        ("SIDEWORK", OsStr::new("1")),
        ("UNRELATED", OsStr::from_bytes(b"\xff\xfe")),
    ];
    Child::with_env(&env, || assert_eq!(Config::from_env().unwrap(), Config::default())).succeeds();
}

#[apply(sync_test)]
fn a_wrong_variable_is_named_and_its_value_is_not_shown() {
    for (name, value, key) in [
        ("SIDEWORK__QUEUE__CAPACITY", "0", "queue.capacity"),
        ("SIDEWORK__QUEUE__CAPACITY", "", "queue.capacity"),
        ("SIDEWORK__QUEUE__CAPACTY", "5", "capacty"),
        ("SIDEWORK__QUEUE__CAPACITY__MAX", "5", "queue.capacity"),
        ("SIDEWORK__SHUTDOWN__DRAIN_TIMEOUT", "7", "shutdown.drain_timeout"),
        ("SIDEWORK__STORE", "postgres://app:hunter2@db/app", "store"),
        ("SIDEWORK__STORE__URL", "postgres//app:hunter2@db/app", "store.url"),
    ] {
        let role = || println!("{}", load("app.toml", "queue.capacity = 5").unwrap_err());
        let output = Child::with_env(&[(name, value)], role).succeeds();
        assert_mentions(&output.stdout, &[name, key]);
        assert!(!output.stdout.contains("hunter2"));
    }
}

#[apply(sync_test)]
fn a_variable_finds_a_name_in_camel_case() {
    let env = [
        ("SIDEWORK__QUEUES__IMAGE_RESIZE__WORKERS", "7"),
        ("SIDEWORK__SUBSCRIBERS__SEND_SMS__CONCURRENCY", "3"),
    ];
    let role = || {
        for file in ["", "[queues.ImageResize]\ncapacity = 5\n[subscribers.SendSMS]\ncapacity = 5"]
        {
            let builder = Host::builder().config(load("app.toml", file).unwrap());
            let builder = builder.queue("ImageResize", sidework::Settings::new());
            let stats = block_on(async {
                builder.subscribe("SendSMS", Seen::new().numbers()).start().await.unwrap().stats()
            });
            assert_eq!((stats.queues.len(), stats.get("ImageResize").unwrap().concurrency), (2, 7));
            assert_eq!(stats.get("SendSMS").unwrap().concurrency, 3);
        }
    };
    Child::with_env(&env, role).succeeds();
}
