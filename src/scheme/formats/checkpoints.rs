//! The formats of checkpoints that keep codes and scales in separate tensors. Fields have the
//! names of those tensors.

use crate::{Floats, Scheme, e4m3, e5m2, e8m0};

/// Signed bytes, with a scale for each row or one for all.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(value = scales[n] * codes[n][k])]
pub struct Int8<'a> {
    /// `[n, k]`.
    #[shape(N, K)]
    pub codes: &'a [i8],
    /// `[n]` or `[1]`.
    #[shape(N | 1)]
    pub scales: &'a [f32],
}

/// Signed bytes, with a scale and perhaps a zero point for each group, as compressed-tensors and
/// torchao have them.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / group, block = [32, 16])]
#[scheme(value = scales[n][g] * (codes[n][k] - if zero_points.is_some() { zero_points[n][g] } else { 0 }))]
pub struct Int8Grouped<'a> {
    /// The weights in a group.
    pub group: usize,
    /// `[n, k]`.
    #[shape(N, K)]
    pub codes: &'a [i8],
    /// `[n, groups]`, or one row for all.
    #[shape(N | 1, G)]
    pub scales: Floats<'a>,
    /// `[n, groups]`, or one row for all.
    #[shape(N | 1, G)]
    pub zero_points: Option<&'a [i8]>,
}

/// Unsigned codes with a float scale and a float zero point for each group, as IREE has them.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / group, block = [32, 16], value = (q - zero_points[n][g]) * scales[n][g])]
#[unpack(q: u(width) = bits(codes[n], width * k))]
pub struct Grouped<'a> {
    /// The bits of a code: 1 to 8.
    #[one_of(1, 2, 3, 4, 5, 6, 7, 8)]
    pub width: usize,
    /// The weights in a group.
    pub group: usize,
    /// Each row is a stream of codes, padded to a byte.
    #[shape(N, K * width / 8)]
    pub codes: &'a [u8],
    /// `[n, groups]`.
    #[shape(N, G)]
    pub scales: Floats<'a>,
    /// `[n, groups]`.
    #[shape(N, G)]
    pub zero_points: Floats<'a>,
}

/// GPTQ, with or without act-order.
#[derive(Scheme, Clone, Copy, Debug)]
#[scheme(g = g_idx[k], block = [32, 16], value = scales[g][n] * (q - z - zero_bias))]
#[unpack(q: u(width) = bits(qweight[..][n], width * k), z: u(width) = bits(qzeros[g], width * n))]
pub struct Gptq<'a> {
    /// The bits of a code: 2, 3, 4 or 8.
    #[one_of(2, 3, 4, 8)]
    pub width: usize,
    /// What `qzeros` falls short of the zero points: 1 if the `checkpoint_format` is `gptq`, and 0
    /// if it is `gptq_v2`. The tensors do not tell, so this struct has no default.
    #[one_of(0, 1)]
    pub zero_bias: u8,
    /// Each column is a stream of one output's codes.
    #[shape(K * width / 32, N)]
    pub qweight: &'a [u32],
    /// Each row is a stream of one group's zero points.
    #[shape(G, N * width / 32)]
    pub qzeros: &'a [u32],
    /// `[groups, n]`.
    #[shape(G, N)]
    pub scales: Floats<'a>,
    /// The group of each column.
    #[shape(K)]
    pub g_idx: &'a [i32],
}

/// AWQ's GEMM layout, in which a word has the outputs 0, 2, 4, 6, 1, 3, 5 and 7.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / group, block = [32, 16], value = scales[g][n] * (q - z))]
#[unpack(
    q: u4 = qweight[k][n / 8] >> 4 * (n % 8 / 2) + 16 * (n % 2),
    z: u4 = qzeros[g][n / 8] >> 4 * (n % 8 / 2) + 16 * (n % 2),
)]
pub struct Awq<'a> {
    /// The weights in a group.
    pub group: usize,
    /// `[k, n / 8]`.
    #[shape(K, N / 8)]
    pub qweight: &'a [u32],
    /// `[groups, n / 8]`.
    #[shape(G, N / 8)]
    pub qzeros: &'a [u32],
    /// `[groups, n]`.
    #[shape(G, N)]
    pub scales: Floats<'a>,
}

/// ONNX Runtime's `MatMulNBits`, with packed zero points or none.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / group, block = [32, 16])]
#[scheme(value = scales[n][g] * (q - if zero_points.is_some() { z } else { 1 << width - 1 }))]
#[unpack(q: u(width) = bits(b[n], width * k), z: u(width) = bits(zero_points[n], width * g))]
pub struct MatMulNBits<'a> {
    /// The attribute `bits`: 2, 4 or 8.
    #[one_of(2, 4, 8)]
    pub width: usize,
    /// The attribute `block_size`.
    pub group: usize,
    /// The input `B`. Each row is a stream of codes, padded to whole groups.
    #[shape(N, G * group * width / 8)]
    pub b: &'a [u8],
    /// `[n, groups]`.
    #[shape(N, G)]
    pub scales: Floats<'a>,
    /// Each row is a stream, padded to a byte.
    #[shape(N, G * width / 8)]
    pub zero_points: Option<&'a [u8]>,
}

/// ONNX Runtime's `MatMulNBits`, with zero points that are floats.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / group, block = [32, 16], value = scales[n][g] * (q - zero_points[n][g]))]
#[unpack(q: u(width) = bits(b[n], width * k))]
pub struct MatMulNBitsFloatZeros<'a> {
    /// The attribute `bits`: 2, 4 or 8.
    #[one_of(2, 4, 8)]
    pub width: usize,
    /// The attribute `block_size`.
    pub group: usize,
    /// The input `B`. Each row is a stream of codes, padded to whole groups.
    #[shape(N, G * group * width / 8)]
    pub b: &'a [u8],
    /// `[n, groups]`.
    #[shape(N, G)]
    pub scales: Floats<'a>,
    /// `[n, groups]`.
    #[shape(N, G)]
    pub zero_points: Floats<'a>,
}

/// MLX's affine mode.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / group, value = scales[n][g] * q + biases[n][g])]
#[unpack(q: u(width) = bits(weight[n], width * k))]
pub struct Mlx<'a> {
    /// The bits of a code: 1 to 6, or 8.
    #[one_of(1, 2, 3, 4, 5, 6, 8)]
    pub width: usize,
    /// The weights in a group.
    pub group: usize,
    /// Each row is a stream of codes.
    #[shape(N, K * width / 32)]
    pub weight: &'a [u32],
    /// `[n, groups]`.
    #[shape(N, G)]
    pub scales: Floats<'a>,
    /// `[n, groups]`.
    #[shape(N, G)]
    pub biases: Floats<'a>,
}

/// The `pack-quantized` format of compressed-tensors.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = if weight_g_idx.is_some() { weight_g_idx[k] } else { k / group }, block = [32, 16])]
#[scheme(value = weight_scale[n][g] * (q - if weight_zero_point.is_some() { z } else { 1 << width - 1 }))]
#[unpack(
    q: u(width) = bits(weight_packed[n], width * k),
    z: u(width) = bits(weight_zero_point[..][g], width * n),
)]
pub struct PackQuantized<'a> {
    /// The bits of a code: 1 to 8.
    #[one_of(1, 2, 3, 4, 5, 6, 7, 8)]
    pub width: usize,
    /// The weights in a group. For a scale in each row, it is `k`.
    pub group: usize,
    /// Each row is a stream of codes.
    #[shape(N, K * width / 32)]
    pub weight_packed: &'a [u32],
    /// Each column is a stream of one group's zero points.
    #[shape(N * width / 32, G)]
    pub weight_zero_point: Option<&'a [u32]>,
    /// `[n, groups]`, or one for all rows.
    #[shape(N | 1, G)]
    pub weight_scale: Floats<'a>,
    /// With act-order, the group of each column.
    #[shape(K)]
    pub weight_g_idx: Option<&'a [i32]>,
}

/// [`PackQuantized`] as it was before version 0.18, when no code lay in two words.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = if weight_g_idx.is_some() { weight_g_idx[k] } else { k / group }, block = [32, 16])]
#[scheme(value = weight_scale[n][g] * (q - if weight_zero_point.is_some() { z } else { 1 << width - 1 }))]
#[unpack(
    q: u(width) = weight_packed[n][k / (32 / width)] >> width * (k % (32 / width)),
    z: u(width) = bits(weight_zero_point[..][g], width * n),
)]
pub struct PackQuantizedPadded<'a> {
    /// The bits of a code: 3, 5, 6 or 7. The other widths fill their words.
    #[one_of(3, 5, 6, 7)]
    pub width: usize,
    /// The weights in a group. For a scale in each row, it is `k`.
    pub group: usize,
    /// Each word has as many codes as fit it.
    #[shape(N, K / ((32 - 32 % width) / width))]
    pub weight_packed: &'a [u32],
    /// Each column is a stream of one group's zero points, without padding.
    #[shape(N * width / 32, G)]
    pub weight_zero_point: Option<&'a [u32]>,
    /// `[n, groups]`, or one for all rows.
    #[shape(N | 1, G)]
    pub weight_scale: Floats<'a>,
    /// With act-order, the group of each column.
    #[shape(K)]
    pub weight_g_idx: Option<&'a [i32]>,
}

/// BitNet's ternary weights, as Transformers packs them: a byte has a code from each quarter of the rows.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(value = scale * (q - 1))]
#[unpack(q: u2 = weight[n % ((N + 3) / 4)][k] >> 2 * (n / ((N + 3) / 4)))]
pub struct BitNet<'a> {
    /// `[n / 4, k]`.
    #[shape(N / 4, K)]
    pub weight: &'a [u8],
    /// It multiplies: `weight_scale` for the `linear_class` `autobitlinear`, and else its reciprocal.
    pub scale: f32,
}

/// NF4 and FP4 of bitsandbytes, which differ in their `quant_map`. Groups run on across rows.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = (n * K + k) / group, block = [32, 1], value = absmax[g] * quant_map[q])]
#[unpack(q: u4 = bits(weight, 4 * (n * K + k ^ 1)))]
pub struct Bnb4<'a> {
    /// The `blocksize`.
    pub group: usize,
    /// The codes of the flattened matrix, the high nibble first.
    #[shape(N * K / 2)]
    pub weight: &'a [u8],
    /// The scale of each group.
    #[shape(G)]
    pub absmax: &'a [f32],
    /// The level of each code.
    #[shape(16)]
    pub quant_map: &'a [f32],
}

impl Bnb4<'_> {
    /// The `quant_map` of NF4, for quantizing. A checkpoint has its own.
    pub const NF4: &'static [f32] = &[
        -1.0,
        -0.6961928,
        -0.52507305,
        -0.3949175,
        -0.28444138,
        -0.18477343,
        -0.091050036,
        0.0,
        0.0795803,
        0.1609302,
        0.2461123,
        0.33791524,
        0.44070983,
        0.562617,
        0.72295684,
        1.0,
    ];

    /// The `quant_map` of FP4.
    pub const FP4: &'static [f32] = &[
        0.0,
        0.0052083335,
        0.6666667,
        1.0,
        0.33333334,
        0.5,
        0.16666667,
        0.25,
        0.0,
        -0.0052083335,
        -0.6666667,
        -1.0,
        -0.33333334,
        -0.5,
        -0.16666667,
        -0.25,
    ];
}

/// [`Bnb4`] with double quantization: its scales are quantized too.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = (n * K + k) / group, block = [32, 1])]
#[scheme(value = (nested_quant_map[absmax[g]] * nested_absmax[g / nested_group] + nested_offset) * quant_map[q])]
#[unpack(q: u4 = bits(weight, 4 * (n * K + k ^ 1)))]
pub struct Bnb4Nested<'a> {
    /// The `blocksize`.
    pub group: usize,
    /// The `nested_blocksize`.
    pub nested_group: usize,
    /// Added to every scale.
    pub nested_offset: f32,
    /// The codes of the flattened matrix, the high nibble first.
    #[shape(N * K / 2)]
    pub weight: &'a [u8],
    /// The code of each group's scale.
    #[shape(G)]
    pub absmax: &'a [u8],
    /// The scales of those codes.
    #[shape(G / nested_group)]
    pub nested_absmax: &'a [f32],
    /// Their levels.
    #[shape(256)]
    pub nested_quant_map: &'a [f32],
    /// The level of each weight's code.
    #[shape(16)]
    pub quant_map: &'a [f32],
}

/// FP8 with a scale for each block of `rows` x `group` weights, as in DeepSeek-V3.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / group, value = scale[n / rows][g] * qdata[n][k])]
pub struct Fp8Block<'a> {
    /// The rows that share a scale.
    pub rows: usize,
    /// The columns that share a scale.
    pub group: usize,
    /// `[n, k]`.
    #[shape(N, K)]
    pub qdata: &'a [e4m3],
    /// It multiplies, even where a file calls it `weight_scale_inv`.
    #[shape(N / rows, G)]
    pub scale: Floats<'a>,
}

/// MXFP4 as safetensors store it. ggml's layout is [`Mxfp4`](super::Mxfp4).
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / 32, value = scale[n][g] * q)]
#[unpack(q: e2m1 = bits(qdata[n], 4 * k))]
pub struct MxE2m1<'a> {
    /// Two codes in a byte, the low nibble first.
    #[shape(N, K / 2)]
    pub qdata: &'a [u8],
    /// One for 32 weights.
    #[shape(N, G)]
    pub scale: &'a [e8m0],
}

/// MXFP6 with 2 bits of exponent.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / 32, value = scale[n][g] * q)]
#[unpack(q: e2m3 = qdata[n][k])]
pub struct MxE2m3<'a> {
    /// A code in the low bits of each byte.
    #[shape(N, K)]
    pub qdata: &'a [u8],
    /// One for 32 weights.
    #[shape(N, G)]
    pub scale: &'a [e8m0],
}

/// MXFP6 with 3 bits of exponent.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / 32, value = scale[n][g] * q)]
#[unpack(q: e3m2 = qdata[n][k])]
pub struct MxE3m2<'a> {
    /// A code in the low bits of each byte.
    #[shape(N, K)]
    pub qdata: &'a [u8],
    /// One for 32 weights.
    #[shape(N, G)]
    pub scale: &'a [e8m0],
}

/// MXFP8 with 4 bits of exponent.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / 32, value = scale[n][g] * qdata[n][k])]
pub struct MxE4m3<'a> {
    /// `[n, k]`.
    #[shape(N, K)]
    pub qdata: &'a [e4m3],
    /// One for 32 weights.
    #[shape(N, G)]
    pub scale: &'a [e8m0],
}

/// MXFP8 with 5 bits of exponent.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / 32, value = scale[n][g] * qdata[n][k])]
pub struct MxE5m2<'a> {
    /// `[n, k]`.
    #[shape(N, K)]
    pub qdata: &'a [e5m2],
    /// One for 32 weights.
    #[shape(N, G)]
    pub scale: &'a [e8m0],
}

/// NVFP4 as ModelOpt and torchao store it. ggml's layout is [`Nvfp4`](super::Nvfp4).
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / 16, value = q * (scale[n][g] * per_tensor_scale))]
#[unpack(q: e2m1 = bits(qdata[n], 4 * k))]
pub struct Nvfp4Scaled<'a> {
    /// Two codes in a byte, the low nibble first.
    #[shape(N, K / 2)]
    pub qdata: &'a [u8],
    /// One for 16 weights.
    #[shape(N, G)]
    pub scale: &'a [e4m3],
    /// Multiplies every scale.
    pub per_tensor_scale: f32,
}

/// NVFP4 as compressed-tensors stores it.
///
/// Scales are multiplied by the reciprocal, so that they can stay bytes. A weight may therefore
/// differ in its last bits from one whose scale was divided.
#[derive(Scheme, Clone, Copy, Debug, Default)]
#[scheme(g = k / 16, value = q * (scale[n][g] * (1 / global_scale)))]
#[unpack(q: e2m1 = bits(qdata[n], 4 * k))]
pub struct Nvfp4Divided<'a> {
    /// The tensor `weight_packed`: two codes in a byte, the low nibble first.
    #[shape(N, K / 2)]
    pub qdata: &'a [u8],
    /// The tensor `weight_scale`: one for 16 weights.
    #[shape(N, G)]
    pub scale: &'a [e4m3],
    /// The tensor `weight_global_scale`, which divides every scale.
    pub global_scale: f32,
}
