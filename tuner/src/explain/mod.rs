//! What a scheme is: its layout, its numerics, its size and its error.

mod error;
mod numerics;
mod picture;

use anyhow::{Error, Result};
use nibblesmith::internal::Panels;
use nibblesmith_dsl::numerics::Numerics;
use nibblesmith_dsl::panel::PANEL;
use nibblesmith_dsl::scheme::picture::{Field, fields};
use nibblesmith_dsl::signature::{Mode, Signature};
use serde::Serialize;
use serde_json::{Value, json};

use self::error::Errors;
use crate::cli::Activations;
use crate::console;
use crate::model::Checkpoint;
use crate::scheme::Scheme;
use crate::scheme::source::located;
use crate::worker::values;

/// About the row length at which sizes are given.
const K: usize = 4096;

#[derive(Serialize)]
pub struct Explanation {
    scheme: String,
    block: usize,
    block_bytes: usize,
    bits_per_weight: f64,
    packed_bits_per_weight: f64,
    /// With `packing = wide`, if that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    wide_bits_per_weight: Option<f64>,
    activations: Vec<&'static str>,
    numerics: String,
    declaration: String,
    fields: Vec<Value>,
    #[serde(flatten)]
    errors: Option<Errors>,
    #[serde(skip)]
    parts: Vec<(&'static str, String)>,
    #[serde(skip)]
    picture: Vec<String>,
}

impl Explanation {
    pub fn new(scheme: &Scheme, model: Option<&Checkpoint>) -> Result<Self> {
        let (numerics, declaration) = (&scheme.numerics, scheme.origin.declaration()?);
        let fields = fields(&declaration.input).map_err(located)?;
        let field = |Field { name, ty, length, offset, bits }: &Field| json!({ "name": name, "type": ty, "length": length, "offset": offset, "bits": bits });
        let allowed = Activations::ALL.into_iter().filter(|mode| mode.signature(numerics).is_ok());
        let wide = (!numerics.books.is_empty()).then(|| packed_bits(&numerics.wide()));
        Ok(Self {
            scheme: scheme.name().into(),
            block: numerics.block,
            block_bytes: scheme.block_bytes(),
            bits_per_weight: 8.0 * scheme.block_bytes() as f64 / numerics.block as f64,
            packed_bits_per_weight: packed_bits(numerics)?,
            wide_bits_per_weight: wide.transpose()?,
            activations: allowed.map(Activations::name).collect(),
            numerics: numerics.to_string(),
            declaration: declaration.text(),
            fields: fields.iter().map(field).collect(),
            errors: model.map(|model| Errors::measure(model, scheme)).transpose()?,
            parts: numerics::describe(numerics),
            picture: picture::draw(&fields),
        })
    }

    pub fn print(&self) -> Result<()> {
        let Self { scheme, block, block_bytes, declaration, .. } = self;
        console::print(format_args!("{scheme}: {block} weights in {block_bytes} bytes\n"))?;
        console::print(format_args!("{declaration}\n\n{}\n", self.picture.join("\n")))?;
        let (file, packed) = (rounded(self.bits_per_weight), rounded(self.packed_bits_per_weight));
        let wide = self.wide_bits_per_weight.map(|bits| format!(", {} wide", rounded(bits)));
        let size = format!("{file} in the file, {packed} packed{}", wide.unwrap_or_default());
        let rest = [("bits per weight", size), ("activations", self.activations.join(", "))];
        for (part, text) in self.parts.iter().chain(&rest) {
            console::print(format_args!("{part:16} {text}"))?;
        }
        let Some(errors) = &self.errors else { return Ok(()) };
        console::print("")?;
        errors.print()
    }

    /// A row for each.
    pub fn print_table(all: &[Self]) -> Result<()> {
        let row = |it: &Self| {
            let sizes = [it.bits_per_weight, it.packed_bits_per_weight];
            let cells = [it.scheme.clone()].into_iter().chain(sizes.map(|it| format!("{it:.3}")));
            cells.chain([it.activations.join(", ")]).collect()
        };
        let header = ["scheme", "bits per weight", "packed", "activations"];
        console::print_table(&header, &Vec::from_iter(all.iter().map(row)))
    }
}

/// For the CPU.
fn packed_bits(numerics: &Numerics) -> Result<f64> {
    let signature = Signature::new(numerics.clone(), Mode::F32).map_err(Error::msg)?;
    let k = K.next_multiple_of(numerics.block);
    let panels = Panels::pack(&signature, [PANEL, k], values::random_weights(numerics))?;
    Ok(8.0 * panels.bytes() as f64 / (PANEL * k) as f64)
}

fn rounded(bits: f64) -> f64 {
    (bits * 1e4).round() / 1e4
}
