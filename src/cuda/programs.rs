//! Getting programs onto the device: when a call first needs one, or all of a model's ahead.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaModule;
use cudarc::nvrtc::Ptx;

use super::Context;
use super::compile::Source;
use super::cubins::{Code, Cubins};
use super::device::failed;
use crate::gpu::{Plan, Target};
use crate::sys::error::ensure;
use crate::sys::pool::Pool;
use crate::sys::settings;
use crate::{Error, Result};

/// Where a context gets its machine code.
pub(super) struct Programs {
    cubins: Cubins,
    compiled: usize,
    dry_run: Option<Needs>,
}

/// What the calls of a dry run would have needed.
#[derive(Default)]
struct Needs {
    /// For each program's name, a plan that has one dispatch of each entry point.
    plans: BTreeMap<String, Plan>,
    scratch_bytes: u64,
}

impl Programs {
    pub fn new(target: &Target) -> Result<Self> {
        let cubins = cubins(target, settings::cache_folder()?.as_deref());
        Ok(Self { cubins, compiled: 0, dry_run: None })
    }

    /// In a dry run, notes what `plan` needs, and says that it must not be launched.
    pub fn defers(&mut self, plan: &Plan) -> bool {
        let Some(needs) = &mut self.dry_run else { return false };
        needs.scratch_bytes = needs.scratch_bytes.max(plan.scratch_bytes);
        let bare = || Plan { dispatches: Vec::new(), ..plan.clone() };
        let known = &mut needs.plans.entry(plan.name().into()).or_insert_with(bare).dispatches;
        for dispatch in &plan.dispatches {
            if known.iter().all(|known| known.entry != dispatch.entry) {
                known.push(dispatch.clone());
            }
        }
        true
    }

    pub fn code<'a>(&mut self, source: impl Into<Source<'a>>) -> Result<Ptx> {
        self.cubins.get(source).map(|code| self.count(code))
    }

    fn count(&mut self, code: Code) -> Ptx {
        self.compiled += usize::from(!code.was_cached);
        Ptx::from_binary(code.image)
    }
}

fn cubins(target: &Target, cache: Option<&Path>) -> Cubins {
    Cubins::new(target.get_compute_capability().expect("the target is CUDA's"), cache)
}

/// Ends a dry run even after a panic, since later calls would silently do nothing.
struct DryRun<'a>(&'a mut Context);

impl Drop for DryRun<'_> {
    fn drop(&mut self) {
        self.0.programs.dry_run = None;
    }
}

impl Context {
    /// Makes a dry run of `calls`, in which this context queues nothing and touches no buffer. Then
    /// it compiles their programs on the shared threads, loads them, and allocates their scratch.
    /// The same calls can afterwards be made without delay, or captured in a graph.
    ///
    /// The number of rows picks the program, so make the calls for each number that you will use.
    /// A call takes microseconds in a dry run.
    ///
    /// ```no_run
    /// # use nibblesmith::cuda::{Context, Packed, cudarc::driver::CudaSlice};
    /// # fn f(gpu: &mut Context, w: &Packed, x: &CudaSlice<f32>, y: &mut CudaSlice<f32>) -> nibblesmith::Result<()> {
    /// let [n, k] = w.as_matmul().shape();
    /// gpu.compile_ahead(|gpu| {
    ///     (1..=512).try_for_each(|m| gpu.matmul(w, &x.slice(..m * k), &mut y.slice_mut(..m * n)))
    /// })
    /// # }
    /// ```
    ///
    /// # Errors
    /// That of `calls`, and as [`matmul`](Self::matmul).
    pub fn compile_ahead<E: From<Error>>(
        &mut self,
        calls: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.is_dry_run() {
            return calls(self);
        }
        self.programs.dry_run = Some(Needs::default());
        let dry_run = DryRun(self);
        calls(dry_run.0)?;
        let needs = dry_run.0.programs.dry_run.take().unwrap_or_default();
        Ok(dry_run.0.provide(&needs)?)
    }

    /// Whether this is inside [`compile_ahead`](Self::compile_ahead). Outputs are not written then,
    /// so a forward pass should leave out its own kernels too.
    pub fn is_dry_run(&self) -> bool {
        self.programs.dry_run.is_some()
    }

    /// Compiles CUDA C++17 of your own, which includes nothing, with the same NVRTC and the same
    /// cache. Its entry points must be `extern "C"`.
    ///
    /// # Errors
    /// If NVRTC is missing or refuses the source; the message then has its log.
    pub fn compile(&mut self, source: &str) -> Result<Arc<CudaModule>> {
        ensure!(!source.contains('\0'), "the source has a NUL");
        let code = self.programs.code(Source { name: "source", text: source, plan: None })?;
        self.stream.context().load_module(code).map_err(failed("loading the compiled source"))
    }

    /// How many programs this context has compiled, because the cache on disk lacked them.
    pub fn programs_compiled(&self) -> usize {
        self.programs.compiled
    }

    fn provide(&mut self, needs: &Needs) -> Result<()> {
        let missing = needs.plans.values().filter(|plan| !self.modules.contains_key(plan.name()));
        let jobs = Vec::from_iter(missing.map(|plan| (plan, OnceLock::new())));
        let cubins = &self.programs.cubins;
        Pool::global().for_each(jobs.len(), &|_, index| {
            let (plan, code) = &jobs[index];
            code.get_or_init(|| cubins.get(*plan));
        });
        for (plan, code) in jobs {
            let code = self.programs.count(code.into_inner().expect("the pool runs every task")?);
            self.load_module(plan.name(), code, true)?;
        }
        // The driver may load a function only when it is first asked for.
        self.stream.context().bind_to_thread().map_err(failed("selecting the device"))?;
        for (name, plan) in &needs.plans {
            let module = &mut self.modules.get_mut(name).expect("loaded above").module;
            for dispatch in &plan.dispatches {
                module.function(dispatch).map_err(failed(&format!("loading {name}")))?;
            }
        }
        self.reserve(needs.scratch_bytes)
    }
}

/// Keeps the context's programs in another cache than the user's.
pub fn use_cache(context: &mut Context, folder: &Path) {
    context.programs.cubins = cubins(context.target(), Some(folder));
}
