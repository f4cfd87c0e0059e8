//! Servers of a test's own, on loopback: a scratch PostgreSQL cluster, or PgBouncer.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use crate::support::Backend;

/// Dropping it stops the server, and deletes its files.
pub(crate) struct Server {
    pub(crate) url: String,
    pub(crate) folder: TempDir,
    port: u16,
    /// Neither server runs as root.
    user: Option<u32>,
    process: Option<Child>,
}

impl Server {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let user = (folder.path().metadata().unwrap().uid() == 0).then(|| {
            let id = Command::new("id").args(["-u", "postgres"]).output().unwrap().stdout;
            String::from_utf8(id).unwrap().trim().parse().unwrap()
        });
        chown(folder.path(), user, None).unwrap();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let url = format!("postgres://postgres@127.0.0.1:{port}/postgres");
        Self { url, folder, port, user, process: None }
    }

    /// A cluster that has not started. Its files are in `data`.
    pub(crate) fn cluster() -> Self {
        let server = Self::new();
        let arguments =
            "-D data -U postgres -A trust -E UTF8 --no-locale --no-sync --wal-segsize=1";
        server.run(program("initdb"), arguments);
        server
    }

    /// Starts the cluster, with a limit on the size of each of its files.
    pub(crate) async fn start(&mut self, settings: &str, file_size: &str) {
        let (postgres, port) = (program("postgres"), self.port);
        let postgres = postgres.display();
        let arguments = format!(
            "--fsize={file_size} {postgres} -D data -h 127.0.0.1 -p {port} \
             --unix_socket_directories= --shared_buffers=2MB {settings}"
        );
        self.launch("prlimit", &arguments).await;
    }

    /// PgBouncer in transaction mode, with two connections to the store's database.
    pub(crate) async fn pgbouncer(store: &Backend) -> Self {
        let mut server = Self::new();
        let options = store.postgres();
        let (host, port, user) = (options.get_host(), options.get_port(), options.get_username());
        let password = sqlx::ConnectOptions::to_url_lossy(&options).password().map(str::to_owned);
        let password = password.map(|text| format!("password={text}")).unwrap_or_default();
        let settings = format!(
            "[databases]\npostgres = host={host} port={port} user={user} {password} dbname={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n\
             server_round_robin = 1\nmax_prepared_statements = 200\n",
            options.get_database().unwrap(),
            server.port,
        );
        std::fs::write(server.folder.path().join("pgbouncer.ini"), settings).unwrap();
        server.launch("pgbouncer", "pgbouncer.ini").await;
        server
    }

    /// Runs a program to its end, in the server's folder and as its user.
    pub(crate) fn run(&self, program: impl AsRef<Path>, arguments: &str) {
        let output = self.command(program.as_ref(), arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// Ends the server at once: what it has not written is lost.
    pub(crate) fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            let kill = format!("kill -QUIT {}", process.id());
            Command::new("sh").args(["-c", &kill]).status().unwrap();
            process.wait().unwrap();
        }
    }

    async fn launch(&mut self, program: &str, arguments: &str) {
        let log = self.folder.path().join("log");
        let mut command = self.command(program.as_ref(), arguments);
        command.stdout(Stdio::null()).stderr(std::fs::File::create(&log).unwrap());
        let process = self.process.insert(command.spawn().expect("run .ci/postgres to install it"));
        let options = self.url.parse::<sqlx::postgres::PgConnectOptions>().unwrap();
        let options = options.extra_float_digits(None);
        eventually!({
            let log = std::fs::read_to_string(&log).unwrap();
            assert!(process.try_wait().unwrap().is_none(), "{program} ended:\n{log}");
            PgConnection::connect_with(&options).await.is_ok()
        });
    }

    fn command(&self, program: &Path, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        if let Some(user) = self.user {
            command.uid(user);
        }
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}

/// Debian keeps the server's programs off the path.
fn program(name: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|version| version.path().join("bin").join(name));
    programs.filter(|program| program.exists()).max().unwrap_or_else(|| name.into())
}
