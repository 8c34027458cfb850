//! The trellis codes of ExLlamaV3, one for each of its codebooks.
//!
//! A ring runs through a tile of 16 x 16 weights in the order of a tensor-core fragment. The tensors
//! `suh` and `svh` are no part of these schemes: they are the matrix's transform. Levels are not
//! rounded to `f16`, as they are in ExLlamaV3's GPU kernels.

use crate::Scheme;

/// EXL3 with its first codebook, 3INST, which a layer has unless it names another.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(value = scale * half_sum((state * 89226354 + 64248484) & 0x8fff8fff ^ 0x3b603b60))]
#[unpack(state: u16 = window(
    trellis[k / 16][n / 16],
    width * (n % 8 * 32 + k / 2 % 4 * 8 + n / 8 % 2 * 4 + k / 8 % 2 * 2 + k % 2 + 1),
))]
pub struct Exl3<'a> {
    /// The bits of a weight: 1 to 8.
    #[one_of(1, 2, 3, 4, 5, 6, 7, 8)]
    pub width: usize,
    /// Multiplies every weight. It is 1 in checkpoints, and the quantizer chooses it if it is 0.
    pub scale: f32,
    /// A ring for each tile of 16 x 16 weights.
    #[shape(K / 16, N / 16, 16 * width)]
    pub trellis: &'a [i16],
}

/// EXL3 with the codebook `mcg`.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(value = scale * half_sum(state * 0xcbac1fed & 0x8fff8fff ^ 0x3b603b60))]
#[unpack(state: u16 = window(
    trellis[k / 16][n / 16],
    width * (n % 8 * 32 + k / 2 % 4 * 8 + n / 8 % 2 * 4 + k / 8 % 2 * 2 + k % 2 + 1),
))]
pub struct Exl3Mcg<'a> {
    /// The bits of a weight: 1 to 8.
    #[one_of(1, 2, 3, 4, 5, 6, 7, 8)]
    pub width: usize,
    /// Multiplies every weight. It is 1 in checkpoints, and the quantizer chooses it if it is 0.
    pub scale: f32,
    /// A ring for each tile of 16 x 16 weights.
    #[shape(K / 16, N / 16, 16 * width)]
    pub trellis: &'a [i16],
}

/// EXL3 with the codebook `mul1`.
///
/// ExLlamaV3 multiplies the sum plus 1024 by the `f16` `0x1eee`, and adds `0xc931`. This is the same,
/// about the middle of the sums.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(value = scale * (1774.0 / 262144) * (byte_sum(state * 0x83dcd12d) - 510)
    - scale * (476.0 / 262144))]
#[unpack(state: u16 = window(
    trellis[k / 16][n / 16],
    width * (n % 8 * 32 + k / 2 % 4 * 8 + n / 8 % 2 * 4 + k / 8 % 2 * 2 + k % 2 + 1),
))]
pub struct Exl3Mul1<'a> {
    /// The bits of a weight: 1 to 8.
    #[one_of(1, 2, 3, 4, 5, 6, 7, 8)]
    pub width: usize,
    /// Multiplies every weight. It is 1 in checkpoints, and the quantizer chooses it if it is 0.
    pub scale: f32,
    /// A ring for each tile of 16 x 16 weights.
    #[shape(K / 16, N / 16, 16 * width)]
    pub trellis: &'a [i16],
}
