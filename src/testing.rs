//! A kit for testing code that hands work off, and the handlers that do it.
//!
//! To test a whole host, start it on tokio's paused clock and wait with
//! [`Handle::idle`](crate::Handle::idle).

use std::sync::Arc;

use parking_lot::Mutex;

use crate::bus::{Bus, Context, Dependencies, Desk, Event, EventId, Micros, Routes, Subscriber};
use crate::config::{Config, Settings};
use crate::queue::line::{Control, Quiet, Turn};
use crate::queue::{Queue, Runtime};
use crate::work::{Counts, JobOutput, JobResult};

/// A queue and a bus that record what they are given, and run nothing unasked.
///
/// The bus refuses an event whose JSON does not read back, which on a store would be a dead letter.
///
/// ```
/// # use sidework::testing::Recorder;
/// # use sidework::{Event, Job};
/// # #[derive(serde::Serialize, serde::Deserialize)] struct UserRegistered { email: String }
/// # impl Event for UserRegistered { const NAME: &'static str = "user.registered"; }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), sidework::Error> {
/// let recorder = Recorder::new();
/// recorder.queue().submit(Job::new(|_| async {}).name("resize")).await?;
/// recorder.bus().publish(UserRegistered { email: "a@example.com".into() }).await?;
///
/// recorder.assert_enqueued("resize");
/// recorder.assert_published(|event: &UserRegistered| event.email == "a@example.com");
/// assert_eq!(recorder.run_jobs().await.succeeded, 1);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Recorder {
    queue: Queue,
    bus: Bus,
    dependencies: Dependencies,
}

impl Recorder {
    /// A recorder whose queue has room for a million jobs.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[expect(clippy::new_without_default, reason = "it needs a runtime")]
    pub fn new() -> Self {
        Self::with_settings(&Settings::new().capacity(1_000_000))
    }

    /// A recorder whose queue has these controls, for example a capacity that a test can fill.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, or if the settings are impossible.
    #[track_caller]
    pub fn with_settings(settings: &Settings) -> Self {
        let (config, runtime) = (Config::default(), Runtime::current());
        let policy =
            config.queue_policy(Queue::DEFAULT_NAME, settings).expect("impossible settings");
        let queue = Queue::new(Queue::DEFAULT_NAME, policy, &runtime);
        queue.pause();
        queue.line.open();
        let mut routes =
            Routes::new(&config, &[], false, [].into(), &runtime).expect("the defaults are valid");
        routes.recording = Some(Mutex::default());
        Self { queue, bus: Bus { routes: Arc::new(routes) }, dependencies: Dependencies::default() }
    }

    /// Adds a dependency for [`deliver_to`](Self::deliver_to).
    ///
    /// # Panics
    ///
    /// If one of this type has been provided.
    #[must_use]
    #[track_caller]
    pub fn provide<T: Clone + Send + Sync + 'static>(mut self, value: T) -> Self {
        self.dependencies.insert(value).expect("a repeated dependency");
        self
    }

    /// The queue to give to the code under test.
    pub fn queue(&self) -> Queue {
        self.queue.clone()
    }

    /// The bus to give to the code under test.
    pub fn bus(&self) -> Bus {
        self.bus.clone()
    }

    /// The names of the jobs that wait. A job with no name has its `file:line`.
    pub fn jobs(&self) -> Vec<String> {
        self.queue.line.waiting_names()
    }

    /// The published events of one type, in order.
    pub fn events<E: Event>(&self) -> Vec<Arc<E>> {
        self.recorded().into_iter().filter_map(|(_, event)| event.downcast().ok()).collect()
    }

    /// # Panics
    ///
    /// Unless a job of this name waits. The message lists those that do.
    #[track_caller]
    pub fn assert_enqueued(&self, name: &str) {
        let jobs = self.jobs();
        assert!(
            jobs.iter().any(|job| job == name),
            "no job {name:?} was enqueued; the queue holds {jobs:?}"
        );
    }

    /// # Panics
    ///
    /// Unless an event that `matches` was published. The message lists those that were.
    #[track_caller]
    pub fn assert_published<E: Event>(&self, matches: impl Fn(&E) -> bool) {
        if !self.events::<E>().iter().any(|event| matches(event)) {
            let describe = |(name, event): (&str, crate::bus::AnyEvent)| {
                let json =
                    event.downcast_ref::<E>().and_then(|event| serde_json::to_string(event).ok());
                format!("\n  {name} {}", json.unwrap_or_default())
            };
            let published: String = self.recorded().into_iter().map(describe).collect();
            panic!("no matching {:?} was published; the bus got:{published}", E::NAME);
        }
    }

    /// Runs the waiting jobs, with their follow-ups, delays and retries, and gives the queue's
    /// counts so far.
    pub async fn run_jobs(&self) -> Counts {
        self.queue.resume();
        self.queue.line.quiet(Quiet::Idle).await;
        self.queue.pause();
        self.queue.stats().counts
    }

    /// Runs a closure subscriber once, on this task. What it enqueues or publishes is recorded.
    ///
    /// # Errors
    ///
    /// The handler's own, or that the event's JSON does not read back.
    pub async fn deliver<E: Event, Fut>(
        &self,
        event: E,
        handler: impl FnOnce(Arc<E>, Context) -> Fut,
    ) -> JobResult
    where
        Fut: Future<Output: JobOutput<Value = ()>>,
    {
        crate::bus::check_round_trip(&event)?;
        let desk = Arc::new(Desk { queue: self.queue(), bus: self.bus(), seat: None });
        let (turn, now) = (Turn { id: 0, attempt: 1, token: None }, Micros::now());
        handler(Arc::new(event), Context::new(desk, &turn, EventId::new(now), now))
            .await
            .into_result()
    }

    /// As [`deliver`](Self::deliver), for a [`Subscriber`] type.
    ///
    /// # Errors
    ///
    /// The handler's own, or a missing dependency.
    pub async fn deliver_to<S: Subscriber>(&self, event: S::Event) -> JobResult {
        let subscriber = S::build(&self.dependencies)?;
        self.deliver(event, |event, cx| subscriber.handle(event, cx)).await
    }

    fn recorded(&self) -> Vec<(&'static str, crate::bus::AnyEvent)> {
        self.bus.routes.recording.iter().flat_map(|recording| recording.lock().clone()).collect()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.queue.line.forget_waiting();
        self.queue.line.halt();
    }
}
