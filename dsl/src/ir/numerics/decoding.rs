//! The ways in which packed weights yield their codes.
//!
//! A new way is a case here, and one in each layer that matches on it: the readers'
//! `CodeLookups`, the quantizer's `CodeWriter`, and the CPU and GPU layouts.

use std::fmt::{self, Display};

use super::{Codebook, Computed, Numerics, codebook};

/// How a kernel gets the code of each weight.
#[derive(Clone, Debug, PartialEq)]
pub enum Decoding {
    /// Each weight has its code. Digits that share a field in the file are stored so too.
    Stored,
    /// Several weights share an index, which picks a row of a table. A code is the entries of all
    /// these codebooks side by side, the first lowest.
    Codebooks(Vec<Codebook>),
    /// The code, or the level itself, is calculated from an index or from a window of a trellis.
    Computed(Computed),
}

/// An index that stands for bits of several consecutive codes.
#[derive(Clone, Copy)]
pub struct Index {
    /// The weights that share it.
    pub weights: usize,
    /// Its width.
    pub bits: u32,
}

impl Decoding {
    /// Whether packed weights hold the codes themselves. If not, layouts and packers store the
    /// [`indices`](Self::indices) or the states that they are computed from, and the defaults expect decoding to be slow.
    pub fn is_stored(&self) -> bool {
        match self {
            Self::Stored => true,
            Self::Codebooks(_) | Self::Computed(_) => false,
        }
    }

    /// The indices into codebooks that packed weights hold in place of the codes.
    pub fn indices(&self) -> Vec<Index> {
        match self {
            Self::Stored | Self::Computed(_) => Vec::new(),
            Self::Codebooks(all) => all.iter().map(Codebook::index).collect(),
        }
    }

    /// The codes of the four weights from `first` on, one in each byte, if they are in codebooks.
    /// `indices` has the value of each of [`indices`](Self::indices) at those weights.
    pub fn quad(&self, first: usize, indices: impl Iterator<Item = u32>) -> Option<u32> {
        match self {
            Self::Stored | Self::Computed(_) => None,
            Self::Codebooks(all) => Some(codebook::quad(all, first, indices)),
        }
    }

    /// The tables that indices are looked up in.
    pub fn codebooks(&self) -> &[Codebook] {
        if let Self::Codebooks(all) = self { all } else { &[] }
    }

    /// How it is computed, if it is.
    pub fn computed(&self) -> Option<&Computed> {
        if let Self::Computed(computed) = self { Some(computed) } else { None }
    }

    pub(super) fn validate(&self, numerics: &Numerics) -> Result<(), String> {
        match self {
            Self::Stored => Ok(()),
            Self::Codebooks(all) => codebook::validate(all, numerics),
            Self::Computed(computed) => computed.validate(numerics),
        }
    }

    /// From the whole text of some numerics.
    pub(super) fn parse(text: &str) -> Option<Self> {
        if text.contains(" states=") {
            return Computed::parse(text).map(Self::Computed);
        }
        let words = text.split(' ').filter_map(|word| word.strip_prefix("book="));
        let codebooks: Vec<_> = words.map(Codebook::parse).collect::<Option<_>>()?;
        Some(if codebooks.is_empty() { Self::Stored } else { Self::Codebooks(codebooks) })
    }
}

/// The words that end the text of numerics, each after a space.
impl Display for Decoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stored => Ok(()),
            Self::Computed(computed) => write!(f, " {computed}"),
            Self::Codebooks(all) => {
                all.iter().try_for_each(|codebook| write!(f, " book={codebook}"))
            }
        }
    }
}
