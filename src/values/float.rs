//! The types that activations and results may have on the CPU. Kernels see only `f32`.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Element;

/// `f32`, [`f16`](struct@f16) or [`bf16`].
///
/// Inputs are converted to `f32`, which is exact. Each result is rounded once, to nearest with ties
/// to even, after any epilogue.
// Not `f64`, so that float literals are inferred to be `f32`.
pub trait Float: Convert + Element {}

impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}

/// Seals [`Float`].
pub trait Convert: Copy + Send + Sync + 'static {
    /// Has `change(position, part)` rewrite each part of `values` as `f32`.
    fn update(values: &mut [Self], change: impl FnMut(usize, &mut [f32]));
}

impl Convert for f32 {
    #[inline]
    fn update(values: &mut [Self], mut change: impl FnMut(usize, &mut [f32])) {
        change(0, values);
    }
}

/// The most values that are updated at once, on the stack.
const PART: usize = 64;

macro_rules! narrow {
    ($($type:ty),*) => {$(
        impl Convert for $type {
            fn update(values: &mut [Self], mut change: impl FnMut(usize, &mut [f32])) {
                let mut room = [0.0; PART];
                for (index, part) in values.chunks_mut(PART).enumerate() {
                    let room = &mut room[..part.len()];
                    part.convert_to_f32_slice(room);
                    change(index * PART, room);
                    part.convert_from_f32_slice(room);
                }
            }
        }
    )*};
}

narrow!(f16, bf16);
