//! RabbitMQ nodes that a test or the soak test may stop, run by `.ci/rabbitmq-nodes`.

#![allow(dead_code, reason = "the soak test uses a part of this")]

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Version {
    /// Debian's is 3.10.
    System,
    /// 4.2.
    CondaForge,
}

/// Dropping this kills them. They are counted from 1.
pub(crate) struct Nodes {
    folder: TempDir,
    pub(crate) urls: Vec<String>,
}

impl Nodes {
    /// `prepare` may put the script's optional files into the folder.
    pub(crate) fn start(version: Version, count: usize, prepare: impl FnOnce(&Path)) -> Self {
        let mut nodes = Self { folder: TempDir::new().unwrap(), urls: Vec::new() };
        // The broker's own timers, from minutes down to what a test can wait for.
        let timers = "[{rabbit, [{channel_tick_interval, 200}, \
            {dead_letter_worker_publisher_confirm_timeout, 3000}]}].";
        std::fs::write(nodes.path().join("advanced.config"), timers).unwrap();
        prepare(nodes.path());
        let mut start = nodes.script("start");
        start.env("RABBITMQ", if version == Version::System { "system" } else { "" });
        nodes.urls = run(start.arg(count.to_string())).lines().map(str::to_owned).collect();
        nodes
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// `signal` is `TERM` or `KILL`.
    pub(crate) fn halt(&self, node: usize, signal: &str) {
        run(self.script("halt").arg(node.to_string()).arg(signal));
    }

    pub(crate) fn boot(&self, node: usize) {
        run(self.script("boot").arg(node.to_string()));
    }

    /// Runs `rabbitmqctl` on the first node.
    pub(crate) fn control(&self, arguments: &[&str]) -> String {
        run(self.script("ctl").arg("1").args(arguments))
    }

    fn script(&self, command: &str) -> Command {
        let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
        let script = folders.map(|it| it.join(".ci/rabbitmq-nodes")).find(|it| it.exists());
        let mut script = Command::new(script.expect("this needs a checkout"));
        script.arg(command).arg(self.path());
        script
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        let _ = self.script("stop").output();
    }
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
