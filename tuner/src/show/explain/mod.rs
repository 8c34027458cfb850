//! What a scheme is: its layout, its numerics, its size and its error.

mod error;
mod layout;
mod numerics;
mod picture;

use anyhow::{Error, Result};
use nibblesmith_dsl::cpu::panel::PanelLayout;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use serde::Serialize;

use self::error::Errors;
use self::layout::Layout;
use crate::base::console;
use crate::problem::selection::Activations;
use crate::scheme::{Scheme, USUAL_K};
use crate::source::checkpoint::Checkpoint;

#[derive(Serialize)]
pub struct Explanation {
    scheme: String,
    #[serde(flatten)]
    layout: Layout,
    packed_bits_per_weight: f64,
    /// The packed size with `packing = wide`, if that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    wide_bits_per_weight: Option<f64>,
    activations: Vec<&'static str>,
    numerics: String,
    declaration: String,
    #[serde(flatten)]
    errors: Option<Errors>,
    #[serde(skip)]
    parts: Vec<(&'static str, String)>,
}

impl Explanation {
    pub fn new(scheme: &Scheme, model: Option<&Checkpoint>) -> Result<Self> {
        let (numerics, declaration) = (&scheme.numerics, scheme.origin.declaration()?);
        let has = |mode: &Activations| {
            mode.signature(numerics).is_ok()
                && (*mode != Activations::Quantized || scheme.has_row_scales())
        };
        let wide = numerics.has_wide_form().then(|| packed_bits(scheme, &numerics.wide()));
        Ok(Self {
            scheme: scheme.origin.label(),
            layout: Layout::new(scheme, &declaration)?,
            packed_bits_per_weight: packed_bits(scheme, numerics)?,
            wide_bits_per_weight: wide.transpose()?,
            activations: Activations::ALL.into_iter().filter(has).map(Activations::name).collect(),
            numerics: numerics.to_string(),
            declaration: declaration.text(),
            errors: model.map(|model| Errors::measure(model, scheme)).transpose()?,
            parts: numerics::describe(numerics),
        })
    }

    pub fn print(&self) -> Result<()> {
        let Self { scheme, layout, declaration, .. } = self;
        console::print(format_args!("{scheme}: {}\n\n{declaration}\n", layout.summary))?;
        console::print(format_args!("{}\n", layout.picture.join("\n")))?;
        let (file, packed) =
            (rounded(layout.bits_per_weight), rounded(self.packed_bits_per_weight));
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
            let sizes = [it.layout.bits_per_weight, it.packed_bits_per_weight];
            let cells = [it.scheme.clone()].into_iter().chain(sizes.map(|it| format!("{it:.3}")));
            cells.chain([it.activations.join(", ")]).collect()
        };
        let header = ["scheme", "bits per weight", "packed", "activations"];
        console::print_table(&header, &Vec::from_iter(all.iter().map(row)))
    }
}

/// For the CPU.
fn packed_bits(scheme: &Scheme, numerics: &Numerics) -> Result<f64> {
    let signature = Signature::new(numerics.clone(), Mode::F32).map_err(Error::msg)?;
    let k = USUAL_K.next_multiple_of(scheme.granule());
    let matrix = scheme.matrix([PANEL, k])?;
    let bytes =
        PanelLayout::of(&signature, &matrix).bytes_of(matrix.places(numerics) / numerics.block);
    Ok(8.0 * bytes as f64 / (PANEL * k) as f64)
}

fn rounded(bits: f64) -> f64 {
    (bits * 1e4).round() / 1e4
}
