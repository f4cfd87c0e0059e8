#![doc = include_str!("../README.md")]

#[cfg(feature = "admin")]
pub mod admin;
mod backend;
mod bus;
mod config;
mod engine;
mod error;
mod event;
mod health;
mod host;
#[cfg(doctest)]
mod manual;
#[cfg(feature = "metrics")]
mod metrics;
mod queue;
mod schedule;
#[cfg(feature = "testing")]
pub mod testing;
mod work;

#[cfg(feature = "rabbitmq")]
pub use backend::rabbitmq::{ExchangeKind, Route};
pub use backend::{Backlog, Connection};
pub use bus::{Bus, Context, Dependencies, Subscriber};
pub use config::{
    BusConfig, Config, LogConfig, LogFormat, QueueConfig, QueueType, RabbitMqConfig, RateLimit,
    Retry, Settings, ShutdownConfig, StoreConfig,
};
pub use engine::{RunningWork, Stats, Timing};
pub use error::{Error, ErrorKind};
pub use event::{Cursor, ErrorGroup, Event, EventId, FailureRecord, Filter, Publication, Replayed};
pub use health::Health;
pub use host::{Builder, Handle, Host, HostStats, ServiceContext, ShutdownReport, shutdown_signal};
pub use queue::{BackgroundTaskQueue, Enqueue, EnqueueError, Job, JobFailure, JobHandle, Queue};
pub use schedule::Schedule;
pub use tokio_util::sync::CancellationToken;
pub use work::{Counts, JobError, JobOutput, JobResult, Priority};

#[cfg(feature = "metrics")]
use self::metrics::new_meter;

#[cfg(not(feature = "metrics"))]
fn new_meter(_: &str, _: &str) -> Option<Box<dyn engine::Meter>> {
    None
}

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
