//! The block formats of ggml, as GGUF files store them.

use crate::{Scheme, f16};

/// ggml's `Q4_0`: 32 codes of 4 bits and a scale, 4.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * (q[i] - 8))]
#[unpack(q: [u4; 32] = |i| qs[i % 16] >> 4 * (i / 16))]
#[repr(C)]
pub struct Q4_0 {
    d: f16,
    qs: [u8; 16],
}

/// ggml's `Q8_0`: 32 signed bytes and a scale, 8.5 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
pub struct Q8_0 {
    d: f16,
    qs: [i8; 32],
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

/// ggml's `IQ4_NL`: 32 codes of 4 bits for unevenly spaced levels, and a scale,
/// 4.5 bits a weight.
// The levels are ggml's `kvalues_iq4nl`: copyright The ggml authors, MIT licence.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * LEVELS[q[i]])]
#[table(LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])]
#[unpack(q: [u4; 32] = |i| qs[i % 16] >> 4 * (i / 16))]
#[repr(C)]
pub struct Iq4Nl {
    d: f16,
    qs: [u8; 16],
}
