//! Loads the CPU's candidates and calls them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context as _, Error, Result, bail};
use nibblesmith::Context;
use nibblesmith::internal::Routines;
use nibblesmith_check::cpu::Runner;
use nibblesmith_dsl::cpu::variant::{Tile, Variant};
use nibblesmith_dsl::ir::signature::Signature;

use crate::base::machine;
use crate::carried;
use crate::scheme::rustc;
use crate::target::candidate::{Code, FailureKind};

/// Loads candidates for one signature. A worker uses them only with weights packed for that.
pub struct Loader {
    signature: Signature,
    routines: HashMap<Tile, Routines>,
    context: Context,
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
            Entry::Vacant(vacant) => *vacant.insert(match code {
                Code::Carried => carried::routines(&self.signature, tile)
                    .with_context(|| format!("{tile} is not compiled into this program"))?,
                // SAFETY: the tuner compiled this library.
                Code::Library(path) => unsafe { rustc::load(path, tile) }.map_err(|error| {
                    FailureKind::Load.because(format!("{}: {error:#}", path.display()))
                })?,
                Code::Gpu => bail!("{tile} is not a GPU's"),
            }),
        };
        if self.context.threads() != threads {
            self.context = Context::with_threads(threads)?;
        }
        // SAFETY: the CPU has the set. The routines were generated for this tile and for the
        // loader's signature, with which a worker packs all its weights. A faulty generator can
        // harm only this process, which exists to take that risk.
        Ok(unsafe { Runner::new(&mut self.context, variant, routines) })
    }
}
