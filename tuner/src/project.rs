//! The folder that the tuner was started in, and where its files go.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nibblesmith_dsl::lock::{self, Lock};
use serde::Deserialize;

use crate::compiler::Compiler;
use crate::console;
use crate::gpu::{Cubins, Gpu};
use crate::hardware::Hardware;
use crate::store::Store;

pub struct Project {
    /// The root of the Cargo workspace, or else the current folder.
    pub root: PathBuf,
    /// The user's workspace. Nibblesmith's own repository does not count as one.
    pub workspace: Option<Workspace>,
    current: PathBuf,
}

/// Part of what `cargo metadata` prints.
#[derive(Deserialize)]
pub struct Workspace {
    workspace_root: PathBuf,
    pub target_directory: PathBuf,
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    #[serde(default)]
    dependencies: Vec<Package>,
}

impl Project {
    pub fn locate() -> Result<Self> {
        let current = std::env::current_dir().context("cannot read the current folder")?;
        let in_crate = current.ancestors().any(|folder| folder.join("Cargo.toml").is_file());
        let workspace = if in_crate { Workspace::read()? } else { None };
        let root = workspace.as_ref().map_or(&current, |found| &found.workspace_root).clone();
        let is_ours = |package: &Package| package.name == env!("CARGO_PKG_NAME");
        let workspace = workspace.filter(|found| !found.packages.iter().any(is_ours));
        Ok(Self { root, workspace, current })
    }

    /// The folder for the database, the plots and compiled candidates, which this creates.
    pub fn state_folder(&self) -> Result<PathBuf> {
        let folder = self.root.join(".nibblesmith");
        if !folder.is_dir() {
            fs::create_dir_all(&folder)
                .and_then(|()| fs::write(folder.join(".gitignore"), "*\n"))
                .with_context(|| format!("cannot create {}", folder.display()))?;
        }
        Ok(folder)
    }

    /// Whether the state folder exists, or can be made, and takes files.
    pub fn is_writable(&self) -> bool {
        self.state_folder().is_ok_and(|folder| tempfile::tempfile_in(folder).is_ok())
    }

    pub fn cubins(&self, gpu: &Gpu) -> Result<Option<Cubins>> {
        Ok(Cubins::new(gpu, &self.state_folder()?.join("cache")))
    }

    /// The database of `--db`, or else the usual one, with a run of `command` started.
    pub fn store(&self, asked: Option<&Path>, command: &str, hardware: &Hardware) -> Result<Store> {
        match asked {
            Some(path) => Store::open(path, command, hardware),
            None => Store::open(&self.state_folder()?.join("measurements.db"), command, hardware),
        }
    }

    /// `None`, and a note, on a machine without `rustc`.
    pub fn compiler(&self) -> Result<Option<Compiler>> {
        let compiler = Compiler::find(self.state_folder()?.join("cache"));
        if compiler.is_none() {
            console::note("note: rustc was not found, so only this program's own tiles can run");
        }
        Ok(compiler)
    }

    /// The lock file for a kernel that the crate in `manifest_folder` derives, or that none does.
    pub fn lock_path(&self, manifest_folder: Option<&Path>) -> PathBuf {
        let start = manifest_folder.filter(|folder| self.contains(folder)).unwrap_or(&self.current);
        Lock::find(start).unwrap_or_else(|| self.root.join(lock::FILE_NAME))
    }

    /// `path` as the user would type it here.
    pub fn shorten<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.current).unwrap_or(path)
    }

    pub fn contains(&self, path: &Path) -> bool {
        path.starts_with(&self.root)
    }
}

impl Workspace {
    /// `None` on a machine without cargo.
    fn read() -> Result<Option<Self>> {
        let output = match cargo().args(["metadata", "--no-deps", "--format-version=1"]).output() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                console::note("note: cargo was not found, so this crate's kernels are unknown");
                return Ok(None);
            }
            output => output.context("cannot run cargo")?,
        };
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "cargo cannot read this crate:\n{}", errors.trim_end());
        serde_json::from_slice(&output.stdout).context("cannot read the output of `cargo metadata`")
    }

    pub fn depends_on_nibblesmith(&self) -> bool {
        let mut dependencies = self.packages.iter().flat_map(|package| &package.dependencies);
        dependencies.any(|dependency| dependency.name == "nibblesmith")
    }
}

pub fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or_else(|| OsString::from("cargo")))
}
