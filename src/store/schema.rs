//! The version of the stored format, and migration to it.

use super::connections::{Access, Connections, MIGRATION_LOCK, Session};
use super::driver::SqlResult;
use crate::error::{Error, ErrorKind};

/// Makes sure that the database has this release's format. A newer one is left untouched.
pub(super) async fn ensure(connections: &Connections, may_migrate: bool) -> Result<(), Error> {
    let wanted = connections.dialect.migrations.len();
    let failed = |error| connections.error(&error);
    let mut found = read(connections).await.map_err(failed)?;
    if found <= wanted && may_migrate {
        found = migrate(connections, found).await.map_err(failed)?;
    }
    let message = match found {
        _ if found == wanted => return Ok(()),
        0 => "the database has no sidework tables; run `sidework migrate`, or set store.migrate"
            .to_owned(),
        _ if found < wanted => format!(
            "the store has format {found} and this release needs format {wanted}; \
             run `sidework migrate`, or set store.migrate"
        ),
        _ => format!(
            "the store has format {found}, from a newer release; this one reads format {wanted}"
        ),
    };
    Err(Error::new(ErrorKind::Store, message))
}

async fn read(connections: &Connections) -> SqlResult<usize> {
    let mut session = connections.open(Access::Read).await?;
    let found = version(&mut session).await?;
    session.end().await.map(|()| found)
}

async fn migrate(connections: &Connections, found: usize) -> SqlResult<usize> {
    let dialect = connections.dialect;
    if let Some(prepare) = dialect.prepare {
        connections.write(prepare, &[]).await?;
    }
    if found == dialect.migrations.len() {
        return Ok(found);
    }
    let mut session = connections.open(Access::WriteTransaction).await?;
    session.lock(MIGRATION_LOCK).await?;
    // Another process may have come first.
    let mut reached = version(&mut session).await?;
    if reached == 0 {
        session.script("CREATE TABLE sidework_schema (version INTEGER PRIMARY KEY)").await?;
    }
    while let Some(migration) = dialect.migrations.get(reached) {
        reached += 1;
        session.script(migration).await?;
        session.script(&format!("INSERT INTO sidework_schema VALUES ({reached})")).await?;
    }
    session.end().await.map(|()| reached)
}

async fn version(session: &mut Session<'_>) -> SqlResult<usize> {
    if session.fetch(session.dialect.has_schema, &[]).await?.is_empty() {
        return Ok(0);
    }
    let rows = session.fetch("SELECT coalesce(max(version), 0) FROM sidework_schema", &[]).await?;
    Ok(usize::try_from(rows[0].get::<i64>(0)?).unwrap_or_default())
}
