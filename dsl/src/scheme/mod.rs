//! The front end of `#[derive(Scheme)]`: from a declaration to its numerics, its reader and its
//! encoding.
//!
//! | stage | modules |
//! |---|---|
//! | read the struct and its attributes | `layout`, `attributes` |
//! | resolve names and types in formulas | `resolve`, into `expr` |
//! | evaluate tables and `unpack` formulas | `tables`, `bitmap` |
//! | give digits that share a field codes of their own | `digits` |
//! | sort `value` into scale, level, zero and offset | `variation`, `form` |
//! | turn those into numerics and a reader | `levels`, `series`, `lower` |
//! | and into what the quantizer may choose and write | `knobs`, `encode` |
//! | compile the fields that are only written | `derived` |

mod attributes;
mod bitmap;
mod derived;
mod digits;
mod encode;
mod errors;
mod evaluate;
mod expr;
mod form;
mod interpret;
mod knobs;
mod layout;
mod levels;
mod lower;
pub mod picture;
pub mod reader;
mod resolve;
mod scope;
mod series;
mod specialize;
mod tables;
mod variation;

use syn::DeriveInput;
use syn::ext::IdentExt;

use crate::encoding::Encoding;
use crate::numerics::Numerics;
use crate::types;
use attributes::Attributes;
pub use derived::Derived;
use errors::Errors;
use expr::Formula;
use reader::Reader;
use resolve::Need;
use scope::Scope;

/// A block scheme whose declaration has passed every check.
pub struct Scheme {
    name: String,
    scope: Scope,
    value: Formula,
    numerics: Numerics,
    reader: Reader,
    encoding: Encoding,
    derived: Vec<Derived>,
}

impl Scheme {
    /// Checks and lowers a declaration. The error may hold several messages.
    pub fn parse(input: &DeriveInput) -> syn::Result<Self> {
        attributes::refuse_tensor_scheme(input)?;
        let mut errors = Errors::default();
        let parsed = errors.keep(Attributes::parse(input)).zip(errors.keep(layout::scope(input)));
        let (attributes, mut scope) = errors.finish_with(parsed)?;

        let mut errors = Errors::default();
        for table in &attributes.tables {
            errors.keep(tables::declare(&mut scope, table));
        }
        for field in &attributes.unpacked {
            errors.keep(bitmap::declare(&mut scope, field));
        }
        let value = errors.keep(resolve::value(&scope, &attributes.value, Need::Number));
        let condition = |syntax| errors.keep(resolve::value(&scope, syntax, Need::Integer));
        let write_if = attributes.write_if.as_ref().and_then(condition).map(|formula| formula.body);
        let value = errors.finish_with(value)?;

        let mut errors = Errors::default();
        let declare = |field| derived::declare(&scope, &value, &attributes.derived, field);
        let derived = attributes.derived.iter().filter_map(|field| errors.keep(declare(field)));
        let derived = derived.collect();
        errors.finish()?;

        let (expanded, digits) = digits::expand(&mut scope, attributes.block, &value)?;
        let (numerics, reader, encoding) =
            lower::lower(&scope, attributes.block, &expanded, &digits, write_if.as_ref())?;
        let name = input.ident.unraw().to_string();
        Ok(Self { name, scope, value, numerics, reader, encoding, derived })
    }

    /// The struct's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What `value` lowers to.
    pub fn numerics(&self) -> &Numerics {
        &self.numerics
    }

    /// The struct's size.
    pub fn block_bytes(&self) -> usize {
        self.scope.block_bytes
    }

    /// How a block becomes a record.
    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// How weights become a block.
    pub fn encoding(&self) -> &Encoding {
        &self.encoding
    }

    /// The fields that are calculated from the others.
    pub fn derived(&self) -> &[Derived] {
        &self.derived
    }
}
