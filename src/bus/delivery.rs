//! Deliveries as the work of a line.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::{Id, Span, error_span, info};

use super::context::Desk;
use super::event::{AnyEvent, EventType, Micros};
use super::memory::MemoryLetters;
use super::subscriber::Handler;
use super::undone::{Undone, Unserialized};
use super::{Bus, Context, Cursor, EventId, FailureRecord, Parcel, Verdict};
use crate::config::Retry;
use crate::queue::Queue;
use crate::queue::line::{Entry, Kind, Line, Source, Turn};
use crate::work::{BoxTask, Interrupt, JobResult, Outcome};

/// One event on its way to one subscriber.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub(crate) id: EventId,
    pub(crate) published_at: Micros,
    pub(crate) payload: Payload,
}

#[derive(Clone)]
pub(crate) enum Payload {
    /// The published value, shared with the event's other deliveries.
    Shared(AnyEvent),
    #[cfg_attr(
        not(any(feature = "sqlite", feature = "postgres", feature = "rabbitmq")),
        allow(dead_code)
    )]
    Remote(Arc<dyn Parcel>),
}

/// The source of one subscriber's line.
pub(crate) struct Deliveries {
    pub(crate) event: EventType,
    letters: Arc<MemoryLetters>,
    /// Present from the host's start to its halt.
    wiring: Mutex<Option<Wiring>>,
    undone: Arc<Undone>,
}

#[derive(Clone)]
pub(crate) struct Wiring {
    pub(crate) handler: Handler,
    pub(crate) queue: Queue,
    pub(crate) bus: Bus,
}

impl Deliveries {
    pub(super) fn new(event: EventType, letters: Arc<MemoryLetters>, undone: Arc<Undone>) -> Self {
        Self { event, letters, wiring: Mutex::default(), undone }
    }

    pub(crate) fn wire(&self, wiring: Wiring) {
        *self.wiring.lock() = Some(wiring);
    }
}

impl Source for Deliveries {
    type Item = Delivery;
    type Launch = Delivery;
    type Worker = (Handler, Arc<Desk>, EventType);

    const KIND: Kind = Kind::Subscriber;

    fn worker(line: &Arc<Line<Self>>, seat: usize) -> Option<Self::Worker> {
        let Wiring { handler, queue, bus } = line.source.wiring.lock().clone()?;
        Some((
            handler,
            Arc::new(Desk { queue, bus, seat: Some((Arc::clone(line), seat)) }),
            line.source.event,
        ))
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
        (handler, desk, event_type): &Self::Worker,
        launch: &mut Option<Delivery>,
        turn: &mut Turn,
        task: &mut Option<BoxTask>,
    ) -> JobResult {
        let Some(delivery) = launch.take() else { return Ok(()) };
        let cx = Context::new(Arc::clone(desk), turn, delivery.id, delivery.published_at);
        let event = match delivery.payload {
            Payload::Shared(event) => event,
            // Retried like any failure: in a rolling deploy, another build may be able to read it.
            Payload::Remote(parcel) => parcel.decode(event_type)?,
        };
        *task = Some(handler(event, cx)?);
        Ok(())
    }

    fn retry<'a>(line: &'a Line<Self>, _: &'a Entry<Delivery>) -> Option<&'a Retry> {
        Some(&line.policy.retry)
    }

    #[inline]
    fn is_remote(item: &Delivery) -> bool {
        matches!(item.payload, Payload::Remote(_))
    }

    fn describe(entry: &Entry<Delivery>) -> String {
        format!("event {}", entry.item.id)
    }

    fn settle(line: &Line<Self>, entry: &mut Entry<Delivery>, outcome: &Outcome) {
        if let Outcome::Cancelled(reason) = outcome {
            let (subscriber, id) = (&*line.name, entry.item.id);
            info!(target: "sidework", subscriber, %id, "delivery {}", cancellation(*reason));
        }
        match &entry.item.payload {
            Payload::Shared(event) => settle_in_memory(line, entry, event, outcome),
            Payload::Remote(parcel) => parcel.settle(verdict(line, entry, outcome)),
        }
    }

    fn release(&self) {
        let wiring = self.wiring.lock().take();
        crate::work::discard(wiring);
    }
}

fn cancellation(reason: Interrupt) -> &'static str {
    match reason {
        Interrupt::Shutdown => "cancelled by shutdown",
        Interrupt::LostLease => "cancelled: this process lost its hold on it",
        Interrupt::Request | Interrupt::Timeout(_) => "cancelled by request",
    }
}

/// The error of an outcome that makes a dead letter wherever the delivery is kept.
fn final_error(outcome: &Outcome) -> Option<&str> {
    match outcome {
        Outcome::Failed(failure) => Some(failure.message()),
        Outcome::Cancelled(Interrupt::Request) => Some(cancellation(Interrupt::Request)),
        Outcome::TurnedAway => Some("not started: the subscriber is stalled, with its line full"),
        _ => None,
    }
}

fn verdict(line: &Line<Deliveries>, entry: &Entry<Delivery>, outcome: &Outcome) -> Verdict {
    let attempts = entry.attempts;
    match (outcome, final_error(outcome)) {
        (Outcome::Succeeded, _) => Verdict::Done,
        (Outcome::Retry(_, delay), _) => Verdict::Retry { attempts, delay: *delay },
        (_, Some(error)) => {
            record_of(line, entry, error.to_owned()).log(false);
            Verdict::Dead { attempts, error: error.to_owned() }
        }
        _ => Verdict::Return,
    }
}

fn settle_in_memory(
    line: &Line<Deliveries>,
    entry: &Entry<Delivery>,
    event: &AnyEvent,
    outcome: &Outcome,
) {
    let error = match (outcome, final_error(outcome)) {
        (Outcome::Succeeded | Outcome::Retry(..), _) => return,
        (_, Some(error)) => error.to_owned(),
        (Outcome::Cancelled(reason), _) => cancellation(*reason).to_owned(),
        (Outcome::Aborted, _) => "aborted by shutdown".to_owned(),
        (Outcome::NeverRetried(failure), _) => {
            format!("{} (not retried before shutdown)", failure.message())
        }
        _ => "not started before shutdown".to_owned(),
    };
    let Deliveries { event: event_type, letters, undone, .. } = &line.source;
    let record = record_of(line, entry, error);
    let delivery = Unserialized { record, event: Arc::clone(event), event_type: *event_type };
    match final_error(outcome) {
        Some(_) => drop(delivery.file(letters, &mut 1)),
        None => undone.add(delivery, letters),
    }
}

fn record_of(line: &Line<Deliveries>, entry: &Entry<Delivery>, error: String) -> FailureRecord {
    FailureRecord {
        id: entry.item.id,
        event: line.source.event.name.to_owned(),
        subscriber: Some(line.name.to_string()),
        other_subscribers: Vec::new(),
        published_at: entry.item.published_at.into(),
        due_at: entry.due_at(),
        attempts: entry.attempts,
        error,
        key: entry.key().map(ToString::to_string),
        payload: None,
        cursor: Cursor::now(),
    }
}
