//! The tokio runtime as one host uses it, and workarounds for its LIFO slot and its one driver.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use super::Meter;
use crate::error::{Error, ErrorKind};
use crate::work::HostId;

/// The longest that a blocked thread can hold up the runtime's timers and sockets.
const WATCHDOG_EVERY: Duration = Duration::from_millis(50);

/// Takes `Source::NOUN` and the executor's name.
type NewMeter = fn(&'static str, &str) -> Option<Box<dyn Meter>>;

pub(crate) struct Runtime {
    pub(crate) host: HostId,
    pub(super) new_meter: NewMeter,
    handle: Handle,
    is_multi_thread: bool,
    tasks: TaskTracker,
    watchdog: OnceLock<Thread>,
    /// Work has started since the watchdog's last check.
    active: AtomicBool,
}

impl Runtime {
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub(crate) fn current(new_meter: NewMeter) -> Arc<Self> {
        let handle = Handle::current();
        Arc::new(Self {
            host: HostId::new(),
            new_meter,
            is_multi_thread: handle.runtime_flavor() != RuntimeFlavor::CurrentThread,
            handle,
            tasks: TaskTracker::new(),
            watchdog: OnceLock::new(),
            active: AtomicBool::new(false),
        })
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.tasks.spawn_on(task, &self.handle)
    }

    /// Waits until every task spawned here has ended.
    pub(crate) async fn join(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Moves the task that this thread has just woken to where other threads can steal it.
    ///
    /// The slot holds one task, so scheduling an empty one pushes the other out.
    pub(crate) fn vacate_lifo_slot(&self) {
        if self.is_multi_thread {
            self.handle.spawn(async {});
        }
    }

    /// Keeps timers and sockets going for as long as `is_busy`.
    ///
    /// One idle thread at a time waits on tokio's driver. If it wakes to run a job that then
    /// blocks, the others sleep on, and no timeout or shutdown step would ever fire. An empty task,
    /// sent from a thread outside the runtime, wakes one of them to take the driver over.
    pub(crate) fn start_watchdog(
        self: &Arc<Self>,
        is_busy: impl Fn() -> bool + Send + 'static,
    ) -> Result<(), Error> {
        if !self.is_multi_thread {
            return Ok(());
        }
        let this = Arc::downgrade(self);
        let watchdog = thread::Builder::new()
            .name("sidework-watchdog".to_owned())
            .spawn(move || watchdog(&this, is_busy))
            .map_err(|error| Error::wrap(ErrorKind::Setup, "cannot start a thread", error))?;
        self.watchdog.get_or_init(|| watchdog.thread().clone());
        Ok(())
    }

    /// Called once `is_busy` has become true.
    #[inline]
    pub(crate) fn note_activity(&self) {
        if !self.active.load(Ordering::SeqCst) {
            self.active.store(true, Ordering::SeqCst);
            self.watchdog.get().inspect(|thread| thread.unpark());
        }
    }
}

fn watchdog(runtime: &Weak<Runtime>, is_busy: impl Fn() -> bool) {
    let mut is_active = false;
    loop {
        if !is_active {
            thread::park();
        }
        if runtime.strong_count() > 0 {
            thread::sleep(WATCHDOG_EVERY);
        }
        let Some(runtime) = runtime.upgrade() else { return };
        is_active = runtime.active.swap(false, Ordering::SeqCst);
        if is_busy() {
            is_active = true;
            runtime.handle.spawn(async {});
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.watchdog.get().inspect(|thread| thread.unpark());
    }
}
