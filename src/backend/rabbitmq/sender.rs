//! Publishing with confirms: in order, and with many messages in flight.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::connection::BrokerConnection;
use super::topology::{Destination, parked_queue};
use super::{Broker, client_error, failure};
use crate::error::Result;

/// How many messages may await their confirm, and how many more their turn.
pub(super) const WINDOW: usize = 2048;
/// How many bytes of bodies may await their turn or their confirm.
const WINDOW_BYTES: usize = 16 << 20;
/// Caps the cache of declarations, since each topic has an error exchange.
const MOST_REMEMBERED: usize = 1000;

#[derive(Clone)]
pub(super) struct Outgoing {
    pub(super) destination: Destination,
    pub(super) routing_key: ShortString,
    /// With a `message_id`, by which a returned message is known.
    pub(super) properties: BasicProperties,
    pub(super) body: Arc<dyn AsRef<[u8]> + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Confirmed {
    Queued,
    /// No queue took it.
    Returned,
}

/// Whether any message of one publish call has been sent. After `end`, no more are sent.
#[derive(Default)]
pub(super) struct Progress(AtomicU8);

impl Progress {
    const SENT: u8 = 1;
    const ENDED: u8 = 2;

    /// Tells whether any was sent.
    pub(super) fn end(&self) -> bool {
        self.0.fetch_or(Self::ENDED, Ordering::Relaxed) & Self::SENT != 0
    }

    fn may_send(&self) -> bool {
        self.0.fetch_or(Self::SENT, Ordering::Relaxed) & Self::ENDED == 0
    }
}

/// The message's bytes count against the window for as long as this lives.
pub(super) struct ConfirmReply {
    sender: oneshot::Sender<Result<Confirmed>>,
    progress: Option<Arc<Progress>>,
    _budget: Option<OwnedSemaphorePermit>,
}

impl ConfirmReply {
    fn answer(self, result: Result<Confirmed>) {
        let _ = self.sender.send(result);
    }
}

pub(super) type SendRequest = (Outgoing, ConfirmReply);
type ReturnKey = (Option<ShortString>, ShortString);

pub(super) struct Sender {
    requests: mpsc::Sender<SendRequest>,
    budget: Arc<Semaphore>,
}

impl Sender {
    pub(super) fn new() -> (Self, mpsc::Receiver<SendRequest>) {
        let (requests, received) = mpsc::channel(WINDOW);
        (Self { requests, budget: Arc::new(Semaphore::new(WINDOW_BYTES)) }, received)
    }

    /// Takes a place in the order of sending, and gives the wait for the confirm.
    pub(super) async fn begin(
        &self,
        message: Outgoing,
        progress: Option<Arc<Progress>>,
    ) -> impl Future<Output = Result<Confirmed>> + use<> {
        let size = (*message.body).as_ref().len().min(WINDOW_BYTES) as u32;
        let _budget = Arc::clone(&self.budget).acquire_many_owned(size).await.ok();
        let (sender, confirm) = oneshot::channel();
        // If the task has ended, the reply is dropped with the request.
        let _ = self.requests.send((message, ConfirmReply { sender, progress, _budget })).await;
        async { confirm.await.unwrap_or_else(|_| Err(failure("the host has shut down"))) }
    }

    pub(super) async fn send(&self, message: Outgoing) -> Result<Confirmed> {
        self.begin(message, None).await.await
    }
}

pub(super) async fn run(broker: Arc<Broker>, mut requests: mpsc::Receiver<SendRequest>) {
    let mut confirm_channel: Option<ConfirmChannel> = None;
    let mut in_flight = FuturesOrdered::new();
    let mut returned: HashSet<ReturnKey> = HashSet::new();
    let mut batch = Vec::new();
    loop {
        let free = WINDOW - in_flight.len();
        tokio::select! {
            biased;
            Some((confirmation, return_key, reply)) = in_flight.next() => {
                let confirmed = read_confirmation(confirmation, &return_key, &mut returned);
                if !matches!(confirmed, Ok(Confirmed::Queued)) && let Some(confirm_channel) = &mut confirm_channel {
                    // Something may have been deleted.
                    confirm_channel.declared.clear();
                }
                ConfirmReply::answer(reply, confirmed);
            }
            count = requests.recv_many(&mut batch, free), if free > 0 => {
                if count == 0 {
                    return;
                }
                for (message, mut reply) in batch.drain(..) {
                    // A caller that has given up was told of no success, so nothing need be sent.
                    let prepared = tokio::select! {
                        biased;
                        () = reply.sender.closed() => continue,
                        prepared = ConfirmChannel::prepare(&mut confirm_channel, &broker, &message.destination) => prepared,
                    };
                    match prepared {
                        Ok(_) if reply.progress.as_ref().is_some_and(|it| !it.may_send()) => {}
                        Ok(channel) => in_flight.push_back(publish(channel, &broker, message, reply)),
                        Err(error) => reply.answer(Err(error)),
                    }
                }
            }
        }
    }
}

struct ConfirmChannel {
    channel: Arc<Channel>,
    declared: HashSet<Destination>,
}

impl ConfirmChannel {
    /// Waits for as long as the broker is away.
    async fn prepare(
        slot: &mut Option<Self>,
        broker: &Broker,
        destination: &Destination,
    ) -> Result<Arc<Channel>> {
        let confirm_channel = match slot {
            Some(confirm_channel) if confirm_channel.channel.status().connected() => {
                confirm_channel
            }
            _ => slot.insert(Self {
                channel: Arc::new(open(&broker.publishing).await),
                declared: HashSet::new(),
            }),
        };
        if !confirm_channel.declared.contains(destination) {
            destination.declare(&broker.publishing, &broker.config).await?;
            if confirm_channel.declared.len() >= MOST_REMEMBERED {
                confirm_channel.declared.clear();
            }
            confirm_channel.declared.insert(destination.clone());
        }
        Ok(Arc::clone(&confirm_channel.channel))
    }
}

async fn open(connection: &BrokerConnection) -> Channel {
    loop {
        if let Ok(channel) = connection.channel().await
            && connection
                .in_time(channel.confirm_select(ConfirmSelectOptions::default()))
                .await
                .is_ok()
        {
            return channel;
        }
        tokio::time::sleep(super::connection::backoff(1)).await;
    }
}

/// lapin queues the frames at the first poll, and futures are first polled in the order pushed.
fn publish(
    channel: Arc<Channel>,
    broker: &Broker,
    message: Outgoing,
    reply: ConfirmReply,
) -> BoxFuture<'static, (lapin::Result<Confirmation>, ReturnKey, ConfirmReply)> {
    let Outgoing { destination, mut routing_key, properties, body } = message;
    let exchange = destination.exchange(&broker.config);
    match destination {
        Destination::Errors(_) if exchange.is_empty() => {
            routing_key = broker.config.error_queue.as_str().into();
        }
        Destination::Parked => routing_key = parked_queue(&broker.config),
        _ => {}
    }
    let return_key = (properties.message_id().clone(), routing_key.clone());
    Box::pin(async move {
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        let sent = channel
            .basic_publish(exchange, routing_key, mandatory, (*body).as_ref(), properties)
            .await;
        drop(body);
        (async { sent?.await }.await, return_key, reply)
    })
}

/// lapin hands a returned message to the next confirm that completes: its own, or an earlier one.
/// Confirms are judged in order, so a message's return has been seen by the time of its own.
fn read_confirmation(
    confirmation: lapin::Result<Confirmation>,
    return_key: &ReturnKey,
    returned: &mut HashSet<ReturnKey>,
) -> Result<Confirmed> {
    let is_ack = confirmation.as_ref().is_ok_and(Confirmation::is_ack);
    let error = confirmation.as_ref().err().cloned().map(client_error);
    if let Some(message) = confirmation.ok().and_then(Confirmation::take_message) {
        returned.insert((
            message.delivery.properties.message_id().clone(),
            message.delivery.routing_key,
        ));
    }
    match !returned.is_empty() && returned.remove(return_key) {
        _ if !is_ack => Err(error.unwrap_or_else(|| failure("the broker refused the message"))),
        true => Ok(Confirmed::Returned),
        false => Ok(Confirmed::Queued),
    }
}
