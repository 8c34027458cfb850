//! Every built-in format, as data.
#![allow(dead_code, reason = "each test uses a part")]

use nibblesmith::internal::{BlockFormat, Quantizer};
use nibblesmith::{Result, Scheme, formats};

type Weighted = fn(&[f32], [usize; 2], &[f32]) -> Result<Vec<u8>>;

pub struct Format {
    /// The format's name, as ggml spells it.
    pub name: &'static str,
    pub block: usize,
    pub block_bytes: usize,
    pub header_bytes: usize,
    pub numerics: &'static str,
    pub reader: BlockFormat,
    pub dequantize: fn(&[u8], [usize; 2]) -> Result<Vec<f32>>,
    pub quantize: fn(&[f32], [usize; 2]) -> Result<Vec<u8>>,
    pub quantize_weighted: Weighted,
    pub quantizer: fn() -> Quantizer<'static>,
}

impl Format {
    /// Whether it has vector codebooks.
    pub fn has_codebooks(&self) -> bool {
        self.numerics.contains("book=")
    }

    /// The size of a row of `k` weights.
    pub fn row_bytes(&self, k: usize) -> usize {
        self.header_bytes + k / self.block * self.block_bytes
    }

    /// A matrix that repeats the blocks of `row`, with its header in front of each row.
    pub fn repeated(&self, row: &[u8], [n, k]: [usize; 2]) -> Vec<u8> {
        let (header, blocks) = row.split_at(self.header_bytes);
        let length = self.row_bytes(k) - header.len();
        let blocks = blocks.repeat((n * length).div_ceil(blocks.len()));
        Vec::from_iter(blocks.chunks(length).take(n).flat_map(|own| [header, own])).concat()
    }

    /// Whether its weights are floats themselves.
    pub fn is_plain(&self) -> bool {
        self.block == 1
    }
}

pub const fn format<S: Scheme>(name: &'static str) -> Format {
    Format {
        name,
        block: S::BLOCK,
        block_bytes: S::BLOCK_BYTES,
        header_bytes: S::HEADER_BYTES,
        numerics: S::NUMERICS,
        reader: BlockFormat::of::<S>(),
        dequantize: S::dequantize,
        quantize: S::quantize,
        quantize_weighted: S::quantize_weighted,
        quantizer: || Quantizer::new(S::NAME, S::ENCODING, S::DERIVE).unwrap(),
    }
}

/// The list `ggml`.
pub const FORMATS: &[Format] = &[
    format::<formats::Q1_0>("q1_0"),
    format::<formats::Q2_0>("q2_0"),
    format::<formats::Q4_0>("q4_0"),
    format::<formats::Q4_1>("q4_1"),
    format::<formats::Q5_0>("q5_0"),
    format::<formats::Q5_1>("q5_1"),
    format::<formats::Q8_0>("q8_0"),
    format::<formats::Q8_1>("q8_1"),
    format::<formats::Q2K>("q2_k"),
    format::<formats::Q3K>("q3_k"),
    format::<formats::Q4K>("q4_k"),
    format::<formats::Q5K>("q5_k"),
    format::<formats::Q6K>("q6_k"),
    format::<formats::Q8K>("q8_k"),
    format::<formats::Iq4Nl>("iq4_nl"),
    format::<formats::Iq4Xs>("iq4_xs"),
    format::<formats::Tq1_0>("tq1_0"),
    format::<formats::Tq2_0>("tq2_0"),
    format::<formats::Mxfp4>("mxfp4"),
    format::<formats::Nvfp4>("nvfp4"),
    format::<formats::Iq1S>("iq1_s"),
    format::<formats::Iq1M>("iq1_m"),
    format::<formats::Iq2Xxs>("iq2_xxs"),
    format::<formats::Iq2Xs>("iq2_xs"),
    format::<formats::Iq2S>("iq2_s"),
    format::<formats::Iq3Xxs>("iq3_xxs"),
    format::<formats::Iq3S>("iq3_s"),
    format::<formats::F16>("f16"),
    format::<formats::Bf16>("bf16"),
    format::<formats::F32>("f32"),
];

/// The list `ik`.
pub const IK: &[Format] = &[
    format::<formats::Q6_0>("q6_0"),
    format::<formats::Iq2K>("iq2_k"),
    format::<formats::Iq3K>("iq3_k"),
    format::<formats::Iq4K>("iq4_k"),
    format::<formats::Iq5K>("iq5_k"),
    format::<formats::Iq6K>("iq6_k"),
    format::<formats::Iq2Ks>("iq2_ks"),
    format::<formats::Iq2Kl>("iq2_kl"),
    format::<formats::Iq3Ks>("iq3_ks"),
    format::<formats::Iq4Ks>("iq4_ks"),
    format::<formats::Iq4Kss>("iq4_kss"),
    format::<formats::Iq5Ks>("iq5_ks"),
    format::<formats::Iq1Kt>("iq1_kt"),
    format::<formats::Iq2Kt>("iq2_kt"),
    format::<formats::Iq3Kt>("iq3_kt"),
    format::<formats::Iq4Kt>("iq4_kt"),
];

/// The list `bonsai`.
pub const BONSAI: &[Format] =
    &[format::<formats::Pq2_0>("pq2_0"), format::<formats::Ptq1_0>("ptq1_0")];

/// The formats of all three lists.
pub fn all() -> impl Iterator<Item = &'static Format> + Clone {
    FORMATS.iter().chain(IK).chain(BONSAI)
}

/// ggml's formats, and one of each kind that the other lists add. `NIBBLESMITH_TEST_ALL=1` takes all.
pub fn sample() -> impl Iterator<Item = &'static Format> {
    let is_all = std::env::var_os("NIBBLESMITH_TEST_ALL").is_some();
    let kinds = ["iq2_k", "iq2_kl", "iq5_ks"];
    let others =
        all().skip(FORMATS.len()).filter(move |format| is_all || kinds.contains(&format.name));
    FORMATS.iter().chain(others)
}
