//! Finds the CPU's kernel for any numerics: in this module, or else through `rustc`.

use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Error, Result, bail};
use nibblesmith::Kernel;
use nibblesmith::internal::{KernelCode, KernelSource, KernelSpec, active_isa, cache};
use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_dsl::ir::tensor::BLOCK;
use nibblesmith_schemes::rustc::{self, Rustc};

use crate::error::Lack;

macro_rules! carry {
    ($($weights:tt)*) => {
        #[derive(Kernel)]
        #[kernel(weights = [$($weights)*], activations = [i8, f32])]
        struct Integer;

        #[derive(Kernel)]
        #[kernel(weights = [$($weights)*], activations = f32)]
        struct Float;
    };
}

#[cfg(feature = "all-kernels")]
carry!(ggml, ik, bonsai, checkpoints, exl3);
#[cfg(not(feature = "all-kernels"))]
carry!(nibblesmith::formats::Q4_0, nibblesmith::formats::Q8_0, nibblesmith::formats::Q4K);

/// Numerics without integer levels get `f32` in place of `i8`, as in a list of modes.
pub fn signature(numerics: &Numerics, activations: &str) -> Result<Signature> {
    let group = if numerics.repeats { BLOCK } else { numerics.block };
    let paired = |mode| Signature::new(numerics.clone(), mode).map_err(Error::msg);
    match activations {
        "i8" => paired(Mode::I8 { group }).or_else(|_| paired(Mode::F32)),
        "f32" => paired(Mode::F32),
        _ => bail!("activations are \"i8\" or \"f32\", not {activations:?}"),
    }
}

/// `scheme` is for errors.
pub fn find(signature: &Signature, scheme: &str) -> Result<&'static KernelSpec> {
    static COMPILED: Mutex<Vec<&KernelSpec>> = Mutex::new(Vec::new());
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let suits = |spec: &&KernelSpec| {
        let theirs = spec.signature();
        theirs.mode() == signature.mode() && theirs.numerics().is_same(signature.numerics())
    };
    let carried = Integer::specs().iter().chain(Float::specs());
    if let Some(spec) = carried.chain(compiled.iter().copied()).find(suits) {
        return Ok(spec);
    }
    let spec = compile(signature, scheme)?;
    compiled.push(spec);
    Ok(spec)
}

fn compile(signature: &Signature, scheme: &str) -> Result<&'static KernelSpec> {
    static SOURCE: KernelSource =
        KernelSource { name: "Linear", package: "nibblesmith", optimized: true, tiling: [&[]; 3] };
    let temporary = tempfile::tempdir()?;
    // A cache that cannot be written only costs time.
    let is_writable = |folder: &PathBuf| {
        fs::create_dir_all(folder).is_ok() && tempfile::tempfile_in(folder).is_ok()
    };
    let folder = cache::folder()?.map(|folder| folder.join("libraries")).filter(is_writable);
    let folder = folder.unwrap_or_else(|| temporary.path().into());
    let lack = |problem: &str| {
        Lack(format!("no built-in CPU kernel has the numerics of {scheme}, and {problem}"))
    };
    let rustc = Rustc::find(folder).ok_or_else(|| {
        lack(
            "`rustc`, which would compile one, was not found; install Rust 1.94 or later, and \
              put it on the PATH or in the variable RUSTC",
        )
    })?;
    let tiles = Space::new(signature, active_isa()?, &Tiling::default()).default_tiles();
    let library = rustc.library(signature, &tiles, |mut child| Ok(child.wait()?));
    let library =
        library.with_context(|| format!("cannot compile into {}", rustc.cache.display()))?;
    let library = library.map_err(|errors| {
        lack(&format!("{} failed on one; it must be 1.94 or later:\n{errors}", rustc.version()))
    })?;
    let load = |&tile: &Tile| {
        // SAFETY: the path is from `Rustc::library`.
        let routines = unsafe { rustc::load(library.as_ref(), tile) }?;
        Ok((&*tile.to_string().leak(), routines))
    };
    let tiles = tiles.iter().map(load).collect::<Result<Vec<_>>>()?.leak();
    let signature = signature.to_string().leak();
    let code = Box::new(KernelCode { signature, lock: "version 1", tiles, gpu_bodies: &[] });
    // SAFETY: each tile's routines were just generated for it and for the signature.
    let spec = unsafe { KernelSpec::of_tensors("declared", None, &SOURCE, Box::leak(code)) };
    Ok(Box::leak(Box::new(spec)))
}
