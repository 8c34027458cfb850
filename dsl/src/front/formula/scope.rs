//! The fields and tables that formulas can name.

use syn::Ident;
use syn::ext::IdentExt;

use super::errors::bail;
use super::expr::Formula;
use super::include::Files;
use crate::ir::formula::Table;
use crate::ir::types::Type;

#[derive(Default)]
pub(crate) struct Scope {
    pub fields: Vec<Field>,
    pub tables: Vec<Table>,
    /// Formulas see the header of the row as the end of each block.
    pub block_bytes: usize,
    pub header_bytes: usize,
    pub files: Files,
    /// For each bit of the block, the unpacked element that holds it.
    pub owners: Vec<Option<Element>>,
}

pub(crate) struct Field {
    pub name: String,
    pub ty: Type,
    /// `None` unless it is an array.
    pub length: Option<usize>,
    pub source: Source,
}

pub(crate) enum Source {
    /// A field of the struct, at this byte.
    Stored { offset: usize },
    /// A formula, and the bits that it gives each element, lowest first.
    Unpacked { formula: Formula, bits: Vec<Vec<Bit>> },
    /// One digit of a shared field for each weight, in bytes past the end of the block.
    Digits { bits: Vec<Vec<Bit>>, base: usize },
    /// A field whose declaration is wrong. Keeping its name avoids follow-on errors.
    Invalid,
}

/// Where one bit of a field comes from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Bit {
    Constant(bool),
    /// `at` counts from the lowest bit of the block's first byte.
    Stored {
        at: usize,
        inverted: bool,
    },
}

/// One value of a field. A scalar's index is 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Element {
    pub field: usize,
    pub index: usize,
}

impl Bit {
    pub fn inverted(self) -> Self {
        match self {
            Self::Constant(value) => Self::Constant(!value),
            Self::Stored { at, inverted } => Self::Stored { at, inverted: !inverted },
        }
    }
}

impl Field {
    pub fn elements(&self) -> usize {
        self.length.unwrap_or(1)
    }

    pub fn total_bits(&self) -> usize {
        self.elements() * self.ty.width() as usize
    }

    /// The first byte, if it is a field of the struct.
    pub fn offset(&self) -> Option<usize> {
        if let Source::Stored { offset } = self.source { Some(offset) } else { None }
    }

    /// As a formula would spell it: `d`, or `qs[3]`.
    pub fn element_name(&self, index: usize) -> String {
        self.length.map_or_else(|| self.name.clone(), |_| format!("{}[{index}]", self.name))
    }
}

impl Scope {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let tables = self.tables.iter().map(|table| &table.name);
        self.fields.iter().map(|field| &field.name).chain(tables)
    }

    /// The name for a new field or table.
    pub fn fresh_name(&self, ident: &Ident) -> syn::Result<String> {
        let name = ident.unraw().to_string();
        if name == "i" {
            bail!(ident, "`i` is the position in the block; choose another name");
        }
        if self.names().any(|taken| *taken == name) {
            bail!(ident, "`{name}` is declared twice; rename one of the two");
        }
        Ok(name)
    }

    /// The length of the block with its digits after it.
    pub fn expanded_bytes(&self) -> usize {
        self.owners.len() / 8
    }

    /// Whether it is a bit of the row's header.
    pub fn is_in_header(&self, bit: Bit) -> bool {
        let header = self.block_bytes - self.header_bytes..self.block_bytes;
        matches!(bit, Bit::Stored { at, .. } if header.contains(&(at / 8)))
    }

    pub fn type_of(&self, element: Element) -> Type {
        self.fields[element.field].ty
    }

    pub fn element_name(&self, element: Element) -> String {
        self.fields[element.field].element_name(element.index)
    }

    /// The bits of `element`, lowest first.
    pub fn bits(&self, element: Element) -> Vec<Bit> {
        let field = &self.fields[element.field];
        match &field.source {
            Source::Stored { offset } => {
                let width = field.ty.width() as usize;
                let first = 8 * offset + width * element.index;
                (first..first + width).map(|at| Bit::Stored { at, inverted: false }).collect()
            }
            Source::Unpacked { bits, .. } | Source::Digits { bits, .. } => {
                bits[element.index].clone()
            }
            Source::Invalid => unreachable!("a declaration with errors is not lowered"),
        }
    }

    /// Names a bit of the block in the struct's terms: "bit 4 of `qs[3]`".
    pub fn bit_name(&self, at: usize) -> String {
        let name = self.fields.iter().find_map(|field| {
            let within = at.checked_sub(8 * field.offset()?)?;
            let width = field.ty.width() as usize;
            (within < field.total_bits()).then(|| {
                format!("bit {} of `{}`", within % width, field.element_name(within / width))
            })
        });
        name.expect("a block has no padding")
    }
}
