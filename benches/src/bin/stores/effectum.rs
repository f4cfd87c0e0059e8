//! Builds and runs the effectum contender, which is a program of its own.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};

use crate::database::Database;
use crate::workload::Workload;

pub fn measure(workload: Workload, database: &Database) -> Result<Vec<f64>> {
    let Database::Sqlite { file, .. } = database else { bail!("effectum runs on SQLite only") };
    let output = Command::new(built_program()?)
        .arg(file)
        .arg(serde_json::to_string(&workload)?)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the effectum program ended with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn built_program() -> Result<&'static Path> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    if let Some(program) = PROGRAM.get() {
        return Ok(program);
    }
    let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("effectum");
    let status = Command::new(env!("CARGO"))
        .args(["build", "--release", "--quiet", "--target-dir", "target"])
        .current_dir(&package)
        .status()?;
    ensure!(status.success(), "the effectum program did not build");
    Ok(PROGRAM.get_or_init(|| package.join("target/release/sidework-benches-effectum")))
}
