//! How a scheme lies in a file.

use anyhow::Result;
use nibblesmith::internal::Sizes;
use nibblesmith_dsl::front::block::picture::{FieldBits, fields};
use serde::Serialize;
use serde_json::{Value, json};

use super::picture;
use crate::scheme::source::{Declaration, located};
use crate::scheme::{Kind, Scheme, Tensors, USUAL_K};

/// Enough for scales that rows share.
const ROWS: usize = 128;

#[derive(Serialize)]
pub struct Layout {
    #[serde(skip_serializing_if = "Option::is_none")]
    block: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_bytes: Option<usize>,
    pub bits_per_weight: f64,
    fields: Vec<Value>,
    #[serde(skip)]
    pub summary: String,
    #[serde(skip)]
    pub picture: Vec<String>,
}

impl Layout {
    pub fn new(scheme: &Scheme, declaration: &Declaration) -> Result<Self> {
        match &scheme.kind {
            Kind::Blocks(blocks) => {
                Ok(Self::of_blocks(blocks.sizes(), &fields(&declaration.input).map_err(located)?))
            }
            Kind::Tensors(tensors) => Self::of_tensors(tensors),
        }
    }

    fn of_blocks(Sizes { block, block_bytes, header_bytes }: Sizes, fields: &[FieldBits]) -> Self {
        let field = |FieldBits { name, ty, length, offset, bits }: &FieldBits| json!({ "name": name, "type": ty, "length": length, "offset": offset, "bits": bits });
        let mut summary =
            format!("{block} weight{} in {block_bytes} bytes", if block == 1 { "" } else { "s" });
        if header_bytes > 0 {
            summary += &format!(", and {header_bytes} before each row, drawn after the block");
        }
        let header = header_bytes as f64 / USUAL_K.next_multiple_of(block) as f64;
        Self {
            block: Some(block),
            block_bytes: Some(block_bytes),
            bits_per_weight: 8.0 * (block_bytes as f64 / block as f64 + header),
            fields: fields.iter().map(field).collect(),
            summary,
            picture: picture::draw(fields),
        }
    }

    /// The declaration's formulas say where the bits are, so this adds what each tensor takes.
    fn of_tensors(tensors: &Tensors) -> Result<Self> {
        let (declaration, sample) = (&tensors.declaration, tensors.sample([ROWS, USUAL_K])?);
        let mut layout = Self {
            block: None,
            block_bytes: None,
            bits_per_weight: 0.0,
            fields: Vec::new(),
            summary: format!("{} tensors, with {}", sample.tensors.len(), tensors.describe()),
            picture: vec![format!("{:18} {:5} {:28} bits per weight", "tensor", "type", "shape")],
        };
        for (member, ty, bytes) in sample.tensors {
            let (member, ty) = (&declaration.members[member], ty.to_string());
            let sizes = member.shape.iter().map(|size| declaration.text(&size.length));
            let (name, shape) = (&member.name, format!("[{}]", Vec::from_iter(sizes).join(", ")));
            let bits = 8.0 * bytes as f64 / (ROWS * USUAL_K) as f64;
            layout.bits_per_weight += bits;
            layout.picture.push(format!("{name:18} {ty:5} {shape:28} {bits:15.4}"));
            layout
                .fields
                .push(json!({ "name": name, "type": ty, "shape": shape, "bits_per_weight": bits }));
        }
        Ok(layout)
    }
}
