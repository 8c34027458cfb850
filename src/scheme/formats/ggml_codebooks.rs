//! The formats of ggml in which an index stands for four or eight weights.
//!
//! The included tables are ggml's: see LICENSE-GGML. Where seven signs are stored, `SIGNS` adds the
//! eighth that makes the number of negative weights even.

use crate::{Scheme, f16};

/// ggml's `IQ1_S`: rows of eight ternary weights, with a 3-bit scale and a shift of an eighth up or
/// down for every 32, 1.5625 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * (2 * s[i / 32] + 1) * (GRID[ix[i / 8]][i % 8] + 0.125 - 0.25 * down[i / 32]),
)]
#[table(GRID: [[i8; 8]; 2048] = include("iq1_s"))]
#[unpack(
    ix: [u11; 32] = |v| qs[v] | qh[v / 4] >> 3 * (v % 4) << 8,
    s: [u3; 8] = |g| qh[g] >> 12,
    down: [u1; 8] = |g| qh[g] >> 15,
)]
#[repr(C)]
pub struct Iq1S {
    d: f16,
    qs: [u8; 32],
    qh: [u16; 8],
}

/// ggml's `IQ1_M`: the rows of [`Iq1S`], each with its own shift, and a 3-bit scale for every 16,
/// 1.75 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * (2 * s[i / 16] + 1) * (GRID[ix[i / 8]][i % 8] + 0.125 - 0.25 * down[i / 8]),
)]
#[table(GRID: [[i8; 8]; 2048] = include("iq1_s"))]
#[unpack(
    d: f16 = sc[0] >> 12 | sc[1] >> 12 << 4 | sc[2] >> 12 << 8 | sc[3] >> 12 << 12,
    ix: [u11; 32] = |v| qs[v] | bits(qh, 4 * v) << 8,
    down: [u1; 32] = |v| bits(qh, 4 * v + 3),
    s: [u3; 16] = |g| sc[g / 4] >> 3 * (g % 4),
)]
#[repr(C)]
pub struct Iq1M {
    qs: [u8; 32],
    qh: [u8; 16],
    sc: [u16; 4],
}

/// ggml's `IQ2_XXS`: one of 256 rows and seven signs for eight weights, with a 4-bit scale for
/// every 32, 2.0625 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * 0.125 * (2 * s[i / 32] + 1) * GRID[ix[i / 8]][i % 8]
        * (1 - 2 * SIGNS[sg[i / 8]][i % 8]),
)]
#[table(GRID: [[i8; 8]; 256] = include("iq2_xxs"))]
#[table(SIGNS: [[u8; 8]; 128] = |s, j| (s | count_ones(s) % 2 << 7) >> j & 1)]
#[unpack(
    ix: [u8; 32] = |v| qs[v / 4 * 8 + v % 4],
    sg: [u7; 32] = |v| bits(qs, v / 4 * 64 + 32 + v % 4 * 7),
    s: [u4; 8] = |g| bits(qs, g * 64 + 60),
)]
#[repr(C)]
pub struct Iq2Xxs {
    d: f16,
    qs: [u8; 64],
}

/// ggml's `IQ2_XS`: one of 512 rows and seven signs for eight weights, with a 4-bit scale for
/// every 16, 2.3125 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * 0.125 * (2 * s[i / 16] + 1) * GRID[ix[i / 8]][i % 8]
        * (1 - 2 * SIGNS[sg[i / 8]][i % 8]),
)]
#[table(GRID: [[i8; 8]; 512] = include("iq2_xs"))]
#[table(SIGNS: [[u8; 8]; 128] = |s, j| (s | count_ones(s) % 2 << 7) >> j & 1)]
#[unpack(
    ix: [u9; 32] = |v| qs[v],
    sg: [u7; 32] = |v| qs[v] >> 9,
    s: [u4; 16] = |g| bits(scales, 4 * g),
)]
#[repr(C)]
pub struct Iq2Xs {
    d: f16,
    qs: [u16; 32],
    scales: [u8; 8],
}

/// ggml's `IQ2_S`: one of 1024 rows and eight signs for eight weights, with a 4-bit scale for
/// every 16, 2.5625 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * 0.125 * (2 * s[i / 16] + 1) * GRID[ix[i / 8]][i % 8] * (1 - 2 * sign[i]),
)]
#[table(GRID: [[i8; 8]; 1024] = include("iq2_s"))]
#[unpack(
    ix: [u10; 32] = |v| qs[v] | bits(qh, 2 * v) << 8,
    sign: [u1; 256] = |i| bits(signs, i),
    s: [u4; 16] = |g| bits(scales, 4 * g),
)]
#[repr(C)]
pub struct Iq2S {
    d: f16,
    qs: [u8; 32],
    signs: [u8; 32],
    qh: [u8; 8],
    scales: [u8; 8],
}

/// ggml's `IQ3_XXS`: one of 256 rows for four weights and seven signs for eight, with a 4-bit scale
/// for every 32, 3.0625 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * 0.25 * (2 * s[i / 32] + 1) * GRID[qs[i / 4]][i % 4]
        * (1 - 2 * SIGNS[sg[i / 8]][i % 8]),
)]
#[table(GRID: [[i8; 4]; 256] = include("iq3_xxs"))]
#[table(SIGNS: [[u8; 8]; 128] = |s, j| (s | count_ones(s) % 2 << 7) >> j & 1)]
#[unpack(
    sg: [u7; 32] = |v| bits(rest, v / 4 * 32 + v % 4 * 7),
    s: [u4; 8] = |g| bits(rest, g * 32 + 28),
)]
#[repr(C)]
pub struct Iq3Xxs {
    d: f16,
    qs: [u8; 64],
    rest: [u8; 32],
}

/// ggml's `IQ3_S`: one of 512 rows and four signs for four weights, with a 4-bit scale for
/// every 32, 3.4375 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(
    block = 256,
    value = d * (2 * s[i / 32] + 1) * GRID[ix[i / 4]][i % 4] * (1 - 2 * sign[i]),
)]
#[table(GRID: [[i8; 4]; 512] = include("iq3_s"))]
#[unpack(
    ix: [u9; 64] = |v| qs[v] | bits(qh, v) << 8,
    sign: [u1; 256] = |i| bits(signs, i),
    s: [u4; 8] = |g| bits(scales, 4 * g),
)]
#[repr(C)]
pub struct Iq3S {
    d: f16,
    qs: [u8; 64],
    qh: [u8; 8],
    signs: [u8; 32],
    scales: [u8; 4],
}
