//! A kit for testing code that hands work off, and the handlers that do it.
//!
//! To test a whole host, start it on tokio's paused clock and wait with
//! [`Handle::idle`](crate::Handle::idle).

use std::sync::Arc;

use crate::backend::Setup;
use crate::backend::recording::{Recording, check_round_trip};
use crate::bus::{Bus, Context, ContextInner, Dependencies, Subscriber};
use crate::config::{Config, Settings};
use crate::engine::{AnyExecutor, AttemptInfo, Runtime};
use crate::event::{Envelope, Event, EventType, Message, Micros, encode};
use crate::host::{Builder, Handle};
use crate::queue::Queue;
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
pub struct Recorder {
    queue: Queue,
    bus: Bus,
    recording: Arc<Recording>,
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
        let (mut config, runtime) = (Config::default(), Runtime::current(crate::new_meter));
        // The application's own limit is not known here.
        config.bus.max_payload = usize::MAX;
        let policy =
            config.queue_policy(Queue::DEFAULT_NAME, settings).expect("impossible settings");
        let queue = Queue::new(Queue::DEFAULT_NAME, policy, &runtime);
        queue.pause();
        queue.executor.open();
        let bus =
            Bus::new(&config, &[], &Setup::default(), &runtime).expect("the defaults are valid");
        let recording = Arc::<Recording>::default();
        bus.0.router.remotes.get_or_init(|| recording.as_remotes());
        Self { queue, bus, recording, dependencies: Dependencies::default() }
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
        self.queue.executor.list_work(false).into_iter().map(|job| job.name).collect()
    }

    /// The published events of one type, in order.
    pub fn events<E: Event>(&self) -> Vec<Arc<E>> {
        let event = |message: &Message| {
            let (value, _) = message.value.clone()?;
            value.into_event(&EventType::of::<E>()).ok()?.downcast().ok()
        };
        self.recording.0.lock().iter().filter_map(event).collect()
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
            let describe = |Message { event, payload, .. }: &Message| {
                format!("\n  {event} {}", if event == E::NAME { payload } else { "" })
            };
            let published: String = self.recording.0.lock().iter().map(describe).collect();
            panic!("no matching {:?} was published; the bus got:{published}", E::NAME);
        }
    }

    /// Runs the waiting jobs, with their follow-ups, delays and retries, and gives the queue's
    /// counts so far.
    pub async fn run_jobs(&self) -> Counts {
        self.queue.resume();
        self.queue.executor.idle(true).await;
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
        check_round_trip(&encode(&event)?, EventType::of::<E>().decode)?;
        let inner = Arc::new(ContextInner { queue: self.queue(), bus: self.bus(), slot: None });
        let info = AttemptInfo { id: 0, attempt: 1, token: None };
        let cx = Context::new(inner, Envelope::new(Micros::now(), None), &info);
        handler(Arc::new(event), cx).await.into_result()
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
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // First, or halting would warn of jobs that were never meant to run.
        drop(self.queue.executor.take_unfinished(false));
        self.queue.executor.halt();
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}

impl Builder {
    /// Tells schedules in memory the time of day, so that a test can set the date or move the
    /// clock.
    pub fn wall_clock(
        mut self,
        now: impl Fn() -> std::time::SystemTime + Send + Sync + 'static,
    ) -> Self {
        self.wall_clock = Some(Arc::new(now));
        self
    }
}

impl Handle {
    /// Waits until no work runs or waits, including follow-ups, delays and retries. Paused work and
    /// future ticks of schedules do not count.
    ///
    /// That includes what a store or broker holds for the subscribers that this process runs.
    pub async fn idle(&self) {
        let (host, bus) = (&self.inner, &self.inner.bus.0);
        let inboxes = Vec::from_iter(bus.inboxes.values());
        loop {
            let activity = host.idle(true).await;
            // Work that ran meanwhile may have published after the store was asked.
            if host.stopping.is_cancelled()
                || (bus.router.is_drained(&inboxes).await && host.idle(true).await == activity)
            {
                return;
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }
}
