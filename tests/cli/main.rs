//! The `sidework` command, run as a real process.
#![cfg(feature = "cli")]

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod commands;
mod files;
mod setup;

use std::io::{Seek, Write};
use std::process::{Command, Stdio};

use serde_json::Value;
use support::shop::{Shop, TOKEN};

/// The command, with none of the settings of whoever runs the tests.
fn sidework(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sidework"));
    command.env_clear().args(args).stdin(Stdio::null());
    command
}

impl Shop {
    /// Aimed at the store or broker, or for memory at the service itself.
    fn command(&self, args: &[&str]) -> Command {
        let (mut command, config) = (sidework(args), &self.backend.config);
        command.current_dir(self.backend.folder.path());
        if let Some(url) = &config.rabbitmq.url {
            command.args(["--url", url, "--service", config.rabbitmq.service.as_ref().unwrap()]);
            command.env("SIDEWORK__RABBITMQ__ERROR_QUEUE", &config.rabbitmq.error_queue);
        } else {
            command.env("SIDEWORK_URL", config.store.url.as_ref().unwrap_or(&self.url));
            command.env("SIDEWORK_ADMIN_TOKEN", TOKEN);
        }
        command
    }

    async fn run(&self, code: i32, args: &[&str]) -> Ran {
        run(code, &mut self.command(args)).await
    }

    fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.backend.folder.path().join(file), content).unwrap();
    }
}

/// Dropping it kills the process.
struct Process(std::process::Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Process {
    async fn exit_code(&mut self) -> Option<i32> {
        eventually!(self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

#[derive(Debug)]
struct Ran {
    stdout: String,
    stderr: String,
}

/// Runs a command, which must end with this code.
async fn run(code: i32, command: &mut Command) -> Ran {
    let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    command.stdout(files[0].reopen().unwrap()).stderr(files[1].reopen().unwrap());
    let found = Process(command.spawn().unwrap()).exit_code().await;
    let [stdout, stderr] = files.map(|file| std::fs::read_to_string(file).unwrap());
    let args: Vec<_> = command.get_args().collect();
    assert_eq!(found, Some(code), "{args:?}\n{stdout}{stderr}");
    Ran { stdout, stderr }
}

fn input(text: &str) -> Stdio {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_bytes()).and_then(|()| file.rewind()).unwrap();
    file.into()
}

impl Ran {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Runs of white space count as one space.
    #[track_caller]
    fn says(&self, text: &str) -> &Self {
        let words = self.stdout.split_whitespace().chain(self.stderr.split_whitespace());
        assert!(words.collect::<Vec<_>>().join(" ").contains(text), "no {text:?} in {self:#?}");
        self
    }
}
