//! Events: their trait, their ids, and their JSON.

use std::any::{Any, TypeId, type_name};
use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Error, ErrorKind};
use crate::queue::line::{Placement, placement_methods};
use crate::work::catch;

/// A serializable value with a stable name.
///
/// In memory, subscribers share the published value, and it is serialized only if a delivery
/// fails. On a store or broker, they see what serde preserves.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct UserRegistered { email: String }
///
/// impl sidework::Event for UserRegistered {
///     const NAME: &'static str = "user.registered";
/// }
/// ```
pub trait Event: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Identifies the type in failure records and stores. Keep it when you rename the type.
    const NAME: &'static str;

    /// Keeps the payload out of every log line. Replay such events from the dead letters.
    const SENSITIVE: bool = false;

    /// Whether a store or broker keeps the event as a dead letter if it has no subscriber, since
    /// one may not be deployed yet.
    const KEEP_UNHEARD: bool = true;
}

/// An event with controls, for any of the bus's `publish` methods.
///
/// ```
/// # #[derive(serde::Serialize, serde::Deserialize)] struct OrderPaid;
/// # impl sidework::Event for OrderPaid { const NAME: &'static str = "order.paid"; }
/// # async fn example(bus: sidework::Bus) -> Result<(), sidework::Error> {
/// bus.publish(sidework::Publication::new(OrderPaid).key("order-17")).await?;
/// # Ok(()) }
/// ```
///
/// Each subscriber applies the controls to its own line. So a unique event goes to those that have
/// none waiting, and is refused as a duplicate only if all of them have.
#[derive(Debug)]
pub struct Publication<E> {
    pub(crate) event: E,
    pub(crate) placement: Placement,
}

impl<E: Event> Publication<E> {
    /// The event, with no controls yet.
    pub fn new(event: E) -> Self {
        Self { event, placement: Placement::default() }
    }

    placement_methods!();

    /// On RabbitMQ: the routing key, which subscribers' [topics](crate::Settings::topics()) are
    /// matched against.
    #[cfg(feature = "rabbitmq")]
    #[must_use]
    pub fn topic(mut self, topic: impl AsRef<str>) -> Self {
        self.placement.topic = Some(topic.as_ref().into());
        self
    }

    fn placement_mut(&mut self) -> &mut Placement {
        &mut self.placement
    }
}

impl<E: Event> From<E> for Publication<E> {
    fn from(event: E) -> Self {
        Self::new(event)
    }
}

/// Identifies one published event: a UUID that its deliveries, retries and replays share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EventId(pub(crate) Uuid);

impl EventId {
    /// A version 7 UUID. `Uuid::now_v7` would cost a system call and a process-wide lock.
    #[inline]
    pub(crate) fn new(time: Micros) -> Self {
        thread_local! {
            // Not fastrand's own generator, which an application may seed for its tests.
            static RANDOM: RefCell<fastrand::Rng> = {
                let (high, low) = Uuid::new_v4().as_u64_pair();
                RefCell::new(fastrand::Rng::with_seed(high ^ low))
            };
        }
        // The 12 bits after the version hold the fraction of the millisecond (RFC 9562, method 3).
        let micros = u64::try_from(time.0).unwrap_or_default();
        let high = (micros / 1000) << 16 | 0x7000 | (micros % 1000 * 4096).div_ceil(1000);
        let low = 1 << 63 | RANDOM.with_borrow_mut(|random| random.u64(..)) >> 2;
        Self(Uuid::from_u64_pair(high, low))
    }

    /// The time in a version 7 id.
    #[cfg(feature = "rabbitmq")]
    pub(crate) fn time(self) -> Option<Micros> {
        let high = self.0.as_u64_pair().0 as i64;
        (self.0.get_version_num() == 7 && high >= 0)
            .then(|| Micros((high >> 16) * 1000 + (high & 0xfff) * 1000 / 4096))
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for EventId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |error| Error::new(ErrorKind::Invalid, format!("not an event id: {error}"));
        text.trim().parse().map(Self).map_err(invalid)
    }
}

/// Microseconds since 1970: the precision that records and stores keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Micros(pub(crate) i64);

impl Micros {
    #[inline]
    pub(crate) fn now() -> Self {
        SystemTime::now().into()
    }
}

impl From<SystemTime> for Micros {
    #[inline]
    fn from(time: SystemTime) -> Self {
        let micros = |span: Duration| i64::try_from(span.as_micros()).unwrap_or(i64::MAX);
        Self(
            time.duration_since(UNIX_EPOCH)
                .map_or_else(|before| -micros(before.duration()), micros),
        )
    }
}

impl From<Micros> for SystemTime {
    fn from(Micros(micros): Micros) -> Self {
        let span = Duration::from_micros(micros.unsigned_abs());
        let time =
            if micros < 0 { UNIX_EPOCH.checked_sub(span) } else { UNIX_EPOCH.checked_add(span) };
        time.unwrap_or(UNIX_EPOCH)
    }
}

/// RFC 3339.
impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", jiff::Timestamp::from_microsecond(self.0).unwrap_or_default())
    }
}

pub(crate) type AnyEvent = Arc<dyn Any + Send + Sync>;

/// An [`Event`] implementation as a value.
#[derive(Clone, Copy)]
pub(crate) struct EventType {
    pub(crate) name: &'static str,
    pub(crate) sensitive: bool,
    pub(crate) id: TypeId,
    pub(crate) rust_name: &'static str,
    /// Gives `None` for a value of another type.
    pub(crate) encode: fn(&dyn Any) -> Option<Result<String, Error>>,
    pub(crate) decode: fn(&str) -> Result<AnyEvent, Error>,
}

impl EventType {
    pub(crate) fn of<E: Event>() -> Self {
        Self {
            name: E::NAME,
            sensitive: E::SENSITIVE,
            id: TypeId::of::<E>(),
            rust_name: type_name::<E>(),
            encode: |event| event.downcast_ref::<E>().map(encode),
            decode: |json| Ok(Arc::new(decode::<E>(json)?)),
        }
    }

    pub(crate) fn clash(&self, other: &str) -> Error {
        let Self { name, rust_name, .. } = self;
        Error::new(
            ErrorKind::Setup,
            format!("the event name {name:?} is used by both `{rust_name}` and `{other}`"),
        )
    }
}

pub(crate) fn encode<E: Event>(event: &E) -> Result<String, Error> {
    let serialize = || {
        let json = serde_json::to_string(event)?;
        // serde_json writes NaN as null, which would come back as another value or as none.
        if json.contains("null") {
            event.serialize(super::finite::Check)?;
        }
        Ok::<_, serde_json::Error>(json)
    };
    let cause = match catch(serialize) {
        Ok(Ok(json)) => return Ok(json),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.message().to_owned(),
    };
    Err(Error::new(
        ErrorKind::Invalid,
        format!("event {:?} cannot be serialized: {cause}", E::NAME),
    ))
}

/// Fails for an event that a store could not hand back to its subscribers.
#[cfg(feature = "testing")]
pub(crate) fn check_round_trip<E: Event>(event: &E) -> Result<(), Error> {
    decode::<E>(&encode(event)?).map(drop).map_err(|error| {
        Error::new(ErrorKind::Invalid, format!("its own JSON does not read back: {error}"))
    })
}

fn decode<E: Event>(json: &str) -> Result<E, Error> {
    // Tracking the path slows parsing down, so it is done only to explain a failure.
    let parse = || serde_json::from_str(json).map_err(|error| explain::<E>(json, &error));
    let cause = match catch(parse) {
        Ok(Ok(event)) => return Ok(event),
        Ok(Err(cause)) => cause,
        Err(panic) => panic.message().to_owned(),
    };
    Err(Error::new(
        ErrorKind::Invalid,
        format!("the payload does not fit event {:?}: {cause}", E::NAME),
    ))
}

fn explain<E: Event>(json: &str, error: &serde_json::Error) -> String {
    let tracked =
        serde_path_to_error::deserialize::<_, E>(&mut serde_json::Deserializer::from_str(json));
    let path = tracked.err().map(|error| error.path().to_string()).filter(|path| path != ".");
    let mut cause = error.to_string();
    // serde quotes the value that it refuses.
    if E::SENSITIVE && !cause.starts_with("missing field") {
        cause = "the value is not valid".to_owned();
    }
    path.map_or_else(|| cause.clone(), |path| format!("field `{path}`: {cause}"))
}
