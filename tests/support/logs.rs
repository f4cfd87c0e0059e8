//! The log of one test.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

use tracing::subscriber::DefaultGuard;

thread_local! {
    static CAPTURED: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) };
}

/// One subscriber serves all tests, because tracing caches its interest for the whole process.
pub(super) fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(|| Sink).init());
}

struct Sink;

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        CAPTURED.with_borrow_mut(|log| log.as_mut().map(|log| log.extend(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What this thread logs from now on: on a current-thread runtime, everything.
pub(crate) struct Logs(Option<DefaultGuard>);

impl Logs {
    pub(crate) fn text() -> Self {
        install();
        CAPTURED.set(Some(Vec::new()));
        Self(None)
    }

    pub(crate) fn json() -> Self {
        Self::text();
        let subscriber = tracing_subscriber::fmt().json().with_writer(|| Sink).finish();
        Self(Some(tracing::subscriber::set_default(subscriber)))
    }

    pub(crate) fn all(&self) -> String {
        String::from_utf8(CAPTURED.with_borrow(|log| log.clone().unwrap())).unwrap()
    }

    /// The lines that contain all of these.
    pub(crate) fn lines(&self, parts: &[&str]) -> Vec<String> {
        let matches = |line: &&str| parts.iter().all(|part| line.contains(part));
        self.all().lines().filter(matches).map(str::to_owned).collect()
    }

    /// The only line that contains all of these.
    #[track_caller]
    pub(crate) fn one(&self, parts: &[&str]) -> String {
        let mut lines = self.lines(parts);
        assert_eq!(lines.len(), 1, "expected one line with {parts:?} in:\n{}", self.all());
        lines.remove(0)
    }

    /// The lines that hold failure records.
    pub(crate) fn records(&self) -> Vec<String> {
        self.lines(&["ERROR", "sidework::failure"])
    }
}
