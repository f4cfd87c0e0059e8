//! Publishing inside the application's own transaction.

use std::any::Any;

use super::driver::Driver;
use super::{SqlStore, insert};
use crate::bus::{Bus, Event, EventId, Fate, Publication};
use crate::error::{Error, ErrorKind};

/// A sqlx transaction or connection to the store's database, for [`Bus::publish_in`].
pub trait Connection: sealed::Sealed + Send {}

#[expect(unnameable_types, reason = "nothing outside may implement `Connection`")]
mod sealed {
    pub trait Sealed {
        fn borrow(&mut self) -> Borrowed<'_>;
    }

    #[expect(missing_debug_implementations, reason = "no user sees it")]
    pub struct Borrowed<'a>(pub(super) &'a mut dyn super::Driver);
}

macro_rules! connections {
    ($feature:literal: $($type:ty => |$this:ident| $driver:expr),+) => {$(
        #[cfg(feature = $feature)]
        impl Connection for $type {}

        #[cfg(feature = $feature)]
        impl sealed::Sealed for $type {
            fn borrow(&mut self) -> sealed::Borrowed<'_> {
                let $this = self;
                sealed::Borrowed($driver)
            }
        }
    )+};
}
connections!("postgres": sqlx::PgConnection => |this| this, sqlx::Transaction<'_, sqlx::Postgres> => |this| &mut **this);
connections!("sqlite": sqlx::SqliteConnection => |this| this, sqlx::Transaction<'_, sqlx::Sqlite> => |this| &mut **this);

impl Bus {
    /// Publishes an event as part of the caller's transaction: it is delivered only if that commits.
    ///
    /// The transaction must be on the store's database. For an event that travels through RabbitMQ
    /// this is an outbox: after the commit it reaches the broker at least once.
    ///
    /// # Errors
    ///
    /// Those of [`publish`](Self::publish); also if the host has no store of this kind, or the event
    /// has a `local` subscriber, which cannot learn of the commit.
    pub async fn publish_in<E: Event>(
        &self,
        transaction: &mut impl Connection,
        event: impl Into<Publication<E>>,
    ) -> Result<EventId, Error> {
        let driver = transaction.borrow().0;
        let Publication { event, placement } = event.into();
        #[cfg(feature = "testing")]
        if self.routes.recording.is_some() {
            return self.publish(Publication { event, placement }).await;
        }
        let store = self
            .routes
            .store
            .get()
            .and_then(|store| (&**store as &dyn Any).downcast_ref::<SqlStore>());
        let name = driver.dialect().name;
        let Some(SqlStore(shared)) = store.filter(|store| store.0.connections.dialect.name == name)
        else {
            return Err(Error::new(
                ErrorKind::Setup,
                format!("publishing in a {name} transaction needs a {name} store"),
            ));
        };
        let message = self.message_for_transaction(&event, placement)?;
        #[cfg(feature = "rabbitmq")]
        let message = match self
            .routes
            .broker_for(E::NAME)
            .and_then(|broker| (&**broker as &dyn Any).downcast_ref())
        {
            Some(broker) => crate::rabbitmq::Broker::wrap_for_outbox(broker, message)?,
            None => message,
        };
        insert::check(&message)?;
        let fate = insert::Insert::new(&[&message], &shared.table_prefix)
            .run_uncommitted(driver)
            .await
            .map_err(|error| shared.connections.error(&error))?;
        // A duplicate may become a delivery at the commit.
        if fate != Fate::Unheard {
            shared.wake_later_for(&[&message]);
        }
        self.report_fate(E::NAME, fate).map(|()| message.id)
    }
}
