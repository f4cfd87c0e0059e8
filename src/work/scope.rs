//! What the current thread is working for, and the trace context that work inherits.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tracing::level_filters::LevelFilter;
use tracing::{Id, Span};

/// Work that enqueues its successor for ever would otherwise keep an endless chain of spans alive.
const MOST_GENERATIONS: u8 = 16;

thread_local! {
    static CURRENT: Cell<Option<Scope>> = const { Cell::new(None) };
}

/// Tells hosts apart: by a count within the process, and by a random tag among processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostId(u64);

impl HostId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        // The first four bytes of a UUID are all random.
        let tag = uuid::Uuid::new_v4().as_fields().0;
        Self(u64::from(tag) << 32 | u64::from(NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    pub(crate) fn tag(self) -> u32 {
        Self::of_work(self.0)
    }

    /// The public id of running work. With the tag in it, it matches no work of another process.
    pub(crate) fn work_id(self, number: u64) -> u64 {
        u64::from(self.tag()) << 32 | number & u64::from(u32::MAX)
    }

    /// The tag in the id of running work.
    pub(crate) fn of_work(id: u64) -> u32 {
        (id >> 32) as u32
    }
}

/// Marks a thread while it runs a job or handler, so that follow-ups can be told from other work.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scope {
    pub(crate) host: HostId,
    generation: u8,
}

impl Scope {
    pub(crate) fn new(host: HostId, origin: Option<&Origin>) -> Self {
        Self { host, generation: origin.map_or(0, |origin| origin.generation) }
    }

    #[inline]
    pub(crate) fn current() -> Option<Self> {
        CURRENT.get()
    }

    #[inline]
    pub(crate) fn run<T>(scope: Option<Self>, code: impl FnOnce() -> T) -> T {
        struct Restore(Option<Scope>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(scope));
        code()
    }
}

/// The span in which work was enqueued or published.
#[derive(Debug)]
pub(crate) struct Origin {
    span: Span,
    generation: u8,
}

impl Origin {
    /// Whether any subscriber might want a span.
    #[inline]
    pub(crate) fn is_tracing() -> bool {
        LevelFilter::current() != LevelFilter::OFF
    }

    #[inline]
    pub(crate) fn capture() -> Option<Arc<Self>> {
        if !Self::is_tracing() {
            return None;
        }
        let span = Span::current();
        let generation = Scope::current().map_or(0, |scope| scope.generation) + 1;
        (!span.is_disabled() && generation <= MOST_GENERATIONS)
            .then(|| Arc::new(Self { span, generation }))
    }

    /// The span to run work in. `child` makes it from the id of its parent.
    #[inline]
    pub(crate) fn span(origin: Option<&Self>, child: impl Fn(Option<Id>) -> Span) -> Span {
        let Some(Self { span: parent, .. }) = origin else { return child(None) };
        // An id means something only to the subscriber that issued it, which need not be the
        // default of this thread.
        let span = parent.with_subscriber(|(id, subscriber)| {
            tracing::dispatcher::with_default(subscriber, || child(Some(id.clone())))
        });
        // A filter that hides this crate must not cut the work off from its origin.
        span.filter(|span| !span.is_disabled()).unwrap_or_else(|| parent.clone())
    }
}
