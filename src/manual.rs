//! The pages of the manual, so that their code is compiled and run as doctests.

#[doc = include_str!("../docs/queue.md")]
struct Queue;

#[doc = include_str!("../docs/shutdown.md")]
struct Shutdown;

#[doc = include_str!("../docs/configuration.md")]
struct Configuration;

#[doc = include_str!("../docs/bus.md")]
struct Bus;

#[doc = include_str!("../docs/retries.md")]
struct Retries;

#[doc = include_str!("../docs/ordering.md")]
struct Ordering;

#[doc = include_str!("../docs/limits.md")]
struct Limits;

#[cfg(feature = "cron")]
#[doc = include_str!("../docs/schedules.md")]
struct Schedules;

#[doc = include_str!("../docs/stores.md")]
struct Stores;

#[cfg(feature = "sqlite")]
#[doc = include_str!("../docs/sqlite.md")]
struct Sqlite;

#[cfg(feature = "postgres")]
#[doc = include_str!("../docs/postgres.md")]
struct Postgres;

#[cfg(feature = "rabbitmq")]
#[doc = include_str!("../docs/rabbitmq.md")]
struct RabbitMq;

#[cfg(feature = "rabbitmq")]
#[doc = include_str!("../docs/easynetq.md")]
struct EasyNetQ;

#[doc = include_str!("../docs/observability.md")]
struct Observability;

#[cfg(feature = "testing")]
#[doc = include_str!("../docs/testing.md")]
struct Testing;

#[cfg(feature = "admin")]
#[doc = include_str!("../docs/dashboard.md")]
struct Dashboard;

#[doc = include_str!("../docs/cli.md")]
struct Cli;
