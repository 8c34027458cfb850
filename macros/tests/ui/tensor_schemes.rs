use nibblesmith::formats::{Bnb4, Gptq, Q4_0};
use nibblesmith::{Floats, Kernel, Scheme};

#[derive(Scheme)]
#[scheme(value = codes[n][k])]
struct WrongFields<'a> {
    codes: &'a [i8],
    #[shape(N)] doubles: &'a [f64],
    #[shape(N)] owned: Vec<f32>,
    #[one_of(1, 300)] width: u8,
}

#[derive(Scheme)]
#[scheme(g = k / length, value = scales[n] * bits(codes[n], k))]
struct WrongNames<'a> { #[shape(N, k)] codes: &'a [u8], #[shape(N, G)] scales: Floats<'a> }

#[derive(Scheme)]
#[scheme(value = q)]
#[unpack(q: u(width) = bits(codes[n], width * k))]
struct AnyWidth<'a> { width: usize, #[shape(N, K)] codes: &'a [u8] }

#[derive(Scheme)]
#[scheme(value = scales[n][k / 32] * codes[n][k])]
struct TwoCodes<'a> { #[shape(N, K)] codes: &'a [i8], #[shape(N, K / 32)] scales: &'a [f32] }

#[derive(Scheme)]
#[scheme(value = codes[n][k])]
struct WideCode<'a> { #[shape(N, K)] codes: &'a [u32] }

#[derive(Scheme)]
#[scheme(value = maps[n][codes[n][k]])]
struct MapForEachRow<'a> { #[shape(N, K)] codes: &'a [u8], #[shape(N, 256)] maps: &'a [f32] }

#[derive(Scheme)]
#[scheme(value = 2 * (codes[n][k] - zeros[n]))]
struct Unguarded<'a> { #[shape(N, K)] codes: &'a [u8], #[shape(N)] zeros: Option<&'a [u8]> }

#[derive(Scheme)]
#[scheme(value = q)]
#[unpack(q: u5 = low[n][k / 2] >> 4 * (k % 2) | bits(high[n], k) << 4)]
struct Unmasked<'a> { #[shape(N, K / 2)] low: &'a [u8], #[shape(N, K / 8)] high: &'a [u8] }

// It adds no error of its own.
#[derive(Kernel)]
#[kernel(weights = Unmasked)]
struct OfAWrongScheme;

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Gptq])]
#[only(group = 128)]
struct InAList;

#[derive(Kernel)]
#[kernel(weights = Bnb4, activations = i8)]
struct GivenLevels;

#[derive(Kernel)]
#[kernel(weights = Gptq)]
#[only(width = 5)]
struct NoSuchWidth;

#[derive(Kernel)]
#[kernel(weights = Gptq)]
#[only(group = 128)]
struct NoSuchChoice;

#[derive(Kernel)]
#[kernel(weights = Q4_0)]
#[only(width = 4)]
struct NarrowedBlocks;

#[derive(Scheme)]
#[scheme(g = codes[n][k], value = scales[g] * codes[n][k])]
struct GroupOfCode<'a> {
    #[shape(N, K)]
    codes: &'a [u8],
    #[shape(G)]
    scales: &'a [f32],
}

#[derive(Scheme)]
#[scheme(g = order[k], value = scales[g] * codes[n][k])]
struct GroupOfGroups<'a> {
    #[shape(N, K)]
    codes: &'a [u8],
    #[shape(G)]
    order: &'a [u8],
    #[shape(G)]
    scales: &'a [f32],
}

#[derive(Scheme)]
#[scheme(value = scales[n] * codes[n][k])]
#[checkpoint(code = "qweight")]
struct NoSuchField<'a> { #[shape(N, K)] codes: &'a [u8], #[shape(N)] scales: &'a [f32] }

#[derive(Scheme)]
#[scheme(value = scales[n] * codes[n][k])]
#[checkpoint(codes = qweight)]
struct Unquoted<'a> { #[shape(N, K)] codes: &'a [u8], #[shape(N)] scales: &'a [f32] }

fn main() {}
