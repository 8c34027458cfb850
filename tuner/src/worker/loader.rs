//! Loads the CPU's candidates and calls them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;

use anyhow::{Context as _, Error, Result, bail};
use libloading::Library;
use nibblesmith::Context;
use nibblesmith::internal::{self, Panels, Routines, Words};
use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::variant::{Tile, Variant};

use crate::candidate::{Code, FailureKind};
use crate::{builtin, machine};

/// Packs weights and loads candidates for one signature. A worker uses the two only with
/// each other.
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

    pub fn pack(
        &self,
        shape: [usize; 2],
        read: impl Fn(usize, usize, usize, &mut [Words]) + Sync,
    ) -> Result<Panels> {
        Ok(Panels::pack(&self.signature, shape, read)?)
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
    /// `weights` come from the loader that made this.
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
