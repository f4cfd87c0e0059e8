//! The durable stores beside their peers.
//!
//! PostgreSQL is measured if `SIDEWORK_TEST_POSTGRES_URL` names a server on which databases may
//! be created. `backlog`, `sharing` and `one-key` take minutes, and run only when the filter names them.

mod adverse;
mod apalis;
mod database;
mod effectum;
mod graphile;
mod ours;
#[path = "../../../../tests/support/proxy.rs"]
mod proxy;
mod raw;
mod river;
mod scale;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sidework_benches::contender::{Contender, Role};
use sidework_benches::options::Options;
use sidework_benches::process::on_fresh_runtime;
use sidework_benches::table::{Ratio, Table};
use sidework_benches::{statistics, work};

use crate::apalis::{ApalisPostgres, ApalisSqlite};
use crate::database::{Database, Engine, SERVER_VARIABLE};
use crate::graphile::Graphile;
use crate::ours::{Shape, Sidework};
use crate::raw::{RawPostgres, RawSqlite};
use crate::river::River;
use crate::workload::{BATCH, SMALL_TEXT, Store, Workload};

const ROUNDS: usize = 3;
const LARGE_TEXT: usize = 64 * 1024;

fn main() -> Result<()> {
    if let Ok(url) = std::env::var(scale::WORKER_VARIABLE) {
        return on_fresh_runtime(scale::serve_as_worker(&url));
    }
    if let Ok(order) = std::env::var(adverse::PEAK_VARIABLE) {
        return on_fresh_runtime(adverse::serve_peak(&order));
    }
    let options = Options::from_command_line()?;
    let mut suites = Vec::from(
        [Engine::Postgres, Engine::Sqlite].map(|engine| Suite { options: &options, engine }),
    );
    if std::env::var_os(SERVER_VARIABLE).is_none() {
        eprintln!("leaving out PostgreSQL: {SERVER_VARIABLE} is not set");
        suites.remove(0);
    }
    for suite in &suites {
        suite.throughput()?;
        suite.latency()?;
        suite.other_shapes()?;
        suite.idle()?;
        if options.asks_for("backlog") {
            suite.backlog()?;
        }
        if options.asks_for("sharing") {
            suite.sharing()?;
        }
        suite.peak_memory()?;
        if suite.engine == Engine::Postgres {
            suite.network()?;
        }
        if suite.engine == Engine::Postgres && options.asks_for("one-key") {
            suite.one_key()?;
        }
    }
    // Last, as failures need a log, and a tracing subscriber stays for good.
    tracing_subscriber::fmt().with_writer(std::io::sink).init();
    suites.iter().try_for_each(Suite::failures)
}

struct Suite<'a> {
    options: &'a Options,
    engine: Engine,
}

impl Suite<'_> {
    fn throughput(&self) -> Result<()> {
        let durability = match self.engine {
            Engine::Postgres => "All commit with the server's own durability settings.",
            Engine::Sqlite => {
                "All use WAL and `synchronous = FULL` but effectum, which is fixed at `NORMAL`: it \
                 does not sync a commit, and a power cut can lose it. apalis runs without its \
                 `lock_by` index, which slows its drain."
            }
        };
        let note = format!(
            "sidework runs on its defaults, the peers tuned. `raw-sql` is not part of the ratio, \
             and does not merge concurrent publishes. {durability}"
        );
        let title = self.title("throughput (messages/s)");
        let mut table = self.table(&title, Ratio::OfRates).note(&note);

        let publish = |tasks, batch| Workload::Publish { tasks, batch, text_bytes: SMALL_TEXT };
        let workloads = [
            ("drain", Workload::Drain { text_bytes: SMALL_TEXT }),
            ("publish-bulk", publish(1, BATCH)),
            ("publish-16-tasks", publish(16, 1)),
            ("publish-1-task", publish(1, 1)),
        ];
        for (name, workload) in workloads {
            table.measure(&self.name(name), self.everyone(workload))?;
        }
        table.print();
        Ok(())
    }

    fn latency(&self) -> Result<()> {
        let title = self.title("publish to start, when idle (µs)");
        let mut table = self.table(&title, Ratio::OfTimes).figures(&["p50", "p99"]);
        table.measure(&self.name("latency"), self.everyone(Workload::Latency))?;
        table.print();
        Ok(())
    }

    fn other_shapes(&self) -> Result<()> {
        let title = self.title("keys, fan-out and large payloads (deliveries/s)");
        let mut table = self.table(&title, Ratio::OfRates);
        let drain = |text_bytes| Workload::Drain { text_bytes };
        let publish_large = Workload::Publish { tasks: 16, batch: 1, text_bytes: LARGE_TEXT };
        let workloads = [
            ("keyed-1000", drain(SMALL_TEXT), Shape { keys: Some(1_000), ..Shape::PLAIN }),
            ("fan-out-10", drain(SMALL_TEXT), Shape { subscribers: 10, ..Shape::PLAIN }),
            ("64KB-in", publish_large, Shape::PLAIN),
            ("64KB-out", drain(LARGE_TEXT), Shape::PLAIN),
        ];
        for (name, workload, shape) in workloads {
            table.measure(&self.name(name), vec![self.sidework(workload, shape)])?;
        }
        table.print();
        Ok(())
    }

    fn idle(&self) -> Result<()> {
        let title = self.title("an idle host with 100 subscribers");
        let figures = match self.engine {
            Engine::Postgres => scale::IDLE_FIGURES,
            Engine::Sqlite => &scale::IDLE_FIGURES[..1],
        };
        let mut table = self.table(&title, Ratio::OfTimes).figures(figures).default_rounds(1);
        let sidework = self.contender("sidework", Role::Subject, scale::idle);
        table.measure(&self.name("idle"), vec![sidework])?;
        table.print();
        Ok(())
    }

    fn backlog(&self) -> Result<()> {
        let title = self.title("a deep backlog");
        let table = self.table(&title, Ratio::Named("deep / shallow"));
        let mut table = table.figures(scale::BACKLOG_FIGURES).default_rounds(1);
        let waiting = |name, role, backlog| {
            self.contender(name, role, async move |database| {
                scale::deep_backlog(database, backlog).await
            })
        };
        let contenders = vec![
            waiting("200-thousand", Role::Peer, 200_000),
            waiting("5-million", Role::Subject, 5_000_000),
        ];
        table.measure(&self.name("backlog"), contenders)?;
        table.print();
        Ok(())
    }

    fn sharing(&self) -> Result<()> {
        let title = self.title("1,000 deliveries of 100 ms, shared among processes");
        let table = self.table(&title, Ratio::Named("four / one"));
        let mut table = table.figures(scale::SHARING_FIGURES);
        let fleet = |name, role, processes| {
            self.contender(name, role, async move |database| {
                scale::sharing(database, processes).await
            })
        };
        let contenders =
            vec![fleet("one-process", Role::Peer, 1), fleet("four-processes", Role::Subject, 4)];
        table.measure(&self.name("sharing"), contenders)?;
        table.print();
        Ok(())
    }

    fn network(&self) -> Result<()> {
        let title = self.title("draining over a network (deliveries/s)");
        let mut table = self.table(&title, Ratio::Named("delayed / plain"));
        for (millis, subscribers) in [(2, 1), (2, 50), (20, 1), (20, 50)] {
            let at = |name, role, millis| {
                self.contender(name, role, async move |database| {
                    adverse::drain_at(database, subscribers, Duration::from_millis(millis)).await
                })
            };
            let contenders = vec![at("plain", Role::Peer, 0), at("delayed", Role::Subject, millis)];
            table.measure(&self.name(&format!("network/{millis}ms-s{subscribers}")), contenders)?;
        }
        table.print();
        Ok(())
    }

    fn failures(&self) -> Result<()> {
        let title = self.title("every delivery fails with its own message (deliveries/s)");
        let mut table = self.table(&title, Ratio::Named("failing / plain"));
        let plain =
            async |database: &Database| adverse::drain_at(database, 1, Duration::ZERO).await;
        let contenders = vec![
            self.contender("plain", Role::Peer, plain),
            self.contender("failing", Role::Subject, adverse::drain_failing),
        ];
        table.measure(&self.name("failures"), contenders)?;
        table.print();
        Ok(())
    }

    fn one_key(&self) -> Result<()> {
        let title = self.title("one key with 20,000 waiting (deliveries/s)");
        let table = self.table(&title, Ratio::Named("open / none"));
        let mut table = table.figures(adverse::ONE_KEY_FIGURES).default_rounds(1);
        let beside = |name, role, is_open| {
            self.contender(name, role, async move |database| {
                adverse::one_key(database, is_open).await
            })
        };
        let contenders = vec![
            beside("no-transaction", Role::Peer, false),
            beside("open-transaction", Role::Subject, true),
        ];
        table.measure(&self.name("one-key"), contenders)?;
        table.print();
        Ok(())
    }

    fn peak_memory(&self) -> Result<()> {
        let title = self.title("memory under large payloads");
        let table = self.table(&title, Ratio::OfTimes);
        let mut table = table.figures(adverse::PEAK_FIGURES).default_rounds(1);
        // A file cannot be stalled by a proxy. What stays in memory is measured once, beside it.
        let other = if self.engine == Engine::Postgres { "stall" } else { "undone-in-memory" };
        for workload in ["fan-out", other] {
            let measure = async move |database: &Database| adverse::peak(workload, &database.url());
            let sidework = self.contender("sidework", Role::Subject, measure);
            table.measure(&self.name(&format!("peak/{workload}")), vec![sidework])?;
        }
        table.print();
        Ok(())
    }

    fn everyone(&self, workload: Workload) -> Vec<Contender<'static>> {
        let sidework = self.sidework(workload, Shape::PLAIN);
        match self.engine {
            Engine::Postgres => vec![
                sidework,
                self.store("graphile_worker", Role::Peer, workload, Graphile::open),
                self.store("apalis", Role::Peer, workload, ApalisPostgres::open),
                self.store("riverqueue", Role::Peer, workload, River::open),
                self.store("raw-sql", Role::Reference, workload, RawPostgres::open),
            ],
            Engine::Sqlite => vec![
                sidework,
                self.contender("effectum", Role::Peer, async move |database| {
                    effectum::measure(workload, database)
                }),
                self.store("apalis", Role::Peer, workload, ApalisSqlite::open),
                self.store("raw-sql", Role::Reference, workload, RawSqlite::open),
            ],
        }
    }

    fn sidework(&self, workload: Workload, shape: Shape) -> Contender<'static> {
        self.store("sidework", Role::Subject, workload, async move |database| {
            Sidework::open(database, shape).await
        })
    }

    fn store(
        &self,
        name: &'static str,
        role: Role,
        workload: Workload,
        open: impl AsyncFn(&Database) -> Result<Arc<dyn Store>> + 'static,
    ) -> Contender<'static> {
        self.contender(name, role, async move |database| {
            workload.measure(open(database).await?).await
        })
    }

    fn contender(
        &self,
        name: &'static str,
        role: Role,
        measure: impl AsyncFn(&Database) -> Result<Vec<f64>> + 'static,
    ) -> Contender<'static> {
        let engine = self.engine;
        Contender::new(name, role, move || Database::scratch(engine, &measure))
    }

    fn table<'a>(&'a self, title: &'a str, ratio: Ratio) -> Table<'a> {
        Table::new(self.options, title, ratio).default_rounds(ROUNDS)
    }

    fn title(&self, subject: &str) -> String {
        match self.engine {
            Engine::Postgres => format!("PostgreSQL: {subject}"),
            Engine::Sqlite => format!("SQLite: {subject}"),
        }
    }

    fn name(&self, workload: &str) -> String {
        format!("{}/{workload}", self.engine.name())
    }
}
