//! The public error.

use std::fmt;
use std::sync::Arc;

use crate::host::ShutdownReport;

/// What went wrong, in words that name the cause.
///
/// No message holds a password from the configuration. `Debug` prints the message too, so an
/// error returned from `main` is readable.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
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
    /// An error of the application's own, for example from [`Subscriber::build`](crate::Subscriber::build).
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), report: None }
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

    pub(crate) fn with_report(self, report: ShutdownReport) -> Self {
        Self { report: Some(Arc::new(report)), ..self }
    }

    /// The report of the shutdown that followed, if [`Builder::run`](crate::Builder::run) returned
    /// this error because a service failed.
    pub fn shutdown_report(&self) -> Option<&ShutdownReport> {
        self.report.as_deref()
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the work was refused for lack of room. Trying later may succeed.
    pub fn is_full(&self) -> bool {
        self.kind == ErrorKind::Full
    }

    /// Whether the work was refused because the host is shutting down.
    pub fn is_closed(&self) -> bool {
        self.kind == ErrorKind::Closed
    }

    /// Whether the work was refused because its unique key is already waiting.
    pub fn is_duplicate(&self) -> bool {
        self.kind == ErrorKind::Duplicate
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}
