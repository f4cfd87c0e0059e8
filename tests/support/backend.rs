//! A fresh backend for each test, and the macro that runs a test on every kind that can take it.

use std::sync::Arc;
use std::time::Duration;

use sidework::{Backlog, Builder, Config, Event, FailureRecord, Handle, Host, Retry, Settings};
use tempfile::TempDir;

use super::{Number, PATIENCE, block_on, configured, secs, with_deadline};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Memory,
    Sqlite,
    Postgres,
    RabbitMq,
}

/// Makes `Kind::has`, and the macro that leaves a test out where its capability is missing.
macro_rules! declare {
    ($d:tt $($kind:ident: $($capability:ident)+;)+) => {
        impl Kind {
            pub(crate) fn has(self, capability: &str) -> bool {
                match self {
                    $(Self::$kind => [$(stringify!($capability)),+].contains(&capability),)+
                }
            }
        }

        macro_rules! if_capable {
            $($(($kind $capability $d test:item) => { $d test };)+)+
            // Each capability that some kind lacks. A misspelt one matches no rule.
            $($(($d other:ident $capability $d test:item) => {};)+)+
        }
    };
}

// `placement`: delays, keys, unique keys and priorities. `durable`: deliveries outlast their host,
// and hosts share them. `sql`: tables and transactions. `file` and `server`: SQLite's and
// PostgreSQL's own faults.
declare! { $
    Memory: any placement;
    Sqlite: any placement durable sql file;
    Postgres: any placement durable sql server;
    RabbitMq: any durable;
}

/// Makes a test of each `async fn(&Backend)`, for each kind that has the capability before it.
macro_rules! suite {
    ($($capability:ident: [$($test:ident),+ $(,)?]),+ $(,)?) => {
        mod memory {
            $($(suite!(@test Memory $capability $test);)+)+
        }
        #[cfg(feature = "sqlite")]
        mod sqlite {
            $($(suite!(@test Sqlite $capability $test);)+)+
        }
        #[cfg(all(unix, feature = "postgres", feature = "sqlite"))]
        mod postgres {
            $($(suite!(@test Postgres $capability $test #[ignore = "needs PostgreSQL"]);)+)+
        }
        #[cfg(feature = "rabbitmq")]
        mod rabbitmq {
            $($(suite!(@test RabbitMq $capability $test #[ignore = "needs RabbitMQ"]);)+)+
        }
    };
    (@test $kind:ident $capability:ident $test:ident $(#[$ignore:meta])?) => {
        if_capable! { $kind $capability
            #[test]
            $(#[$ignore])?
            fn $test() {
                $crate::support::run_on($crate::support::Kind::$kind, super::$test);
            }
        }
    };
}

pub(crate) fn run_on(kind: Kind, test: impl AsyncFnOnce(&Backend) + Send + 'static) {
    #[cfg(all(unix, feature = "postgres", feature = "sqlite"))]
    super::sql::play_role_if_child();
    with_deadline(PATIENCE, move || {
        let backend = Backend::new(kind);
        // Sooner than the deadline, so that what the test made is still removed.
        let test = async { tokio::time::timeout(PATIENCE - secs(5), test(&backend)).await };
        block_on(test).expect("the test hangs");
    });
}

/// An empty backend, and a folder for the test's files. Dropping its last clone deletes both.
#[derive(Clone)]
pub(crate) struct Backend {
    pub(crate) kind: Kind,
    pub(crate) config: Config,
    pub(crate) folder: Arc<TempDir>,
    #[cfg(all(unix, feature = "postgres", feature = "sqlite"))]
    pub(crate) database: Option<Arc<super::sql::Database>>,
    #[cfg(feature = "rabbitmq")]
    site: Option<Arc<super::rabbitmq::Site>>,
}

impl Backend {
    pub(crate) fn new(kind: Kind) -> Self {
        let mut backend = Self {
            kind,
            config: Config::default(),
            folder: Arc::new(TempDir::new().unwrap()),
            #[cfg(all(unix, feature = "postgres", feature = "sqlite"))]
            database: None,
            #[cfg(feature = "rabbitmq")]
            site: None,
        };
        let config = &mut backend.config;
        match kind {
            Kind::Sqlite => {
                config.store.url =
                    Some(format!("sqlite://{}/store.db", backend.folder.path().display()));
            }
            #[cfg(all(unix, feature = "postgres", feature = "sqlite"))]
            Kind::Postgres => {
                let database = backend.database.insert(super::sql::Database::create().into());
                config.store.url = Some(database.url());
            }
            #[cfg(feature = "rabbitmq")]
            Kind::RabbitMq => {
                backend.site.insert(super::rabbitmq::Site::new().into()).configure("shop", config)
            }
            _ => assert_eq!(kind, Kind::Memory, "its feature is off"),
        }
        backend
    }

    pub(crate) fn is_durable(&self) -> bool {
        self.kind.has("durable")
    }

    /// A host that sends [`Number`] through this backend.
    pub(crate) fn builder(&self) -> Builder {
        self.configured(|_| ())
    }

    pub(crate) fn configured(&self, change: impl FnOnce(&mut Config)) -> Builder {
        self.carrying::<Number>(configured(|config| {
            config.clone_from(&self.config);
            change(config);
        }))
    }

    /// As [`Self::builder`], for a further type of event.
    pub(crate) fn builder_for<E: Event>(&self) -> Builder {
        self.carrying::<E>(self.builder())
    }

    #[allow(clippy::extra_unused_type_parameters, reason = "only a broker needs a route")]
    fn carrying<E: Event>(&self, builder: Builder) -> Builder {
        #[cfg(feature = "rabbitmq")]
        if let Some(site) = &self.site {
            return builder.rabbitmq::<E>(site.own(format!("{}, {}", E::NAME, site.id)));
        }
        builder
    }

    /// A host with no subscribers.
    pub(crate) async fn client(&self) -> Host {
        self.builder().start().await.unwrap()
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        let journal = || std::fs::read_to_string(self.folder.path().join("journal"));
        if std::thread::panicking()
            && let Ok(journal) = journal()
        {
            let lines: Vec<_> = journal.lines().collect();
            eprintln!("the journal ends with {:#?}", &lines[lines.len().saturating_sub(30)..]);
        }
    }
}

/// The dead letters, once there are exactly this many.
pub(crate) async fn dead_letters(host: &Handle, count: usize) -> Vec<FailureRecord> {
    let mut letters;
    eventually!({
        letters = host.bus().dead_letters(count + 1).await.unwrap();
        letters.len() >= count
    });
    assert_eq!(letters.len(), count, "{letters:?}");
    letters
}

pub(crate) async fn backlog(host: &Handle, subscriber: &str) -> Backlog {
    host.backlogs().await.unwrap().into_iter().find(|each| each.subscriber == subscriber).unwrap()
}

pub(crate) fn retrying(attempts: u32, wait: Duration) -> Settings {
    Settings::new().retry(Retry::attempts(attempts).backoff(wait, wait))
}

pub(crate) fn sorted<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.sort();
    values
}
