//! The ternary block formats of Bonsai 2, from Prism's fork of llama.cpp.

use crate::{Scheme, f16};

/// Bonsai 2's `PQ2_0`: 128 codes of 2 bits and a scale, 2.125 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 128, value = d * (q[i] - 1))]
#[unpack(q: [u2; 128] = |i| bits(qs, 2 * i))]
#[repr(C)]
pub struct Pq2_0 {
    d: f16,
    qs: [u8; 32],
}

/// Bonsai 2's `PTQ1_0`: 128 weights of -1, 0 or 1 as the digits of [`Tq1_0`](super::Tq1_0), and a
/// scale, 1.75 bits a weight.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 128, value = d * if i < 80 {
    TRIT[qs[i % 16]][i / 16]
} else if i < 120 {
    TRIT[qs[16 + i % 8]][i / 8 - 10]
} else {
    TRIT[qh[i % 2]][i / 2 - 60]
})]
#[table(TRIT: [[i8; 5]; 256] = |b, t| (b * pow(3, t) % 256 * 3 >> 8) - 1)]
#[repr(C)]
pub struct Ptq1_0 {
    qs: [u8; 24],
    qh: [u8; 2],
    d: f16,
}
