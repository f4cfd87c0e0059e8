//! Reaching the database at start, checking its format and the role's rights, and migrating it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::connections::{Access, Connections, MIGRATION_LOCK, PooledConnection};
use super::driver::{ErrorClass, Role, SqlResult};
use crate::error::{Error, ErrorKind, Result};

const TRY_AGAIN_AFTER: Duration = Duration::from_millis(200);
/// A migration may build an index on a large table.
const LONGEST_MIGRATION: Duration = Duration::from_secs(3600);

/// What a database says of itself. Both are 0 if it has no tables.
#[derive(Clone, Copy, Default)]
struct StoredFormat {
    version: usize,
    /// The oldest format whose processes may use it.
    oldest_client: usize,
}

/// Makes sure that this process can use the database, and gives the prefix of its tables' names.
/// A database that it cannot use is left untouched.
pub(super) async fn prepare(
    connections: &Connections,
    may_migrate: bool,
    role: Role,
) -> Result<String> {
    let (database, wanted) = (&connections.database, connections.dialect.migrations.len());
    let failed = |error| connections.error(error);
    let mut connection = reach(connections).await?;
    let prefix = database.table_prefix(&mut connection).await.map_err(failed)??;
    let mut found = read_format(&mut connection).await.map_err(failed)?;
    drop(connection);
    if found.oldest_client <= wanted && may_migrate {
        found = migrate(connections, found).await?;
    }
    check_format(found, wanted)?;

    let mut connection = connections.open(Access::Read).await.map_err(failed)?;
    let missing = database.missing_rights(&mut connection, role).await.map_err(failed)?;
    if missing.is_empty() {
        return Ok(prefix);
    }
    let message = format!("the database role lacks these rights: {}", missing.join("; "));
    Err(Error::new(ErrorKind::Store, message))
}

/// Waits for a server that is still coming up.
async fn reach(connections: &Connections) -> Result<PooledConnection> {
    let deadline = Instant::now() + connections.timeout;
    loop {
        let left = deadline - Instant::now();
        let Err(error) = connections.with_timeout(left).open(Access::Read).await else {
            return connections.open(Access::Read).await.map_err(|error| connections.error(error));
        };
        // A certificate that fails the check is an I/O error too, and waiting does not help.
        let is_invalid =
            matches!(&error, sqlx::Error::Io(io) if io.kind() == std::io::ErrorKind::InvalidData);
        let is_down = connections.dialect.class(&error) == ErrorClass::Disconnected && !is_invalid;
        if !is_down || Instant::now() + 2 * TRY_AGAIN_AFTER > deadline {
            let (name, address) = (connections.dialect.name, connections.database.address());
            return Err(Error::wrap(ErrorKind::Store, format!("{name} at {address}"), error));
        }
        sleep(TRY_AGAIN_AFTER).await;
    }
}

fn check_format(
    StoredFormat { version, oldest_client }: StoredFormat,
    wanted: usize,
) -> Result<()> {
    const ADVICE: &str = "run `sidework migrate`, or set store.migrate";
    let message = if version == 0 {
        format!("the database has no sidework tables; {ADVICE}")
    } else if version < wanted {
        format!("the store has format {version} and this release needs format {wanted}; {ADVICE}")
    } else if oldest_client > wanted {
        format!(
            "the store has format {version}, from a newer release; this one reads format {wanted}"
        )
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Store, message))
}

async fn migrate(connections: &Connections, found: StoredFormat) -> Result<StoredFormat> {
    let dialect = connections.dialect;
    let failed = |error| connections.error(error);
    if let Some(prepare) = dialect.prepare {
        connections.in_one_trip(Access::Write, prepare).await.map_err(failed)?;
    }
    let wanted = dialect.migrations.len();
    if found.version >= wanted {
        return Ok(found);
    }
    let deadline = Instant::now() + connections.timeout;
    loop {
        match apply_migrations(&connections.with_timeout(LONGEST_MIGRATION)).await {
            Ok(reached) => return Ok(reached),
            // The migration has given way to a transaction that uses the tables.
            Err(error)
                if dialect.class(&error) == ErrorClass::Locked && Instant::now() < deadline =>
            {
                sleep(TRY_AGAIN_AFTER).await;
            }
            Err(error) => {
                return Err(
                    failed(error).reworded(|it| format!("cannot migrate to format {wanted}: {it}"))
                );
            }
        }
    }
}

async fn apply_migrations(connections: &Connections) -> SqlResult<StoredFormat> {
    let mut connection = connections.open(Access::Transaction).await?;
    connection.lock(&[MIGRATION_LOCK]).await?;
    // Another process may have come first.
    let found = read_format(&mut connection).await?;
    for migration in connections.dialect.migrations.iter().skip(found.version) {
        connection.script(migration).await?;
    }
    let reached = read_format(&mut connection).await?;
    connection.end().await.map(|()| reached)
}

async fn read_format(connection: &mut PooledConnection) -> SqlResult<StoredFormat> {
    use super::driver::Driver;
    if connection.run(connection.dialect.has_schema, None).await?.rows.is_empty() {
        return Ok(StoredFormat::default());
    }
    // A script, as the columns differ from format to format and a prepared statement's must not.
    let newest = "SELECT * FROM sidework_schema ORDER BY version DESC LIMIT 1";
    let Some(row) = connection.run(newest, None).await?.rows.pop() else {
        return Ok(StoredFormat::default());
    };
    let version = row.get::<i64>(0)?;
    let oldest_client = row.get::<Option<i64>>(1).ok().flatten().unwrap_or(version);
    Ok(StoredFormat { version: version as usize, oldest_client: oldest_client as usize })
}
