//! Deliveries as the work of a line.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::{Id, Span, error_span, info, warn};

use super::context::Desk;
use super::event::{AnyEvent, EventType, Micros};
use super::memory::MemoryLetters;
use super::subscriber::Handler;
use super::{Bus, Context, Cursor, EventId, FailureRecord};
use crate::config::Retry;
use crate::queue::Queue;
use crate::queue::line::{Entry, Kind, Line, Source, Turn};
use crate::work::{BoxTask, Interrupt, JobResult, Outcome};

/// One event on its way to one subscriber.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub(crate) id: EventId,
    pub(crate) published_at: Micros,
    /// Shared with the event's other deliveries.
    pub(crate) event: AnyEvent,
}

/// The source of one subscriber's line.
pub(crate) struct Deliveries {
    pub(crate) event: EventType,
    letters: Arc<MemoryLetters>,
    /// Present from the host's start to its halt.
    wiring: Mutex<Option<Wiring>>,
    /// The records of what shutdown left undone.
    undone: Mutex<Vec<FailureRecord>>,
}

#[derive(Clone)]
pub(crate) struct Wiring {
    pub(crate) handler: Handler,
    pub(crate) queue: Queue,
    pub(crate) bus: Bus,
}

impl Deliveries {
    pub(super) fn new(event: EventType, letters: Arc<MemoryLetters>) -> Self {
        Self { event, letters, wiring: Mutex::default(), undone: Mutex::default() }
    }

    pub(crate) fn wire(&self, wiring: Wiring) {
        *self.wiring.lock() = Some(wiring);
    }

    pub(crate) fn take_undone(&self) -> Vec<FailureRecord> {
        std::mem::take(&mut self.undone.lock())
    }
}

impl Source for Deliveries {
    type Item = Delivery;
    type Launch = Delivery;
    type Worker = (Handler, Arc<Desk>);

    const KIND: Kind = Kind::Subscriber;

    fn worker(line: &Arc<Line<Self>>, seat: usize) -> Option<Self::Worker> {
        let Wiring { handler, queue, bus } = line.source.wiring.lock().clone()?;
        Some((handler, Arc::new(Desk { queue, bus, seat: Some((Arc::clone(line), seat)) })))
    }

    #[inline]
    fn prepare(entry: &mut Entry<Delivery>) -> Delivery {
        entry.item.clone()
    }

    /// At the highest level, so that any line that a filter lets through names its delivery.
    fn span(line: &Line<Self>, delivery: &Delivery, parent: Option<Id>) -> Span {
        let (subscriber, event) = (&*line.name, line.source.event.name);
        error_span!(target: "sidework", parent: parent, "delivery", subscriber, event, id = %delivery.id)
    }

    #[inline]
    fn launch(
        (handler, desk): &Self::Worker,
        delivery: Delivery,
        turn: &mut Turn,
        task: &mut Option<BoxTask>,
    ) -> JobResult {
        let cx = Context::new(Arc::clone(desk), turn, delivery.id, delivery.published_at);
        *task = Some(handler(delivery.event, cx)?);
        Ok(())
    }

    fn retry<'a>(line: &'a Line<Self>, _: &'a Entry<Delivery>) -> Option<&'a Retry> {
        Some(&line.policy.retry)
    }

    fn describe(entry: &Entry<Delivery>) -> String {
        format!("event {}", entry.item.id)
    }

    fn settle(line: &Line<Self>, entry: &mut Entry<Delivery>, outcome: &Outcome) {
        let (subscriber, id, attempt) = (&*line.name, entry.item.id, entry.attempts);
        let error = match outcome {
            Outcome::Succeeded => return,
            Outcome::Retry(failure, retry_in) => {
                let error = failure.message();
                warn!(target: "sidework", subscriber, %id, attempt, error, ?retry_in, "delivery failed, and will be retried");
                return;
            }
            Outcome::Failed(failure) => failure.message().to_owned(),
            Outcome::Cancelled(reason) => {
                let by = if *reason == Interrupt::Shutdown { "shutdown" } else { "request" };
                info!(target: "sidework", subscriber, %id, "delivery cancelled by {by}");
                format!("cancelled by {by}")
            }
            Outcome::Aborted => "aborted by shutdown".to_owned(),
            Outcome::NeverStarted => "not started before shutdown".to_owned(),
            Outcome::TurnedAway => {
                "not started: the subscriber is stalled, with its line full".to_owned()
            }
            Outcome::NeverRetried(failure) => {
                format!("{} (not retried before shutdown)", failure.message())
            }
        };
        let source = &line.source;
        let record = record_of(line, entry, error);
        record.log(!source.event.sensitive);
        if !matches!(
            outcome,
            Outcome::Failed(_) | Outcome::TurnedAway | Outcome::Cancelled(Interrupt::Request)
        ) {
            source.undone.lock().push(record.clone());
        }
        source.letters.keep(record);
    }

    fn release(&self) {
        let wiring = self.wiring.lock().take();
        crate::work::discard(wiring);
    }
}

fn record_of(line: &Line<Deliveries>, entry: &Entry<Delivery>, mut error: String) -> FailureRecord {
    let event = &line.source.event;
    let payload = (event.encode)(&*entry.item.event).transpose().unwrap_or_else(|cause| {
        error = format!("{error} ({cause})");
        None
    });
    FailureRecord {
        id: entry.item.id,
        event: event.name.to_owned(),
        subscriber: Some(line.name.to_string()),
        published_at: entry.item.published_at.into(),
        attempts: entry.attempts,
        error,
        key: entry.key().map(ToString::to_string),
        payload,
        cursor: Cursor::now(),
    }
}
