use nibblesmith::{Scheme, f16};

#[derive(Scheme)]
#[scheme(block = 32, value = d * (qs[i] - z))]
#[repr(C)]
struct FloatZero { d: f16, z: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * GRID[qs[i / 8]][i % 8])]
#[table(GRID: [[i8; 8]; 256] = |v, j| v * j % 5)]
#[repr(C)]
struct VectorCodebook { d: f16, qs: [u8; 4] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * T[qs[i] & 3])]
#[table(T: [i8; 4] = include("levels"))]
#[repr(C)]
struct Included { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[row(d: f32)]
#[repr(C)]
struct RowHeader { qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(g = k / 32, value = scales[n][g] * codes[n][k])]
struct Tensors<'a> { #[shape(N, K)] codes: &'a [i8], #[shape(N, G)] scales: &'a [f16] }

fn main() {}
