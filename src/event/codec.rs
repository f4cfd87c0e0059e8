//! Events to and from JSON.

use std::any::{TypeId, type_name};
use std::sync::Arc;

use super::{Event, Payload};
use crate::error::{Error, ErrorKind};
use crate::work::catch;

pub(crate) type Decode = fn(&str) -> Result<Arc<dyn Payload>, Error>;

/// An [`Event`] implementation as a value.
#[derive(Clone, Copy)]
pub(crate) struct EventType {
    pub(crate) name: &'static str,
    pub(crate) sensitive: bool,
    pub(crate) id: TypeId,
    pub(crate) rust_name: &'static str,
    pub(crate) decode: Decode,
}

impl EventType {
    pub(crate) fn of<E: Event>() -> Self {
        Self {
            name: E::NAME,
            sensitive: E::SENSITIVE,
            id: TypeId::of::<E>(),
            rust_name: type_name::<E>(),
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
    let context = || format!("event {:?} cannot be serialized", E::NAME);
    match catch(serialize) {
        Ok(json) => json.map_err(|error| Error::wrap(ErrorKind::Invalid, context(), error)),
        Err(panic) => Err(invalid(format!("{}: {}", context(), panic.message()))),
    }
}

fn decode<E: Event>(json: &str) -> Result<E, Error> {
    let misfit =
        |cause: &str| invalid(format!("the payload does not fit event {:?}: {cause}", E::NAME));
    let explain = |error: serde_json::Error| {
        // Tracking the path slows parsing down, so it is done only to explain a failure.
        let mut again = serde_json::Deserializer::from_str(json);
        let path = serde_path_to_error::deserialize::<_, E>(&mut again).err();
        let path = path.map(|error| error.path().to_string()).filter(|path| path != ".");
        let field = path.map(|path| format!("field `{path}`: ")).unwrap_or_default();
        // serde quotes the value that it refuses.
        if E::SENSITIVE && !error.to_string().starts_with("missing field") {
            return misfit(&format!("{field}the value is not valid"));
        }
        misfit(&format!("{field}{error}")).caused_by(error)
    };
    catch(|| serde_json::from_str(json).map_err(explain))
        .unwrap_or_else(|panic| Err(misfit(panic.message())))
}

pub(crate) fn check_size(payload: &str, max_payload: usize) -> Result<(), Error> {
    match payload.len() {
        size if size <= max_payload => Ok(()),
        size => Err(invalid(format!(
            "the payload has {size} bytes, over the limit of {max_payload} (bus.max_payload)"
        ))),
    }
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
