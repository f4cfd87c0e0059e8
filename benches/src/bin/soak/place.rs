//! The store or broker under test.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};
use tempfile::TempDir;
use url::Url;

const POSTGRES_VARIABLE: &str = "SIDEWORK_TEST_POSTGRES_URL";
const AMQP_VARIABLE: &str = "SIDEWORK_TEST_AMQP_URL";
const DATABASE: &str = "sidework_soak";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Sqlite,
    Postgres,
    RabbitMq,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Sqlite, Self::Postgres, Self::RabbitMq];

    pub fn name(self) -> &'static str {
        ["sqlite", "postgres", "rabbitmq"][self as usize]
    }

    pub fn has_keys(self) -> bool {
        self != Self::RabbitMq
    }
}

pub struct Place {
    pub kind: Kind,
    pub url: Url,
    folder: TempDir,
}

impl Place {
    pub async fn create(kind: Kind) -> Result<Self> {
        let folder = TempDir::new()?;
        let url = match kind {
            Kind::Sqlite => {
                format!("sqlite://{}", folder.path().join("soak.db").display()).parse()?
            }
            Kind::RabbitMq => variable(AMQP_VARIABLE)?.parse()?,
            Kind::Postgres => {
                drop_database().await?;
                administer(format!("CREATE DATABASE {DATABASE}")).await?;
                variable(POSTGRES_VARIABLE)?.parse::<Url>()?.join(DATABASE)?
            }
        };
        let place = Self { kind, url, folder };
        // An earlier run on the broker may have been interrupted.
        crate::worker::clean_up(crate::worker::observe(&place).await?).await?;
        Ok(place)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// `None` for a file.
    pub fn server(&self) -> Option<(String, u16)> {
        let usual_port = match self.kind {
            Kind::Sqlite => return None,
            Kind::Postgres => 5432,
            Kind::RabbitMq => 5672,
        };
        Some((self.url.host_str()?.to_owned(), self.url.port().unwrap_or(usual_port)))
    }

    /// Holds SQLite's write lock for this long, from when it gets it.
    pub fn lock_file(&self, time: Duration) {
        let url = self.url.to_string();
        tokio::spawn(async move {
            let mut connection = SqliteConnection::connect(&url).await?;
            sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut connection).await?;
            tokio::time::sleep(time).await;
            connection.close().await
        });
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
