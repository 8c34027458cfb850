use nibblesmith::{Scheme, f16};

#[derive(Scheme)]
#[scheme(block = 32, value = d * T[qs[i] & 3])]
#[table(T: [i8; 4] = [1, 2, 3])]
#[repr(C)]
struct TooFewEntries { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * T[qs[i] & 3])]
#[table(T: [i8; 4] = |j| 50 * j)]
#[repr(C)]
struct EntryTooLarge { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * T[qs[i] & 3])]
#[table(T: [i8; 4] = [1, 2, 3, 4.5])]
#[repr(C)]
struct FloatAmongIntegers { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * T[qs[i] & 3])]
#[table(T: [i8; 3] = [1, 2, 3])]
#[repr(C)]
struct CodeOutOfRange { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[table(T: [[i8; 60000]; 60000] = |a, b| 0)]
#[repr(C)]
struct Giant { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[table(T: [i64; 4] = |j| pow(10, 100 * j))]
#[repr(C)]
struct Overflows { d: f16, qs: [i8; 32] }

fn main() {}
