//! sidework on a durable store, with every setting at its default.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use async_trait::async_trait;
use sidework::{Bus, Config, Context, Event, Host, Publication};
use sidework_benches::queues::stop_host;

use crate::database::{self, Database, Pool};
use crate::work::{Body, Stop, Work};
use crate::workload::{Message, Store};

impl Event for Message {
    const NAME: &'static str = "bench.message";
}

/// Starts a host whose subscribers run `work`. With none, it only publishes.
pub async fn start_host(url: &str, subscribers: u64, work: Option<&'static Work>) -> Result<Host> {
    let mut config = Config::default();
    config.store.url = Some(url.to_owned());
    config.store.consume = work.is_some();
    let work = work.unwrap_or_else(|| Work::new(Body::Empty));

    let mut builder = Host::builder().config(config);
    for number in 0..subscribers {
        let handler = move |_: Arc<Message>, _: Context| work.run();
        builder = builder.subscribe(format!("subscriber-{number}"), handler);
    }
    Ok(builder.start().await?)
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub subscribers: u64,
    /// Messages published in bulk take turns among this many keys.
    pub keys: Option<u64>,
}

impl Shape {
    pub const PLAIN: Self = Self { subscribers: 1, keys: None };
}

pub struct Sidework {
    url: String,
    shape: Shape,
    publishing_host: Mutex<Option<Host>>,
    publishing_bus: Bus,
    /// Once there are workers, messages go through their host, as in a service that does both.
    working_bus: OnceLock<Bus>,
    published: AtomicU64,
    observer: Pool,
}

impl Sidework {
    pub async fn open(database: &Database, shape: Shape) -> Result<Arc<dyn Store>> {
        let url = database.url();
        let host = start_host(&url, shape.subscribers, None).await?;
        Ok(Arc::new(Self {
            url,
            shape,
            publishing_bus: host.bus(),
            publishing_host: Mutex::new(Some(host)),
            working_bus: OnceLock::new(),
            published: AtomicU64::new(0),
            observer: Pool::open(database).await?,
        }))
    }

    fn bus(&self) -> &Bus {
        self.working_bus.get().unwrap_or(&self.publishing_bus)
    }
}

#[async_trait]
impl Store for Sidework {
    async fn publish(&self, message: Message) -> Result<()> {
        self.bus().publish(message).await?;
        Ok(())
    }

    async fn publish_batch(&self, messages: Vec<Message>) -> Result<()> {
        let Some(keys) = self.shape.keys else {
            self.bus().publish_all(messages).await?;
            return Ok(());
        };
        let first = self.published.fetch_add(messages.len() as u64, Relaxed);
        let keyed = (first..)
            .zip(messages)
            .map(|(serial, message)| Publication::new(message).key((serial % keys).to_string()));
        let keyed: Vec<_> = keyed.collect();
        self.bus().publish_all(keyed).await?;
        Ok(())
    }

    async fn start_workers(&self, work: &'static Work) -> Result<Stop> {
        let host = start_host(&self.url, self.shape.subscribers, Some(work)).await?;
        self.working_bus.get_or_init(|| host.bus());
        Ok(stop_host(host))
    }

    async fn unfinished(&self) -> Result<u64> {
        self.observer.count("select count(*) from sidework_deliveries").await
    }

    async fn analyze(&self) -> Result<()> {
        match &self.observer {
            Pool::Postgres(pool) => database::analyze(pool).await,
            Pool::Sqlite(_) => Ok(()),
        }
    }

    fn deliveries_for_each_message(&self) -> u64 {
        self.shape.subscribers
    }

    async fn close(&self) -> Result<()> {
        let host = self.publishing_host.lock().unwrap().take();
        if let Some(host) = host {
            stop_host(host).await?;
        }
        Ok(())
    }
}
