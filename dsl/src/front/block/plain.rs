//! Weights that are floats themselves: `#[scheme(block = 1, value = w)]`.

use super::reader::{Batch, Calculation, Gather, Number, Reader, Word};
use crate::front::formula::errors::bail;
use crate::front::formula::expr::{Expr, Formula, Kind};
use crate::front::formula::scope::{Bit, Scope};
use crate::ir::encoding::{Encoding, PLAIN_RECORD as RECORD};
use crate::ir::numerics::{Factor, Float, FloatFormat, Map, Numerics};
use crate::ir::record::RecordLayout;
use crate::ir::types::Type;

pub(super) fn lower(
    scope: &Scope,
    value: &Formula,
    write_if: Option<&Expr>,
) -> syn::Result<(Numerics, Reader, Encoding)> {
    let format = match &scope.fields[..] {
        [only] if value.body.kind == Kind::Field(0) && only.length.is_none() => match only.ty {
            Type::Float(format) => Some(format),
            _ => None,
        },
        _ => None,
    };
    let Some(format) = format else {
        bail!(
            value.body.origin,
            "a block of one weight is a plain float: one field of `f16`, `bf16` or `f32`, which is \
             the whole `value`; for anything else, use a multiple of 4 weights"
        );
    };
    if let Some(condition) = write_if {
        bail!(condition.origin, "a plain float is only rounded; remove `write_if`");
    }
    let unit = Factor { float: Float { group: RECORD, format: FloatFormat::F32 }, small: None };
    let width = 8 * format.bytes();
    let numerics = Numerics::new(RECORD, width as u32, Map::Plain(format), unit);
    let layout = RecordLayout::new(&numerics);

    let weight = |index: usize| {
        let bit = |place| Bit::Stored { at: index * width + place, inverted: false };
        let bits: Vec<_> = (0..width).map(bit).collect();
        Word { index, inputs: vec![Gather::new(&bits, RECORD * format.bytes())] }
    };
    let scale = Word { index: layout.scale.float.first, inputs: Vec::new() };
    let batches = vec![
        Batch {
            calculation: Calculation::Copy { flip: 0 },
            words: (0..RECORD).map(weight).collect(),
        },
        Batch { calculation: Calculation::Constant(Number::Float(1.0)), words: vec![scale] },
    ];
    let reader = Reader::new(RECORD * format.bytes(), layout.words, batches);
    Ok((numerics, reader, Encoding::of_plain(format)))
}
