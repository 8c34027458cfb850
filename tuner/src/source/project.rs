//! The folder that the tuner was started in, and where its files go.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nibblesmith_dsl::lock::{self, Lock};
use serde::Deserialize;

use crate::base::console;

pub struct Project {
    /// The root of the Cargo workspace, or else the current folder.
    pub root: PathBuf,
    /// The user's workspace. Nibblesmith's own repository does not count as one.
    pub workspace: Option<Workspace>,
    /// Why cargo cannot read the workspace. Only work that needs the crate fails for it.
    pub failure: Option<String>,
    place: Place,
    current: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    NoCrate,
    OwnRepository,
    UsersCrate,
}

/// Part of what `cargo metadata` prints.
#[derive(Deserialize)]
pub struct Workspace {
    pub workspace_root: PathBuf,
    pub target_directory: PathBuf,
    packages: Vec<Package>,
}

#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    pub features: BTreeMap<String, Vec<String>>,
    pub targets: Vec<Target>,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
pub struct Target {
    pub src_path: PathBuf,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
}

impl Project {
    pub fn locate() -> Result<Self> {
        let current = std::env::current_dir().context("cannot read the current folder")?;
        let (root, place) = (current.clone(), Place::NoCrate);
        let mut project = Self { root, workspace: None, failure: None, place, current };
        let Some(root) = likely_root(&project.current) else { return Ok(project) };
        (project.root, project.place) = (root, Place::UsersCrate);
        match Workspace::read() {
            Ok(None) => {}
            Ok(Some(workspace)) => {
                project.root = workspace.workspace_root.clone();
                if workspace.packages.iter().any(|package| package.name == env!("CARGO_PKG_NAME")) {
                    project.place = Place::OwnRepository;
                } else {
                    project.workspace = Some(workspace);
                }
            }
            Err(error) => project.failure = Some(format!("{error:#}")),
        }
        Ok(project)
    }

    /// The folder with the user's source files, even if cargo cannot read it.
    pub fn sources(&self) -> Option<&Path> {
        (self.place == Place::UsersCrate).then_some(&self.root)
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

    /// The folder for compiled candidates.
    pub fn cache_folder(&self) -> Result<PathBuf> {
        Ok(self.state_folder()?.join("cache"))
    }

    /// The lock file for a kernel that the crate in `manifest_folder` derives, or that none does.
    /// One above the workspace may be another project's, so it is never written.
    pub fn lock_path(&self, manifest_folder: Option<&Path>) -> PathBuf {
        let start = manifest_folder.filter(|folder| self.contains(folder)).unwrap_or(&self.current);
        let is_ours = |path: &PathBuf| self.place == Place::NoCrate || self.contains(path);
        Lock::find(start).filter(is_ours).unwrap_or_else(|| self.root.join(lock::FILE_NAME))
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

    /// The members that depend on nibblesmith, also through other members, and the rest.
    pub fn users_and_others(&self) -> (Vec<&Package>, Vec<&Package>) {
        let (mut users, mut others) = (Vec::new(), Vec::from_iter(&self.packages));
        let mut used = vec!["nibblesmith"];
        while let Some(name) = used.pop() {
            for user in others.extract_if(.., |it| it.dependencies.iter().any(|it| it.name == name))
            {
                used.push(&user.name);
                users.push(user);
            }
        }
        (users, others)
    }
}

/// The root of the workspace that `folder` is in, for when cargo cannot say.
fn likely_root(folder: &Path) -> Option<PathBuf> {
    let crates = Vec::from_iter(folder.ancestors().filter(|it| it.join("Cargo.toml").is_file()));
    let is_root = |folder: &&&Path| {
        let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap_or_default();
        manifest.lines().any(|line| line.trim_start().starts_with("[workspace"))
    };
    crates.iter().find(is_root).or(crates.first()).map(|folder| folder.to_path_buf())
}

pub fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or_else(|| OsString::from("cargo")))
}
