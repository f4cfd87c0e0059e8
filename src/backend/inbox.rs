//! A subscriber as a backend sees it: the one way from a backend into the engine.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::{Id, Span, error_span};

use crate::config::{Policy, Retry};
use crate::engine::{AnyExecutor, AttemptInfo, Entry, Executor, Runtime, Source};
use crate::event::{AnyEvent, Delivery, Envelope, EventType};
use crate::work::{BoxTask, JobResult, Outcome, discard};

/// Calls the handler. Each worker has one of its own.
pub(crate) type CallHandler =
    Box<dyn Fn(AnyEvent, Envelope, &AttemptInfo) -> JobResult<BoxTask> + Send + Sync>;
type NewCallHandler = Arc<dyn Fn(Inbox, usize) -> CallHandler + Send + Sync>;
type Settle = Box<dyn Fn(&Entry<Delivery>, &Outcome) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Inbox(pub(super) Arc<Executor<Deliveries>>);

pub(super) struct Deliveries {
    event_type: EventType,
    is_leased: bool,
    /// Present from the host's start to its halt.
    new_call: Mutex<Option<NewCallHandler>>,
    settle: Settle,
}

impl Inbox {
    pub(crate) fn new(
        name: &str,
        policy: Policy,
        event_type: EventType,
        is_leased: bool,
        settle: Settle,
        runtime: &Arc<Runtime>,
    ) -> Self {
        let source = Deliveries { event_type, is_leased, new_call: Mutex::default(), settle };
        Self(Executor::new(name, policy, source, runtime))
    }

    /// Gives it its handler. `new_call` is called for each worker, with the worker's slot.
    pub(crate) fn connect(
        &self,
        new_call: impl Fn(Self, usize) -> CallHandler + Send + Sync + 'static,
    ) {
        *self.0.source.new_call.lock() = Some(Arc::new(new_call));
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    #[inline]
    pub(crate) fn event_type(&self) -> &EventType {
        &self.0.source.event_type
    }

    /// Whether a store or broker holds its deliveries.
    pub(crate) fn is_leased(&self) -> bool {
        self.0.source.is_leased
    }

    pub(crate) fn executor(&self) -> &dyn AnyExecutor {
        &*self.0
    }

    pub(crate) fn token_for(&self, slot: usize, attempt_id: u64) -> CancellationToken {
        self.0.token_for(slot, attempt_id)
    }
}

impl Source for Deliveries {
    type Item = Delivery;
    type Launch = Delivery;
    type Worker = (CallHandler, EventType);

    const NOUN: &'static str = "subscriber";
    const ITEM_NOUN: &'static str = "delivery";
    const HAS_EAGER_TOKEN: bool = false;
    const CAN_RERUN: bool = true;

    fn worker(executor: &Arc<Executor<Self>>, slot: usize) -> Option<Self::Worker> {
        let new_call = executor.source.new_call.lock().clone()?;
        Some((new_call(Inbox(Arc::clone(executor)), slot), executor.source.event_type))
    }

    #[inline]
    fn prepare(entry: &mut Entry<Delivery>) -> Delivery {
        entry.item.clone()
    }

    /// An ERROR-level span, so that any log line that a filter lets through names its delivery.
    fn span(executor: &Executor<Self>, delivery: &Delivery, parent: Option<Id>) -> Span {
        let (subscriber, event) = (&*executor.name, executor.source.event_type.name);
        error_span!(target: "sidework", parent: parent, "delivery", subscriber, event, id = %delivery.envelope.id)
    }

    #[inline]
    fn launch(
        (call, event_type): &Self::Worker,
        delivery: &mut Option<Delivery>,
        info: &mut AttemptInfo,
        task: &mut Option<BoxTask>,
    ) -> JobResult {
        let Some(Delivery { envelope, payload }) = delivery.take() else { return Ok(()) };
        // A payload that does not fit is retried: in a rolling deploy, another build may read it.
        *task = Some(call(payload.into_event(event_type)?, envelope, info)?);
        Ok(())
    }

    fn retry<'a>(executor: &'a Executor<Self>, _: &'a Entry<Delivery>) -> Option<&'a Retry> {
        Some(&executor.policy.retry)
    }

    #[inline]
    fn is_leased(&self) -> bool {
        self.is_leased
    }

    fn describe(entry: &Entry<Delivery>) -> String {
        format!("event {}", entry.item.envelope.id)
    }

    fn settle(executor: &Executor<Self>, entry: &Entry<Delivery>, outcome: &Outcome) {
        (executor.source.settle)(entry, outcome);
    }

    fn release(&self) {
        let new_call = self.new_call.lock().take();
        discard(new_call);
    }
}
