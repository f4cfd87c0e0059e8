#![doc = include_str!("../README.md")]

#[cfg(feature = "admin")]
pub mod admin;
mod bus;
mod config;
mod error;
mod health;
mod host;
#[cfg(doctest)]
mod manual;
mod queue;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod schedule;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod work;

pub use bus::{
    Backlog, Bus, Context, Cursor, Dependencies, ErrorGroup, Event, EventId, FailureRecord, Filter,
    Publication, Replayed, Subscriber,
};
pub use config::{
    BusConfig, Config, LogConfig, LogFormat, QueueConfig, QueueType, RabbitMqConfig, RateLimit,
    Retry, Settings, ShutdownConfig, StoreConfig,
};
pub use error::{Error, ErrorKind};
pub use health::Health;
pub use host::{Builder, Handle, Host, HostStats, ServiceContext, ShutdownReport, shutdown_signal};
pub use queue::line::{Priority, RunningWork, Stats, Timing};
pub use queue::{BackgroundTaskQueue, Enqueue, EnqueueError, Job, JobFailure, JobHandle, Queue};
#[cfg(feature = "rabbitmq")]
pub use rabbitmq::{ExchangeKind, Route};
pub use schedule::Schedule;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use store::Connection;
pub use tokio_util::sync::CancellationToken;
pub use work::{Counts, JobError, JobOutput, JobResult};

/// The traits that give a `dyn BackgroundTaskQueue` its methods.
pub mod prelude {
    pub use crate::{BackgroundTaskQueue, Enqueue};
}

/// What [`register!`] expands to.
#[doc(hidden)]
pub mod __private {
    pub use inventory::submit;

    pub use crate::bus::Registration;
}
