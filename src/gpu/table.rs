//! The last shard of a matrix: a table with the column in each place, and its transform's vectors.

use std::sync::Arc;

use nibblesmith_dsl::ir::matrix::{Matrix, PADDING};
use nibblesmith_dsl::ir::transform::Side;

use crate::Result;
use crate::sys::memory;

/// The most scratch that holds weights whose transform is being unfolded, unless a block needs more.
pub(super) const UNFOLDING_BYTES: usize = 64 << 20;

/// The fewest values that a block of threads multiplies by `H`.
const LEAST_SPAN: usize = 256;

/// All that a source knows of a table and of a transform.
///
/// The parts that are present follow one another: the columns, the transform's order, `u` and `v`.
/// Each but `v` has a word for every place. In a stack, each expert may have all of them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TableForm {
    pub gathers: bool,
    has_order: bool,
    has_u: bool,
    pub has_v: bool,
    pub input_block: usize,
    pub output_block: usize,
}

impl TableForm {
    /// For a valid `matrix` with so many `places`.
    pub fn of(matrix: &Matrix, places: usize) -> Self {
        let (columns, transform) = (matrix.columns.iter().flatten(), &matrix.transform);
        Self {
            gathers: places != matrix.k || columns.zip(0..).any(|(&at, to)| at != to),
            has_order: transform.order.is_some(),
            has_u: transform.input.vector.is_some(),
            has_v: transform.output.vector.is_some(),
            input_block: transform.input.block,
            output_block: transform.output.block,
        }
    }

    pub fn transforms_input(self) -> bool {
        self.has_order || self.has_u || self.input_block > 1
    }

    /// If so, `multiply` leaves its sums in scratch, for a kernel that has whole blocks of them.
    pub fn transforms_output(self) -> bool {
        self.has_v || self.output_block > 1
    }

    pub fn transforms(self) -> bool {
        self.transforms_input() || self.transforms_output()
    }

    /// Whether the two differ in their columns at most.
    pub fn has_transform_of(self, other: Self) -> bool {
        Self { gathers: other.gathers, ..self } == other
    }

    /// The number of words.
    pub fn words(self, n: usize, places: usize) -> u64 {
        let parts = u64::from(self.gathers) + u64::from(self.has_order) + u64::from(self.has_u);
        parts * places as u64 + if self.has_v { n as u64 } else { 0 }
    }

    /// The table of `matrix`, if it has any part.
    pub fn table(self, matrix: &Matrix, places: usize) -> Result<Option<Arc<[u32]>>> {
        let transform = &matrix.transform;
        let mut words = memory::reserved(self.words(matrix.n, places) as usize, "a table")?;
        if self.gathers {
            words.extend((0..places).map(|at| matrix.column(at).map_or(PADDING, |it| it as u32)));
        }
        let pad =
            |words: &mut Vec<u32>| words.resize(words.len().next_multiple_of(places.max(1)), 0);
        words.extend(transform.order.as_deref().unwrap_or_default());
        for side in [&transform.input, &transform.output] {
            pad(&mut words);
            words.extend(side.vector.as_deref().unwrap_or_default().iter().map(|it| it.to_bits()));
        }
        Ok((self.gathers || self.has_order || self.has_u || self.has_v).then(|| words.into()))
    }

    /// The constants of the bodies that transform. `_PART` counts the parts before one.
    pub fn constants(self) -> [(&'static str, u32); 10] {
        let [columns, order, u, v] =
            [self.gathers, self.has_order, self.has_u, self.has_v].map(u32::from);
        let norm = |block| Side { vector: None, block }.norm().to_bits();
        [
            ("HAS_ORDER", order),
            ("HAS_U", u),
            ("HAS_V", v),
            ("ORDER_PART", columns),
            ("U_PART", columns + order),
            ("V_PART", columns + order + u),
            ("INPUT_BLOCK", self.input_block as u32),
            ("OUTPUT_BLOCK", self.output_block as u32),
            ("INPUT_NORM_BITS", norm(self.input_block)),
            ("OUTPUT_NORM_BITS", norm(self.output_block)),
        ]
    }
}

/// The values that one block of threads takes, where a Hadamard block has `block`.
pub(super) fn span(block: usize) -> usize {
    block.max(LEAST_SPAN)
}

/// The blocks of threads for so many `lines` of `length` values.
pub(super) fn spans(lines: usize, length: usize, block: usize) -> u64 {
    lines as u64 * length.div_ceil(span(block)) as u64
}
