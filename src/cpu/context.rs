//! The threads and scratch memory of matmul calls.

use std::cell::RefCell;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use nibblesmith_dsl::cpu::variant;

use super::driver::source::Input;
use super::driver::work::WorkingSet;
use super::driver::{Output, Plan};
use super::experts::Route;
use super::panels::Panels;
use super::unpack::Unpacker;
use crate::spec::Routines;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::pool::{MAX_THREADS, Pool, SPINNING_SHARE, UserPool};
use crate::values::affine::internal::Codec;
use crate::values::rows::Geometry;
use crate::{Element, Epilogue, Packed, Result, Rows, RowsMut, Variant};

/// Threads and scratch memory. A call allocates only when a shape grows.
///
/// [`Packed::matmul`] uses a context of its own for each calling thread. Make one to choose the
/// number of threads, to pass rows with gaps or of two types, or to decide when the scratch is freed.
///
/// ```
/// use nibblesmith::{Context, Kernel, Rows, RowsMut, formats::Q8_0};
///
/// #[derive(Kernel)]
/// #[kernel(weights = Q8_0)]
/// struct Linear;
///
/// // One block: the scale 1.0 as an `f16`, then 32 codes of 2.
/// let w = Linear::pack(&[&[0x00, 0x3c][..], &[2; 32]].concat(), [1, 32])?;
/// let (x, mut y) = ([1.0; 80], [0.0; 4]);
/// let mut context = Context::with_threads(2)?;
/// context.matmul(&w, Rows::strided(&x, 2, 40), RowsMut::strided(&mut y, 2, 2))?;
/// assert_eq!(y, [64.0, 0.0, 64.0, 0.0]);
/// # Ok::<(), nibblesmith::Error>(())
/// ```
pub struct Context {
    pool: Arc<Pool>,
    scratch: Vec<u8>,
    pub(crate) recent: WorkingSet,
    pub(crate) unpacker: Unpacker,
    pub(crate) routes: Vec<Route>,
    /// The outputs of a gated product's gate.
    pub(crate) gates: Vec<f32>,
}

impl Context {
    /// A context on the process's shared threads: one for each processor, or as many as
    /// `NIBBLESMITH_THREADS` says. A call that finds them busy computes on its own thread.
    /// [`use_pool`](crate::use_pool) puts a pool of yours in their place.
    pub fn new() -> Self {
        Self::on(Pool::global().clone())
    }

    fn on(pool: Arc<Pool>) -> Self {
        Self {
            pool,
            scratch: Vec::new(),
            recent: WorkingSet::default(),
            unpacker: Unpacker::default(),
            routes: Vec::new(),
            gates: Vec::new(),
        }
    }

    /// A context with threads of its own. The calling thread is one of them.
    ///
    /// # Errors
    /// Unless `threads` is from 1 to 1024 and the system grants that many.
    pub fn with_threads(threads: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            "a context has 1 to {MAX_THREADS} threads, not {threads}"
        );
        let pool = Pool::new(threads);
        ensure!(
            pool.threads() == threads,
            OutOfMemory,
            "the system granted only {} of {threads} threads",
            pool.threads()
        );
        Ok(Self::on(Arc::new(pool)))
    }

    /// The most threads that a call uses.
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// The variant that this context runs for `m` rows of activations.
    pub fn variant(&self, w: &Packed, m: usize) -> Variant {
        w.selector.select(m, self.threads())
    }

    /// Like [`Packed::matmul`], on slices or on [`Rows`] and [`RowsMut`]. `x` and `y` may have
    /// different types, and be [codes](crate::affine::Affine::view).
    pub fn matmul<'a, X: Element, Y: Element>(
        &mut self,
        w: &Packed,
        x: impl Into<Rows<'a, X>>,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        self.matmul_with(w, x, (), y)
    }

    /// Like [`Packed::matmul_with`], on slices or on [`Rows`] and [`RowsMut`].
    pub fn matmul_with<'a, X: Element, Y: Element>(
        &mut self,
        w: &Packed,
        x: impl Into<Rows<'a, X>>,
        epilogue: impl Epilogue,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        let geometry = Geometry::new(&x, &y, w.shape())?;
        let plan = w.plan(geometry.m, self.threads());
        self.run(&plan, geometry, x.source(geometry.x_stride, w.panels.k)?, y, &epilogue)
    }

    /// Calls `task` once with each item, on this context's threads. It is for the work between two
    /// products, such as attention, where a second pool would compete with this one.
    ///
    /// ```
    /// let mut heads = [1.0, 2.0, 3.0, 4.0];
    /// nibblesmith::Context::new().for_each(heads.chunks_mut(2), |head| head.reverse());
    /// assert_eq!(heads, [2.0, 1.0, 4.0, 3.0]);
    /// ```
    ///
    /// # Panics
    /// If a task does, with that task's payload, once no other is running.
    pub fn for_each<I>(&self, items: I, task: impl Fn(I::Item) + Sync)
    where
        I: IntoIterator<IntoIter: ExactSizeIterator + Send>,
    {
        let items = items.into_iter();
        let (count, items) = (items.len(), Mutex::new(items));
        self.pool.for_each(count, &|_, _| {
            let item = items.lock().unwrap_or_else(PoisonError::into_inner).next();
            item.into_iter().for_each(&task);
        });
    }

    fn run<Y: Element>(
        &mut self,
        plan: &Plan,
        Geometry { m, y_stride, .. }: Geometry,
        x: Input,
        y: RowsMut<Y>,
        epilogue: &impl Epilogue,
    ) -> Result<()> {
        let (x, output) =
            (x.activations(), Output::new(y_stride, y, epilogue, [m, plan.n()], plan.isa())?);
        // Where there are no rows of `x` or of the weights, no memory bounds `k`.
        let bytes = if m == 0 { 0 } else { plan.scratch_bytes(m, self.threads(), x.room()) };
        let work = plan.work(m, &mut self.recent);
        let (pool, scratch) = self.pool_and_scratch(bytes)?;
        // SAFETY: the driver finishes each sum once.
        plan.run_stages(pool.team(work), scratch, m, x, &|sums| unsafe { output.write(sums) })
    }

    /// The threads, and at least `bytes` of scratch.
    pub(crate) fn pool_and_scratch(&mut self, bytes: usize) -> Result<(&Pool, &mut [u8])> {
        if self.scratch.len() < bytes {
            self.scratch = memory::zeroed(bytes, "scratch")?;
        }
        Ok((&self.pool, &mut self.scratch))
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Calls `call` with a context of this thread's, or with a fresh one while the thread is ending.
    /// It may have several, since a user's pool can run another task while a call waits.
    pub(crate) fn with_local(call: &mut dyn FnMut(&mut Self) -> Result<()>) -> Result<()> {
        thread_local!(static IDLE: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) });
        let idle = IDLE.try_with(|idle| idle.borrow_mut().pop());
        let mut context = idle.ok().flatten().unwrap_or_default();
        let result = call(&mut context);
        IDLE.try_with(|idle| idle.borrow_mut().push(context)).ok();
        result
    }
}

impl Default for Context {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Context").field("threads", &self.threads()).finish_non_exhaustive()
    }
}

/// A context that alone runs on a pool such as [`use_pool`](crate::use_pool) takes, whose
/// threads spin between calls as OpenMP's do.
pub fn context_on(threads: usize, run: Box<UserPool>) -> Context {
    Context::on(Arc::new(Pool::of_user(threads.clamp(1, MAX_THREADS), run, SPINNING_SHARE)))
}

/// The scratch that `context` holds.
pub fn scratch_bytes(context: &Context) -> usize {
    context.scratch.len()
}

/// Runs any variant under the driver that users' calls go through. The mode `quantized` takes
/// `x as i8` as codes of scale 1.
///
/// # Safety
/// `routines` were generated for the tile of `variant` and for the signature that `panels` were
/// packed with, and this processor has their instruction set.
pub unsafe fn run(
    context: &mut Context,
    panels: &Panels,
    variant: variant::Variant,
    routines: &Routines,
    x: &[f32],
    y: &mut [f32],
) -> Result<()> {
    let (x, y) = (Rows::from(x), RowsMut::from(y));
    let geometry = Geometry::new(&x, &y, [panels.n, panels.k])?;
    // SAFETY: the caller's promise.
    let plan = unsafe { Plan::new(panels, variant, *routines) };
    let codec = panels.row_terms.as_ref().map(|_| Codec::UNIT);
    context.run(&plan, geometry, Input { codec, ..x.source(geometry.x_stride, panels.k)? }, y, &())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheme::formats::Q4_0;
    use crate::{Kernel, Scheme};

    #[derive(Kernel)]
    #[kernel(weights = Q4_0, activations = i8)]
    struct Linear;

    #[test]
    fn what_scratch_held_before_never_reaches_the_result() {
        let w = Linear::pack(&[0x3c; 19 * Q4_0::BLOCK_BYTES], [19, 32]).unwrap();
        for m in [1, 3, 19, 31] {
            let (x, mut clean, mut poisoned) =
                (vec![0.5; m * 32], vec![0.0; m * 19], vec![0.0; m * 19]);
            let mut context = Context::with_threads(2).unwrap();
            context.matmul(&w, &x, &mut clean).unwrap();
            context.scratch.fill(0xff);
            context.matmul(&w, &x, &mut poisoned).unwrap();
            assert_eq!(clean, poisoned);
        }
    }
}
