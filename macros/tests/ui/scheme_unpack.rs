use nibblesmith::{Scheme, f16};

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = |i| qs[i] >> 4)]
#[repr(C)]
struct IndexOutOfRange { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = |i| qs[i % 16] >> 3 * (i / 16))]
#[repr(C)]
struct BitReadTwice { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u5; 32] = |i| bits(qs, 5 * i))]
#[repr(C)]
struct StreamTooShort { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = |i| qs[i % 16] >> 8 * (i / 16))]
#[repr(C)]
struct ShiftedAway { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = |i| qs[i % 16] | qs[15 - i % 16] << 2)]
#[repr(C)]
struct Overlapping { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = |i| bits(qs, 4 * i) - 8)]
#[repr(C)]
struct Arithmetic { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = |i| qs[i / 0])]
#[repr(C)]
struct DividesByZero { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = |i| qs[0] << 1000)]
#[repr(C)]
struct LongShift { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u17; 32] = |i| qs[i])]
#[repr(C)]
struct UnknownType { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * q[i])]
#[unpack(q: [u4; 32] = qs)]
#[repr(C)]
struct NoIndex { d: f16, qs: [u8; 16] }

#[derive(Scheme)]
#[scheme(block = 32, value = d * qs[0] * q[i])]
#[unpack(q: [u4; 32] = |i| bits(qs, 4 * i))]
#[repr(C)]
struct ReadDirectlyToo { d: f16, qs: [u8; 16] }

fn main() {}
