use nibblesmith::{Kernel, Scheme, f16, formats::Q4_0};

#[derive(Kernel)]
struct NoScheme;

#[derive(Kernel)]
#[kernel(weights = Q4_0, activation = i8)]
struct UnknownKey;

#[derive(Kernel)]
#[kernel(weights = "q4_0")]
struct Quoted;

#[derive(Kernel)]
#[kernel(weights = Q4_0, weights = Q4_0)]
struct Twice;

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i4)]
struct UnknownMode;

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i8(group = 48))]
struct GroupCutsBlock;

#[derive(Kernel)]
#[kernel(weights = Q4_0, backends = [cpu, metal])]
struct UnknownBackend;

#[derive(Kernel)]
#[kernel(weights = Q4_0)]
#[tiling(m = [1, 0])]
struct ZeroRows;

#[derive(Kernel)]
#[kernel(weights = Q4_0)]
#[tiling(rows = [1])]
struct UnknownAxis;

#[derive(Kernel)]
#[kernel(weights = Q4_0)]
struct WithFields(u8);

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 16, value = d * LEVELS[q[i]])]
#[table(LEVELS: [f32; 4] = [-1.0, -0.3, 0.3, 1.0])]
#[unpack(q: [u2; 16] = |i| bits(qs, 2 * i))]
#[repr(C)]
struct FloatLevels {
    d: f16,
    qs: [u8; 4],
}

#[derive(Kernel)]
#[kernel(weights = FloatLevels, activations = i8)]
struct IntegersOfFloats;

#[derive(Kernel)]
#[kernel(weights = [ggml, FloatLevels], activations = i8)]
struct IntegersOfFloatsInAList;

#[derive(Kernel)]
#[kernel(weights = [Q4_0, FloatLevels, nibblesmith::formats::Q4_0])]
struct OneNameTwice;

#[derive(Kernel)]
#[kernel(weights = [])]
struct EmptyList;

fn main() {
    // A use of a wrong kernel adds no error of its own.
    let _ = UnknownMode::pack(&[], [0, 0]);
    let _ = Q4_0::BLOCK;
}
