//! Publishing with confirms: in order, and with many messages in flight.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::link::Link;
use super::topology::{Destination, parked_queue};
use super::{Shared, failure};
use crate::error::Error;

/// How many messages may await their confirm, and how many more their turn.
pub(super) const WINDOW: usize = 2048;
/// How many bytes of bodies may await their turn or their confirm.
const WINDOW_BYTES: usize = 16 << 20;
/// Topics can be without number, and each has an error exchange.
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

/// The message keeps its room for as long as this lives.
pub(super) struct Reply {
    sender: oneshot::Sender<Result<Confirmed, Error>>,
    _room: Option<OwnedSemaphorePermit>,
}

impl Reply {
    fn answer(self, result: Result<Confirmed, Error>) {
        let _ = self.sender.send(result);
    }
}

pub(super) type Request = (Outgoing, Reply);
type Identity = (Option<ShortString>, ShortString);

pub(super) struct Sender {
    requests: mpsc::Sender<Request>,
    room: Arc<Semaphore>,
}

impl Sender {
    pub(super) fn new() -> (Self, mpsc::Receiver<Request>) {
        let (requests, received) = mpsc::channel(WINDOW);
        (Self { requests, room: Arc::new(Semaphore::new(WINDOW_BYTES)) }, received)
    }

    /// Takes a place in the order of sending, and gives the wait for the confirm.
    pub(super) async fn begin(
        &self,
        message: Outgoing,
    ) -> impl Future<Output = Result<Confirmed, Error>> + use<> {
        let size = (*message.body).as_ref().len().min(WINDOW_BYTES) as u32;
        let _room = Arc::clone(&self.room).acquire_many_owned(size).await.ok();
        let (sender, confirm) = oneshot::channel();
        // If the task has ended, the reply is dropped with the request.
        let _ = self.requests.send((message, Reply { sender, _room })).await;
        async { confirm.await.unwrap_or_else(|_| Err(failure("the host has shut down"))) }
    }

    pub(super) async fn send(&self, message: Outgoing) -> Result<Confirmed, Error> {
        self.begin(message).await.await
    }
}

pub(super) async fn run(shared: Arc<Shared>, mut requests: mpsc::Receiver<Request>) {
    let mut session: Option<Session> = None;
    let mut in_flight = FuturesOrdered::new();
    let mut returned: HashSet<Identity> = HashSet::new();
    let mut batch = Vec::new();
    loop {
        let room = WINDOW - in_flight.len();
        tokio::select! {
            biased;
            Some((confirmation, identity, reply)) = in_flight.next() => {
                let confirmed = judge(confirmation, &identity, &mut returned);
                if confirmed != Ok(Confirmed::Queued) && let Some(session) = &mut session {
                    // Something may have been deleted.
                    session.declared.clear();
                }
                Reply::answer(reply, confirmed.map_err(failure));
            }
            count = requests.recv_many(&mut batch, room), if room > 0 => {
                if count == 0 {
                    return;
                }
                for (message, mut reply) in batch.drain(..) {
                    // A caller that has given up was told of no success, so nothing need be sent.
                    let prepared = tokio::select! {
                        biased;
                        () = reply.sender.closed() => continue,
                        prepared = Session::prepare(&mut session, &shared, &message.destination) => prepared,
                    };
                    match prepared {
                        Ok(channel) => in_flight.push_back(publish(channel, &shared, message, reply)),
                        Err(error) => reply.answer(Err(error)),
                    }
                }
            }
        }
    }
}

struct Session {
    channel: Arc<Channel>,
    declared: HashSet<Destination>,
}

impl Session {
    /// Waits for as long as the broker is away.
    async fn prepare(
        slot: &mut Option<Self>,
        shared: &Shared,
        destination: &Destination,
    ) -> Result<Arc<Channel>, Error> {
        let session = match slot {
            Some(session) if session.channel.status().connected() => session,
            _ => slot.insert(Self {
                channel: Arc::new(open(&shared.publishing).await),
                declared: HashSet::new(),
            }),
        };
        if !session.declared.contains(destination) {
            destination.declare(&shared.publishing, &shared.config).await?;
            if session.declared.len() >= MOST_REMEMBERED {
                session.declared.clear();
            }
            session.declared.insert(destination.clone());
        }
        Ok(Arc::clone(&session.channel))
    }
}

async fn open(link: &Link) -> Channel {
    loop {
        if let Ok(channel) = link.channel().await
            && link.in_time(channel.confirm_select(ConfirmSelectOptions::default())).await.is_ok()
        {
            return channel;
        }
        tokio::time::sleep(super::link::backoff(1)).await;
    }
}

/// lapin queues the frames at the first poll, and futures are first polled in the order pushed.
fn publish(
    channel: Arc<Channel>,
    shared: &Shared,
    message: Outgoing,
    reply: Reply,
) -> BoxFuture<'static, (lapin::Result<Confirmation>, Identity, Reply)> {
    let Outgoing { destination, mut routing_key, properties, body } = message;
    let exchange = destination.exchange(&shared.config);
    match destination {
        Destination::Errors(_) if exchange.is_empty() => {
            routing_key = shared.config.error_queue.as_str().into();
        }
        Destination::Parked => routing_key = parked_queue(&shared.config),
        _ => {}
    }
    let identity = (properties.message_id().clone(), routing_key.clone());
    Box::pin(async move {
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        let sent = channel
            .basic_publish(exchange, routing_key, mandatory, (*body).as_ref(), properties)
            .await;
        drop(body);
        (async { sent?.await }.await, identity, reply)
    })
}

/// lapin hands a returned message to the next confirm that completes: its own, or an earlier one.
/// Confirms are judged in order, so a message's return has been seen by the time of its own.
fn judge(
    confirmation: lapin::Result<Confirmation>,
    identity: &Identity,
    returned: &mut HashSet<Identity>,
) -> Result<Confirmed, String> {
    let is_ack = confirmation.as_ref().is_ok_and(Confirmation::is_ack);
    let error = confirmation.as_ref().err().map(ToString::to_string);
    if let Some(message) = confirmation.ok().and_then(Confirmation::take_message) {
        returned.insert((
            message.delivery.properties.message_id().clone(),
            message.delivery.routing_key,
        ));
    }
    match !returned.is_empty() && returned.remove(identity) {
        _ if !is_ack => Err(error.unwrap_or_else(|| "the broker refused the message".to_owned())),
        true => Ok(Confirmed::Returned),
        false => Ok(Confirmed::Queued),
    }
}
