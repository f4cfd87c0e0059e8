//! The builder's methods that come with the features of stores and brokers.

use super::Builder;

impl Builder {
    /// Keeps deliveries in the database of the application's pool, in place of `store.url`.
    ///
    /// The store opens a few connections of its own, with the pool's options and hooks, so that
    /// handlers which hold every pooled connection cannot starve it.
    #[cfg(feature = "postgres")]
    pub fn postgres_pool(mut self, pool: sqlx::PgPool) -> Self {
        self.backends.pool = Some(Box::new(move |config| {
            Ok(Box::new(crate::backend::sql::Postgres::from_pool(&pool, config)?))
        }));
        self
    }

    /// Keeps deliveries in the file of the application's pool, in place of `store.url`. The store
    /// opens connections of its own, and switches the file to WAL mode.
    #[cfg(feature = "sqlite")]
    pub fn sqlite_pool(mut self, pool: sqlx::SqlitePool) -> Self {
        self.backends.pool =
            Some(Box::new(move |_| Ok(Box::new(crate::backend::sql::Sqlite::from_pool(&pool)?))));
        self
    }

    /// Makes an event type travel through RabbitMQ, under a type name or a whole
    /// [`Route`](crate::Route). Other event types stay where they were.
    #[cfg(feature = "rabbitmq")]
    pub fn rabbitmq<E: crate::Event>(mut self, route: impl Into<crate::Route>) -> Self {
        self.backends.brokered.push(E::NAME);
        self.backends.routes.insert(E::NAME.to_owned(), route.into());
        self
    }
}
