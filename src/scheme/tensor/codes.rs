//! Reads the codes of a panel's rows side by side, from where their row and their column say.

use nibblesmith_dsl::ir::matrix::PADDING;
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::PANEL;

use super::bound::Bound;
use super::evaluate::{Evaluator, Located, Stop, load};
use super::grid::{Grid, spread};
use super::stored::Stored;
use crate::Result;
use crate::sys::memory::prefetch;

/// How many places ahead to prefetch, in tensors whose rows are columns of the matrix.
const AHEAD: usize = 64;

/// In [`CodeBits::places`], padding.
const NOWHERE: usize = usize::MAX;

pub(super) struct Codes<'a> {
    /// The codes of each four places before any stored bit has been flipped into them.
    blank: Vec<u32>,
    runs: Vec<CodeBits<'a>>,
    /// In place of runs: the bits of each column, and the column in each place.
    stored: Option<(Stored, Vec<u32>)>,
}

/// Some bits of each code, which start at bit `rows[row] + places[place]`.
struct CodeBits<'a> {
    bytes: &'a [u8],
    /// Its last value repeats until the panel is whole.
    rows: Vec<usize>,
    /// The bit offset of each place, and [`AHEAD`] more entries for prefetching.
    places: Vec<usize>,
    /// The spacing of each panel's rows.
    spacings: Vec<Spacing>,
    width: u32,
    to: u32,
}

/// How far apart the rows of a panel lie.
#[derive(Clone, Copy, PartialEq)]
enum Spacing {
    /// A column's codes lie within eight bytes, and none in two of them.
    Narrow,
    /// Each row has the next word of 32 bits, and no code lies in two words.
    Words,
    Any,
}

impl<'a> Codes<'a> {
    /// `places` has the column in each place, and `padding` is the code of those that have none.
    pub fn new(bound: &Bound<'_, 'a>, places: &[u32], padding: u32) -> Result<Self> {
        let (form, columns) = (bound.form, (0..bound.k as u32).collect::<Vec<_>>());
        let byte = |column| if column == PADDING { padding } else { form.flip() } as u8;
        let blank =
            places.as_chunks().0.iter().map(|quad| u32::from_le_bytes(quad.map(byte))).collect();
        let run = |located| CodeBits::new(bound, located, places).ok_or(Stop::Mixed);
        let located = Evaluator::splitting(bound, &columns).locate(form.code);
        match located.and_then(|located| located.into_iter().map(run).collect()) {
            Ok(runs) => Ok(Self { blank, runs, stored: None }),
            Err(Stop::Mixed) => {
                let stored = Stored::bits(bound, &columns, form.code)?;
                Ok(Self { blank, runs: Vec::new(), stored: Some((stored, places.to_vec())) })
            }
            Err(wrong) => Err(wrong.into()),
        }
    }

    /// Writes the codes of one block, for one row or for the panel that starts at `first`.
    #[inline(always)]
    pub fn read<const LANES: usize>(&self, first: usize, block: usize, quads: &mut [[u32; LANES]]) {
        let start = block * quads.len();
        quads
            .iter_mut()
            .zip(&self.blank[start..])
            .for_each(|(quad, &blank)| *quad = [blank; LANES]);
        for run in &self.runs {
            match run.spacings[first / PANEL] {
                Spacing::Narrow if LANES == PANEL => run.read_narrow(first, start * QUAD, quads),
                Spacing::Words if LANES == PANEL => {
                    run.read::<LANES, true>(first, start * QUAD, quads)
                }
                _ => run.read::<LANES, false>(first, start * QUAD, quads),
            }
        }
        let Some((stored, places)) = &self.stored else { return };
        for (index, &column) in places[start * QUAD..][..quads.len() * QUAD].iter().enumerate() {
            if column != PADDING {
                let codes =
                    quads[index / QUAD].iter_mut().zip(stored.get::<LANES>(first, column as usize));
                codes.for_each(|(quad, code)| *quad ^= code << (8 * (index % QUAD)));
            }
        }
    }
}

impl<'a> CodeBits<'a> {
    fn new(bound: &Bound<'_, 'a>, located: Located, places: &[u32]) -> Option<Self> {
        let Located { member, at: Grid::Split(at), width, to } = located else { return None };
        let bits = |values, length| {
            Vec::from_iter(spread(values, length).into_iter().map(|at| at as usize))
        };
        let (mut rows, columns) = (bits(at.rows, bound.n), bits(at.columns, bound.k));
        rows.resize(bound.n.next_multiple_of(PANEL), rows[bound.n - 1]);

        let fits = |at: usize, unit: usize| at % unit + width as usize <= unit;
        let start_bytes = columns.iter().all(|at| at.is_multiple_of(8));
        let fit_words = columns.iter().all(|&at| fits(at, 32));
        let spacing = |rows: &[usize]| {
            let is_near = |&row: &usize| row.wrapping_sub(rows[0]) < 64 && fits(row, 8);
            let is_next = |(lane, &row): (usize, &usize)| row == rows[0] + 32 * lane;
            match rows[0].is_multiple_of(8) {
                true if start_bytes && rows.iter().all(is_near) => Spacing::Narrow,
                true if fit_words && rows.iter().enumerate().all(is_next) => Spacing::Words,
                _ => Spacing::Any,
            }
        };
        let spacings = rows.chunks(PANEL).map(spacing).collect();
        let places = places.iter().map(|&column| *columns.get(column as usize).unwrap_or(&NOWHERE));
        let places = places.chain([NOWHERE; AHEAD]).collect();
        Some(Self { bytes: bound.bytes(member), rows, places, spacings, width, to })
    }

    /// Each row's next 32 bits are loaded once, and then all rows are shifted alike, as vectors.
    #[inline(always)]
    fn read<const LANES: usize, const WORDS: bool>(
        &self,
        first: usize,
        place: usize,
        quads: &mut [[u32; LANES]],
    ) {
        let rows: &[usize; LANES] = self.rows[first..].first_chunk().expect("rows of one panel");
        let (mask, last) = ((1 << self.width) - 1, 32 - self.width as usize);
        let (mut start, mut window) = (NOWHERE / 2, [0; LANES]);
        for (quad, place) in quads.iter_mut().zip((place..).step_by(QUAD)) {
            let mut codes = *quad;
            for byte in 0..QUAD {
                let at = self.places[place + byte];
                if at.wrapping_sub(start) > last {
                    if at == NOWHERE {
                        continue;
                    }
                    start = if at % 32 <= last { at - at % 32 } else { at };
                    window = self.window::<LANES, WORDS>(rows, start);
                    self.prefetch(rows[0], place + byte, if WORDS { 4 * LANES } else { 1 });
                    // The next panel is 16 more streams. Each of a line's 16 windows fetches one.
                    if !WORDS && let Some(row) = self.rows.get(first + PANEL + start / 32 % PANEL) {
                        prefetch(&self.bytes[(row + start) / 8..][..1]);
                    }
                }
                for (code, word) in codes.iter_mut().zip(window) {
                    *code ^= (word >> (at - start) & mask) << (self.to + 8 * byte as u32);
                }
            }
            *quad = codes;
        }
    }

    #[inline(always)]
    fn window<const LANES: usize, const WORDS: bool>(
        &self,
        rows: &[usize; LANES],
        start: usize,
    ) -> [u32; LANES] {
        if WORDS
            && let Some(words) = self.bytes[(rows[0] + start) / 8..].as_chunks().0.first_chunk()
        {
            return words.map(u32::from_le_bytes);
        }
        let mut window = [0; LANES];
        for (word, row) in window.iter_mut().zip(rows) {
            *word = load(self.bytes, row + start) as u32;
        }
        window
    }

    /// Interleaves the bytes of four columns, so that each row's quad is one shift away.
    fn read_narrow<const LANES: usize>(
        &self,
        first: usize,
        place: usize,
        quads: &mut [[u32; LANES]],
    ) {
        let rows: &[usize; LANES] = self.rows[first..].first_chunk().expect("rows of one panel");
        let (offsets, mask) =
            (rows.map(|row| row - rows[0]), ((1 << self.width) - 1) * 0x0101_0101);
        for (quad, place) in quads.iter_mut().zip((place..).step_by(QUAD)) {
            let mut words = [[0; QUAD]; 8];
            for byte in 0..QUAD {
                let at = self.places[place + byte];
                let column = if at == NOWHERE { 0 } else { load(self.bytes, rows[0] + at) };
                words
                    .iter_mut()
                    .zip(column.to_le_bytes())
                    .for_each(|(word, bits)| word[byte] = bits);
                self.prefetch(rows[0], place + byte, 1);
            }
            for (codes, offset) in quad.iter_mut().zip(offsets) {
                *codes ^=
                    (u32::from_le_bytes(words[offset / 8 % 8]) >> (offset % 8) & mask) << self.to;
            }
        }
    }

    /// The hardware's own prefetcher does not follow steps of a whole row of a tensor.
    #[inline(always)]
    fn prefetch(&self, row: usize, place: usize, length: usize) {
        let start = row.saturating_add(self.places[place + AHEAD]) / 8;
        for at in [start, start + length - 1] {
            prefetch(self.bytes.get(at..=at).unwrap_or_default());
        }
    }
}
