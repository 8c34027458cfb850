//! Plain floats, which are only rounded.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use nibblesmith_dsl::ir::numerics::FloatFormat;

use super::batch::OutOfRange;
use super::range::peak;
use crate::sys::vectors::Vectors;

/// Weights that are converted in one go.
const RUN: usize = 256;

/// Rounds to the nearest, with ties to even, and saturates up to a magnitude of `limit`.
pub(super) fn round(
    vectors: Vectors,
    format: FloatFormat,
    limit: f32,
    values: &[f32],
    bytes: &mut [u8],
) -> Result<(), OutOfRange> {
    let most = match format {
        FloatFormat::F16 => f16::MAX.to_f32_const(),
        FloatFormat::Bf16 => bf16::MAX.to_f32_const(),
        _ => f32::MAX,
    };
    let mut halves = [f16::ZERO; RUN];
    vectors.run_up_to_avx2(
        #[inline(always)]
        move || {
            for (bytes, values) in bytes.chunks_mut(RUN * format.bytes()).zip(values.chunks(RUN)) {
                let clamped: Vec<f32>;
                let values = match peak(values) {
                    peak if peak <= most => values,
                    peak if peak <= limit => {
                        clamped = values.iter().map(|value| value.clamp(-most, most)).collect();
                        &clamped
                    }
                    _ => return Err(OutOfRange),
                };
                match format {
                    FloatFormat::F16 => {
                        halves[..values.len()].convert_from_f32_slice(values);
                        store(bytes, &halves, f16::to_le_bytes);
                    }
                    FloatFormat::Bf16 => store(bytes, values, |value| {
                        let bits = value.to_bits();
                        (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes()
                    }),
                    _ => store(bytes, values, f32::to_le_bytes),
                }
            }
            Ok(())
        },
    )
}

#[inline(always)]
fn store<T: Copy, const N: usize>(bytes: &mut [u8], values: &[T], convert: impl Fn(T) -> [u8; N]) {
    for (out, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *out = convert(value);
    }
}
