//! Where a block keeps each field, for `nibblesmith explain` to draw.

use syn::DeriveInput;

use super::attributes::Attributes;
use super::{bitmap, layout};
use crate::front::formula::scope::{Bit, Element};
use crate::front::formula::tables;

/// A field of the struct, or one that `#[unpack]` makes.
pub struct FieldBits {
    /// Its name.
    pub name: String,
    /// The type of one value.
    pub ty: String,
    /// `None` unless it is an array.
    pub length: Option<usize>,
    /// Its first byte, if it is a field of the struct.
    pub offset: Option<usize>,
    /// For each value, lowest bit first, the bit of the block that holds it. A constant has none,
    /// and an exclusive or has the first of its bits.
    pub bits: Vec<Vec<Option<usize>>>,
}

/// The struct's fields, those of the row's header as if they followed it, then the unpacked ones.
pub fn fields(input: &DeriveInput) -> syn::Result<Vec<FieldBits>> {
    let (attributes, mut scope) = (Attributes::parse(input)?, layout::scope(input)?);
    layout::add_header(&mut scope, &attributes.header)?;
    for table in &attributes.tables {
        // An included file may not be at hand, and few layouts depend on one.
        let _ = tables::declare(&mut scope, table);
    }
    attributes.unpacked.iter().try_for_each(|field| bitmap::declare(&mut scope, field))?;
    let place = |bit: Bit| bit.sources().next();
    let places = |element| scope.bits(element).into_iter().map(place).collect();
    let fields = scope.fields.iter().enumerate().map(|(field, declared)| FieldBits {
        name: declared.name.clone(),
        ty: declared.ty.to_string(),
        length: declared.length,
        offset: declared.offset(),
        bits: (0..declared.elements()).map(|index| places(Element { field, index })).collect(),
    });
    Ok(fields.collect())
}
