//! The block formats of ggml, as GGUF files store them.
//!
//! Each `write_if` excludes values that ggml decodes but never writes, since its kernels need not
//! expect them: negating -128 wraps, for example. The included tables are ggml's: see LICENSE-GGML.

use crate::{Scheme, f16};

/// ggml's `Q1_0`: 128 signs and a scale, 1.125 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 128, value = d * (2 * q[i] - 1))]
#[unpack(q: [u1; 128] = |i| bits(qs, i))]
#[repr(C)]
pub struct Q1_0 {
    d: f16,
    qs: [u8; 16],
}

/// ggml's `Q2_0`: 64 codes of 2 bits and a scale, 2.25 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 64, value = d * (q[i] - 1))]
#[unpack(q: [u2; 64] = |i| bits(qs, 2 * i))]
#[repr(C)]
pub struct Q2_0 {
    d: f16,
    qs: [u8; 16],
}

/// ggml's `Q4_0`: 32 codes of 4 bits and a scale, 4.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * (q[i] - 8))]
#[unpack(q: [u4; 32] = |i| qs[i % 16] >> 4 * (i / 16))]
#[repr(C)]
pub struct Q4_0 {
    d: f16,
    qs: [u8; 16],
}

/// ggml's `Q4_1`: 32 codes of 4 bits, a scale and a minimum, 5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * q[i] + m)]
#[unpack(q: [u4; 32] = |i| qs[i % 16] >> 4 * (i / 16))]
#[repr(C)]
pub struct Q4_1 {
    d: f16,
    m: f16,
    qs: [u8; 16],
}

/// ggml's `Q5_0`: 32 codes of 5 bits and a scale, 5.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * (q[i] - 16))]
#[unpack(q: [u5; 32] = |i| qs[i % 16] >> 4 * (i / 16) & 15 | bits(qh, i) << 4)]
#[repr(C)]
pub struct Q5_0 {
    d: f16,
    qh: [u8; 4],
    qs: [u8; 16],
}

/// ggml's `Q5_1`: 32 codes of 5 bits, a scale and a minimum, 6 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * q[i] + m)]
#[unpack(q: [u5; 32] = |i| qs[i % 16] >> 4 * (i / 16) & 15 | bits(qh, i) << 4)]
#[repr(C)]
pub struct Q5_1 {
    d: f16,
    m: f16,
    qh: [u8; 4],
    qs: [u8; 16],
}

/// ggml's `Q8_0`: 32 signed bytes and a scale, 8.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * qs[i], write_if = qs[i] > -128)]
#[repr(C)]
pub struct Q8_0 {
    d: f16,
    qs: [i8; 32],
}

/// ggml's `Q8_1`: 32 signed bytes, a scale and the sum of the weights, 9 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * qs[i], write_if = qs[i] > -128)]
#[derived(s = d * sum(qs, 0, 32))]
#[repr(C)]
pub struct Q8_1 {
    d: f16,
    s: f16,
    qs: [i8; 32],
}

/// ggml's `Q2_K`: 256 codes of 2 bits, with a 4-bit scale and minimum for every 16,
/// 2.625 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * sc[i / 16] * q[i] - dmin * m[i / 16])]
#[unpack(
    q: [u2; 256] = |i| qs[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4),
    sc: [u4; 16] = |j| s[j],
    m: [u4; 16] = |j| s[j] >> 4,
)]
#[repr(C)]
pub struct Q2K {
    s: [u8; 16],
    qs: [u8; 64],
    d: f16,
    dmin: f16,
}

/// ggml's `Q3_K`: 256 codes of 3 bits, with a signed 6-bit scale for every 16,
/// 3.4375 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 16] - 32) * (q[i] - 4))]
#[unpack(
    q: [u3; 256] = |i| qs[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) & 3
        | hmask[i % 32] >> i / 32 << 2,
    sc: [u6; 16] = |j| s[j % 8] >> 4 * (j / 8) & 15 | s[8 + j % 4] >> 2 * (j / 4) << 4,
)]
#[repr(C)]
pub struct Q3K {
    hmask: [u8; 32],
    qs: [u8; 64],
    s: [u8; 12],
    d: f16,
}

/// ggml's `Q4_K`: 256 codes of 4 bits, with a 6-bit scale and minimum for every 32,
/// 4.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * sc[i / 32] * q[i] - dmin * m[i / 32])]
#[unpack(
    q: [u4; 256] = |i| qs[i / 64 * 32 + i % 32] >> 4 * (i / 32 % 2),
    sc: [u6; 8] = |j| if j < 4 { s[j] } else { s[j + 4] & 15 | s[j - 4] >> 6 << 4 },
    m: [u6; 8] = |j| if j < 4 { s[j + 4] } else { s[j + 4] >> 4 | s[j] >> 6 << 4 },
)]
#[repr(C)]
pub struct Q4K {
    d: f16,
    dmin: f16,
    s: [u8; 12],
    qs: [u8; 128],
}

/// ggml's `Q5_K`: 256 codes of 5 bits, with a 6-bit scale and minimum for every 32,
/// 5.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * sc[i / 32] * q[i] - dmin * m[i / 32])]
#[unpack(
    q: [u5; 256] = |i| qs[i / 64 * 32 + i % 32] >> 4 * (i / 32 % 2) & 15
        | qh[i % 32] >> i / 32 << 4,
    sc: [u6; 8] = |j| if j < 4 { s[j] } else { s[j + 4] & 15 | s[j - 4] >> 6 << 4 },
    m: [u6; 8] = |j| if j < 4 { s[j + 4] } else { s[j + 4] >> 4 | s[j] >> 6 << 4 },
)]
#[repr(C)]
pub struct Q5K {
    d: f16,
    dmin: f16,
    s: [u8; 12],
    qh: [u8; 32],
    qs: [u8; 128],
}

/// ggml's `Q6_K`: 256 codes of 6 bits, with a signed 8-bit scale for every 16,
/// 6.5625 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * sc[i / 16] * (q[i] - 32))]
#[unpack(
    q: [u6; 256] = |i| ql[i / 128 * 64 + i % 64] >> 4 * (i / 64 % 2) & 15
        | qh[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) << 4,
)]
#[repr(C)]
pub struct Q6K {
    ql: [u8; 128],
    qh: [u8; 64],
    sc: [i8; 16],
    d: f16,
}

/// ggml's `Q8_K`: 256 signed bytes, an `f32` scale and the sum of every 16 codes,
/// 9.125 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * qs[i], write_if = qs[i] > -128)]
#[derived(bsums = |j| sum(qs, 16 * j, 16))]
#[repr(C)]
pub struct Q8K {
    d: f32,
    qs: [i8; 256],
    bsums: [i16; 16],
}

/// ggml's `IQ4_NL`: 32 codes of 4 bits for unevenly spaced levels, and a scale,
/// 4.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * LEVELS[q[i]])]
#[table(LEVELS: [i8; 16] = include("iq4_nl"))]
#[unpack(q: [u4; 32] = |i| qs[i % 16] >> 4 * (i / 16))]
#[repr(C)]
pub struct Iq4Nl {
    d: f16,
    qs: [u8; 16],
}

/// ggml's `IQ4_XS`: 256 codes of 4 bits for the levels of [`Iq4Nl`], with a signed 6-bit scale for
/// every 32, 4.25 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (sc[i / 32] - 32) * LEVELS[q[i]])]
#[table(LEVELS: [i8; 16] = include("iq4_nl"))]
#[unpack(
    q: [u4; 256] = |i| qs[i / 32 * 16 + i % 16] >> 4 * (i / 16 % 2),
    sc: [u6; 8] = |j| bits(sl, 4 * j) & 15 | sh >> 2 * j << 4,
)]
#[repr(C)]
pub struct Iq4Xs {
    d: f16,
    sh: u16,
    sl: [u8; 4],
    qs: [u8; 128],
}

/// ggml's `TQ1_0`: 256 weights of -1, 0 or 1 as base-3 digits, five to a byte, and a scale,
/// 1.6875 bits a weight.
// A byte is a fraction in base 3, not an integer: its first digit is the most significant.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * if i < 160 {
    TRIT[qs[i % 32]][i / 32]
} else if i < 240 {
    TRIT[qs[32 + i % 16]][i / 16 - 10]
} else {
    TRIT[qh[i % 4]][i / 4 - 60]
})]
#[table(TRIT: [[i8; 5]; 256] = |b, t| (b * pow(3, t) % 256 * 3 >> 8) - 1)]
#[repr(C)]
pub struct Tq1_0 {
    qs: [u8; 48],
    qh: [u8; 4],
    d: f16,
}

/// ggml's `TQ2_0`: 256 weights of -1, 0 or 1 in 2 bits each, and a scale, 2.0625 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (q[i] - 1), write_if = q[i] < 3)]
#[unpack(q: [u2; 256] = |i| qs[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4))]
#[repr(C)]
pub struct Tq2_0 {
    qs: [u8; 64],
    d: f16,
}

/// ggml's `MXFP4`: 32 floats of 4 bits and a power of two, 4.25 bits a weight.
// ggml reads exponent 255 as an ordinary one, unlike `e8m0`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = HALF[e] * (2 * q[i]), write_if = e < 255)]
#[table(HALF: [f32; 256] = |e| pow(2, e - 128))]
#[unpack(q: [e2m1; 32] = |i| qs[i % 16] >> 4 * (i / 16))]
#[repr(C)]
pub struct Mxfp4 {
    e: u8,
    qs: [u8; 16],
}

/// ggml's `NVFP4`: 64 floats of 4 bits, with an 8-bit float scale for every 16, 4.5 bits a weight.
/// The factor that a model may have for a whole tensor is not part of the block.
// Unlike `e4m3`, ggml ignores the sign of a scale, and reads 127 as 0.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 64, value = SCALE[s[i / 16]] * q[i], write_if = s[i / 16] < 127)]
#[table(SCALE: [f32; 256] = |s| if s == 127 {
    0
} else if s & 120 == 0 {
    (s & 7) / 512
} else {
    (8 + (s & 7)) * pow(2, (s >> 3 & 15) - 10)
})]
#[unpack(q: [e2m1; 64] = |i| qs[i / 16 * 8 + i % 8] >> 4 * (i / 8 % 2))]
#[repr(C)]
pub struct Nvfp4 {
    s: [u8; 4],
    qs: [u8; 32],
}
