//! How a command ends.

use std::fmt::Display;
use std::io;

use sidework::ErrorKind;

use crate::output;

/// The exit codes. Scripts rely on the numbers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Code {
    Done = 0,
    Partial = 1,
    Usage = 2,
    Unreachable = 3,
    NotFound = 4,
    Unconfirmed = 5,
}

pub(crate) type CliResult<T = Code> = Result<T, CliError>;

pub(crate) struct CliError {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl Code {
    pub(crate) fn because(self, message: impl Display) -> CliError {
        CliError { code: self, message: message.to_string() }
    }

    pub(crate) fn done_if(is_complete: bool) -> Self {
        if is_complete { Self::Done } else { Self::Partial }
    }
}

impl CliError {
    pub(crate) fn report(self) -> Code {
        if self.code != Code::Done {
            output::note(&format!("error: {}", self.message));
        }
        self.code
    }
}

impl From<sidework::Error> for CliError {
    fn from(error: sidework::Error) -> Self {
        match error.kind() {
            ErrorKind::Config | ErrorKind::Setup | ErrorKind::Invalid => Code::Usage,
            ErrorKind::NotFound => Code::NotFound,
            _ => Code::Unreachable,
        }
        .because(error)
    }
}

/// An error in writing the output.
impl From<io::Error> for CliError {
    fn from(error: io::Error) -> Self {
        // The reader, such as `head`, has all that it wants.
        let code = Code::done_if(error.kind() == io::ErrorKind::BrokenPipe);
        code.because(format!("cannot write the output: {error}"))
    }
}
