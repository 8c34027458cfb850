//! Packed weights, and the variant that a call on them runs.

use std::fmt;

use nibblesmith_dsl::cpu::space::Space;
use nibblesmith_dsl::cpu::variant::{self, Isa};
use nibblesmith_dsl::ir::signature::Op;

use super::driver::Plan;
use super::panels::Panels;
use super::winners::Winners;
use crate::spec::{KernelSpec, Routines};
use crate::sys::pool::Pool;
use crate::sys::{detect, settings};
use crate::{Context, Epilogue, Float, Result};

/// A matrix of weights in the layout that its kernels read, from [`Kernel::pack`](crate::Kernel::pack).
///
/// It is one type for every scheme, and any number of threads may multiply by it at once.
#[derive(Clone)]
pub struct Packed {
    pub(crate) panels: Panels,
    pub(crate) selector: Selector,
}

impl Packed {
    /// `panels` were packed with the signature of `spec`, and this processor has `isa`.
    pub(crate) fn new(spec: &'static KernelSpec, isa: Isa, panels: Panels) -> Result<Self> {
        let selector = Selector::new(spec, isa, Op::Matmul, [panels.n, panels.k])?;
        Ok(Self { panels, selector })
    }

    /// The code for `m` rows of activations.
    pub(crate) fn plan(&self, m: usize, threads: usize) -> Plan<'_> {
        let variant = self.selector.select(m, threads);
        // SAFETY: a `Packed` pairs panels with their kernel's routines, for a set that was detected.
        unsafe { Plan::new(&self.panels, variant.inner, self.selector.routines(variant)) }
    }

    /// Computes `y[m, n] = x[m, k] * w[n, k]^T`, where `m` is `x.len() / k` (or `y.len() / n` if
    /// `k` is 0). For row strides, a set number of threads, or `x` and `y` of different types, use
    /// a [`Context`].
    ///
    /// # Errors
    /// If the lengths do not fit the shape. `y` is then untouched.
    pub fn matmul<T: Float>(&self, x: &[T], y: &mut [T]) -> Result<()> {
        self.matmul_with(x, (), y)
    }

    /// Like [`matmul`](Self::matmul), passing each sum through `epilogue` on its way to `y`.
    pub fn matmul_with<T: Float>(
        &self,
        x: &[T],
        epilogue: impl Epilogue,
        y: &mut [T],
    ) -> Result<()> {
        Context::with_local(&mut |context| context.matmul_with(self, x, &epilogue, &mut *y))
    }

    /// Writes the `k` weights of one row to `out`, as an embedding look-up does. They are those of
    /// [`Scheme::dequantize`](crate::Scheme::dequantize), bit for bit, rounded if `T` is narrower.
    /// A [transform](crate::Transform::unfold) is unfolded, which reads every row of the output's Hadamard block.
    ///
    /// # Errors
    /// Unless `row` is less than `n` and `out` has `k` values. `out` is then untouched.
    pub fn dequantize_row<T: Float>(&self, row: usize, out: &mut [T]) -> Result<()> {
        Context::with_local(&mut |context| context.unpacker.row(&self.panels, row, out))
    }

    /// `[n, k]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.panels.n, self.panels.k]
    }

    /// The memory that the packed weights take.
    pub fn size_in_bytes(&self) -> usize {
        self.panels.bytes()
    }

    /// The variant that [`matmul`](Self::matmul) runs for `m` rows of activations.
    pub fn variant(&self, m: usize) -> Variant {
        self.selector.select(m, Pool::global().threads())
    }
}

/// Picks the variant for each call on one matrix.
#[derive(Clone)]
pub(crate) struct Selector {
    pub spec: &'static KernelSpec,
    /// The variants of an instruction set that this processor has.
    space: Space,
    winners: Winners,
}

impl Selector {
    /// This processor has `isa`.
    pub fn new(spec: &'static KernelSpec, isa: Isa, op: Op, shape: [usize; 2]) -> Result<Self> {
        let (space, chosen) = (spec.space(isa), settings::run_time_lock()?);
        let locks: Vec<_> = chosen.as_deref().into_iter().chain([&spec.lock]).collect();
        let usable = |variant| spec.can_run(&space, variant);
        let fingerprint = op.fingerprint(spec.signature());
        let winners = Winners::new(&locks, detect::device(), &fingerprint, shape, usable);
        Ok(Self { spec, space, winners })
    }

    pub fn select(&self, m: usize, threads: usize) -> Variant {
        let winner = self.winners.nearest(&self.space, m, threads);
        Variant {
            inner: winner.unwrap_or_else(|| self.space.default_for(m)),
            tuned: winner.is_some(),
        }
    }

    /// The code of a variant that [`select`](Self::select) returned.
    pub fn routines(&self, variant: Variant) -> Routines {
        self.spec
            .routines(variant.inner.tile)
            .expect("defaults are compiled, and winners were checked")
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Packed");
        fields
            .field("scheme", &self.selector.spec.scheme)
            .field("kernel", &self.selector.spec.signature().fingerprint())
            .field("shape", &self.shape())
            .finish()
    }
}

/// The code that a call runs. It prints as the lock file and the tuner name it, such as
/// `avx2_4x16_direct_k4096`. All variants of a kernel give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub(crate) inner: variant::Variant,
    tuned: bool,
}

impl Variant {
    /// The name of its instruction set, such as `avx2`.
    pub fn isa(&self) -> &'static str {
        self.inner.tile.isa.name()
    }

    /// Whether a lock file chose it, rather than the built-in default.
    pub fn is_tuned(&self) -> bool {
        self.tuned
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.inner.to_string())
    }
}
