//! The values of a panel's block other than its codes.

use crate::ir::numerics::{FloatFormat, Small};
use crate::ir::record::{PANEL, Part};

/// Where the values of one part of the formula lie in a panel's block.
#[derive(Clone, Copy, Debug)]
pub struct PanelField {
    /// The values' words in a record.
    pub part: Part,
    /// How many values a row has in a block.
    pub count: usize,
    /// The offset of the first value, in bytes.
    pub at: usize,
    /// The width of one value: a power of two.
    pub bits: usize,
    /// What its bits mean.
    pub coding: Coding,
    /// How many consecutive values of a row a kernel loads at once.
    pub per_load: usize,
}

/// How a word of a record is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    /// As its low bits; the others are zero.
    Unsigned,
    /// As its low bits, in two's complement.
    Signed,
    /// As the number of steps from the least value.
    Steps(Small),
    /// It is an `f32`, stored in this format.
    Narrowed(FloatFormat),
}

/// Where a [`Factor`](crate::ir::numerics::Factor) lies in a panel's block.
#[derive(Clone, Copy, Debug)]
pub struct FactorFields {
    /// Its floats.
    pub float: PanelField,
    /// Its integers.
    pub small: Option<PanelField>,
}

impl PanelField {
    /// How many consecutive values of a row share a *container*, the earliest in its lowest bits. The
    /// containers of a panel's rows lie side by side.
    pub fn per_container(&self) -> usize {
        self.per_load.max(8 / self.bits)
    }

    /// The size of a container.
    pub fn container_bytes(&self) -> usize {
        self.per_container() * self.bits / 8
    }

    /// The containers of a row in a block.
    pub fn containers(&self) -> usize {
        self.count.div_ceil(self.per_container())
    }
}

/// Lays fields out one after another.
pub(super) struct Fields {
    pub block: usize,
    pub end: usize,
}

impl Fields {
    pub fn add(&mut self, part: Part, bits: usize, coding: Coding, per_load: usize) -> PanelField {
        let (count, at) = (self.block / part.group, self.end);
        let field = PanelField { part, count, at, bits, coding, per_load };
        self.end += field.containers() * field.container_bytes() * PANEL;
        field
    }

    /// `given` stands in for a format that only the matrix knows.
    pub fn float(&mut self, part: Part, format: FloatFormat, given: FloatFormat) -> PanelField {
        match format {
            FloatFormat::Given => self.add(part, 8 * given.bytes(), Coding::Narrowed(given), 1),
            _ => self.add(part, 8 * format.bytes(), Coding::Unsigned, 1),
        }
    }

    /// Kernels cut out a nibble or a bit with a shift and a mask. Other widths would save little more.
    pub fn small(&mut self, part: Part, small: Small, per_load: usize) -> PanelField {
        let in_pairs = self.block.is_multiple_of(2 * small.group);
        let in_eights = self.block.is_multiple_of(8 * small.group) && per_load == 1;
        let steps = (small.max - small.min) / small.step;
        let (bits, coding) = match small {
            _ if in_eights && steps == 1 => (1, Coding::Steps(small)),
            Small { min: 0.., max: ..16, .. } if in_pairs => (4, Coding::Unsigned),
            // Not every set can add a negative least value to both halves of a lane.
            _ if in_pairs && steps < 16 && (small.min >= 0 || per_load == 1) => {
                (4, Coding::Steps(small))
            }
            Small { min: ..0, .. } => (8, Coding::Signed),
            _ => (8, Coding::Unsigned),
        };
        self.add(part, bits, coding, per_load)
    }
}
