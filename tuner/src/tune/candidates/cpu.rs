//! The CPU's candidates: tiles that `rustc` compiles, or that this program carries.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::stable_hash;

use super::CandidatePool;
use crate::base::console;
use crate::carried;
use crate::db::store::Store;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::target::backend::{Backend, Toolchain};
use crate::target::candidate::{Candidate, Code, Failure};
use crate::target::compiler::Compiler;
use crate::target::worker::{CheckSetup, Worker};

/// What the database has as the compiler of a carried tile.
const CARRIED: &str = "menu";

impl CandidatePool<'_> {
    pub(super) fn check_setup(&self, threads: &[usize]) -> CheckSetup {
        let depths = self.wanted.iter().filter_map(|variant| Some(variant.cpu()?.depth));
        let ragged = Size::ragged(self.kernel);
        CheckSetup {
            signature: self.kernel.signature.to_string(),
            deepest: depths.max().unwrap_or(0),
            threads: threads.to_vec(),
            sizes: ragged.into_iter().chain(self.sizes.iter().copied()).collect(),
        }
    }

    fn tiles(&self) -> BTreeSet<Tile> {
        self.wanted.iter().filter_map(|variant| Some(variant.cpu()?.tile)).collect()
    }

    /// Adds the tile's wanted variants. `code` gets the tile's source.
    fn add(
        &mut self,
        compiler: &str,
        tile: Tile,
        code: impl FnOnce(&str) -> Result<Code, Failure>,
    ) {
        // The driver around the tiles is this program's own.
        let build = if cfg!(debug_assertions) { " (debug build)" } else { "" };
        let source = nibblesmith_templates::library(&self.kernel.signature, &[tile]);
        let (source_hash, code) = (format!("{:016x}", stable_hash(&source)), code(&source));
        let variants =
            self.wanted.iter().filter(|variant| variant.cpu().is_some_and(|it| it.tile == tile));
        self.candidates.extend(variants.map(|&variant| Candidate {
            variant,
            source_hash: source_hash.clone(),
            compiler: format!("{compiler}{build}"),
            code: code.clone(),
        }));
    }
}

/// Without `rustc` this adds nothing, since [`fill`] has added the carried tiles already.
pub(super) fn promise(pool: &mut CandidatePool, variant: Variant, toolchain: &Toolchain) {
    if let (Some(variant), Some(rustc)) = (variant.cpu(), &toolchain.rustc) {
        let signature = &pool.kernel.signature;
        pool.add(rustc.version(), variant.tile, |source| Ok(rustc.promise(signature, source)));
    }
}

/// Compiles the wanted variants. Without a compiler, takes those that this program carries.
pub fn fill(pools: &mut [CandidatePool], compiler: Option<&Compiler>) -> Result<()> {
    let Some(compiler) = compiler else { return pools.iter_mut().try_for_each(fill_with_carried) };
    let tiles = pools.iter().flat_map(|pool| {
        let signature = &pool.kernel.signature;
        pool.tiles().into_iter().map(move |tile| (signature, tile))
    });
    let mut codes = compiler.compile(&tiles.collect::<Vec<_>>())?.into_iter();
    for pool in pools {
        for (tile, code) in pool.tiles().into_iter().zip(&mut codes) {
            pool.add(compiler.version(), tile, |_| code);
        }
    }
    Ok(())
}

fn fill_with_carried(pool: &mut CandidatePool) -> Result<()> {
    for tile in pool.tiles() {
        if carried::routines(&pool.kernel.signature, tile).is_some() {
            pool.add(CARRIED, tile, |_| Ok(Code::Carried));
        }
    }
    let name = pool.kernel.title();
    ensure!(
        !pool.candidates.is_empty(),
        "{name} is not compiled into this program, and rustc was not found"
    );
    Ok(())
}

/// Records the candidates that did not compile, and disqualifies those that do not equal the
/// reference at each thread count.
pub fn check(pools: &mut [CandidatePool], threads: &[usize], store: &mut Store) -> Result<()> {
    let count: usize = pools.iter().map(|pool| pool.candidates.len()).sum();
    let bar = console::progress("checking", count as u64);
    for pool in pools {
        let Backend::Cpu(isa) = pool.backend else { continue };
        for candidate in &pool.candidates {
            if let Err(failure) = &candidate.code {
                store.add_failure(pool.kernel, None, candidate, failure)?;
            }
        }
        let mut worker = Worker::for_checks(isa, pool.check_setup(threads));
        for index in 0..pool.candidates.len() {
            let candidate = &pool.candidates[index];
            bar.set_message(format!("{} {}", pool.kernel.title(), candidate.variant));
            if candidate.code.is_ok()
                && let Err(error) = pool.attempt(candidate.variant, || worker.check(candidate))
            {
                pool.disqualify(store, None, candidate.variant, error.downcast()?)?;
            }
            bar.inc(1);
        }
    }
    Ok(())
}
