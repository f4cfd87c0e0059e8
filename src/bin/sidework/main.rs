//! The `sidework` command. `docs/cli.md` is its manual.
//!
//! Commands speak the admin API, either to a running service or to a router in this process that
//! is attached to a store. So each is written once, and behaves the same on both.

mod args;
mod control;
mod dashboard;
mod exit;
mod failed;
mod output;
mod records;
mod replay;
mod setup;
mod status;
mod target;

use std::process::ExitCode;

use clap::Parser;

use args::{Args, Command, ConfigCommand};
use exit::{CliResult, Code};
use output::Output;
use target::Target;

// Commands block the main thread on files, prompts and HTTP, while the workers serve the store.
#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Args::try_parse() {
        Ok(args) => run(args).await,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(mistake) => {
            mistake.to_string().lines().for_each(output::note);
            Ok(Code::Usage)
        }
    };
    ExitCode::from(outcome.unwrap_or_else(exit::CliError::report) as u8)
}

async fn run(Args { place, json, command }: Args) -> CliResult {
    let output = Output { json };
    let target = Target::new(&place);
    let outcome = match command {
        Command::Status => status::run(&target, output).await,
        Command::Failed(command) => failed::run(&target, output, command).await,
        Command::Replay(args) => replay::run(&target, output, args).await,
        Command::Publish(args) => control::publish(&target, output, args).await,
        Command::Pause { name } => control::set_paused(&target, output, &name, true).await,
        Command::Resume { name } => control::set_paused(&target, output, &name, false).await,
        Command::Retire { name, consent } => control::retire(&target, output, &name, consent).await,
        Command::Migrate => setup::migrate(&place, output).await,
        Command::Config(ConfigCommand::Check { file }) => setup::check(&place, output, file),
        Command::Dashboard { listen } => dashboard::run(&place, output, listen).await,
    };
    target.close().await;
    outcome
}
