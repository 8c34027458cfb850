//! Where `verify` keeps what it compiles and records. It works from any folder.

use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::db::store::Store;
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::compiler::Compiler;
use crate::target::gpu::{Cubins, Gpu};

pub enum Folder<'a> {
    Project(&'a Project),
    /// In place of a project's folder that cannot be written.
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
            Self::Project(project) => Compiler::for_project(project),
            Self::Temporary(folder) => Ok(Compiler::find(folder.path().into())),
        }
    }

    pub fn cubins(&self, gpu: &Gpu) -> Result<Option<Cubins>> {
        match self {
            Self::Project(project) => Ok(Cubins::new(gpu, &project.cache_folder()?)),
            Self::Temporary(folder) => Ok(Cubins::new(gpu, folder.path())),
        }
    }

    /// The database of `--db`, or else the one in this folder.
    pub fn store(&self, asked: Option<&Path>, backend: Backend) -> Result<Store> {
        match self {
            Self::Project(project) => Store::for_project(project, asked, "verify", backend),
            Self::Temporary(folder) => {
                Store::open(asked.unwrap_or(&folder.path().join("failures.db")), "verify", backend)
            }
        }
    }
}
