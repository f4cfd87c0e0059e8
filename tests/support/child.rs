//! Tests that need a process of their own: for signals, stderr, the environment or memory.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};

use super::PATIENCE;

const MARK: &str = "IS_TEST_CHILD";

/// The test binary, run again for the current test alone. Dropping this kills it.
///
/// The child runs the test from its top, plays the first role that it comes to, and exits. So a
/// test that starts several children gives them one role, and tells them apart by variables.
pub(crate) struct Child {
    process: std::process::Child,
    lines: Receiver<String>,
    stdout: String,
    stderr: Option<JoinHandle<String>>,
}

#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) status: ExitStatus,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Child {
    pub(crate) fn spawn(role: impl FnOnce()) -> Self {
        Self::with_env::<&str>(&[], role)
    }

    pub(crate) fn with_env<V: AsRef<OsStr>>(env: &[(&str, V)], role: impl FnOnce()) -> Self {
        if std::env::var_os(MARK).is_some() {
            role();
            std::process::exit(0);
        }
        let mut process = Command::new(std::env::current_exe().unwrap())
            .arg(thread::current().name().expect("a test's thread bears its name"))
            .args(["--exact", "--include-ignored", "--nocapture", "--quiet"])
            .env(MARK, "1")
            .envs(env.iter().map(|(name, value)| (name, value)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, lines) = mpsc::channel();
        let stdout = BufReader::new(process.stdout.take().unwrap());
        thread::spawn(move || stdout.lines().try_for_each(|line| sender.send(line.unwrap())));
        let mut stderr = process.stderr.take().unwrap();
        let stderr = thread::spawn(move || {
            let mut text = String::new();
            stderr.read_to_string(&mut text).unwrap();
            text
        });
        Self { process, lines, stdout: String::new(), stderr: Some(stderr) }
    }

    /// Waits until the child has printed this.
    #[track_caller]
    pub(crate) fn wait_for(&mut self, text: &str) {
        while !self.stdout.contains(text) {
            assert!(self.read_line(), "the child never printed {text:?}: {:#?}", self.finish());
        }
    }

    /// Sends the signal with this name, such as `TERM`.
    pub(crate) fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Lets the child go on from [`Child::wait_for_parent`].
    pub(crate) fn release(&mut self) {
        self.process.stdin.take();
    }

    pub(crate) fn wait_for_parent() {
        std::io::stdin().read_line(&mut String::new()).unwrap();
    }

    #[track_caller]
    pub(crate) fn finish(&mut self) -> Output {
        while self.read_line() {}
        let status = self.process.wait().unwrap();
        let stderr = self.stderr.take().unwrap().join().unwrap();
        Output { status, stdout: self.stdout.clone(), stderr }
    }

    /// Waits for the child, which must exit with status 0.
    #[track_caller]
    pub(crate) fn succeeds(&mut self) -> Output {
        let output = self.finish();
        assert!(output.status.success(), "{}\n{}{}", output.status, output.stdout, output.stderr);
        assert!(!output.stdout.contains("running 0 tests"), "the child did not find its test");
        output
    }

    #[track_caller]
    fn read_line(&mut self) -> bool {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => self.stdout.extend([&line, "\n"]),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => panic!("the child hangs after:\n{}", self.stdout),
        }
        true
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// What `#[tokio::main]` does, with threads to spare on any machine.
pub(crate) fn block_on<T>(main: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(3).enable_all().build().unwrap().block_on(main)
}
