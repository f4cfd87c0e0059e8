use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::shop::{Shop, http, serve};
use crate::support::{Backend, Kind};
use crate::{Process, run, sidework};

#[apply(async_test)]
async fn only_migrate_creates_a_sqlite_file() {
    let backend = &Backend::new(Kind::Sqlite);
    let url = backend.config.store.url.as_deref().unwrap();
    for args in [&["status"][..], &["failed", "list"], &["publish", "order", "1"], &["dashboard"]] {
        run(3, sidework(args).args(["--url", url])).await;
        assert_eq!(backend.folder.path().read_dir().unwrap().count(), 0, "{args:?}");
    }
    run(0, &mut sidework(&["migrate", "--url", url])).await;
    run(0, &mut sidework(&["status", "--url", url])).await.says("0 dead letters");
}

#[apply(async_test)]
#[ignore = "needs PostgreSQL at SIDEWORK_TEST_POSTGRES_URL"]
async fn only_migrate_creates_postgres_tables() {
    let backend = &Backend::new(Kind::Postgres);
    let url = backend.config.store.url.as_deref().unwrap();
    for _ in 0..2 {
        run(3, &mut sidework(&["status", "--url", url])).await.says("sidework migrate");
    }
    run(0, &mut sidework(&["migrate", "--url", url])).await;
    run(0, &mut sidework(&["status", "--url", url])).await;
}

#[apply(threaded_test)]
async fn the_applications_own_config_file_serves() {
    let shop = Shop::open(&Backend::new(Kind::Sqlite)).await;
    let url = shop.backend.config.store.url.as_ref().unwrap();
    shop.write("app.toml", format!("store.url = {url:?}\n[subscribers.ship]\nconcurrency = 2\n"));
    shop.write("bad.toml", "[queue]\nworkrs = 2\n");
    let folder = &*shop.backend.folder;
    let here = async |code, args: &[&str]| run(code, sidework(args).current_dir(folder)).await;
    here(0, &["status", "--config", "app.toml"]).await.says("ship subscriber idle 0 0 0");
    here(0, &["config", "check", "app.toml"]).await.says("valid").says("Store: sqlite");
    here(2, &["config", "check", "bad.toml"]).await.says("bad.toml").says("workrs");
    here(2, &["config", "check", "absent.toml"]).await.says("absent.toml");
    here(2, &["status"]).await.says("--url or --config");
}

#[apply(threaded_test)]
async fn no_password_is_printed() {
    // It answers every protocol with an HTTP error.
    let (origin, _server) = serve(axum::Router::new()).await;
    let address = origin.trim_start_matches("http://");
    for (scheme, code) in [("postgres", 3), ("amqp", 3), ("http", 3), ("https", 3), ("mysql", 2)] {
        let url = format!("{scheme}://ada:hunter2@{address}/shop");
        for (code, args) in [
            (code, &["status", "--service", "shop", "--url", &url][..]),
            (2, &["status", &url]),
            (2, &["config", "check", &url]),
            (2, &["replay", "--dry-run", &url]),
            (0, &["status", "--help"]),
        ] {
            let mut command = sidework(args);
            command.env("SIDEWORK_URL", &url);
            command
                .envs(["STORE", "RABBITMQ"].map(|it| (format!("SIDEWORK__{it}__TIMEOUT"), "1s")));
            let ran = run(code, &mut command).await;
            assert!(!format!("{ran:?}").contains("hunter2"), "{args:?}: {ran:?}");
        }
    }
}

#[cfg(unix)]
#[apply(threaded_test)]
async fn the_dashboard_makes_a_token_and_ends_on_sigterm() {
    let shop = Shop::open(&Backend::new(Kind::Sqlite)).await;
    shop.fail(&["no box"]).await;
    let mut command = shop.command(&["dashboard", "--json", "--listen", "127.0.0.1:0"]);
    command.env_remove("SIDEWORK_ADMIN_TOKEN").stdout(Stdio::piped());
    let mut process = Process(command.spawn().unwrap());
    let line = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let started: Value = serde_json::from_str(&line).unwrap();
    let (url, token) = (started["url"].as_str().unwrap(), started["token"].as_str().unwrap());

    assert!(http("GET", url, &[], "").text.contains("\"./assets/app.js\""));
    let status = format!("{url}api/status");
    assert_eq!(http("GET", &status, &[], "").status, 401);
    let bearer = format!("Bearer {token}");
    assert_eq!(http("GET", &status, &[("authorization", &bearer)], "").json["dead_letters"], 1);

    shop.write("token", format!("{token}\n"));
    let mut remote = sidework(&["status", "--url", url, "--token-file", "token"]);
    run(0, remote.current_dir(shop.backend.folder.path())).await.says("1 dead letter");

    let kill = format!("kill -TERM {}", process.0.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(process.exit_code().await, Some(0));
}

#[apply(async_test)]
async fn config_check_reads_the_url() {
    let check = async |code, url| {
        run(code, sidework(&["config", "check"]).env("SIDEWORK__STORE__URL", url)).await
    };
    check(2, "postgres://one,other/shop").await.says("several hosts");
    check(0, "postgres://db/shop?sslpassword=x\n").await.says("\"sslpassword\" is ignored");
}

/// `script` gives the command a terminal, at which it asks.
#[cfg(target_os = "linux")]
#[apply(threaded_test)]
async fn what_fails_while_the_command_asks_is_left_alone() {
    use std::io::{Read, Write};
    let shop = Shop::open(&Backend::new(Kind::Sqlite)).await;
    shop.fail(&["old", "old", "old"]).await;
    let discard = format!("{} failed discard --all", env!("CARGO_BIN_EXE_sidework"));
    let mut command = Command::new("script");
    command.args(["-qec", &discard, "/dev/null"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    command.env("SIDEWORK_URL", shop.backend.config.store.url.as_ref().unwrap());
    let mut process = Process(command.spawn().unwrap());
    let (mut screen, mut shown) = (process.0.stdout.take().unwrap(), Vec::new());
    while !shown.ends_with(b"[y/N] ") {
        shown.push(0);
        screen.read_exact(shown.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    assert!(String::from_utf8_lossy(&shown).contains("discard 3 dead letters"));
    shop.fail(&["new"; 4]).await;
    process.0.stdin.as_mut().unwrap().write_all(b"y\n").unwrap();
    assert_eq!((process.exit_code().await, shop.dead().await), (Some(0), 4));
}
