//! One matrix of any scheme, as packers read it.

use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout, Words};

use super::codebooks::CodeLookups;
use super::packing::PanelRecords;
use crate::Result;
use crate::sys::mapped::Mapped;
use crate::sys::memory;
use crate::values::transform::unfold;

/// A matrix that has passed every check, and the reader of its records.
pub struct Records<'a> {
    /// The shape, and all else that is known only at run time.
    pub matrix: Matrix,
    numerics: &'a Numerics,
    reader: Box<dyn Read + 'a>,
    /// The tensors that lie in mapped files. They leave the resident set with it.
    mapped: Vec<Mapped<'a>>,
    /// The length of a row, if there is one tensor and it holds row after row.
    row_bytes: Option<usize>,
}

/// How much of a long matrix is packed between two releases.
const RELEASE_BYTES: usize = 16 << 20;

pub(crate) trait Read: Send + Sync {
    fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]);

    /// It may leave anything in the lanes past `rows`.
    fn read_rows(
        &self,
        first: usize,
        rows: usize,
        block: usize,
        records: &mut PanelRecords,
    ) -> Result<()> {
        (0..rows).for_each(|lane| self.read(first + lane, block, lane, records.words()));
        Ok(())
    }
}

impl<F: Fn(usize, usize, usize, &mut [Words]) + Send + Sync> Read for F {
    #[inline(always)]
    fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        self(row, block, lane, words);
    }
}

impl<'a> Records<'a> {
    pub(crate) fn new(numerics: &'a Numerics, matrix: Matrix, reader: impl Read + 'a) -> Self {
        Self { matrix, numerics, reader: Box::new(reader), mapped: Vec::new(), row_bytes: None }
    }

    /// Says that it reads `bytes`, which hold row after row.
    pub(crate) fn in_rows(self, bytes: &'a [u8]) -> Self {
        let row_bytes = bytes.len().checked_div(self.matrix.n);
        Self { mapped: Vec::from_iter(Mapped::new(bytes)), row_bytes, ..self }
    }

    /// Says that it reads `tensors`, in any order.
    pub(crate) fn in_tensors(self, tensors: impl Iterator<Item = &'a [u8]>) -> Self {
        Self { mapped: tensors.filter_map(Mapped::new).collect(), ..self }
    }

    /// Now and then releases the mapped rows before the panel that starts at row `first`.
    fn release_before(&self, first: usize) {
        let ([mapped], Some(row_bytes)) = (&self.mapped[..], self.row_bytes) else { return };
        let run = RELEASE_BYTES.div_ceil(row_bytes).next_multiple_of(PANEL);
        if first.is_multiple_of(run) {
            // Other threads may still be in the last run, and bring some of it back.
            mapped.release(first.saturating_sub(2 * run) * row_bytes..first * row_bytes);
        }
    }

    /// The numerics of its records.
    pub fn numerics(&self) -> &'a Numerics {
        self.numerics
    }

    /// Writes the record of one block of places into a lane.
    pub fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        self.reader.read(row, block, lane, words);
    }

    /// The same for up to 16 `rows` from `first` on, and zeros in the other lanes. It is far faster,
    /// most of all for block after block, but where `records` has codebook indices, it leaves out
    /// the codes that they stand for.
    #[inline]
    pub fn read_rows(
        &self,
        first: usize,
        rows: usize,
        block: usize,
        records: &mut PanelRecords,
    ) -> Result<()> {
        if block == 0 {
            self.release_before(first);
        }
        self.reader.read_rows(first, rows, block, records)?;
        records.end_at(rows);
        Ok(())
    }

    /// All weights, row by row, with the matrix's transform unfolded.
    pub fn dequantize(&self) -> Result<Vec<f32>> {
        let mut weights = memory::zeroed(self.matrix.n * self.matrix.k, "the decoded weights")?;
        self.decode(&mut weights)?;
        Ok(weights)
    }

    /// Writes all `n * k` weights, row by row.
    pub(crate) fn decode(&self, weights: &mut [f32]) -> Result<()> {
        let (matrix, length) = (&self.matrix, self.numerics.block);
        let layout = RecordLayout::new(&self.numerics.bound_to(matrix));
        let (mut records, codes) =
            (PanelRecords::new(&layout)?, CodeLookups::new(&layout, u32::MAX));
        let mut decoded = memory::zeroed(length, "the decoded weights")?;
        for (panel, rows) in weights.chunks_mut(PANEL.saturating_mul(matrix.k).max(1)).enumerate() {
            for (block, first) in (0..matrix.places(self.numerics)).step_by(length).enumerate() {
                self.read_rows(panel * PANEL, rows.len() / matrix.k, block, &mut records)?;
                records.look_up(&codes)?;
                for (lane, row) in rows.chunks_exact_mut(matrix.k).enumerate() {
                    layout.record(records.words(), lane).decode(&mut decoded);
                    let scaled = decoded.iter().map(|weight| weight * matrix.tensor_scale);
                    if matrix.columns.is_none() {
                        row[first..].iter_mut().zip(scaled).for_each(|(out, weight)| *out = weight);
                        continue;
                    }
                    for (place, weight) in (first..).zip(scaled) {
                        matrix.column(place).into_iter().for_each(|column| row[column] = weight);
                    }
                }
            }
        }
        unfold(&matrix.transform, weights, matrix.k)
    }
}
