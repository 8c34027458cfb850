//! A scheme as a model file holds it.

use std::rc::Rc;

use anyhow::{Context, Result};
use nibblesmith::gguf::type_name;
use nibblesmith::internal::Sizes;
use nibblesmith::model::Matrix;
use nibblesmith::model::internal::{Declared, Described, Fields};
use nibblesmith_schemes::{Kind, Scheme, Tensors, USUAL_K, builtin, travel};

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
/// Rows that are whole words of codes of any width, and whole tiles of any trellis.
const WHOLE_ROWS: usize = 32;

pub struct Format {
    pub scheme: Scheme,
    /// With its settings, as `--scheme` takes it.
    name: String,
    /// `None` if it is built in.
    declared: Option<Declared>,
    /// Its GGUF type, if it is built in and has one.
    pub type_id: Option<u32>,
}

impl Format {
    pub fn new(scheme: Scheme) -> Result<Rc<Self>> {
        let (name, declared) = (scheme.origin.label(), travel::declare(&scheme)?);
        let has_the_name = |id: &u32| declared.is_none() && type_name(*id) == Some(&name);
        let type_id = (0..TYPE_IDS).find(has_the_name);
        Ok(Rc::new(Self { scheme, name, declared, type_id }))
    }

    pub fn built_in(name: &str) -> Result<Rc<Self>> {
        Self::new(Scheme::of_format(name).with_context(|| format!("{name} is no block format"))?)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_built_in(&self) -> bool {
        self.declared.is_none()
    }

    /// The weights of a block, unless it is a tensor scheme.
    pub fn block(&self) -> Option<usize> {
        let Kind::Blocks(blocks) = &self.scheme.kind else { return None };
        Some(blocks.sizes().block)
    }

    /// The same for schemes that store weights alike, whatever their names.
    pub fn key(&self) -> String {
        let layout = self.declared.as_ref().map(|it| format!("{:016x}", it.layout));
        let name = layout.unwrap_or_else(|| self.scheme.origin.name.clone());
        match &self.scheme.kind {
            Kind::Blocks(_) => name,
            Kind::Tensors(tensors) => format!("{name}:{}", tensors.describe()),
        }
    }

    pub fn fits(&self, matrix: &Matrix) -> bool {
        let shape @ [n, k] = matrix.shape();
        match &self.scheme.kind {
            Kind::Blocks(blocks) => k.is_multiple_of(blocks.sizes().block),
            Kind::Tensors(tensors) => {
                tensors.contents(shape).is_ok()
                    && tensors.sample([WHOLE_ROWS + n % WHOLE_ROWS, k]).is_ok()
            }
        }
    }

    /// Of a matrix that it fits, with all its experts.
    pub fn bytes(&self, matrix: &Matrix) -> u64 {
        let shape @ [n, k] = matrix.shape();
        let each = match &self.scheme.kind {
            Kind::Blocks(blocks) => {
                let Sizes { block, block_bytes, header_bytes } = blocks.sizes();
                n as u64 * ((k / block) as u64 * block_bytes as u64 + header_bytes as u64)
            }
            Kind::Tensors(tensors) => bytes_of_fields(tensors, shape).expect("it fits"),
        };
        matrix.experts().unwrap_or(1) as u64 * each
    }

    /// How a file describes weights of a shape that it fits: experts, if there are any, then N and K.
    pub fn describe(&self, shape: &[usize]) -> Result<Described> {
        let origin = &self.scheme.origin;
        let fields = match (&self.scheme.kind, shape) {
            (Kind::Tensors(tensors), &[.., n, k]) => Some(Fields {
                shape: shape.into(),
                settings: origin.settings.clone(),
                list: tensors.contents([n, k])?,
            }),
            _ => None,
        };
        Ok(Described { name: origin.name.clone(), declared: self.declared.clone(), fields })
    }

    /// Itself if it fits. Otherwise the narrowest fallback that has at least its bits, or `f16`.
    pub fn or_fallback(self: &Rc<Self>, matrix: &Matrix) -> Result<Rc<Self>> {
        if self.fits(matrix) {
            return Ok(self.clone());
        }
        let own = match &self.scheme.kind {
            Kind::Blocks(blocks) => blocks.sizes(),
            Kind::Tensors(tensors) => {
                let block_bytes = bytes_of_fields(tensors, [WHOLE_ROWS, USUAL_K])? as usize;
                Sizes { block: WHOLE_ROWS * USUAL_K, block_bytes, header_bytes: 0 }
            }
        };
        let floats = if matrix.format() == "bf16" { "bf16" } else { "f16" };
        Self::built_in(fallback(own, matrix.shape()[1]).unwrap_or(floats))
    }
}

fn bytes_of_fields(tensors: &Tensors, shape: [usize; 2]) -> Result<u64> {
    Ok(tensors.contents(shape)?.iter().map(|field| field.1.bytes()).sum())
}

/// The narrowest fallback for rows of `k` weights that has at least the bits of a scheme's `own`.
pub fn fallback(own: Sizes, k: usize) -> Option<&'static str> {
    FALLBACKS.into_iter().find(|name| {
        let Sizes { block, block_bytes, .. } = builtin::format(name).expect("ggml's").blocks.sizes;
        k.is_multiple_of(block) && block_bytes * own.block >= own.block_bytes * block
    })
}
