//! Real worker processes. Events tell them what to do, and they write what they did to a journal.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use sidework::{Config, Context, Event, Host, JobResult, Publication, Schedule, ServiceContext};
use tokio::signal::unix::{SignalKind, signal};

use crate::support::{Backend, Child, block_on, fail, ms, retrying, secs};

const ROLE: &str = "TEST_WORKER_ROLE";
const SIGXFSZ: i32 = 25;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Task(pub(crate) u64, pub(crate) Act);

impl Event for Task {
    const NAME: &'static str = "task";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Act {
    Pass,
    Carry(String),
    Sleep(Duration),
    /// Keeps its thread.
    Block(Duration),
    /// Runs until the worker's gate opens, or its token is cancelled.
    Hold,
    FailFirst,
    Abort,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Role {
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) folder: PathBuf,
    pub(crate) lease: Duration,
    pub(crate) drain: Duration,
    pub(crate) concurrency: usize,
    pub(crate) attempts: u32,
    pub(crate) backoff: Duration,
    /// Starts in an hour.
    pub(crate) rate: Option<usize>,
    pub(crate) consumes: bool,
    /// A held task fails once the gate opens.
    pub(crate) fails: bool,
    /// The numbers to publish, with their act and delay. The first refusal ends it.
    pub(crate) publishes: Option<(std::ops::Range<u64>, Act, Option<Duration>)>,
    pub(crate) ticks: Option<Duration>,
    pub(crate) env: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    pub(crate) who: String,
    pub(crate) what: String,
    pub(crate) number: u64,
    pub(crate) detail: String,
}

impl Backend {
    pub(crate) fn role(&self, name: impl ToString) -> Role {
        Role {
            name: name.to_string(),
            url: self.url().to_owned(),
            folder: self.folder.path().to_owned(),
            lease: Config::default().store.lease,
            drain: secs(50),
            concurrency: 16,
            attempts: 1,
            backoff: ms(1),
            rate: None,
            consumes: true,
            fails: false,
            publishes: None,
            ticks: None,
            env: Vec::new(),
        }
    }

    pub(crate) fn journal(&self) -> Vec<Note> {
        let text = std::fs::read_to_string(self.folder.path().join("journal")).unwrap_or_default();
        // A line may be half written, or cut short by a kill.
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub(crate) fn notes(&self, what: &str) -> Vec<Note> {
        self.journal().into_iter().filter(|note| note.what == what).collect()
    }

    pub(crate) fn numbers(&self, what: &str) -> Vec<u64> {
        self.notes(what).iter().map(|note| note.number).collect()
    }

    /// The notes of this kind, once there are at least this many.
    pub(crate) async fn noted(&self, what: &str, count: usize) -> Vec<Note> {
        eventually!(self.notes(what).len() >= count);
        self.notes(what)
    }
}

/// Dropping it is `kill -9`.
pub(crate) struct Worker {
    child: Option<Child>,
    role: Role,
}

impl Worker {
    pub(crate) fn spawn(role: Role) -> Self {
        let mut env = vec![(ROLE, serde_json::to_string(&role).unwrap())];
        env.extend(role.env.iter().map(|(name, value)| (name.as_str(), value.clone())));
        Self { child: Some(Child::with_env(&env, || unreachable!())), role }
    }

    pub(crate) async fn start(role: Role) -> Self {
        let mut worker = Self::spawn(role);
        worker.ready().await;
        worker
    }

    pub(crate) async fn ready(&mut self) {
        tokio::task::block_in_place(|| self.child.as_mut().unwrap().wait_for("is ready"));
    }

    pub(crate) fn signal(&self, name: &str) {
        self.child.as_ref().unwrap().signal(name);
    }

    pub(crate) fn open_gate(&self) {
        std::fs::write(self.role.gate(), "").unwrap();
    }

    /// Sends SIGTERM, and gives the log once the process has exited with status 0.
    pub(crate) fn stop(self) -> String {
        self.signal("TERM");
        self.succeeds()
    }

    pub(crate) fn succeeds(mut self) -> String {
        self.child.take().unwrap().succeeds().stdout
    }

    pub(crate) fn exit(mut self) -> std::process::ExitStatus {
        self.child.take().unwrap().finish().status
    }
}

impl Role {
    fn gate(&self) -> PathBuf {
        self.folder.join(format!("gate-{}", self.name))
    }

    fn note(&self, what: &str, number: u64, detail: impl ToString) {
        let (who, what, detail) = (self.name.clone(), what.to_owned(), detail.to_string());
        let line = serde_json::to_string(&Note { who, what, number, detail }).unwrap();
        let path = self.folder.join("journal");
        let mut journal = std::fs::File::options().append(true).create(true).open(path).unwrap();
        journal.write_all(format!("\n{line}").as_bytes()).unwrap();
    }

    async fn handle(self: Arc<Self>, task: Arc<Task>, cx: Context) -> JobResult {
        let Task(number, act) = &*task;
        self.note("start", *number, cx.attempt());
        match act {
            Act::Sleep(time) => tokio::time::sleep(*time).await,
            Act::Block(time) => std::thread::sleep(*time),
            Act::Hold => {
                while !self.gate().exists() && !cx.token().is_cancelled() {
                    tokio::time::sleep(ms(5)).await;
                }
                if cx.token().is_cancelled() {
                    self.note("cancelled", *number, "");
                    return Ok(());
                } else if self.fails {
                    self.note("failed", *number, "");
                    return fail("held in vain");
                }
            }
            Act::FailFirst if cx.attempt() == 1 => return fail("not yet"),
            Act::Abort => std::process::abort(),
            Act::Pass | Act::Carry(_) | Act::FailFirst => {}
        }
        self.note("done", *number, cx.attempt());
        Ok(())
    }

    async fn serve(self: Arc<Self>, cx: ServiceContext) {
        self.note("ready", std::process::id().into(), micros(SystemTime::now()));
        println!("the worker is ready");
        let Some((numbers, act, delay)) = self.publishes.clone() else { return };
        eventually!(self.gate().exists());
        for number in numbers.take_while(|_| !cx.token().is_cancelled()) {
            let task = Publication::new(Task(number, act.clone()));
            match cx.bus().publish(delay.into_iter().fold(task, Publication::delay)).await {
                Ok(_) => self.note("published", number, ""),
                Err(error) => return self.note("refused", number, format!("{error:?}")),
            }
        }
    }
}

fn micros(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_micros() as u64
}

pub(crate) fn play_role_if_child() {
    let Ok(role) = std::env::var(ROLE) else { return };
    let role: Arc<Role> = Arc::new(serde_json::from_str(&role).unwrap());
    std::thread::spawn(|| {
        Child::wait_for_parent();
        std::process::exit(1);
    });
    let mut config = Config::default();
    config.store.url = Some(role.url.clone());
    config.store.lease = role.lease;
    config.store.consume = role.consumes;
    config.shutdown.drain_timeout = role.drain;
    config.log.init().unwrap();
    let mut settings = retrying(role.attempts, role.backoff).concurrency(role.concurrency);
    if let Some(rate) = role.rate {
        settings = settings.rate_limit(rate, secs(3600));
    }
    let [handler, service, ticker] = [(); 3].map(|()| Arc::clone(&role));
    let mut builder = Host::builder()
        .config(config)
        .subscribe_with("work", settings, move |task, cx| Arc::clone(&handler).handle(task, cx))
        .service("role", |cx| service.serve(cx));
    if let Some(period) = role.ticks {
        builder = builder.schedule("tick", Schedule::every(period).overlapping(), move |cx| {
            ticker.note("tick", micros(cx.published_at()), cx.event_id());
            async {}
        });
    }
    block_on(async {
        // With this signal caught, a write past the limit of file size fails as on a full disk.
        let _too_large = signal(SignalKind::from_raw(SIGXFSZ)).unwrap();
        builder.run().await.unwrap();
    });
    std::process::exit(0);
}
