//! Loads the CPU's candidates and calls them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;

use anyhow::{Context as _, Error, Result, bail};
use libloading::Library;
use nibblesmith::Context;
use nibblesmith::internal::{self, Panels, Routines, conv};
use nibblesmith_dsl::cpu::variant::{Tile, Variant};
use nibblesmith_dsl::ir::signature::Signature;

use super::packed::{Input, Packed};
use crate::base::machine;
use crate::scheme::builtin;
use crate::target::candidate::{Code, FailureKind};

/// Loads candidates for one signature. A worker uses them only with weights packed for that.
pub struct Loader {
    signature: Signature,
    routines: HashMap<Tile, Routines>,
    context: Context,
}

/// A candidate that this CPU can run, on a chosen number of threads.
pub struct Runner<'a> {
    pub variant: Variant,
    routines: Routines,
    context: &'a mut Context,
}

impl Loader {
    pub fn new(signature: &str) -> Result<Self> {
        let signature = signature.parse().map_err(Error::msg)?;
        Ok(Self { signature, routines: HashMap::new(), context: Context::with_threads(1)? })
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    pub fn runner(&mut self, variant: &str, code: &Code, threads: usize) -> Result<Runner<'_>> {
        let variant: Variant = variant.parse().map_err(Error::msg)?;
        let tile = variant.tile;
        if let Some(obstacle) = machine::obstacle(tile.isa) {
            bail!("cannot run {tile}: {obstacle}");
        }
        let routines = match self.routines.entry(tile) {
            Entry::Occupied(loaded) => *loaded.get(),
            Entry::Vacant(slot) => *slot.insert(match code {
                Code::Menu => builtin::routines(&self.signature, tile)
                    .with_context(|| format!("{tile} is not on the menu"))?,
                Code::Library(path) => load(path, tile).map_err(|error| {
                    FailureKind::Load.because(format!("{}: {error:#}", path.display()))
                })?,
                Code::Gpu => bail!("{tile} is not a GPU's"),
            }),
        };
        if self.context.threads() != threads {
            self.context = Context::with_threads(threads)?;
        }
        Ok(Runner { variant, routines, context: &mut self.context })
    }
}

impl Runner<'_> {
    pub fn run(&mut self, weights: &Packed, x: &Input, y: &mut [f32]) -> Result<()> {
        let (weights, geometry) = match weights {
            Packed::Matmul(panels) => return self.matmul(panels, &x.floats, y),
            Packed::Conv(conv) => &**conv,
        };
        let Self { context, variant, routines } = self;
        // SAFETY: as for a matmul.
        Ok(unsafe {
            match &x.codes {
                Some(codes) => conv::run(context, weights, geometry, *variant, routines, codes, y),
                None => conv::run(context, weights, geometry, *variant, routines, &x.floats, y),
            }
        }?)
    }

    /// `weights` were packed for the loader's signature.
    pub fn matmul(&mut self, weights: &Panels, x: &[f32], y: &mut [f32]) -> Result<()> {
        // SAFETY: the routines were generated for this tile and for the loader's signature, with
        // which the weights were packed, and `Loader::runner` checked that the CPU has the set.
        // A faulty generator can harm only this process, which exists to take that risk.
        Ok(unsafe { internal::run(self.context, weights, self.variant, &self.routines, x, y) }?)
    }
}

fn load(path: &OsStr, tile: Tile) -> Result<Routines> {
    // SAFETY: the tuner compiled this library from generated source, which has no initializers.
    let library = unsafe { Library::new(path) }?;
    // The routines point into it, so it is never unloaded.
    let library: &'static Library = Box::leak(Box::new(library));
    // SAFETY: generated libraries export a static `Routines` under each tile's name.
    Ok(unsafe { **library.get::<*const Routines>(tile.to_string().as_str())? })
}
