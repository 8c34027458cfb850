use nibblesmith::{Scheme, f16};

#[derive(Scheme)]
#[scheme(block = 32, value = scale * q[i])]
#[repr(C)]
struct UnknownNames { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs)]
#[repr(C)]
struct MissingIndex { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * s[i / 4 + 9] * qs[i])]
#[repr(C)]
struct IndexOutOfRange { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * s[i / 8])]
#[repr(C)]
struct NoCode { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * s[i / 2] * qs[i])]
#[repr(C)]
struct ShortGroup { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i % 16])]
#[repr(C)]
struct SharedCode { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
struct WideCode { d: f16, qs: [i16; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i] + s[0] * qs[i])]
#[repr(C)]
struct TwoScales { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * (qs[i] ^ s[i / 8]))]
#[repr(C)]
struct GroupInsideLevel { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * (qs[i] - s[0]) * qs[i])]
#[repr(C)]
struct Squared { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * (qs[i] >> i % 2))]
#[repr(C)]
struct LevelByPosition { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * i * qs[i])]
#[repr(C)]
struct ScaleByPosition { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i] / 0)]
#[repr(C)]
struct DividesByZero { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[i] as f32)]
#[repr(C)]
struct Cast { d: f16, s: [u8; 16], qs: [i8; 32] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * (w >> 12) * qs[i])]
#[repr(C)]
struct WideLookUp { d: f16, w: u16, qs: [i8; 32] }

fn main() {}
