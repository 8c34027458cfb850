//! Turns tiles into libraries with `rustc`, and keeps them.

use std::env::consts::DLL_EXTENSION;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nibblesmith::internal::cache;
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::stable_hash;
use rayon::prelude::*;

use super::candidate::{Code, Failure, FailureKind};
use crate::base::console;
use crate::base::machine::clock;
use crate::source::project::Project;

/// Tiles in a library: enough to share the cost of linking, few enough to keep all cores busy.
const BATCH: usize = 4;

const FLAGS: &str = "--edition 2024 --crate-type cdylib --crate-name candidates \
                     -C opt-level=3 -C panic=abort -C strip=symbols --cap-lints allow";

pub struct Compiler {
    program: OsString,
    /// What `rustc -vV` prints, which includes the host and the version of LLVM.
    identity: String,
    cache: PathBuf,
}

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
        let mut program = std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
        // It may have to run in another folder.
        if Path::new(&program).components().count() > 1 {
            program = path::absolute(program).ok()?.into();
        }
        let output = Command::new(&program).arg("-vV").output().ok()?;
        let identity = String::from_utf8_lossy(&output.stdout).into_owned();
        output.status.success().then_some(Self { program, identity, cache })
    }

    pub fn exists() -> bool {
        Self::find(PathBuf::new()).is_some()
    }

    pub fn version(&self) -> &str {
        self.identity.lines().next().unwrap_or_default()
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
            .with_context(|| format!("cannot compile into {}", self.cache.display()))?
            .concat())
    }

    /// Where [`Self::compile_one`] puts the tile with this source.
    pub fn promise(&self, signature: &Signature, source: &str) -> Code {
        Code::Library(self.cache.join(self.file_name(signature, source)).into())
    }

    /// An error that is a [`Failure`] is the tile's.
    pub fn compile_one(&self, signature: &Signature, tile: Tile) -> Result<()> {
        let code = self.library(signature, &[tile]);
        code.with_context(|| format!("cannot compile into {}", self.cache.display()))??;
        Ok(())
    }

    fn file_name(&self, signature: &Signature, source: &str) -> String {
        let key = stable_hash(&format!("{}{FLAGS}{source}", self.identity));
        format!("{}_{key:016x}.{DLL_EXTENSION}", signature.label())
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
        let source = nibblesmith_templates::library(signature, tiles);
        let name = self.file_name(signature, &source);
        let library = self.cache.join(&name);
        if cache::read(&library).is_none() {
            fs::create_dir_all(&self.cache)?;
            let scratch = tempfile::tempdir_in(&self.cache)?;
            let (input, built) = (scratch.path().join("candidates.rs"), scratch.path().join(&name));
            fs::write(&input, source)?;
            let mut rustc = Command::new(&self.program);
            // LLVM's linker takes each `%` in its output's path for a place to put a random digit.
            if built.to_string_lossy().contains('%') {
                rustc.current_dir(&scratch).args(["candidates.rs", "-o", &name]);
            } else {
                rustc.arg(&input).arg("-o").arg(&built);
            }
            let log = scratch.path().join("errors.txt");
            rustc.args(FLAGS.split(' ')).stdin(Stdio::null()).stdout(Stdio::null());
            let status = finish(rustc.stderr(File::create(&log)?).spawn()?)?;
            if !status.success() {
                let errors = fs::read(log)?;
                let detail =
                    format!("{}rustc ended with {status}", String::from_utf8_lossy(&errors));
                return Ok(Err(FailureKind::Compile.because(detail)));
            }
            cache::write(&library, &fs::read(built)?)?;
        }
        Ok(Ok(Code::Library(library.into())))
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
