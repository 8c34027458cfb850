//! Turns tiles into libraries with `rustc`, keeps them, and loads them.

use std::env::consts::DLL_EXTENSION;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::Result;
use libloading::Library;
use nibblesmith::internal::{Routines, cache};
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::stable_hash;

const FLAGS: &str = "--edition 2024 --crate-type cdylib --crate-name candidates \
                     -C opt-level=3 -C panic=abort -C strip=symbols --cap-lints allow";

pub struct Rustc {
    program: OsString,
    /// What `rustc -vV` prints, which includes the host and the version of LLVM.
    identity: String,
    pub cache: PathBuf,
}

impl Rustc {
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

    pub fn version(&self) -> &str {
        self.identity.lines().next().unwrap_or_default()
    }

    /// Where the library with this source is kept.
    pub fn path(&self, signature: &Signature, source: &str) -> PathBuf {
        let key = stable_hash(&format!("{}{FLAGS}{source}", self.identity));
        self.cache.join(format!("{}_{key:016x}.{DLL_EXTENSION}", signature.label()))
    }

    /// The library that has `tiles`, or else what `rustc` said of them. If it has to be compiled,
    /// `finish` waits for that.
    pub fn library(
        &self,
        signature: &Signature,
        tiles: &[Tile],
        finish: fn(Child) -> Result<ExitStatus>,
    ) -> Result<Result<PathBuf, String>> {
        let source = nibblesmith_templates::library(signature, tiles);
        let library = self.path(signature, &source);
        if cache::read(&library).is_none() {
            fs::create_dir_all(&self.cache)?;
            let scratch = tempfile::tempdir_in(&self.cache)?;
            let name = library.file_name().unwrap_or_default();
            let (input, built) = (scratch.path().join("candidates.rs"), scratch.path().join(name));
            fs::write(&input, source)?;
            let mut rustc = Command::new(&self.program);
            // LLVM's linker takes each `%` in its output's path for a place to put a random digit.
            if built.to_string_lossy().contains('%') {
                rustc.current_dir(&scratch).args(["candidates.rs", "-o"]).arg(name);
            } else {
                rustc.arg(&input).arg("-o").arg(&built);
            }
            let log = scratch.path().join("errors.txt");
            rustc.args(FLAGS.split(' ')).stdin(Stdio::null()).stdout(Stdio::null());
            let status = finish(rustc.stderr(File::create(&log)?).spawn()?)?;
            if !status.success() {
                let errors = fs::read(log)?;
                let errors = String::from_utf8_lossy(&errors);
                return Ok(Err(format!("{errors}rustc ended with {status}")));
            }
            cache::write(&library, &fs::read(built)?)?;
        }
        Ok(Ok(library))
    }
}

/// The routines of one of a library's tiles.
///
/// # Safety
/// [`Rustc::library`] gave `path`.
pub unsafe fn load(path: &OsStr, tile: Tile) -> Result<Routines> {
    // SAFETY: the library was compiled from generated source, which has no initializers.
    let library = unsafe { Library::new(path) }?;
    // The routines point into it, so it is never unloaded.
    let library: &'static Library = Box::leak(Box::new(library));
    // SAFETY: generated libraries export a static `Routines` under each tile's name.
    Ok(unsafe { **library.get::<*const Routines>(tile.to_string().as_str())? })
}
