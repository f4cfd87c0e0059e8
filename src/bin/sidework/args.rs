//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use serde::Serialize;
use sidework::EventId;

const EXIT_CODES: &str = "Exit codes: 0 done, 1 done in part or not ready, 2 wrong usage or input, \
    3 out of reach, 4 not found, 5 not confirmed.";

/// See what is stuck in a sidework store, broker or service, find out why, and send it again.
#[derive(Parser)]
#[command(name = "sidework", version, after_help = EXIT_CODES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) place: Place,
    /// Print JSON, for scripts
    #[arg(long, global = true, help_heading = "Output")]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Where")]
pub(crate) struct Place {
    /// sqlite://, postgres://, amqp://, or the http(s):// address of a service's dashboard
    #[arg(long, short, global = true, env = "SIDEWORK_URL", hide_env_values = true)]
    pub(crate) url: Option<String>,
    /// The application's configuration, which names its store or broker
    #[arg(long, short, global = true, env = "SIDEWORK_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// The service's name on RabbitMQ
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) service: Option<String>,
    /// A file that holds the admin token [default: the variable SIDEWORK_ADMIN_TOKEN]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) token_file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show every subscriber's backlog, the schedules, and the commonest errors
    Status,
    /// List, show, replay, discard or export dead letters
    #[command(subcommand)]
    Failed(FailedCommand),
    /// Publish the failure records in a JSON Lines file or a log
    Replay(Replay),
    /// Publish one event
    Publish(Publish),
    /// Start no more work of a subscriber, schedule or queue
    Pause {
        /// Its name
        name: String,
    },
    /// Undo a pause
    Resume {
        /// The name of the subscriber, schedule or queue
        name: String,
    },
    /// Give a subscriber no more events, and turn its backlog into dead letters
    Retire {
        /// Its name
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Create the store's tables, or bring them up to date
    Migrate,
    /// Work with a configuration file
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Serve the dashboard for a store or broker
    Dashboard {
        /// Where to listen
        #[arg(long, default_value = "127.0.0.1:7420", value_name = "ADDRESS")]
        listen: SocketAddr,
    },
}

#[derive(Subcommand)]
pub(crate) enum ConfigCommand {
    /// Check a file and the SIDEWORK__* variables, without connecting to anything
    Check {
        /// The file [default: that of --config]
        file: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
pub(crate) enum FailedCommand {
    /// List dead letters, newest first
    List {
        #[command(flatten)]
        search: Search,
        /// The most to list
        #[arg(long, short = 'n', default_value_t = 20)]
        limit: usize,
        /// Count them by subscriber and error instead
        #[arg(long)]
        groups: bool,
    },
    /// Show an event's dead letters in full
    Show {
        /// The event's id
        id: EventId,
        /// Only that of this subscriber
        #[arg(long, value_name = "NAME")]
        subscriber: Option<String>,
    },
    /// Send dead letters to their subscribers again
    Replay(Bulk),
    /// Delete dead letters
    Discard(Bulk),
    /// Write dead letters as JSON Lines, newest first
    Export {
        #[command(flatten)]
        search: Search,
        /// A new file to write [default: standard output]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

/// Serializes as a filter of the admin API.
#[derive(clap::Args, Clone, Default, PartialEq, Serialize)]
pub(crate) struct Search {
    /// Only those of this subscriber
    #[arg(long, value_name = "NAME")]
    pub(crate) subscriber: Option<String>,
    /// Only those of this event type
    #[arg(long, value_name = "NAME")]
    event: Option<String>,
    /// Only those of this error group, as `failed list --groups` prints it
    #[arg(long, value_name = "ERROR")]
    group: Option<String>,
    /// Only those whose error or payload contains this, in this letter case
    #[arg(long = "containing", value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    text: Option<String>,
    /// Only the one that `failed show` prints with this cursor, where several share an id
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    cursor: Option<String>,
    #[arg(skip)]
    id: Option<EventId>,
    /// The cursor of the newest dead letter that may be changed.
    #[arg(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) until: Option<String>,
}

impl Search {
    pub(crate) fn with_id(self, id: EventId) -> Self {
        Self { id: Some(id), ..self }
    }

    pub(crate) fn one(id: EventId, subscriber: Option<String>) -> Self {
        Self { id: Some(id), subscriber, ..Self::default() }
    }
}

#[derive(clap::Args)]
pub(crate) struct Bulk {
    /// The ids of events
    #[arg(value_name = "ID")]
    pub(crate) ids: Vec<EventId>,
    #[command(flatten)]
    pub(crate) search: Search,
    /// Every dead letter
    #[arg(long, conflicts_with_all = ["ids", "Search"])]
    pub(crate) all: bool,
    #[command(flatten)]
    pub(crate) consent: Consent,
}

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Consent {
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub(crate) yes: bool,
}

#[derive(clap::Args)]
pub(crate) struct Replay {
    /// The file, or - for standard input
    pub(crate) file: PathBuf,
    /// What the file is [default: judged by its first lines]
    #[arg(long)]
    pub(crate) format: Option<Format>,
    #[command(flatten)]
    pub(crate) consent: Consent,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    /// A record on every line
    Jsonl,
    /// A text or JSON log, whose other lines are passed over
    Log,
}

#[derive(clap::Args)]
pub(crate) struct Publish {
    /// The event's name
    pub(crate) event: String,
    /// Its JSON, or - to read that from standard input
    #[arg(allow_negative_numbers = true)]
    pub(crate) payload: String,
    /// Only to this subscriber
    #[arg(long, value_name = "NAME")]
    pub(crate) subscriber: Option<String>,
    /// Its ordering key
    #[arg(long)]
    pub(crate) key: Option<String>,
}
