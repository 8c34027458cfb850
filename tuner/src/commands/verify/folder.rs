//! Where `verify` keeps what it compiles and records. It works from any folder.

use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::compiler::Compiler;
use crate::gpu::{Cubins, Gpu};
use crate::hardware::Hardware;
use crate::project::Project;
use crate::store::Store;

pub enum Folder<'a> {
    Project(&'a Project),
    /// In place of a project's that cannot be written.
    Temporary(TempDir),
}

impl<'a> Folder<'a> {
    pub fn open(project: &'a Project) -> Result<Self> {
        if project.is_writable() {
            return Ok(Self::Project(project));
        }
        tempfile::tempdir().map(Self::Temporary).context("cannot create a temporary folder")
    }

    pub fn compiler(&self) -> Result<Option<Compiler>> {
        match self {
            Self::Project(project) => project.compiler(),
            Self::Temporary(folder) => Ok(Compiler::find(folder.path().into())),
        }
    }

    pub fn cubins(&self, gpu: &Gpu) -> Result<Option<Cubins>> {
        match self {
            Self::Project(project) => project.cubins(gpu),
            Self::Temporary(folder) => Ok(Cubins::new(gpu, folder.path())),
        }
    }

    /// The database of `--db`, or else its own.
    pub fn store(&self, asked: Option<&Path>, hardware: &Hardware) -> Result<Store> {
        match self {
            Self::Project(project) => project.store(asked, "verify", hardware),
            Self::Temporary(folder) => {
                Store::open(asked.unwrap_or(&folder.path().join("failures.db")), "verify", hardware)
            }
        }
    }
}
