//! The in-memory event buses, behind one interface.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize, Serializer};
use sidework::{Bus, Config, Context, Event, Host};
use sidework_benches::contender::Role;
use sidework_benches::queues::stop_host;
use sidework_benches::work::{Stop, Work, stop_with_runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, broadcast};

/// How many deliveries each subscriber may run at once: sidework's default.
const CONCURRENCY: usize = 16;

#[derive(Clone, Copy)]
pub struct Setup {
    pub subscribers: usize,
    /// How many events may wait for a subscriber.
    pub capacity: usize,
    /// How many events will be published.
    pub events: u64,
    pub work: &'static Work,
}

pub trait EventBus: Clone + Send + Sync + 'static {
    const NAME: &'static str;
    const ROLE: Role;

    async fn start(setup: Setup) -> Result<(Self, Stop)>;

    fn publish(&self, payload: Vec<u8>) -> impl Future<Output = Result<()>> + Send;
}

async fn handle(payload: &[u8], work: &Work) {
    black_box(payload.first().copied());
    work.run().await;
}

#[derive(Clone)]
pub struct Sidework(Bus);

#[derive(Deserialize)]
struct Happened(Vec<u8>);

impl Event for Happened {
    const NAME: &'static str = "bench.happened";
}

static WAS_SERIALIZED: AtomicBool = AtomicBool::new(false);

impl Serialize for Happened {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        WAS_SERIALIZED.store(true, Relaxed);
        self.0.serialize(serializer)
    }
}

impl EventBus for Sidework {
    const NAME: &'static str = "sidework";
    const ROLE: Role = Role::Subject;

    async fn start(Setup { subscribers, capacity, work, .. }: Setup) -> Result<(Self, Stop)> {
        let mut config = Config::default();
        config.bus.capacity = capacity;
        config.bus.concurrency = CONCURRENCY;
        let mut builder = Host::builder().config(config);
        for number in 0..subscribers {
            let handler = move |event: Arc<Happened>, _: Context| async move {
                handle(&event.0, work).await;
            };
            builder = builder.subscribe(format!("subscriber-{number}"), handler);
        }

        let host = builder.start().await?;
        let bus = Self(host.bus());
        let stop = async move {
            stop_host(host).await?;
            ensure!(!WAS_SERIALIZED.load(Relaxed), "an event was serialized though none failed");
            Ok(())
        };
        Ok((bus, Box::pin(stop)))
    }

    async fn publish(&self, payload: Vec<u8>) -> Result<()> {
        self.0.publish(Happened(payload)).await?;
        Ok(())
    }
}

/// Bounds a bus that has no bound of its own, at the price of one permit for each event.
#[derive(Clone)]
struct Room(Arc<Semaphore>);

/// An event that holds its room until its last handler has returned.
struct Admitted {
    payload: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

impl Room {
    fn new(capacity: usize) -> Self {
        Self(Arc::new(Semaphore::new(capacity + CONCURRENCY)))
    }

    async fn admit(&self, payload: Vec<u8>) -> Result<Admitted> {
        Ok(Admitted { payload, _room: Arc::clone(&self.0).acquire_owned().await? })
    }
}

#[derive(Clone)]
pub struct Jaeb {
    bus: jaeb::EventBus,
    room: Room,
}

struct JaebHandler(&'static Work);

impl jaeb::EventHandler<Admitted> for JaebHandler {
    async fn handle(&self, event: &Admitted, _: &jaeb::EventBus) -> jaeb::HandlerResult {
        handle(&event.payload, self.0).await;
        Ok(())
    }
}

impl EventBus for Jaeb {
    const NAME: &'static str = "jaeb";
    const ROLE: Role = Role::Peer;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        // jaeb's limit is one for the whole bus.
        let running = CONCURRENCY * setup.subscribers;
        let bus = jaeb::EventBus::builder().max_concurrent_async(running).build().await?;
        for _ in 0..setup.subscribers {
            let _subscription = bus.subscribe::<Admitted, _, _>(JaebHandler(setup.work)).await?;
        }
        let this = Self { bus: bus.clone(), room: Room::new(setup.capacity) };
        Ok((this, Box::pin(async move { Ok(bus.shutdown().await?) })))
    }

    async fn publish(&self, payload: Vec<u8>) -> Result<()> {
        Ok(self.bus.publish(self.room.admit(payload).await?).await?)
    }
}

/// A task for each delivery, which waits on its subscriber's semaphore.
#[derive(Clone)]
pub struct Spawn {
    /// Leaked, which spares each delivery a reference count.
    subscribers: &'static [Semaphore],
    room: Room,
    work: &'static Work,
}

impl EventBus for Spawn {
    const NAME: &'static str = "spawn";
    const ROLE: Role = Role::Peer;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        let subscribers = (0..setup.subscribers).map(|_| Semaphore::new(CONCURRENCY));
        let subscribers = subscribers.collect::<Vec<_>>().leak();
        let bus = Self { subscribers, room: Room::new(setup.capacity), work: setup.work };
        Ok((bus, stop_with_runtime()))
    }

    async fn publish(&self, payload: Vec<u8>) -> Result<()> {
        let event = Arc::new(self.room.admit(payload).await?);
        for running in self.subscribers {
            let (event, work) = (Arc::clone(&event), self.work);
            tokio::spawn(async move {
                let _running = running.acquire().await;
                handle(&event.payload, work).await;
            });
        }
        Ok(())
    }
}

/// A task for each delivery, and nothing else.
#[derive(Clone)]
pub struct UnboundedSpawn(Setup);

impl EventBus for UnboundedSpawn {
    const NAME: &'static str = "spawn-unbounded";
    const ROLE: Role = Role::Reference;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        Ok((Self(setup), stop_with_runtime()))
    }

    async fn publish(&self, payload: Vec<u8>) -> Result<()> {
        let event = Arc::new(payload);
        for _ in 0..self.0.subscribers {
            let (event, work) = (Arc::clone(&event), self.0.work);
            tokio::spawn(async move { handle(&event, work).await });
        }
        // Nothing above ever waits, and a publisher that never yields would pile up every event.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }
}

/// The limit: a broadcast channel with one task for each subscriber.
#[derive(Clone)]
pub struct Broadcast(broadcast::Sender<Arc<Vec<u8>>>);

impl EventBus for Broadcast {
    const NAME: &'static str = "broadcast";
    const ROLE: Role = Role::Reference;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        // The channel overwrites what a slow receiver has not read, so it gets room for it all.
        let sender = broadcast::Sender::<Arc<Vec<u8>>>::new(setup.events as usize);
        for _ in 0..setup.subscribers {
            let mut receiver = sender.subscribe();
            tokio::spawn(async move {
                while let Ok(event) = receiver.recv().await {
                    handle(&event, setup.work).await;
                }
            });
        }
        Ok((Self(sender), stop_with_runtime()))
    }

    async fn publish(&self, payload: Vec<u8>) -> Result<()> {
        self.0.send(Arc::new(payload)).map_err(|_| anyhow!("the subscribers ended"))?;
        // As above: sending never waits.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }
}
