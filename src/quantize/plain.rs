//! Plain floats, which are only rounded.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use nibblesmith_dsl::numerics::FloatFormat;

use super::batch::NotFinite;
use super::lanes::{Vectors, greater, lesser};

/// Weights that are converted in one go.
const RUN: usize = 256;

/// Rounds to the nearest, with ties to even, and saturates.
pub(super) fn round(
    vectors: Vectors,
    format: FloatFormat,
    values: &[f32],
    bytes: &mut [u8],
) -> Result<(), NotFinite> {
    let most = match format {
        FloatFormat::F16 => f16::MAX.to_f32_const(),
        FloatFormat::Bf16 => bf16::MAX.to_f32_const(),
        _ => f32::MAX,
    };
    let (mut clamped, mut halves, mut is_finite) = ([0.0; RUN], [f16::ZERO; RUN], true);
    vectors.run(
        #[inline(always)]
        || {
            for (bytes, values) in bytes.chunks_mut(RUN * format.bytes()).zip(values.chunks(RUN)) {
                for (clamped, &value) in clamped.iter_mut().zip(values) {
                    is_finite &= value.is_finite();
                    *clamped = lesser(greater(value, -most), most);
                }
                match format {
                    FloatFormat::F16 => {
                        halves.convert_from_f32_slice(&clamped);
                        store(bytes, &halves, f16::to_le_bytes);
                    }
                    FloatFormat::Bf16 => store(bytes, &clamped, |value| {
                        let bits = value.to_bits();
                        (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes()
                    }),
                    _ => store(bytes, &clamped, f32::to_le_bytes),
                }
            }
        },
    );
    if is_finite { Ok(()) } else { Err(NotFinite) }
}

#[inline(always)]
fn store<T: Copy, const N: usize>(bytes: &mut [u8], values: &[T], convert: impl Fn(T) -> [u8; N]) {
    for (out, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *out = convert(value);
    }
}
