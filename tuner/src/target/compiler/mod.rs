//! Compiles candidates in batches, until the deadline.

use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::ir::signature::Signature;
use rayon::prelude::*;

use super::candidate::{Code, Failure, FailureKind};
use crate::base::console;
use crate::base::machine::clock;
use crate::scheme::rustc::Rustc;
use crate::source::project::Project;

/// Tiles in a library: enough to share the cost of linking, few enough to keep all cores busy.
const BATCH: usize = 4;

pub struct Compiler(Rustc);

impl Compiler {
    /// `None`, and a note, on a machine without `rustc`.
    pub fn for_project(project: &Project) -> Result<Option<Self>> {
        let compiler = Self::find(project.cache_folder()?);
        if compiler.is_none() {
            console::note("note: rustc was not found, so only this program's own tiles can run");
        }
        Ok(compiler)
    }

    /// The compiler that cargo would use, if there is one.
    pub fn find(cache: PathBuf) -> Option<Self> {
        Rustc::find(cache).map(Self)
    }

    pub fn exists() -> bool {
        Self::find(PathBuf::new()).is_some()
    }

    pub fn version(&self) -> &str {
        self.0.version()
    }

    /// The code of each tile, in order. Neighbours with one signature and set share a batch.
    pub fn compile(&self, tiles: &[(&Signature, Tile)]) -> Result<Vec<Result<Code, Failure>>> {
        let bar = console::progress("compiling", tiles.len() as u64);
        let alike = tiles.chunk_by(|a, b| a.0 == b.0 && a.1.isa == b.1.isa);
        let batches: Vec<_> = alike.flat_map(|tiles| tiles.chunks(BATCH)).collect();
        let compiled = batches.into_par_iter().with_max_len(1).map(|batch| {
            let tiles: Vec<Tile> = batch.iter().map(|(_, tile)| *tile).collect();
            let codes = self.batch(batch[0].0, &tiles);
            bar.inc(batch.len() as u64);
            codes
        });
        let compiled: Result<Vec<_>> = compiled.collect();
        Ok(compiled
            .with_context(|| format!("cannot compile into {}", self.0.cache.display()))?
            .concat())
    }

    /// Where [`Self::compile_one`] puts the tile with this source.
    pub fn promise(&self, signature: &Signature, source: &str) -> Code {
        Code::Library(self.0.path(signature, source).into())
    }

    /// An error that is a [`Failure`] is the tile's.
    pub fn compile_one(&self, signature: &Signature, tile: Tile) -> Result<()> {
        let code = self.library(signature, &[tile]);
        code.with_context(|| format!("cannot compile into {}", self.0.cache.display()))??;
        Ok(())
    }

    fn batch(&self, signature: &Signature, tiles: &[Tile]) -> Result<Vec<Result<Code, Failure>>> {
        match self.library(signature, tiles)? {
            // One bad tile must not take its batch with it.
            Err(_) if tiles.len() > 1 => {
                tiles.iter().map(|tile| self.library(signature, &[*tile])).collect()
            }
            code => Ok(vec![code; tiles.len()]),
        }
    }

    fn library(&self, signature: &Signature, tiles: &[Tile]) -> Result<Result<Code, Failure>> {
        let library = self.0.library(signature, tiles, finish)?;
        let code = library.map(|path| Code::Library(path.into()));
        Ok(code.map_err(|detail| FailureKind::Compile.because(detail)))
    }
}

/// Waits for the process, but ends it at the deadline.
fn finish(mut child: Child) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if let Err(late) = clock::time_left() {
            // These fail only if it is already gone.
            let _ = child.kill();
            let _ = child.wait();
            return Err(late.into());
        }
        thread::sleep(Duration::from_millis(5));
    }
}
