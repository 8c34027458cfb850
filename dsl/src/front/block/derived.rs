//! `#[derived]`: fields of the struct that are calculated from the others, and only written.

use super::range::Range;
use super::reader::Reader;
use super::series::Series;
use super::specialize::Context;
use crate::front::formula::attributes::Setting;
use crate::front::formula::errors::bail;
use crate::front::formula::expr::{Formula, Kind};
use crate::front::formula::resolve::{self, Need, Place};
use crate::front::formula::scope::{Element, Scope};
use crate::ir::numerics::FloatFormat;
use crate::ir::types::Type;

/// How to fill in one field, once the rest of the block is written.
pub struct Derived {
    /// Its first byte.
    pub offset: usize,
    /// The size of one value.
    pub bytes: usize,
    /// Its format, if it holds floats.
    pub format: Option<FloatFormat>,
    /// Gives a word for each value: an integer that fits, or the bits of an `f32`.
    pub reader: Reader,
}

pub(super) fn declare(
    scope: &Scope,
    value: &Formula,
    all: &[Setting],
    setting: &Setting,
) -> syn::Result<Derived> {
    let key = &setting.key;
    let find = |setting: &Setting| scope.fields.iter().position(|field| setting.is(&field.name));
    let Some((index, offset)) =
        find(setting).and_then(|index| Some((index, scope.fields[index].offset()?)))
    else {
        bail!(key, "`{key}` is not a field of the struct; `#[derived]` says what to write in one");
    };
    let field = &scope.fields[index];
    if offset >= scope.block_bytes - scope.header_bytes {
        bail!(key, "`{key}` belongs to the whole row, so no one block can derive it");
    }
    if all.iter().filter(|other| find(other) == Some(index)).count() > 1 {
        bail!(key, "`{key}` is derived twice; remove one");
    }
    if field.ty.width() > 32 {
        bail!(key, "`{key}` is `{}`, but a derived field has at most 32 bits", field.ty);
    }
    let owners = &scope.owners[8 * offset..][..field.total_bits()];
    let is_read = |field| value.body.find(&|part| part.kind == Kind::Field(field)).is_some();
    if is_read(index) || owners.iter().flatten().any(|owner: &Element| is_read(owner.field)) {
        bail!(key, "`value` reads `{key}`, but a derived field is only written");
    }

    let need = if field.ty.is_float() { Need::Number } else { Need::Integer };
    let dimensions = usize::from(field.length.is_some());
    let mut formula = resolve::closure(scope, Place::Derived, dimensions, &setting.value, need)?;
    for other in all.iter().filter_map(find) {
        if let Some(mention) = formula.body.find(&|part| part.kind == Kind::Field(other)) {
            bail!(mention.origin, "this is derived too; repeat its formula instead");
        }
    }
    if field.ty.is_float() {
        formula.body = formula.body.into_float();
    }
    let context = &Context { scope, block: field.elements(), value: &formula };
    let series = Series::with_group(context, &formula.body, 1)?;
    if let Some((Range { min, max, .. }, (least, most))) = series.range.zip(field.ty.range())
        && (min < least || max > most)
    {
        bail!(
            setting.value,
            "this ranges from {min} to {max}, beyond `{}`; widen the type of `{key}`",
            field.ty
        );
    }
    Ok(Derived {
        offset,
        bytes: field.ty.width() as usize / 8,
        format: if let Type::Float(format) = field.ty { Some(format) } else { None },
        reader: Reader::new(scope.block_bytes, field.elements(), series.into_batches(context, 0)),
    })
}
