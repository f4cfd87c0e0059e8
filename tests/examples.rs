//! Runs the examples as real processes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;

const PATIENCE: Duration = Duration::from_secs(30);

/// The program of each example. Building here means that no test runs a stale one.
static PROGRAMS: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(|| {
    // Under `cargo test --all-features`, this finds everything built already.
    let has_all = cfg!(all(feature = "cron", feature = "metrics", feature = "testing"));
    let sqlite = if cfg!(feature = "sqlite") { ",sqlite" } else { "" };
    let rabbitmq = if cfg!(feature = "rabbitmq") { ",rabbitmq" } else { "" };
    let needed = format!("--features=cron,testing{sqlite}{rabbitmq}");
    let features = if has_all { "--all-features" } else { &needed };
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["build", "--examples", features, "--message-format=json-render-diagnostics"]);
    // Some build scripts watch these, and would run again.
    remove_variables(&mut cargo, "CARGO_PKG_");
    remove_variables(&mut cargo, "CARGO_MANIFEST_");
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let program = |message: Value| {
        let name = message["target"]["name"].as_str()?.to_owned();
        Some((name, message["executable"].as_str()?.into()))
    };
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    messages.map(Result::unwrap).filter_map(program).collect()
});

fn remove_variables(command: &mut Command, prefix: &str) {
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with(prefix) {
            command.env_remove(name);
        }
    }
}

/// A running example. Dropping it kills the process.
struct Example {
    process: Child,
    output: NamedTempFile,
}

impl Example {
    fn start(name: &str, arguments: &[&str]) -> Self {
        Self::with_variables(name, arguments, &[])
    }

    fn with_variables(name: &str, arguments: &[&str], variables: &[(&str, &str)]) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = output.reopen().unwrap();
        let mut command = Command::new(&PROGRAMS[name]);
        remove_variables(&mut command, "SIDEWORK__");
        command.envs(variables.iter().copied());
        command.args(arguments).env("RUST_BACKTRACE", "0").stdin(Stdio::null());
        command.stderr(file.try_clone().unwrap()).stdout(file);
        Self { process: command.spawn().unwrap(), output }
    }

    fn output(&self) -> String {
        std::fs::read_to_string(self.output.path()).unwrap()
    }

    fn wait_for<T>(&mut self, what: &str, mut check: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(found) = check(self) {
                return found;
            }
            assert!(Instant::now() < deadline, "waited in vain for {what}:\n{}", self.output());
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// All that it printed, once it has exited with status 0.
    fn finish(mut self) -> String {
        let status = self.wait_for("the exit", |example| example.process.try_wait().unwrap());
        assert!(status.success(), "{status}:\n{}", self.output());
        self.output()
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn run(name: &str) -> String {
    Example::start(name, &[]).finish()
}

#[track_caller]
fn assert_in_order(output: &str, pieces: &[&str]) {
    let mut rest = output;
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else {
            panic!("{piece:?} is missing or out of order in:\n{output}");
        };
        rest = after;
    }
}

#[test]
fn minimal_accounts_for_four_endings() {
    assert_in_order(
        &run("minimal"),
        &[
            "this job finishes",
            "job failed",
            "job panicked",
            "this job was told to stop",
            "report: 4 accepted: 1 succeeded, 1 failed, 1 panicked, 1 cancelled, 0 aborted",
        ],
    );
}

#[test]
fn events_replays_only_the_mail() {
    let output = run("events");
    assert_in_order(
        &output,
        &[
            "first run: 3 accepted: 2 succeeded, 1 failed",
            "sidework::failure",
            r#""error":"smtp: timed out","payload":{"email":"a@example.com"}}"#,
            "mail: welcomed a@example.com",
            "second run: 1 accepted: 1 succeeded",
        ],
    );
    for subscriber in ["account: opened", "audit: recorded", "mail: welcomed"] {
        assert_eq!(output.matches(subscriber).count(), 1, "{output}");
    }
}

#[test]
fn retries_succeed_give_up_and_time_out() {
    let output = run("retries");
    assert_in_order(&output, &["webhook: delivered on attempt 2"]);
    assert_in_order(
        &output,
        &[
            "flaky: succeeded on attempt 3",
            r#"hopeless: Err(Failed("no such account"))"#,
            r#"slow: Err(Failed("timed out after 100ms"))"#,
            "report: jobs: 3 accepted: 1 succeeded, 2 failed",
        ],
    );
    assert_eq!(output.matches("job failed, and will be retried").count(), 2, "{output}");
}

#[test]
fn ordering_follows_priorities_and_keys() {
    let output = run("ordering");
    assert_in_order(&output, &["priority: high", "priority: normal", "priority: low"]);
    assert_in_order(&output, &["account-1 open", "account-1 deposit", "account-1 close"]);
    assert_in_order(&output, &["account-2 open", "account-2 deposit", "account-2 close"]);
    assert_in_order(&output, &["already waits", "delay:", "report: 11 accepted: 11 succeeded"]);
    assert_eq!(output.matches("index rebuilt").count(), 1, "{output}");
}

#[cfg(feature = "sqlite")]
#[test]
fn order_is_confirmed_after_a_kill() {
    assert_in_order(
        &run("order"),
        &[
            "first run: mail: connecting",
            "first run: ended by",
            "second run: mail: confirmed order 1, a teapot",
            "second run: 1 accepted: 1 succeeded",
        ],
    );
}

#[test]
fn limits_hold() {
    let output = run("limits");
    assert_in_order(&output, &[r#"queue "exports" is full"#, "export: second"]);
    assert_in_order(
        &output,
        &["the sum is 500000500000", "handle: Err(Cancelled)", "report: 10 accepted: 9 succeeded"],
    );
    let last_call = output.lines().find_map(|line| line.strip_prefix("rate limit: call 6 after "));
    let millis: u32 = last_call.unwrap().trim_end_matches(" ms").parse().unwrap();
    assert!(millis >= 400, "{output}");
}

#[test]
fn schedules_tick_and_a_service_restarts() {
    let output = run("schedules");
    assert_in_order(&output, &["cleanup: 30 2 * * * (Europe/Berlin), next at", ":30:00Z"]);
    assert_in_order(&output, &["heartbeat: tick", "heartbeat: tick"]);
    assert_in_order(&output, &["will restart", "will restart", "feed: connected on start 3"]);
}

#[test]
fn observability_names_the_slow_job() {
    assert_in_order(
        &run("observability"),
        &[
            "ready: true",
            "still running after",
            "yearly-report",
            "reports: 2 waiting, 1 running",
            "cancelling yearly-report",
            "outcomes: 3 accepted: 2 succeeded, 0 failed, 0 panicked, 1 cancelled",
            r#"problems: ["the host is shutting down"]"#,
        ],
    );
}

#[test]
fn testing_passes_a_day_at_once() {
    let output = run("testing");
    assert_in_order(&output, &["reminded b@example.com", "ok: the reminder runs a day later"]);
    assert!(!output.contains("reminded a@example.com"), "{output}");
}

#[cfg(unix)]
mod web {
    use std::io::{self, Read, Write};
    use std::net::{SocketAddr, TcpStream};
    use std::sync::Mutex;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    const CLIENTS: usize = 4;
    const MOST_REQUESTS_EACH: usize = 2000;

    /// The status of the answer.
    fn post_email(address: SocketAddr, to: &str) -> io::Result<u16> {
        let mut stream = TcpStream::connect_timeout(&address, PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let head = format!("POST /emails HTTP/1.1\r\nHost: {address}\r\nConnection: close");
        stream
            .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{to}", to.len()).as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        let status = answer.split(' ').nth(1).and_then(|status| status.parse().ok());
        status.ok_or_else(|| io::Error::other("no answer"))
    }

    #[test]
    fn sigterm_under_load_loses_no_accepted_email() {
        let mut server = Example::start("web", &["127.0.0.1:0"]);
        let address: SocketAddr = server.wait_for("the address", |server| {
            server.output().split_once("listening on ")?.1.split_once('\n')?.0.parse().ok()
        });
        let (accepted, refused) = (Mutex::new(Vec::new()), AtomicUsize::new(0));
        let deadline = Instant::now() + PATIENCE;
        // Tells whether the server went away while this client still had requests to make.
        let load = |client: usize| {
            for request in (0..MOST_REQUESTS_EACH).take_while(|_| Instant::now() < deadline) {
                let to = format!("{client}.{request}@example.com");
                match post_email(address, &to) {
                    Ok(202) => accepted.lock().unwrap().push(format!("{to:?}")),
                    Ok(503) => _ = refused.fetch_add(1, Ordering::Relaxed),
                    Ok(status) => panic!("unexpected status {status}"),
                    Err(_) => return true,
                }
                thread::sleep(Duration::from_millis(1));
            }
            false
        };

        thread::scope(|scope| {
            let clients: Vec<_> =
                (0..CLIENTS).map(|client| scope.spawn(move || load(client))).collect();
            server.wait_for("a 503 and a sent email", |server| {
                let is_full = refused.load(Ordering::Relaxed) > 0;
                (is_full && server.output().contains("sent email")).then_some(())
            });
            let kill = format!("kill -TERM {}", server.process.id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            for client in clients {
                assert!(client.join().unwrap(), "the load ended before the server did");
            }
        });

        let output = server.finish();
        let mut accepted = accepted.into_inner().unwrap();
        let mut sent: Vec<_> =
            output.lines().filter_map(|line| line.strip_prefix("sent email to ")).collect();
        accepted.sort_unstable();
        sent.sort_unstable();
        assert_eq!(sent, accepted);
        let report = format!("report: {0} accepted: {0} succeeded", accepted.len());
        assert_in_order(&output, &["shutting down", "sent email", &report]);
    }
}

#[cfg(all(unix, feature = "rabbitmq"))]
#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn two_services_share_an_event() {
    let url = std::env::var("SIDEWORK_TEST_AMQP_URL").expect("set SIDEWORK_TEST_AMQP_URL");
    let id = format!("test{:016x}", fastrand::u64(..));
    let start = |role| {
        let variables = [
            ("SIDEWORK__RABBITMQ__URL", &*url),
            ("SIDEWORK__RABBITMQ__SERVICE", &format!("{id}-{role}")),
            ("SIDEWORK__RABBITMQ__ERROR_QUEUE", &id),
        ];
        Example::with_variables("two_services", &[role], &variables)
    };
    let mut mailer = start("mailer");
    let mut printed = |text: &str, times| {
        mailer.wait_for(text, |it| (it.output().matches(text).count() >= times).then_some(()));
    };
    printed("waiting for orders", 1);
    let shop = start("shop").finish();
    printed("sent receipt", 3);
    let terminate = format!("kill -TERM {}", mailer.process.id());
    assert!(Command::new("sh").args(["-c", &terminate]).status().unwrap().success());
    let mailer = mailer.finish();

    let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let exchange = "Shop.Contracts.OrderPaid, Shop.Contracts";
    let own =
        ["shop.registry", "mailer.registry", "mailer.paused.receipt", "mailer.wait.classic.1024ms"];
    let own = own.map(|name| format!("sidework.{id}-{name}"));
    for name in own.into_iter().chain([format!("{exchange}_{id}-mailer.receipt"), id.clone()]) {
        channel.queue_delete(name.as_str().into(), Default::default()).await.unwrap();
        channel.exchange_delete(name.into(), Default::default()).await.unwrap();
    }
    // Refused if someone is trying the example on this broker.
    let if_unused = lapin::options::ExchangeDeleteOptions { if_unused: true, nowait: false };
    let _ = channel.exchange_delete(exchange.into(), if_unused).await;

    assert_in_order(&shop, &["has order 1", "has order 2", "has order 3"]);
    let retried = "sent receipt 2 to customer2@example.com on attempt 2";
    assert_in_order(&mailer, &["smtp: timed out", retried, "3 succeeded"]);
}
