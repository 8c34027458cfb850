//! Gets code for the variants that a command wants, and checks it.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use anyhow::{Result, ensure};
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::lock::Lock;
use nibblesmith_dsl::stable_hash;

use crate::base::console;
use crate::base::machine::clock;
use crate::db::store::Store;
use crate::problem::convolution::Convolution;
use crate::problem::kernel::Kernel;
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::scheme::builtin;
use crate::target::candidate::{Candidate, Code, Failure, FailureKind};
use crate::target::case::Case;
use crate::target::compiler::Compiler;
use crate::target::gpu::{self, Check, Cubins, Gpu, KernelTrial, Trial};
use crate::target::hardware::Set;
use crate::target::worker::{CheckSetup, Worker};

/// The candidates of one kernel in one set.
pub struct Pool<'a> {
    pub kernel: &'a Kernel,
    pub set: Set<'a>,
    pub wanted: BTreeSet<Variant>,
    /// Problems to check besides the usual ones.
    pub sizes: Vec<Size>,
    /// The wanted variants for which there is code, or a failure in its place.
    pub candidates: Vec<Candidate>,
    /// How each variant of a GPU is checked.
    pub trials: BTreeMap<Variant, KernelTrial>,
    /// Where candidates are checked one at a time, those that have passed.
    pub passed: BTreeSet<Variant>,
}

impl<'a> Pool<'a> {
    pub fn new(
        kernel: &'a Kernel,
        set: Set<'a>,
        wanted: impl IntoIterator<Item = Variant>,
    ) -> Self {
        let wanted = wanted.into_iter().collect();
        let (sizes, candidates, trials, passed) = Default::default();
        Self { kernel, set, wanted, sizes, candidates, trials, passed }
    }

    /// Pools that hold the variants wanted for each case.
    pub fn covering(wanted: &[(&'a Case<'a>, Vec<Variant>)]) -> Vec<Self> {
        let mut pools: Vec<Self> = Vec::new();
        for (case, variants) in wanted {
            match pools.iter_mut().find(|pool| pool.serves(case)) {
                Some(pool) => pool.wanted.extend(variants),
                None => pools.push(Self::new(case.kernel, case.set, variants.iter().copied())),
            }
        }
        pools
    }

    pub fn serves(&self, case: &Case) -> bool {
        ptr::eq(self.kernel, case.kernel) && self.set == case.set
    }

    /// The candidate for `variant`, unless it has failed or there is none.
    pub fn working(&self, variant: Variant) -> Option<&Candidate> {
        self.candidates.iter().find(|found| found.variant == variant && found.code.is_ok())
    }

    pub fn check_setup(&self, threads: &[usize]) -> CheckSetup {
        let depths = self.wanted.iter().filter_map(|variant| Some(variant.cpu()?.depth));
        let ragged =
            self.kernel.is_conv.then(|| Size::Conv(Convolution::ragged(self.kernel.block())));
        CheckSetup {
            signature: self.kernel.signature.to_string(),
            deepest: depths.max().unwrap_or(0),
            threads: threads.to_vec(),
            sizes: ragged.into_iter().chain(self.sizes.iter().copied()).collect(),
        }
    }

    /// Records a failure, and keeps the candidate from running again.
    pub fn disqualify(
        &mut self,
        store: &mut Store,
        case_id: Option<&str>,
        variant: Variant,
        failure: Failure,
    ) -> Result<()> {
        // Waiting for the tile to hang at its other depths too would take long.
        let whole_tile = matches!(failure.kind, FailureKind::Hang);
        let is_hit =
            |other: Variant| other == variant || whole_tile && other.tile() == variant.tile();
        let working = self.candidates.iter_mut().filter(|found| found.code.is_ok());
        for candidate in working.filter(|found| is_hit(found.variant)) {
            store.add_failure(self.kernel, case_id, candidate, &failure)?;
            candidate.code = Err(failure.clone());
        }
        Ok(())
    }

    /// A line for each candidate that has failed.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.candidates.iter().filter_map(|candidate| {
            let failure = candidate.code.as_ref().err()?;
            let (name, mode) = (self.kernel.title(), self.kernel.activations().name());
            Some(format!("{name} {mode}: {} {failure}", candidate.variant))
        })
    }

    /// Whether this program carries every wanted tile.
    pub fn is_on_menu(&self) -> bool {
        self.tiles().into_iter().all(|tile| self.has_on_menu(tile))
    }

    fn has_on_menu(&self, tile: Tile) -> bool {
        builtin::routines(&self.kernel.signature, tile).is_some()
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

    /// Lists the candidates of a case, and leaves compiling and checking them for later. Without a
    /// compiler, a CPU's pool is filled already.
    pub fn promise(
        &mut self,
        case: &Case,
        variants: &[Variant],
        compiler: Option<&Compiler>,
    ) -> Result<()> {
        let (signature, mut gpu_kernel) = (&self.kernel.signature, None);
        for &variant in variants {
            if self.candidates.iter().any(|candidate| candidate.variant == variant) {
                continue;
            }
            clock::time_left()?;
            match (variant, self.set, compiler) {
                (Variant::Cpu(variant), _, Some(compiler)) => {
                    self.add(compiler.version(), variant.tile, |source| {
                        Ok(compiler.promise(signature, source))
                    });
                }
                // It is checked near the first case that could run it.
                (Variant::Gpu(variant), Set::Gpu(gpu, _), _) => {
                    let k = case.shape.k.next_multiple_of(case.kernel.block());
                    let trial = KernelTrial::new(
                        signature,
                        Check::Ragged,
                        variant,
                        Shape { k, ..case.shape },
                    );
                    let kernel =
                        gpu_kernel.get_or_insert_with(|| gpu::kernel(signature, Lock::default()));
                    let plan = trial.plan(kernel, &gpu.target)?;
                    self.candidates.push(gpu_candidate(gpu, &trial, plan.source()));
                    self.trials.insert(Variant::Gpu(variant), trial);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Compiles the wanted variants. Without a compiler, takes those that this program carries.
pub fn fill(pools: &mut [Pool], compiler: Option<&Compiler>) -> Result<()> {
    let Some(compiler) = compiler else { return pools.iter_mut().try_for_each(fill_from_menu) };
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

fn fill_from_menu(pool: &mut Pool) -> Result<()> {
    for tile in pool.tiles() {
        if pool.has_on_menu(tile) {
            pool.add("menu", tile, |_| Ok(Code::Menu));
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
pub fn check(pools: &mut [Pool], threads: &[usize], store: &mut Store) -> Result<()> {
    let count: usize = pools.iter().map(|pool| pool.candidates.len()).sum();
    let bar = console::progress("checking", count as u64);
    for pool in pools {
        let Set::Cpu(isa) = pool.set else { continue };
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
                && let Err(error) = worker.check(candidate)
            {
                pool.disqualify(store, None, candidate.variant, error.downcast()?)?;
            }
            bar.inc(1);
        }
    }
    Ok(())
}

/// [`fill`] and [`check`] for a GPU.
pub fn fill_and_check_on(
    gpu: &Gpu,
    cubins: Option<&Cubins>,
    wanted: &[(&Case, Vec<Variant>)],
    pools: &mut [Pool],
    store: &mut Store,
) -> Result<()> {
    for (case, variants) in wanted {
        let pool = pools.iter_mut().find(|pool| pool.serves(case));
        pool.expect("the pools cover the cases").promise(case, variants, None)?;
    }
    let (mut trials, mut owners) = (Vec::new(), Vec::new());
    for (index, pool) in pools.iter().enumerate() {
        for (variant, trial) in &pool.trials {
            trials.push(Trial::Kernel(trial.clone()));
            owners.push((index, *variant));
        }
    }
    gpu::queue::run(gpu, cubins, &trials, |trial, outcome| {
        let (pool, variant) = owners[trial];
        outcome.or_else(|failure| pools[pool].disqualify(store, None, variant, failure))
    })
}

pub fn gpu_candidate(gpu: &Gpu, trial: &KernelTrial, source: &str) -> Candidate {
    Candidate {
        variant: Variant::Gpu(trial.variant),
        source_hash: format!("{:016x}", stable_hash(source)),
        compiler: gpu.compiler.clone(),
        code: Ok(Code::Gpu),
    }
}
