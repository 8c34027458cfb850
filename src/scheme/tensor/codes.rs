//! Reads the codes of a panel's rows side by side, from where their row and their column say.
//!
//! A *line* is 32 bits of each row, here at the same distance from where the row starts. Lines are
//! loaded with a row in each lane, and from there on a block's codes are the same moves for all rows.

use std::ops::Range;

use nibblesmith_dsl::ir::matrix::PADDING;
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::{PANEL, Words};

use super::bound::Bound;
use super::evaluate::{Evaluator, Located, Stop, load};
use super::grid::{Grid, spread};
use super::lines::{LINE_BITS, TensorLines};
use super::stored::Stored;
use crate::Result;
use crate::scheme::moves::Moves;
use crate::scheme::packing::{PanelRecords, ReaderId};
use crate::sys::memory;

/// The lines that are loaded at once, where blocks take them in order. They stay in the first-level
/// cache. Where columns are shuffled, as with act-order, all are loaded at once.
const BATCH_LINES: usize = 128;

/// About the most memory that each piece of a code takes for each place.
const PIECE_BYTES: usize = 96;

pub(super) struct Codes<'a> {
    id: ReaderId,
    /// The lines of each tensor, and the number of its first among those of all.
    tensors: Vec<(TensorLines<'a>, usize)>,
    /// How many lines there are, and how many are loaded at once.
    lines: usize,
    batch: usize,
    /// The lines of each block, and which of `moves` makes its codes from them.
    blocks: Vec<(Range<usize>, usize)>,
    moves: Vec<Moves>,
    /// In place of lines: the bits of each column, and the column in each place.
    stored: Option<(Stored, Vec<u32>)>,
}

/// Some bits of each code, which start `columns[column]` bits into the row of a tensor.
struct Piece {
    tensor: usize,
    columns: Vec<usize>,
    width: u32,
    to: u32,
}

impl<'a> Codes<'a> {
    /// `places` has the column in each place, and `padding` is the code of those that have none.
    pub fn new(bound: &Bound<'_, 'a>, places: &[u32], block: usize, padding: u32) -> Result<Self> {
        let (form, columns) = (bound.form, (0..bound.k as u32).collect::<Vec<_>>());
        let (located, stored) = match Evaluator::splitting(bound, &columns).locate(form.code) {
            Ok(located) if located.iter().all(|it| it.at.as_split().is_some()) => (located, None),
            Ok(_) | Err(Stop::Mixed) => {
                (Vec::new(), Some((Stored::bits(bound, &columns, form.code)?, places.to_vec())))
            }
            Err(wrong) => return Err(wrong.into()),
        };
        memory::require(places.len(), located.len().max(1) * PIECE_BYTES, "the places of codes")?;
        let (all, pieces) = split(bound, located);
        let (mut tensors, mut lines) = (Vec::new(), 0);
        for tensor in all {
            let first = lines;
            lines += tensor.len();
            tensors.push((tensor, first));
        }

        let (id, blocks, moves) = (ReaderId::new(), Vec::new(), Vec::new());
        let mut codes = Self { id, tensors, lines, batch: BATCH_LINES, blocks, moves, stored };
        let blank = |column| if column == PADDING { padding } else { form.flip() } as u8;
        places.chunks(block).for_each(|places| codes.add_block(places, &pieces, blank));
        let used = || codes.blocks.iter().map(|(own, _)| own).filter(|own| !own.is_empty());
        if used().any(|own| own.len() > BATCH_LINES) || !used().map(|own| own.start).is_sorted() {
            codes.batch = lines;
        }
        Ok(codes)
    }

    /// `blank` gives the code of a column before any stored bit has been flipped into it.
    fn add_block(&mut self, places: &[u32], pieces: &[Piece], blank: impl Fn(u32) -> u8) {
        // The quad, and the arguments of `Moves::add_bits`.
        let mut runs = Vec::with_capacity(places.len() * pieces.len());
        let mut line = 0;
        for (place, &column) in places.iter().enumerate().filter(|(_, column)| **column != PADDING)
        {
            for &Piece { tensor, ref columns, width, to } in pieces {
                let ((lines, first), at) = (&self.tensors[tensor], columns[column as usize]);
                line = lines.position(at, line);
                let (from, to) = ((at % LINE_BITS) as u32, to + 8 * (place % QUAD) as u32);
                let low = width.min(u32::BITS - from);
                runs.push((place / QUAD, first + line, from, to, low));
                if low < width {
                    runs.push((place / QUAD, first + line + 1, 0, to + low, width - low));
                }
            }
        }
        let used = || runs.iter().map(|run| run.1);
        let own = used().min().unwrap_or(0)..used().max().map_or(0, |last| last + 1);
        let (mut moves, mut runs) = (Moves::default(), runs.into_iter().peekable());
        for (quad, columns) in places.as_chunks().0.iter().enumerate() {
            moves.target(quad, u32::from_le_bytes(columns.map(&blank)));
            while let Some((_, line, from, to, width)) = runs.next_if(|run| run.0 == quad) {
                moves.add_bits(line - own.start, from, to, width);
            }
        }
        if self.moves.last() != Some(&moves) {
            self.moves.push(moves);
        }
        self.blocks.push((own, self.moves.len() - 1));
    }

    /// Writes the codes of one block of one row into a lane of `quads`.
    pub fn read(&self, row: usize, block: usize, lane: usize, quads: &mut [Words]) {
        let (own, moves) = &self.blocks[block];
        let line = |index: usize| {
            let mut tensors = self.tensors.iter().rev();
            let (lines, first) =
                tensors.find(|it| it.1 <= own.start + index).expect("one is first");
            let (bytes, at) = lines.place(row, own.start + index - first);
            load(bytes, at) as u32
        };
        quads
            .iter_mut()
            .zip(self.moves[*moves].values(line))
            .for_each(|(quad, codes)| quad[lane] = codes);
        self.add_stored(row, lane..lane + 1, block, quads);
    }

    /// Writes the codes of one block of the rows from `first` on into the first `quads` words.
    #[inline]
    pub fn read_rows(
        &self,
        first: usize,
        rows: usize,
        block: usize,
        quads: usize,
        records: &mut PanelRecords,
    ) -> Result<()> {
        let (own, moves) = &self.blocks[block];
        let start = match &records.loaded {
            Some((id, row, held))
                if (*id, *row) == (self.id, first)
                    && held.start <= own.start
                    && own.end <= held.end =>
            {
                held.start
            }
            _ => self.load(first, own.start, records)?,
        };
        let (words, lines) = records.with_scratch(0)?;
        self.moves[*moves].write(&lines[own.start - start..], words);
        if self.stored.is_some() {
            self.add_stored(first, 0..rows, block, &mut words[..quads]);
        }
        Ok(())
    }

    /// Loads a batch of lines that has those of a block from `wanted` on. Returns its first.
    #[inline(never)]
    fn load(&self, row: usize, wanted: usize, records: &mut PanelRecords) -> Result<usize> {
        let start = if self.batch < self.lines { wanted } else { 0 };
        let batch = start..self.lines.min(start + self.batch);
        let scratch = records.with_scratch(batch.len())?.1;
        for (lines, first) in &self.tensors {
            let own = batch.start.max(*first)..batch.end.min(first + lines.len());
            if !own.is_empty() {
                lines.load(
                    row,
                    own.start - first,
                    &mut scratch[own.start - start..own.end - start],
                );
            }
        }
        records.loaded = Some((self.id, row, batch));
        Ok(start)
    }

    /// Flips the stored bits of the rows from `first` on into `lanes`, if they have no lines.
    #[inline(never)]
    fn add_stored(&self, first: usize, lanes: Range<usize>, block: usize, quads: &mut [Words]) {
        let Some((stored, places)) = &self.stored else { return };
        let places = places[block * quads.len() * QUAD..][..quads.len() * QUAD].iter().enumerate();
        for (index, &column) in places.filter(|(_, column)| **column != PADDING) {
            let codes: [u32; PANEL] = stored.rows(first, lanes.len(), column as usize);
            for (quad, code) in quads[index / QUAD][lanes.clone()].iter_mut().zip(codes) {
                *quad ^= code << (8 * (index % QUAD));
            }
        }
    }
}

/// Sorts the pieces of a code by their tensor and the starts of its rows.
fn split<'a>(bound: &Bound<'_, 'a>, located: Vec<Located>) -> (Vec<TensorLines<'a>>, Vec<Piece>) {
    let bits =
        |values, length| Vec::from_iter(spread(values, length).into_iter().map(|at| at as usize));
    let (mut tensors, mut pieces) = (Vec::new(), Vec::new());
    for Located { member, at, width, to } in located {
        let Grid::Split(at) = at else { unreachable!("other codes are stored") };
        let key = (member, bits(at.rows, bound.n));
        let tensor = tensors.iter().position(|known| *known == key).unwrap_or(tensors.len());
        if tensor == tensors.len() {
            tensors.push(key);
        }
        pieces.push(Piece { tensor, columns: bits(at.columns, bound.k), width, to });
    }
    let lines = |(tensor, (member, rows))| {
        let own = pieces.iter().filter(|piece| piece.tensor == tensor);
        let runs =
            own.flat_map(|piece| piece.columns.iter().map(|&at| at..at + piece.width as usize));
        TensorLines::new(bound.bytes(member), rows, runs)
    };
    (tensors.into_iter().enumerate().map(lines).collect(), pieces)
}
