use nibblesmith::{Scheme, f16};

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
struct NoRepr { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
struct PaddingInside { e: u8, d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
struct PaddingAtTheEnd { d: f32, qs: [i8; 33] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
struct WrongFields { d: f64, qs: [i8; LENGTH], s: [u8; 1 << 40] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
struct Tuple(f16, [i8; 32]);

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
enum Choice { A }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
struct Generic<T> { d: T, qs: [i8; 32] }

#[derive(Scheme)]
#[repr(C)]
struct NoAttribute { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 0, value = d * qs[i])]
#[repr(C)]
struct EmptyBlock { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 30, value = d * qs[i])]
#[repr(C)]
struct OddBlock { d: f16, qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(blocks = 32, value = d * qs[i])]
#[repr(C)]
struct UnknownKey { d: f16, qs: [i8; 32] }

const LENGTH: usize = 32;

macro_rules! ignore {
    ($name:literal "") => {};
}

// The users of a wrong scheme add no errors.
NoRepr! { [ignore] }

fn main() {
    let _ = NoRepr::dequantize(&[], [0, 0]);
}
