//! A block scheme as a model file holds it.

use std::rc::Rc;

use anyhow::{Context, Result, bail};
use nibblesmith::gguf::type_name;
use nibblesmith::internal::Sizes;
use nibblesmith::model::Matrix;
use nibblesmith::model::internal::Described;
use nibblesmith_schemes::usage::WrongUsage;
use nibblesmith_schemes::{Blocks, Kind, Scheme, builtin, travel};

/// What a mix chooses from by default: the formats in which llama.cpp multiplies weights.
pub const GGML: [&str; 26] = [
    "q1_0", "q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",
    "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs",
    "tq1_0", "tq2_0", "mxfp4", "nvfp4", "f16",
];

/// For rows that are not whole blocks, narrowest first.
const FALLBACKS: [&str; 4] = ["iq4_nl", "q5_0", "q5_1", "q8_0"];
/// Beyond the ids of ggml and its forks.
const TYPE_IDS: u32 = 1024;

pub struct Format {
    pub scheme: Scheme,
    pub described: Described,
    /// Its GGUF type, if it is built in and has one.
    pub type_id: Option<u32>,
}

impl Format {
    pub fn new(scheme: Scheme) -> Result<Rc<Self>> {
        let name = &scheme.origin.name;
        let Kind::Blocks(blocks) = &scheme.kind else {
            bail!(WrongUsage(format!(
                "{name} is a tensor scheme, and a model is written in block schemes, such as q4_0"
            )));
        };
        let described = travel::describe(&scheme.origin, blocks)?;
        let has_the_name = |id: &u32| described.declared.is_none() && type_name(*id) == Some(name);
        let type_id = (0..TYPE_IDS).find(has_the_name);
        Ok(Rc::new(Self { scheme, described, type_id }))
    }

    pub fn built_in(name: &str) -> Result<Rc<Self>> {
        Self::new(Scheme::of_format(name).with_context(|| format!("{name} is no block format"))?)
    }

    pub fn name(&self) -> &str {
        &self.described.name
    }

    pub fn blocks(&self) -> &Blocks {
        let Kind::Blocks(blocks) = &self.scheme.kind else { unreachable!("`new` has checked") };
        blocks
    }

    /// The same for schemes that store weights alike, whatever their names.
    pub fn key(&self) -> String {
        let declared = self.described.declared.as_ref();
        declared.map_or_else(|| self.name().into(), |it| format!("{:016x}", it.layout))
    }

    pub fn fits(&self, matrix: &Matrix) -> bool {
        matrix.shape()[1].is_multiple_of(self.blocks().sizes().block)
    }

    /// Of a matrix that it fits, with all its experts.
    pub fn bytes(&self, matrix: &Matrix) -> u64 {
        let (Sizes { block, block_bytes, header_bytes }, [n, k]) =
            (self.blocks().sizes(), matrix.shape());
        let row = (k / block) as u64 * block_bytes as u64 + header_bytes as u64;
        (matrix.experts().unwrap_or(1) * n) as u64 * row
    }

    /// Itself if it fits. Otherwise the narrowest fallback that has at least its bits, or `f16`.
    pub fn or_fallback(self: &Rc<Self>, matrix: &Matrix) -> Result<Rc<Self>> {
        if self.fits(matrix) {
            return Ok(self.clone());
        }
        let floats = if matrix.format() == "bf16" { "bf16" } else { "f16" };
        Self::built_in(fallback(self.blocks().sizes(), matrix.shape()[1]).unwrap_or(floats))
    }
}

/// The narrowest fallback for rows of `k` weights that has at least the bits of a scheme's `own`.
pub fn fallback(own: Sizes, k: usize) -> Option<&'static str> {
    FALLBACKS.into_iter().find(|name| {
        let Sizes { block, block_bytes, .. } = builtin::format(name).expect("ggml's").blocks.sizes;
        k.is_multiple_of(block) && block_bytes * own.block >= own.block_bytes * block
    })
}
