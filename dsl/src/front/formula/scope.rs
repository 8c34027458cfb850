//! The fields and tables that formulas can name.

use std::collections::BTreeSet;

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
    /// The exclusive or of several stored bits. Bit 0 of `mask` is set, and stands for bit `first`.
    Xor {
        first: usize,
        mask: u32,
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
            Self::Xor { first, mask, inverted } => Self::Xor { first, mask, inverted: !inverted },
        }
    }

    /// Its value in a block of zeros.
    pub fn is_inverted(self) -> bool {
        let (Self::Constant(inverted) | Self::Stored { inverted, .. } | Self::Xor { inverted, .. }) =
            self;
        inverted
    }

    /// The stored bits that it depends on, in rising order.
    pub fn sources(self) -> impl Iterator<Item = usize> {
        let (first, mask) = match self {
            Self::Constant(_) => (0, 0),
            Self::Stored { at, .. } => (at, 1),
            Self::Xor { first, mask, .. } => (first, mask),
        };
        let places =
            (0..u32::BITS - mask.leading_zeros()).filter(move |place| mask >> place & 1 == 1);
        places.map(move |place| first + place as usize)
    }

    /// `None` if that takes stored bits which are 32 or more apart.
    pub fn xor(self, other: Self) -> Option<Self> {
        let [a, b] = [self, other].map(|bit| BTreeSet::from_iter(bit.sources()));
        let inverted = self.is_inverted() != other.is_inverted();
        Some(match Vec::from_iter(&a ^ &b)[..] {
            [] => Self::Constant(inverted),
            [at] => Self::Stored { at, inverted },
            ref all @ [first, ..] => {
                let bits = all.iter().map(|at| 1u32.checked_shl((at - first) as u32));
                Self::Xor { first, mask: bits.sum::<Option<_>>()?, inverted }
            }
        })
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
        bit.sources().any(|at| header.contains(&(at / 8)))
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
