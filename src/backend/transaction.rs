//! The application's own transaction, on its way to the store.

use crate::error::{Error, ErrorKind};
pub(crate) use sealed::Transaction;

/// A sqlx transaction or connection to the store's database, for
/// [`Bus::publish_in`](crate::Bus::publish_in). The features `postgres` and `sqlite` implement it.
pub trait Connection: sealed::Sealed + Send {}

#[expect(unnameable_types, reason = "nothing outside may implement `Connection`")]
mod sealed {
    pub trait Sealed {
        fn as_transaction(&mut self) -> Transaction<'_>;
    }

    #[derive(Debug)]
    pub enum Transaction<'a> {
        #[cfg(feature = "postgres")]
        Postgres(&'a mut sqlx::PgConnection),
        #[cfg(feature = "sqlite")]
        Sqlite(&'a mut sqlx::SqliteConnection),
        #[cfg(not(any(feature = "postgres", feature = "sqlite")))]
        Impossible(&'a std::convert::Infallible),
    }
}

macro_rules! connections {
    ($feature:literal, $variant:ident: $($type:ty),+) => {$(
        #[cfg(feature = $feature)]
        impl Connection for $type {}

        #[cfg(feature = $feature)]
        impl sealed::Sealed for $type {
            fn as_transaction(&mut self) -> Transaction<'_> {
                Transaction::$variant(self)
            }
        }
    )+};
}
connections!("postgres", Postgres: sqlx::PgConnection, sqlx::Transaction<'_, sqlx::Postgres>);
connections!("sqlite", Sqlite: sqlx::SqliteConnection, sqlx::Transaction<'_, sqlx::Sqlite>);

impl Transaction<'_> {
    pub(super) fn needs_store(&self) -> Error {
        let name = self.database();
        Error::new(
            ErrorKind::Setup,
            format!("publishing in a {name} transaction needs a {name} store"),
        )
    }

    pub(super) fn database(&self) -> &'static str {
        match *self {
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => "PostgreSQL",
            #[cfg(feature = "sqlite")]
            Self::Sqlite(_) => "SQLite",
            #[cfg(not(any(feature = "postgres", feature = "sqlite")))]
            Self::Impossible(never) => match *never {},
        }
    }
}
