//! What travels with an event's payload: from `publish`, through any backend, to its handler and
//! its failure record.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use super::{Decode, EventId, Micros, Payload};
use crate::work::Placement;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) id: EventId,
    pub(crate) published_at: Micros,
    /// Shared by the event's deliveries. A plain event has none, and pays nothing for them.
    pub(crate) options: Option<Arc<Options>>,
}

/// All that a publisher may set. docs/architecture.md lists where each backend encodes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Options {
    pub(crate) placement: Placement,
    /// The routing key on a broker.
    pub(crate) topic: Option<Arc<str>>,
}

impl Envelope {
    /// With a new id.
    #[inline]
    pub(crate) fn new(published_at: Micros, options: Option<Arc<Options>>) -> Self {
        Self { id: EventId::new(published_at), published_at, options }
    }

    #[inline]
    pub(crate) fn options(&self) -> &Options {
        static PLAIN: LazyLock<Options> = LazyLock::new(Options::default);
        self.options.as_deref().unwrap_or_else(|| &PLAIN)
    }

    #[inline]
    pub(crate) fn placement(&self) -> &Placement {
        &self.options().placement
    }

    #[must_use]
    pub(crate) fn with(self, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = self.options().clone();
        change(&mut options);
        Self { options: (options != Options::default()).then(|| Arc::new(options)), ..self }
    }
}

/// An event as JSON, on its way into a backend.
#[derive(Clone)]
pub(crate) struct Message {
    pub(crate) envelope: Envelope,
    pub(crate) event: Cow<'static, str>,
    /// `None` for all of the event's subscribers.
    pub(crate) subscriber: Option<String>,
    pub(crate) payload: String,
    pub(crate) keep_unheard: bool,
    /// The event itself and its type's decoder, for a backend that keeps values and not JSON.
    pub(crate) value: Option<(Arc<dyn Payload>, Decode)>,
}

impl Message {
    pub(crate) fn new(
        envelope: Envelope,
        event: impl Into<Cow<'static, str>>,
        subscriber: Option<String>,
        payload: String,
    ) -> Self {
        Self {
            envelope,
            event: event.into(),
            subscriber,
            payload,
            keep_unheard: false,
            value: None,
        }
    }

    pub(crate) fn placement(&self) -> &Placement {
        self.envelope.placement()
    }
}
