//! The store or broker under test.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};
use tempfile::TempDir;
use url::Url;

use crate::nodes::{Nodes, Version};

const POSTGRES_VARIABLE: &str = "SIDEWORK_TEST_POSTGRES_URL";
const AMQP_VARIABLE: &str = "SIDEWORK_TEST_AMQP_URL";
const DATABASE: &str = "sidework_soak";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Sqlite,
    Postgres,
    RabbitMq,
    /// Three nodes of RabbitMQ 4, with quorum queues.
    Cluster,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Sqlite, Self::Postgres, Self::RabbitMq, Self::Cluster];

    pub fn name(self) -> &'static str {
        ["sqlite", "postgres", "rabbitmq", "cluster"][self as usize]
    }

    pub fn is_store(self) -> bool {
        matches!(self, Self::Sqlite | Self::Postgres)
    }
}

pub struct Place {
    pub kind: Kind,
    /// One for each node.
    pub urls: Vec<Url>,
    nodes: Option<Arc<Nodes>>,
    /// Halts a node, and boots it again.
    restart: Mutex<Option<JoinHandle<()>>>,
    folder: TempDir,
}

impl Place {
    pub async fn create(kind: Kind) -> Result<Self> {
        let folder = TempDir::new()?;
        let nodes = (kind == Kind::Cluster).then(|| Nodes::start(Version::CondaForge, 3, |_| ()));
        let urls = match kind {
            Kind::Sqlite => {
                vec![format!("sqlite://{}", folder.path().join("soak.db").display()).parse()?]
            }
            Kind::RabbitMq => vec![variable(AMQP_VARIABLE)?.parse()?],
            Kind::Cluster => nodes
                .iter()
                .flat_map(|it| &it.urls)
                .map(|url| url.parse())
                .collect::<Result<_, _>>()?,
            Kind::Postgres => {
                drop_database().await?;
                administer(format!("CREATE DATABASE {DATABASE}")).await?;
                vec![variable(POSTGRES_VARIABLE)?.parse::<Url>()?.join(DATABASE)?]
            }
        };
        let place =
            Self { kind, urls, nodes: nodes.map(Arc::new), restart: Mutex::default(), folder };
        // An earlier run on the broker may have been interrupted.
        crate::worker::clean_up(crate::worker::observe(&place).await?).await?;
        Ok(place)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// `None` for a file.
    pub fn server(&self, url: &Url) -> Option<(String, u16)> {
        let usual_port = match self.kind {
            Kind::Sqlite => return None,
            Kind::Postgres => 5432,
            Kind::RabbitMq | Kind::Cluster => 5672,
        };
        Some((url.host_str()?.to_owned(), url.port().unwrap_or(usual_port)))
    }

    /// Holds SQLite's write lock for this long, from when it gets it.
    pub fn lock_file(&self, time: Duration) {
        let url = self.urls[0].to_string();
        tokio::spawn(async move {
            let mut connection = SqliteConnection::connect(&url).await?;
            sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut connection).await?;
            tokio::time::sleep(time).await;
            connection.close().await
        });
    }

    /// Stops a node for a while, unless one is down already. Tells whether it did.
    pub fn restart_node(&self, random: &mut fastrand::Rng) -> bool {
        let mut restart = self.restart.lock().unwrap();
        let is_whole = restart.as_ref().is_none_or(JoinHandle::is_finished);
        let Some(nodes) = self.nodes.clone().filter(|_| is_whole) else { return false };
        let (node, signal) = (random.usize(1..=3), if random.bool() { "KILL" } else { "TERM" });
        *restart = Some(std::thread::spawn(move || {
            nodes.halt(node, signal);
            std::thread::sleep(Duration::from_secs(3));
            nodes.boot(node);
            // It has to catch up before another may stop.
            std::thread::sleep(Duration::from_secs(5));
        }));
        true
    }

    pub fn await_nodes(&self) -> Result<()> {
        let restart = self.restart.lock().unwrap().take();
        restart.map_or(Ok(()), JoinHandle::join).ok().context("a node did not come back")
    }

    pub async fn remove(self) -> Result<()> {
        if self.kind == Kind::Postgres { drop_database().await } else { Ok(()) }
    }
}

fn variable(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} must name a server"))
}

async fn drop_database() -> Result<()> {
    administer(format!("DROP DATABASE IF EXISTS {DATABASE} WITH (FORCE)")).await
}

async fn administer(sql: String) -> Result<()> {
    let mut connection = PgConnection::connect(&variable(POSTGRES_VARIABLE)?).await?;
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await?;
    Ok(connection.close().await?)
}
