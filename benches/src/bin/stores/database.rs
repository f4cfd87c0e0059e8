//! A database for one measurement, removed afterwards.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sidework_benches::process::on_fresh_runtime;
use sqlx::postgres::PgPoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool, SqlitePool};
use tempfile::TempDir;
use url::Url;

pub const SERVER_VARIABLE: &str = "SIDEWORK_TEST_POSTGRES_URL";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Postgres,
    Sqlite,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Sqlite => "sqlite",
        }
    }
}

pub enum Database {
    Postgres { server: String, name: String, url: String },
    Sqlite { _folder: TempDir, file: PathBuf },
}

impl Database {
    /// Runs `measurement` on an empty database.
    ///
    /// The measurement's runtime ends before the database does, so no contender sees it vanish.
    pub fn scratch<T>(
        engine: Engine,
        measurement: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let database = on_fresh_runtime(Self::create(engine))?;
        let measured = on_fresh_runtime(measurement(&database));
        on_fresh_runtime(database.remove())?;
        measured
    }

    async fn create(engine: Engine) -> Result<Self> {
        if engine == Engine::Sqlite {
            // Beside the program, because the system's temporary folder is often in memory, where
            // a sync costs nothing.
            let program = std::env::current_exe()?;
            let folder = TempDir::new_in(program.parent().unwrap_or(Path::new(".")))?;
            return Ok(Self::Sqlite { file: folder.path().join("bench.db"), _folder: folder });
        }
        let server = std::env::var(SERVER_VARIABLE).context(SERVER_VARIABLE)?;
        let name = format!("sidework_bench_{:016x}", fastrand::u64(..));
        let mut url = Url::parse(&server).context(SERVER_VARIABLE)?;
        url.set_path(&name);
        execute(&server, format!("create database {name}")).await?;
        Ok(Self::Postgres { server, name, url: url.into() })
    }

    async fn remove(self) -> Result<()> {
        match self {
            Self::Postgres { server, name, .. } => {
                execute(&server, format!("drop database {name} with (force)")).await
            }
            Self::Sqlite { .. } => Ok(()),
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Postgres { url, .. } => url.clone(),
            Self::Sqlite { file, .. } => format!("sqlite://{}", file.display()),
        }
    }

    /// The pool that the PostgreSQL peers do best with.
    pub async fn postgres_pool(&self) -> Result<PgPool> {
        let options = PgPoolOptions::new().max_connections(20).test_before_acquire(false);
        Ok(options.connect(&self.url()).await?)
    }

    /// One connection, because SQLite's writers wait for each other by sleeping.
    pub fn sqlite_pool_options() -> SqlitePoolOptions {
        SqlitePoolOptions::new().max_connections(1).test_before_acquire(false)
    }

    /// Opens the file so that a commit survives a power cut.
    pub async fn sqlite_pool(&self, pool: SqlitePoolOptions) -> Result<SqlitePool> {
        let options = self
            .url()
            .parse::<SqliteConnectOptions>()?
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        Ok(pool.connect_with(options).await?)
    }
}

async fn execute(server: &str, statement: String) -> Result<()> {
    let mut connection = PgConnection::connect(server).await?;
    sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut connection).await?;
    Ok(connection.close().await?)
}

/// A pool on either engine, for the statements that are the same on both.
pub enum Pool {
    Postgres(PgPool),
    Sqlite(SqlitePool),
}

impl Pool {
    pub async fn open(database: &Database) -> Result<Self> {
        Ok(match database {
            Database::Postgres { .. } => Self::Postgres(database.postgres_pool().await?),
            Database::Sqlite { .. } => {
                Self::Sqlite(database.sqlite_pool(Database::sqlite_pool_options()).await?)
            }
        })
    }

    pub async fn count(&self, query: &'static str) -> Result<u64> {
        match self {
            Self::Postgres(pool) => count_in_postgres(pool, query).await,
            Self::Sqlite(pool) => count_in_sqlite(pool, query).await,
        }
    }
}

pub async fn count_in_postgres(pool: &PgPool, query: &'static str) -> Result<u64> {
    Ok(sqlx::query_scalar::<_, i64>(query).fetch_one(pool).await?.try_into()?)
}

pub async fn count_in_sqlite(pool: &SqlitePool, query: &'static str) -> Result<u64> {
    Ok(sqlx::query_scalar(query).fetch_one(pool).await?)
}

pub async fn analyze(pool: &PgPool) -> Result<()> {
    sqlx::raw_sql("analyze").execute(pool).await?;
    Ok(())
}
