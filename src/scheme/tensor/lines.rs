//! Loads 32 bits of each row of a panel into a lane each, whichever way the tensor lies.

use std::ops::Range;

use nibblesmith_dsl::ir::record::{PANEL, Words};

use super::evaluate::load;
use crate::scheme::moves::{for_lanes, load_lane, vectors};
use crate::sys::memory::prefetch;

pub(super) const LINE_BITS: usize = 32;

/// How many lines ahead to prefetch, in tensors whose rows are columns of the matrix.
const AHEAD: usize = 128;

/// The lines of one tensor. Each is the bits from `rows[row] + starts[line]` on.
pub(super) struct TensorLines<'a> {
    bytes: &'a [u8],
    rows: Vec<usize>,
    /// Rising multiples of [`LINE_BITS`].
    starts: Vec<usize>,
    /// No more of a line's bits are used.
    used_bits: usize,
}

impl<'a> TensorLines<'a> {
    /// Those that hold `runs`: bits of a row, none longer than a line.
    pub fn new(
        bytes: &'a [u8],
        rows: Vec<usize>,
        runs: impl Iterator<Item = Range<usize>>,
    ) -> Self {
        let (mut starts, mut used_bits) = (Vec::new(), 0);
        for run in runs {
            used_bits = used_bits.max(LINE_BITS.min(run.start % LINE_BITS + run.len()));
            for start in [run.start, run.end - 1].map(|at| at - at % LINE_BITS) {
                if starts.last() != Some(&start) {
                    starts.push(start);
                }
            }
        }
        starts.sort_unstable();
        starts.dedup();
        Self { bytes, rows, starts, used_bits }
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    /// The line that has bit `at` of a row. It is often `guess`.
    #[inline]
    pub fn position(&self, at: usize, guess: usize) -> usize {
        let start = at - at % LINE_BITS;
        let near = (guess..guess + 2).find(|&line| self.starts.get(line) == Some(&start));
        near.unwrap_or_else(|| self.starts.partition_point(|&other| other < start))
    }

    /// The tensor, and the bit at which a line of one row starts.
    pub fn place(&self, row: usize, line: usize) -> (&'a [u8], usize) {
        (self.bytes, self.rows[row] + self.starts[line])
    }

    /// Fills `out` with the lines from `line` on, of the rows from `first` on.
    pub fn load(&self, first: usize, line: usize, out: &mut [Words]) {
        let rows: [usize; PANEL] =
            std::array::from_fn(|lane| self.rows[(first + lane).min(self.rows.len() - 1)]);
        let (least, starts) = (rows[0], &self.starts[line..]);
        let is_next = |(lane, &row): (usize, &usize)| row == least + LINE_BITS * lane;
        let is_near = |row: &usize| {
            let offset = row.wrapping_sub(least);
            offset < 2 * LINE_BITS && offset % LINE_BITS + self.used_bits <= LINE_BITS
        };
        match least.is_multiple_of(8) {
            true if rows.iter().enumerate().all(is_next) => self.load_words(least, starts, out),
            true if rows.iter().all(is_near) => self.load_narrow(&rows, starts, out),
            _ => self.load_rows(first, &rows, &starts[..out.len()], out),
        }
    }

    /// Each row has the next word of 32 bits, as in GPTQ.
    fn load_words(&self, first: usize, starts: &[usize], out: &mut [Words]) {
        let bytes = &self.bytes[first / 8..];
        for (index, (out, start)) in out.iter_mut().zip(starts).enumerate() {
            prefetch_line(bytes, starts.get(index + AHEAD), 0);
            prefetch_line(bytes, starts.get(index + AHEAD), size_of::<Words>() - 1);
            match bytes[start / 8..].as_chunks().0.first_chunk() {
                Some(words) => *out = words.map(u32::from_le_bytes),
                None => {
                    *out = std::array::from_fn(|lane| load(bytes, start + LINE_BITS * lane) as u32)
                }
            }
        }
    }

    /// Each row lies within one of two neighbouring words, as in AWQ.
    fn load_narrow(&self, rows: &[usize; PANEL], starts: &[usize], out: &mut [Words]) {
        let (bytes, offsets) = (&self.bytes[rows[0] / 8..], rows.map(|row| (row - rows[0]) as u32));
        vectors().run(
            #[inline(always)]
            move || {
                let (mut in_second, mut shifts) = ([0; PANEL], [0; PANEL]);
                for_lanes!(lane in PANEL => in_second[lane] = (offsets[lane] / u32::BITS).wrapping_neg());
                for_lanes!(lane in PANEL => shifts[lane] = offsets[lane] % u32::BITS);
                for (index, (out, start)) in out.iter_mut().zip(starts).enumerate() {
                    prefetch_line(bytes, starts.get(index + AHEAD), 0);
                    let both = load(bytes, start / 8 * 8);
                    let (first, second) = (both as u32, (both >> u32::BITS) as u32);
                    for_lanes!(lane in PANEL => {
                        out[lane] = (first & !in_second[lane] | second & in_second[lane]) >> shifts[lane];
                    });
                }
            },
        );
    }

    /// Rows lie apart, so each is read on its own.
    fn load_rows(&self, first: usize, rows: &[usize; PANEL], starts: &[usize], out: &mut [Words]) {
        let is_dense = starts[starts.len() - 1] - starts[0] == (starts.len() - 1) * LINE_BITS;
        for (lane, row) in rows.iter().enumerate() {
            if is_dense && row % 8 + self.used_bits <= LINE_BITS {
                // A panel's rows are more streams than the hardware's own prefetcher follows.
                let next = self
                    .rows
                    .get(first + PANEL + lane)
                    .map(|row| &self.bytes[(row + starts[0]) / 8..]);
                prefetch(
                    next.and_then(|bytes| bytes.get(..size_of::<u32>() * starts.len()))
                        .unwrap_or_default(),
                );
                let bytes = &self.bytes[(row + starts[0]) / 8..];
                match row % 8 {
                    // With a constant, the usual loop has no shift.
                    0 => load_lane(bytes, 0, lane, out),
                    shift => load_lane(bytes, shift as u32, lane, out),
                }
            } else {
                out.iter_mut()
                    .zip(starts)
                    .for_each(|(out, start)| out[lane] = load(self.bytes, row + start) as u32);
            }
        }
    }
}

/// Asks for one `byte` of the line at bit `start`. The hardware's own prefetcher does not follow steps
/// of a whole row of a tensor.
#[inline(always)]
fn prefetch_line(bytes: &[u8], start: Option<&usize>, byte: usize) {
    if let Some(byte) = start.and_then(|start| bytes.get(start / 8 + byte)) {
        prefetch(std::slice::from_ref(byte));
    }
}
