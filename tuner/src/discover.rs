//! Learns a workspace's kernels from their derives, by running `cargo check`.

use std::fs;
use std::io::{self, IsTerminal};

use anyhow::{Context, Error, Result, ensure};
use nibblesmith_dsl::description::{self, Description};

use crate::project::{self, Workspace};

pub fn descriptions(workspace: &Workspace) -> Result<Vec<Description>> {
    // A new folder is a new value of the variable, which makes cargo expand the derives again.
    let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
    let mut check = project::cargo();
    check.args(["check", "--workspace", "--all-targets", "--target-dir"]);
    // Apart from the user's builds, which the variable would otherwise invalidate.
    check.arg(workspace.target_directory.join("nibblesmith"));
    if !io::stderr().is_terminal() {
        check.arg("--quiet");
    }
    check.env(description::VARIABLE, folder.path()).stdout(io::stderr());
    let status = check.status().context("cannot run cargo")?;
    ensure!(status.success(), "`cargo check` failed, so this crate's kernels are unknown");

    let mut found = Vec::new();
    for file in fs::read_dir(folder.path())? {
        let text = fs::read_to_string(file?.path())?;
        found.push(text.parse::<Description>().map_err(Error::msg)?);
    }
    found.sort_by_cached_key(ToString::to_string);
    found.dedup();
    Ok(found)
}
