//! The front end of `#[derive(Scheme)]`: from a declaration to its numerics, its reader and its
//! encoding.
//!
//! | stage | modules |
//! |---|---|
//! | read the struct and its attributes | `layout`, `attributes` |
//! | find where the bits of each `unpack` formula lie | `bitmap` |
//! | give digits, codebook entries and hashes codes of their own | `digits`, `codebooks`, `computed` |
//! | sort `value` into scale, level, zero and offset | `variation`, `form` |
//! | turn those into numerics and a reader | `levels`, `series`, `range`, `factor`, `lower`; or `plain` |
//! | and into what the quantizer may choose and write | `parameters`, `parities`, `encode` |
//! | compile the fields that are only written | `derived` |

mod attributes;
mod bitmap;
mod codebooks;
mod computed;
mod derived;
mod digits;
mod encode;
mod factor;
mod form;
mod interpret;
mod layout;
mod levels;
mod lower;
mod parameters;
mod parities;
pub mod picture;
mod plain;
mod range;
pub mod reader;
mod series;
mod specialize;
mod variation;

use std::path::{Path, PathBuf};

use syn::DeriveInput;
use syn::ext::IdentExt;

use super::formula::TRELLIS;
use super::formula::errors::Errors;
use super::formula::expr::Formula;
use super::formula::resolve::{self, Need};
use super::formula::scope::Scope;
use super::formula::tables;
use crate::ir::encoding::Encoding;
use crate::ir::formula::{Table, families};
use crate::ir::numerics::Numerics;
use attributes::Attributes;
pub use derived::Derived;
use reader::Reader;

/// A block scheme whose declaration has passed every check.
pub struct Scheme {
    name: String,
    block: usize,
    gguf_type: Option<u32>,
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
        Self::parse_in(input, Some(Path::new("")))
    }

    /// The same, where included files lie under `folder` rather than beside the manifest.
    /// Without a folder, no file may be included.
    pub fn parse_in(input: &DeriveInput, folder: Option<&Path>) -> syn::Result<Self> {
        attributes::refuse_tensor_scheme(input)?;
        let mut errors = Errors::default();
        let parsed = errors.keep(Attributes::parse(input)).zip(errors.keep(layout::scope(input)));
        let (attributes, mut scope) = errors.finish_with(parsed)?;
        layout::add_header(&mut scope, &attributes.header)?;
        scope.files.look_in(folder);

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

        let block = attributes.block;
        let (numerics, reader, encoding) = if block == 1 {
            plain::lower(&scope, &value, write_if.as_ref())?
        } else {
            let lowered = computed::expand(&mut scope, block, &value).and_then(|hashed| {
                let (unhashed, hashed) = hashed.unzip();
                let (expanded, digits) =
                    digits::expand(&mut scope, block, unhashed.as_ref().unwrap_or(&value))?;
                lower::lower(
                    &scope,
                    block,
                    [&value, &expanded],
                    (&digits, hashed),
                    write_if.as_ref(),
                )
            });
            lowered.map_err(|error| families::recognize(&value.body).map_or(error, Into::into))?
        };
        let name = input.ident.unraw().to_string();
        let gguf_type = attributes.gguf_type;
        Ok(Self { name, block, gguf_type, scope, value, numerics, reader, encoding, derived })
    }

    /// The GGUF type id that it claims.
    pub fn gguf_type(&self) -> Option<u32> {
        self.gguf_type
    }

    /// The struct's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What `value` lowers to.
    pub fn numerics(&self) -> &Numerics {
        &self.numerics
    }

    /// The weights in the struct. For a plain float, that is fewer than in a record.
    pub fn block(&self) -> usize {
        self.block
    }

    /// The struct's size.
    pub fn block_bytes(&self) -> usize {
        self.scope.block_bytes - self.scope.header_bytes
    }

    /// The size of the header before each row.
    pub fn header_bytes(&self) -> usize {
        self.scope.header_bytes
    }

    /// The files that its tables were read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.scope.files.read
    }

    /// Its tables.
    pub fn tables(&self) -> &[Table] {
        &self.scope.tables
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

    /// The same, to keep.
    pub fn into_derived(self) -> Vec<Derived> {
        self.derived
    }
}
