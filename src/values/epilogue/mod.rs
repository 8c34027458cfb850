//! What happens to a tile of sums on its way into the output.

mod functions;
mod operand;
mod operands;

use crate::Result;
pub use operand::Operand;
use operands::{Clamped, LANES, Lanes, Segment};

/// What derived epilogues call.
pub mod runtime {
    pub use super::functions::*;
    pub use super::operands::*;
}

/// Work that is fused into the end of a kernel, such as a bias and an activation.
///
/// Implement it with [`#[derive(Epilogue)]`](macro@crate::Epilogue). `()` leaves the
/// sums as they are.
///
/// ```
/// use nibblesmith::Epilogue;
///
/// #[derive(Epilogue)]
/// #[epilogue(silu(acc * scale + bias[n]) + skip[m][n])]
/// struct Gate<'a> {
///     scale: f32,
///     bias: Option<&'a [f32]>,
///     skip: &'a [f32],
/// }
/// ```
///
/// The formula gives the output in row `m` and column `n`. It is evaluated in f32, in written
/// order, and has the same bits on every CPU.
///
/// | term | meaning |
/// |---|---|
/// | `acc` | the kernel's sum, which the formula must use |
/// | `y[m][n]` | the old output, as a real value |
/// | `s` | a field of type `f32` |
/// | `v[n]`, `v[m]`, `t[m][n]` | a field of type `&[f32]` or [`Operand`] with N, M or M * N values, row by row |
/// | `6`, `0.5`, `+ - * /`, `-x` | numbers and arithmetic |
/// | `relu(x)`, `leaky_relu(x, slope)`, `clamp(x, lo, hi)` or `hardtanh`, `hardswish(x)` | piecewise activations |
/// | `silu(x)` or `swish`, `sigmoid(x)`, `tanh(x)`, `gelu(x)`, `gelu_tanh(x)` | smooth activations |
/// | `exp(x)`, `sqrt(x)`, `abs(x)`, `min(a, b)`, `max(a, b)` | other functions |
///
/// A field may be an `Option` if it stands directly beside `+ - * /`. When it is `None`, it drops
/// out of that one operation: `acc + bias[n]` and `acc * scale[n]` become `acc`.
pub trait Epilogue: Sync {
    /// Checks the lengths of the operands against an output of `m` rows and `n` columns.
    #[doc(hidden)]
    fn check(&self, m: usize, n: usize) -> Result<()>;

    /// Whether the formula has `y[m][n]`.
    #[doc(hidden)]
    fn reads_output(&self) -> bool;

    /// The formula's values for the sums `acc` and the old output `y`. `check` has passed.
    ///
    /// Always inlined, so that it is vectorized with its caller's target features, and its values
    /// stay in registers.
    #[doc(hidden)]
    fn apply(&self, segment: Segment, acc: Lanes, y: Lanes) -> Lanes;

    /// The formula, if it is only a bias and a clamp.
    #[doc(hidden)]
    fn clamped(&self) -> Option<Clamped<'_>> {
        None
    }

    /// Turns the sums `acc` into `y`, part of one row of an output with `n` columns. The two
    /// are equally long, `y` holds the old output, and `check` has passed. For tests.
    #[doc(hidden)]
    fn finish(&self, row: usize, first_column: usize, n: usize, acc: &[f32], y: &mut [f32]) {
        let parts = acc.chunks(LANES).zip(y.chunks_mut(LANES));
        for (column, (acc, y)) in (first_column..).step_by(LANES).zip(parts) {
            let segment = Segment { row, column, len: y.len(), n, plane: 1 };
            let [acc, old] = [acc, y].map(|values| Operand::from(values).read(0, segment.len));
            y.copy_from_slice(&self.apply(segment, acc, old)[..segment.len]);
        }
    }
}

impl Epilogue for () {
    fn check(&self, _m: usize, _n: usize) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn reads_output(&self) -> bool {
        false
    }

    #[inline(always)]
    fn apply(&self, _segment: Segment, acc: Lanes, _y: Lanes) -> Lanes {
        acc
    }

    fn clamped(&self) -> Option<Clamped<'_>> {
        Some(Clamped { bias: None, limits: [f32::NEG_INFINITY, f32::INFINITY] })
    }
}

impl<E: Epilogue + ?Sized> Epilogue for &E {
    fn check(&self, m: usize, n: usize) -> Result<()> {
        (**self).check(m, n)
    }

    #[inline(always)]
    fn reads_output(&self) -> bool {
        (**self).reads_output()
    }

    #[inline(always)]
    fn apply(&self, segment: Segment, acc: Lanes, y: Lanes) -> Lanes {
        (**self).apply(segment, acc, y)
    }

    fn clamped(&self) -> Option<Clamped<'_>> {
        (**self).clamped()
    }
}
