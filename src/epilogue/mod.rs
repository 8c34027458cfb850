//! What happens to a tile of sums on its way into the output.

use crate::Result;

/// Work that is fused into the end of a kernel, such as a bias and an activation.
///
/// Implement it with `#[derive(Epilogue)]`. `()` leaves the sums as they are.
pub trait Epilogue: Sync {
    /// Checks the lengths of the operands against an output of `m` rows and `n` columns.
    #[doc(hidden)]
    fn check(&self, m: usize, n: usize) -> Result<()>;

    /// Turns the sums `acc` into `y`, one run of one row of an output with `n` columns. The two
    /// are equally long, `y` holds the old output, and `check` has passed.
    ///
    /// Always inlined, so that it is vectorized with its caller's target features.
    #[doc(hidden)]
    fn finish(&self, row: usize, first_column: usize, n: usize, acc: &[f32], y: &mut [f32]);
}

impl Epilogue for () {
    fn check(&self, _m: usize, _n: usize) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn finish(&self, _row: usize, _first_column: usize, _n: usize, acc: &[f32], y: &mut [f32]) {
        y.copy_from_slice(acc);
    }
}

impl<E: Epilogue + ?Sized> Epilogue for &E {
    fn check(&self, m: usize, n: usize) -> Result<()> {
        (**self).check(m, n)
    }

    #[inline(always)]
    fn finish(&self, row: usize, first_column: usize, n: usize, acc: &[f32], y: &mut [f32]) {
        (**self).finish(row, first_column, n, acc, y);
    }
}
