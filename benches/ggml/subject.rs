//! The formats that are compared, and the numbers that every side multiplies.

use fastrand::Rng;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::Result;
use super::formats::{FORMATS, Format, IK};
use super::layer::{MAX_K, PROMPT, Shape};

/// Quantizing is slow for codebooks, so this many weights are repeated. With a prime among its
/// factors, neighbouring rows differ.
const DISTINCT_WEIGHTS: usize = 256 * 1021;
/// The groups of `MatMulNBits`, and its activations.
const GROUPED: [(usize, &str); 4] = [(32, "i8"), (128, "i8"), (32, "f32"), (128, "f32")];

#[derive(Clone)]
pub struct Subject {
    /// What every side is told.
    pub name: String,
    /// None for `MatMulNBits`, a block of which is a group's codes and then its scale.
    pub format: Option<&'static Format>,
    pub activations: &'static str,
    pub block: usize,
    pub block_bytes: usize,
}

/// One long row, whose blocks are repeated to fill a matrix, and what they decode to.
pub struct Weights {
    /// After the header, if the format's rows have one.
    pub blocks: Vec<u8>,
    values: Vec<f32>,
}

pub fn all() -> Vec<Subject> {
    let grouped = GROUPED.map(|(block, activations)| Subject {
        name: format!("nbits_{block}_{activations}"),
        format: None,
        activations,
        block,
        block_bytes: block / 2 + size_of::<f32>(),
    });
    FORMATS.iter().chain(IK).map(Subject::of).chain(grouped).collect()
}

/// Every product takes its rows from the start of these.
pub fn activations() -> Vec<f32> {
    gaussian(PROMPT * MAX_K, 1)
}

fn gaussian(count: usize, seed: u64) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    let value =
        |_| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
    (0..count).map(value).collect()
}

impl Subject {
    pub fn of(format: &'static Format) -> Self {
        Self {
            name: format.name.into(),
            format: Some(format),
            activations: if format.is_plain() { "f32" } else { "i8" },
            block: format.block,
            block_bytes: format.block_bytes,
        }
    }

    /// ggml keeps activations in two formats, and cannot multiply by weights that have them.
    pub fn is_in_ggml(&self) -> bool {
        self.format.is_some() && !self.is_iks_own() && !["q8_1", "q8_k"].contains(&&*self.name)
    }

    pub fn is_iks_own(&self) -> bool {
        IK.iter().any(|format| format.name == self.name)
    }

    /// Whether it is a quantized format that ik_llama.cpp may have. Its side knows.
    pub fn may_be_in_ik(&self) -> bool {
        self.activations == "i8" && (self.is_in_ggml() || self.is_iks_own())
    }

    /// Whether candle can load this format from a file.
    pub fn is_in_candle(&self) -> bool {
        let names = "q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k f16 bf16 f32";
        names.split(' ').any(|name| name == self.name)
    }

    /// Whether it has scalar codes of 3 bits or more, so that memory alone should limit one row.
    pub fn should_stream(&self) -> bool {
        let is_scalar =
            |numerics: Numerics| numerics.decoding.is_stored() && numerics.code_bits >= 3;
        self.activations == "i8" && self.numerics().is_some_and(is_scalar)
    }

    fn numerics(&self) -> Option<Numerics> {
        self.format?.numerics.parse().ok()
    }

    /// The signature of one of ggml's formats, with `i8` or `f32` activations.
    pub fn signature(&self, activations: &str) -> Result<Signature> {
        let mode = if activations == "i8" { Mode::I8 { group: self.block } } else { Mode::F32 };
        Ok(Signature::new(self.numerics().ok_or("it is no block scheme")?, mode)?)
    }

    /// The size of a matrix in a file.
    pub fn bytes(&self, shape: Shape) -> usize {
        let headers = shape.n * self.format.map_or(0, |format| format.header_bytes);
        headers + shape.weights() / self.block * self.block_bytes
    }

    /// How many copies of a matrix of each shape fill `bytes`.
    pub fn copies(&self, shapes: &[Shape], bytes: usize) -> usize {
        bytes.div_ceil(shapes.iter().map(|&shape| self.bytes(shape)).sum())
    }

    pub fn weights(&self) -> Result<Weights> {
        let (source, shape) = (gaussian(DISTINCT_WEIGHTS, 2), [1, DISTINCT_WEIGHTS]);
        if let Some(format) = self.format {
            let blocks = (format.quantize)(&source, shape)?;
            return Ok(Weights { values: (format.dequantize)(&blocks, shape)?, blocks });
        }
        let (mut blocks, mut values) = (Vec::new(), Vec::new());
        for group in source.chunks(self.block) {
            let scale = group.iter().fold(0.0, |peak, value| value.abs().max(peak)) / 7.0;
            let code = |value: f32| (value / scale + 8.0).round() as u8;
            blocks.extend(group.chunks(2).map(|pair| code(pair[0]) | code(pair[1]) << 4));
            blocks.extend(scale.to_ne_bytes());
            values.extend(group.iter().map(|&value| scale * (f32::from(code(value)) - 8.0)));
        }
        Ok(Weights { blocks, values })
    }
}

impl Weights {
    /// The relative RMS error of the first outputs of a product, against sums in `f64`.
    pub fn error(&self, Shape { n, k, .. }: Shape, x: &[f32], outputs: &[f64]) -> f64 {
        let (mut wrong, mut whole) = (0.0, 0.0);
        for (index, output) in outputs.iter().enumerate() {
            let row = self.values.iter().cycle().skip(index % n * k % self.values.len());
            let products = x[index / n * k..][..k].iter().zip(row);
            let exact: f64 = products.map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
            wrong += (output - exact).powi(2);
            whole += exact.powi(2);
        }
        (wrong / whole).sqrt()
    }
}
