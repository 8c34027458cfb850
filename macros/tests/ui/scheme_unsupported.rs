use nibblesmith::{Scheme, f16};

#[derive(Scheme)]
#[scheme(block = 1, value = 2 * w)]
#[repr(C)]
struct ScaledFloat { w: f16 }

#[derive(Scheme)]
#[scheme(block = 32, value = w[i])]
#[repr(C)]
struct BlockOfFloats { w: [f16; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * GRID[qs[i % 4]][i / 4])]
#[table(GRID: [[i8; 8]; 256] = |v, j| v * j % 5)]
#[repr(C)]
struct ScatteredRow { d: f16, qs: [u8; 4] }

#[derive(Scheme)]
#[scheme(block = 8, value = d[i / 4] * GRID[ix][i])]
#[table(GRID: [[i8; 8]; 256] = |v, j| v * j % 5)]
#[repr(C, packed)]
struct RowInTwoGroups { d: [f16; 2], ix: u8 }

#[derive(Scheme)]
#[scheme(block = 8, value = d * GRID[ix & 255][i])]
#[table(GRID: [[i8; 8]; 256] = |v, j| v * j % 5)]
#[repr(C)]
struct CalculatedIndex { d: f16, ix: u16 }

#[derive(Scheme)]
#[scheme(block = 32, value = d * GRID[ix[i / 16]][i % 16])]
#[table(GRID: [[i8; 16]; 256] = |v, j| v * j % 5)]
#[unpack(ix: [u8; 4] = |v| qs[v])]
#[repr(C)]
struct UnreadIndex { d: f16, qs: [u8; 4] }

#[derive(Scheme)]
#[scheme(block = 8, value = GRID[ix][i] * (1 - 2 * sign[i]), write_if = sign[i] == 0)]
#[table(GRID: [[i8; 8]; 256] = |v, j| v * j % 5)]
#[unpack(sign: [u1; 8] = |i| signs >> i)]
#[repr(C)]
struct ConditionOnARow { ix: u8, signs: u8 }

#[derive(Scheme)]
#[scheme(block = 32, value = d * T[qs[i] & 3])]
#[table(T: [i8; 4] = include("levels"), U: [i8; 4] = include("missing.txt"), V: [i8; 4] = include("iq4_nl"))]
#[repr(C)]
struct Included { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 4, value = d * qs[i])]
#[row(qs: [i8; 4])]
#[repr(C)]
struct CodeInHeader { d: f16 }

#[derive(Scheme)]
#[scheme(block = 4, value = qs[i])]
#[row(total: i16)]
#[derived(total = sum(qs, 0, 4))]
#[repr(C)]
struct DerivedHeader { qs: [i8; 4] }

fn main() {}
