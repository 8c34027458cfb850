//! The KT formats of ik_llama.cpp, whose codebook is computed from its index.
//!
//! An index plus 4096 is multiplied by a power of `0xcbac1fed` for each of its weights. Six bits of
//! each byte of that product add up to a level from -126 to 126. Each row has one float.
//!
//! The factors of `IQ2_KT` and `IQ3_KT` are those of ik_llama.cpp's matrix kernels, by which its models
//! are judged. Its `dequantize_row` lacks them.

use crate::Scheme;

/// ik_llama.cpp's `IQ1_KT`: an index of 13 bits for every 8 weights, and a 4-bit scale for every 32,
/// 1.75 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * SCALES[sc[i / 32]] * (byte_sum((ix[i / 8] + 4096) * POWERS[i % 8] & 0x3f3f3f3f) - 126),
)]
#[row(d: f32)]
#[table(SCALES: [i8; 16] = include("iq4_nl"))]
#[table(POWERS: [u32; 8] = [
    0xcbac1fed, 0xc8734169, 0xbd2b4535, 0xe50c7d11, 0x1220d7bd, 0x94839cf9, 0x58267985, 0x60b19b21,
])]
#[unpack(
    ix: [u13; 32] = |v| ql[v] | (qh[v % 16] >> 4 * (v / 16) & 15) << 8 | sh[v / 4] >> 4 + v % 4 << 12,
    sc: [u4; 8] = |j| sh[j],
)]
#[repr(C)]
pub struct Iq1Kt {
    sh: [u8; 8],
    ql: [u8; 32],
    qh: [u8; 16],
}

/// ik_llama.cpp's `IQ2_KT`: an index of 16 bits for every 8 weights, and a 4-bit scale for every 32,
/// 2.125 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * 1.05 * SCALES[sc[i / 32]]
        * (byte_sum((ix[i / 8] + 4096) * POWERS[i % 8] & 0x3f3f3f3f) - 126),
)]
#[row(d: f32)]
#[table(SCALES: [i8; 16] = include("iq4_nl"))]
#[table(POWERS: [u32; 8] = [
    0xcbac1fed, 0xc8734169, 0xbd2b4535, 0xe50c7d11, 0x1220d7bd, 0x94839cf9, 0x58267985, 0x60b19b21,
])]
#[unpack(sc: [u4; 8] = |j| scales[j % 4] >> 4 * (j / 4))]
#[repr(C)]
pub struct Iq2Kt {
    scales: [u8; 4],
    ix: [u16; 32],
}

/// ik_llama.cpp's `IQ3_KT`: an index of 16 bits for the magnitudes of every 8 weights, a sign for each,
/// and a 4-bit scale for every 32, 3.125 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * 1.01 * sc[i / 32] * (1 - 2 * sign[i])
        * abs(byte_sum((ix[i / 8] + 4096) * POWERS[i % 8] & 0x3f3f3f3f) - 126),
)]
#[row(d: f32)]
#[table(POWERS: [u32; 8] = [
    0xcbac1fed, 0xc8734169, 0xbd2b4535, 0xe50c7d11, 0x1220d7bd, 0x94839cf9, 0x58267985, 0x60b19b21,
])]
#[unpack(
    sc: [u4; 8] = |j| scales[j % 4] >> 4 * (j / 4),
    sign: [u1; 256] = |i| signs[i % 32] >> i / 32,
)]
#[repr(C)]
pub struct Iq3Kt {
    scales: [u8; 4],
    ix: [u16; 32],
    signs: [u8; 32],
}

/// ik_llama.cpp's `IQ4_KT`: an index of 15 bits for every 4 weights, and for every 32 a 7-bit scale and
/// a bit that their indices share, 4 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * (sc[i / 32] - 64)
        * (byte_sum(((ix[i / 4] | page[i / 32] << 15) + 4096) * POWERS[i % 4] & 0x3f3f3f3f) - 126),
)]
#[row(d: f32)]
#[table(POWERS: [u32; 4] = [0xcbac1fed, 0xc8734169, 0xbd2b4535, 0xe50c7d11])]
#[unpack(
    ix: [u15; 64] = |v| ql[v] | (qh[v % 32] >> 4 * (v / 32) & 15) << 8
        | sh[v / 8] >> 8 + 3 * (v % 8) << 12,
    page: [u1; 8] = |j| sh[j],
    sc: [u7; 8] = |j| sh[j] >> 1,
)]
#[repr(C)]
pub struct Iq4Kt {
    sh: [u32; 8],
    ql: [u8; 64],
    qh: [u8; 32],
}
