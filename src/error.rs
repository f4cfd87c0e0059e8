//! The public error.

use std::fmt;
use std::sync::Arc;

use crate::host::ShutdownReport;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in words that name the cause.
///
/// The message is complete by itself. Where the cause is another error, such as sqlx's or lapin's,
/// [`source`](std::error::Error::source) gives it, unless that could hold a password or a payload.
/// `Debug` prints the message too, so an error returned from `main` is readable.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    may_have_been_stored: bool,
    report: Option<Arc<ShutdownReport>>,
}

/// The class of an [`Error`], for callers that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, in a file, the environment or code, is not allowed.
    Config,
    /// The host cannot start as it was put together.
    Setup,
    /// A service failed or panicked.
    Service,
    /// There is no room for the work now.
    Full,
    /// The host is shutting down, or has shut down.
    Closed,
    /// Work with the same unique key is already waiting.
    Duplicate,
    /// No queue, subscriber or event has that name.
    NotFound,
    /// An event or its JSON is malformed or past a limit.
    Invalid,
    /// A job did not succeed.
    Job,
    /// The database or the broker failed, or did not answer in time.
    Store,
    /// The work runs in another process, which has to be asked itself.
    Elsewhere,
}

impl Error {
    /// An error of the application's own, for example from
    /// [`Subscriber::build`](crate::Subscriber::build).
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details {
            kind,
            message,
            source: None,
            may_have_been_stored: false,
            report: None,
        }))
    }

    /// The message is `context`, a colon, and the message of `source`.
    pub(crate) fn wrap(
        kind: ErrorKind,
        context: impl fmt::Display,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self::new(kind, format!("{context}: {source}")).caused_by(source)
    }

    /// The message must already say what `source` does.
    pub(crate) fn caused_by(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Changes the message, and keeps all else.
    pub(crate) fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        self.0.message = reword(&self.0.message);
        self
    }

    pub(crate) fn maybe_stored(mut self, may_have_been_stored: bool) -> Self {
        self.0.may_have_been_stored |= may_have_been_stored;
        self
    }

    /// A name that matches nothing, with the names that there are.
    pub(crate) fn unknown(
        what: &str,
        name: &str,
        known: impl IntoIterator<Item: fmt::Debug>,
    ) -> Self {
        const MOST_NAMES: usize = 30;
        const LONGEST_NAME: usize = 200;
        let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
        let known: Vec<_> = known.into_iter().take(MOST_NAMES).collect();
        Self::new(
            ErrorKind::NotFound,
            format!("unknown {what} {name:?}; the known ones are {known:?}"),
        )
    }

    pub(crate) fn with_report(mut self, report: ShutdownReport) -> Self {
        self.0.report = Some(Arc::new(report));
        self
    }

    /// The report of the shutdown that followed, if [`Builder::run`](crate::Builder::run) returned
    /// this error because a service failed.
    pub fn shutdown_report(&self) -> Option<&ShutdownReport> {
        self.0.report.as_deref()
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the work was refused for lack of room. Trying later may succeed.
    pub fn is_full(&self) -> bool {
        self.0.kind == ErrorKind::Full
    }

    /// Whether the work was refused because the host is shutting down.
    pub fn is_closed(&self) -> bool {
        self.0.kind == ErrorKind::Closed
    }

    /// Whether the work was refused because its unique key is already waiting.
    pub fn is_duplicate(&self) -> bool {
        self.0.kind == ErrorKind::Duplicate
    }

    /// Whether a call that publishes may have stored its event, or some of its events, although it
    /// failed: for example, because the answer to a commit was lost. Publishing again may then
    /// deliver twice. With `false` the call was refused, and nothing was stored.
    pub fn may_have_been_stored(&self) -> bool {
        self.0.may_have_been_stored
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

// The source is only ever read.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}
