//! The threads and scratch memory of matmul calls.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use nibblesmith_dsl::variant;

use crate::affine::internal::Codec;
use crate::driver::{Activations, Plan, Routines, Strided};
use crate::element::Values;
use crate::error::ensure;
use crate::panels::Panels;
use crate::pool::{MAX_THREADS, Pool};
use crate::rows::Geometry;
use crate::unpack::Unpacker;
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
    pub(crate) unpacker: Unpacker,
}

impl Context {
    /// A context on the process's shared threads: one for each processor, or as many as
    /// `NIBBLESMITH_THREADS` says. A call that finds them busy computes on its own thread.
    pub fn new() -> Self {
        Self::on(Pool::global().clone())
    }

    fn on(pool: Arc<Pool>) -> Self {
        Self { pool, scratch: Vec::new(), unpacker: Unpacker::default() }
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
        w.menu.select(m, self.threads())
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
        let variant = self.variant(w, geometry.m);
        // SAFETY: a `Packed` pairs panels with their kernel's routines, for a set that was detected.
        let plan = unsafe { Plan::new(&w.panels, variant.inner, w.menu.routines(variant)) };
        let codec = x.coding.map(|(quantizer, _)| Codec::new(quantizer, "x")).transpose()?;
        let rows = Strided { values: X::values(x.data), stride: geometry.x_stride, k: w.panels.k };
        self.run(&plan, geometry, (&rows, codec), y, &epilogue)
    }

    /// `x` is codes if it has a codec.
    fn run<Y: Element>(
        &mut self,
        plan: &Plan,
        Geometry { m, y_stride, .. }: Geometry,
        (x, codec): (&Strided, Option<Codec>),
        y: RowsMut<Y>,
        epilogue: &impl Epilogue,
    ) -> Result<()> {
        let x = codec.map_or(Activations::Floats(x), |codec| Activations::Codes(x, codec));
        // Where there are no rows of `x` or of the weights, no memory bounds `k`.
        let bytes = if m == 0 { 0 } else { plan.scratch_bytes(m, self.threads(), x.room()) };
        plan.run(self.parts(bytes), [m, y_stride], x, y, epilogue)
    }

    /// The threads, and at least `bytes` of scratch.
    pub(crate) fn parts(&mut self, bytes: usize) -> (&Pool, &mut [u8]) {
        if self.scratch.len() < bytes {
            self.scratch = vec![0; bytes];
        }
        (&self.pool, &mut self.scratch)
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Calls `call` with this thread's context, or with a fresh one while the thread is ending.
    pub(crate) fn with_local(call: &mut dyn FnMut(&mut Self) -> Result<()>) -> Result<()> {
        thread_local!(static LOCAL: RefCell<Context> = RefCell::default());
        let done = LOCAL.try_with(|local| Some(call(&mut *local.try_borrow_mut().ok()?)));
        done.ok().flatten().unwrap_or_else(|| call(&mut Self::new()))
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
    let geometry = Geometry::of((x.len(), None), (y.len(), None), [panels.n, panels.k])?;
    // SAFETY: the caller's promise.
    let plan = unsafe { Plan::new(panels, variant, *routines) };
    let rows = Strided { values: Values::F32(x), stride: geometry.x_stride, k: panels.k };
    let codec = panels.row_terms.as_ref().map(|_| Codec::UNIT);
    context.run(&plan, geometry, (&rows, codec), y.into(), &())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::Q4_0;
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
