//! The block formats of ik_llama.cpp that round each weight, or each pair, to a table.
//!
//! In most, one bit of each group moves all its levels up a little, which gives the quantizer a
//! second table to try. Those with an `S` or an `L` have one float for a whole row.

use crate::{Scheme, f16};

/// ik_llama.cpp's `Q6_0`: 32 codes of 6 bits and a scale, 6.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * (q[i] - 32))]
#[unpack(
    q: [u6; 32] = |i| qs[i % 16] >> 4 * (i / 16) & 15
        | qh[i % 8] >> 4 * (i / 8 % 2) + 2 * (i / 16) << 4,
)]
#[repr(C)]
pub struct Q6_0 {
    d: f16,
    qh: [u8; 8],
    qs: [u8; 16],
}

/// ik_llama.cpp's `IQ2_K`: 256 codes of 2 bits, with a signed 4-bit scale and a shift for every 16,
/// 2.375 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 16] - 8) * (LEVELS[q[i]] + 5 * up[i / 16]))]
#[table(LEVELS: [i8; 4] = [-31, -13, 1, 17])]
#[unpack(
    q: [u2; 256] = |i| qs[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4),
    sc: [u4; 16] = |j| bits(s, 4 * j),
    up: [u1; 16] = |j| extra >> j,
)]
#[repr(C)]
pub struct Iq2K {
    d: f16,
    extra: u16,
    s: [u8; 8],
    qs: [u8; 64],
}

/// ik_llama.cpp's `IQ3_K`: 256 codes of 3 bits, with an odd scale of 5 bits and a shift for every 16,
/// 3.4375 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * ODD[sc[i / 16]] * (LEVELS[q[i]] + 4 * up[i / 16]))]
#[table(LEVELS: [i8; 8] = [-63, -40, -23, -10, 1, 13, 28, 47])]
#[table(ODD: [i8; 32] = |sc| (2 * (sc & 15) + 1) * (1 - 2 * (sc >> 4)))]
#[unpack(
    q: [u3; 256] = |i| qs[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) & 3
        | qh[i % 32] >> i / 32 << 2,
    sc: [u5; 16] = |j| bits(sl, 4 * j) & 15 | signs >> j << 4,
    up: [u1; 16] = |j| extra >> j,
)]
#[repr(C)]
pub struct Iq3K {
    d: f16,
    extra: u16,
    signs: u16,
    sl: [u8; 8],
    qs: [u8; 64],
    qh: [u8; 32],
}

/// ik_llama.cpp's `IQ4_K`: 256 codes of 4 bits for the levels of [`Iq4Nl`](super::Iq4Nl), with a
/// signed 6-bit scale and a shift for every 16, 4.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 16] - 32) * (LEVELS[q[i]] + 4 * up[i / 16]))]
#[table(LEVELS: [i8; 16] = include("iq4_nl"))]
#[unpack(
    q: [u4; 256] = |i| qs[i / 32 * 16 + i % 16] >> 4 * (i / 16 % 2),
    sc: [u6; 16] = |j| bits(sl, 4 * j) & 15 | bits(sh, 2 * j) << 4,
    up: [u1; 16] = |j| extra >> j,
)]
#[repr(C)]
pub struct Iq4K {
    d: f16,
    extra: u16,
    sh: [u8; 4],
    sl: [u8; 8],
    qs: [u8; 128],
}

/// ik_llama.cpp's `IQ5_K`: 256 codes of 5 bits, with a signed 6-bit scale and a shift for every 16,
/// 5.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 16] - 32) * (LEVELS[q[i]] + 2 * up[i / 16]))]
#[table(LEVELS: [i8; 32] = [
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
    -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
])]
#[unpack(
    q: [u5; 256] = |i| qs[i / 64 * 32 + i % 32] >> 4 * (i / 32 % 2) & 15
        | qh[i % 32] >> i / 32 << 4,
    sc: [u6; 16] = |j| bits(sl, 4 * j) & 15 | bits(sh, 2 * j) << 4,
    up: [u1; 16] = |j| extra >> j,
)]
#[repr(C)]
pub struct Iq5K {
    d: f16,
    extra: u16,
    sh: [u8; 4],
    sl: [u8; 8],
    qs: [u8; 128],
    qh: [u8; 32],
}

/// ik_llama.cpp's `IQ6_K`: 256 codes of 6 bits, with a signed 8-bit scale and a shift for every 16,
/// 6.625 bits a weight.
// These are the levels of its kernels. Its dequantizer evaluates the cubic that they are rounded from.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * sc[i / 16] * (LEVELS[q[i]] + up[i / 16]))]
#[table(LEVELS: [i8; 64] = [
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
    -51, -47, -44, -40, -37, -34, -31, -28, -25, -22, -19, -16, -13, -11, -8, -5,
    -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44,
    47, 51, 55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
])]
#[unpack(
    q: [u6; 256] = |i| qs[i / 64 * 32 + i % 32] >> 4 * (i / 32 % 2) & 15
        | qh[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) << 4,
    up: [u1; 16] = |j| extra >> j,
)]
#[repr(C)]
pub struct Iq6K {
    d: f16,
    extra: u16,
    sc: [i8; 16],
    qs: [u8; 128],
    qh: [u8; 64],
}

/// ik_llama.cpp's `IQ2_KS`: 256 codes for the levels of [`Iq2K`], with a signed 5-bit scale and a
/// shift for every 32, 2.1875 bits a weight. Each row starts with an `f16`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 32] - 16) * (LEVELS[q[i]] + 5 * up[i / 32]))]
#[table(LEVELS: [i8; 4] = [-31, -13, 1, 17])]
#[row(d: f16)]
#[unpack(
    q: [u2; 256] = |i| qs[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4),
    sc: [u5; 8] = |j| bits(sl, 4 * j) & 15 | extra >> 8 + j << 4,
    up: [u1; 8] = |j| extra >> j,
)]
#[repr(C)]
pub struct Iq2Ks {
    extra: u16,
    sl: [u8; 4],
    qs: [u8; 64],
}

/// ik_llama.cpp's `IQ2_KL`: 128 pairs of weights, each one of 32, with a signed 6-bit scale for every
/// 32 weights, 2.6875 bits a weight. Each row starts with an `f16`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 32] - 32) * PAIRS[ix[i / 2]][i % 2])]
#[table(PAIRS: [[i8; 2]; 32] = [
    [-63, -23], [-63, 13], [-40, -63], [-40, -10], [-40, 13], [-40, 47], [-23, -40], [-23, -23],
    [-23, 1], [-23, 13], [-23, 28], [-10, -63], [-10, 1], [-10, 13], [-10, 47], [1, -23],
    [1, -10], [1, 1], [1, 13], [1, 28], [13, -40], [13, -23], [13, -10], [13, 1],
    [13, 13], [28, -63], [28, -23], [28, 1], [28, 28], [28, 47], [47, -23], [47, 13],
])]
#[row(d: f16)]
#[unpack(
    ix: [u5; 128] = |p| qs[p / 32 * 16 + p % 16] >> 4 * (p / 16 % 2) & 15
        | qh[p % 16] >> p / 16 << 4,
    sc: [u6; 8] = |j| sl[j % 4] >> 4 * (j / 4) & 15 | sh >> 2 * j << 4,
)]
#[repr(C)]
pub struct Iq2Kl {
    sh: u16,
    sl: [u8; 4],
    qs: [u8; 64],
    qh: [u8; 16],
}

/// ik_llama.cpp's `IQ3_KS`: 256 codes for the levels of [`Iq3K`], with a signed 5-bit scale and a
/// shift for every 32, 3.1875 bits a weight. Each row starts with an `f16`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 32] - 16) * (LEVELS[q[i]] + 4 * up[i / 32]))]
#[table(LEVELS: [i8; 8] = [-63, -40, -23, -10, 1, 13, 28, 47])]
#[row(d: f16)]
#[unpack(
    q: [u3; 256] = |i| qs[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) & 3
        | qh[i % 32] >> i / 32 << 2,
    sc: [u5; 8] = |j| sl[j % 4] >> 4 * (j / 4) & 15 | extra >> j << 4,
    up: [u1; 8] = |j| extra >> 8 + j,
)]
#[repr(C)]
pub struct Iq3Ks {
    extra: u16,
    sl: [u8; 4],
    qs: [u8; 64],
    qh: [u8; 32],
}

/// ik_llama.cpp's `IQ4_KS`: 256 codes for the levels of [`Iq4K`], with an odd scale of 7 bits and a
/// shift for every 32, 4.25 bits a weight. Each row starts with an `f32`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (2 * sc[i / 32] - 127) * (LEVELS[q[i]] + 4 * up[i / 32]))]
#[table(LEVELS: [i8; 16] = include("iq4_nl"))]
#[row(d: f32)]
#[unpack(
    q: [u4; 256] = |i| qs[i / 32 * 16 + i % 16] >> 4 * (i / 16 % 2),
    sc: [u7; 8] = |j| s[j] >> 1,
    up: [u1; 8] = |j| s[j],
)]
#[repr(C)]
pub struct Iq4Ks {
    s: [u8; 8],
    qs: [u8; 128],
}

/// ik_llama.cpp's `IQ4_KSS`: [`Iq4Ks`] in 4 bits a weight. Four codes take 15 bits, and so have an
/// even number of ones. Each row starts with an `f32`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (2 * sc[i / 32] - 127) * (LEVELS[q[i]] + 4 * up[i / 32]))]
#[table(LEVELS: [i8; 16] = include("iq4_nl"))]
#[row(d: f32)]
#[unpack(
    q: [u4; 256] = |i| (qs[i / 32 * 8 + i % 16 / 2] & 0xfffe ^ qs[i / 32 * 8 + i % 16 / 2] >> 1)
        >> 8 * (i % 2) + 4 * (i / 16 % 2),
    sc: [u7; 8] = |j| qs[8 * j + 1] & 1 | (qs[8 * j + 2] & 1) << 1 | (qs[8 * j + 3] & 1) << 2
        | (qs[8 * j + 4] & 1) << 3 | (qs[8 * j + 5] & 1) << 4 | (qs[8 * j + 6] & 1) << 5
        | qs[8 * j + 7] << 6,
    up: [u1; 8] = |j| qs[8 * j],
)]
#[repr(C)]
pub struct Iq4Kss {
    qs: [u16; 64],
}

/// ik_llama.cpp's `IQ5_KS`: 256 codes for the levels of [`Iq5K`], with an odd scale of 7 bits and a
/// shift for every 32, 5.25 bits a weight. Each row starts with an `f32`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (2 * sc[i / 32] - 127) * (LEVELS[q[i]] + 2 * up[i / 32]))]
#[table(LEVELS: [i8; 32] = [
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
    -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
])]
#[row(d: f32)]
#[unpack(
    q: [u5; 256] = |i| qs[i / 64 * 32 + i % 32] >> 4 * (i / 32 % 2) & 15
        | qh[i % 32] >> i / 32 << 4,
    sc: [u7; 8] = |j| s[j] >> 1,
    up: [u1; 8] = |j| s[j],
)]
#[repr(C)]
pub struct Iq5Ks {
    s: [u8; 8],
    qs: [u8; 128],
    qh: [u8; 32],
}
