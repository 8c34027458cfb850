//! Where a tensor has the rings of a trellis.
//!
//! A `window` reads little-endian 32-bit words, each from its highest bit down. With the words in
//! reverse, that is an ordinary stream of bits read backwards, which is what a [`Trellis`] describes.

use nibblesmith_dsl::ir::matrix::PADDING;
use nibblesmith_dsl::ir::numerics::{Computed, Trellis};
use nibblesmith_dsl::ir::record::{RecordLayout, Words};

use super::bound::Bound;
use super::evaluate::Evaluator;
use super::grid::{Grid, spread};
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// The most words in a ring.
const MAX_RING_WORDS: usize = 1024;

/// The ring of a weight starts at the sum of a byte for its row and one for its column of tiles.
pub(super) struct Rings {
    pub member: usize,
    /// For each row, that byte, and the origin of its view.
    pub rows: Vec<(usize, usize)>,
    pub tiles: Vec<usize>,
}

impl Rings {
    /// Checks that every weight lies where `trellis` says, which the derive tried for a few.
    pub fn new(bound: &Bound, trellis: &Trellis) -> Result<Self> {
        let (read, [first_row, first_column]) = (&bound.form.reads[bound.form.code], bound.origin);
        let (tile_rows, tile_columns) = (trellis.rows(), trellis.columns());
        ensure!(
            first_column.is_multiple_of(tile_columns),
            Unsupported,
            "a ring of its trellis serves {tile_columns} columns, so a range cannot start at {first_column}"
        );
        let irregular = || {
            ErrorKind::Unsupported.error(format!(
                "the windows of its trellis do not lie alike in every tile of {tile_rows} x {tile_columns}"
            ))
        };
        let columns = Vec::from_iter(0..bound.k as u32);
        let evaluator = Evaluator::splitting(bound, &columns);
        let split = |grid| match grid {
            Grid::Split(it) => Ok([spread(it.rows, bound.n), spread(it.columns, bound.k)]),
            Grid::Full(_) => Err(irregular()),
        };
        let located = evaluator.locate(bound.form.code)?.swap_remove(0);
        let [rows, columns] = split(located.at)?;
        let [row_ends, column_ends] = split(evaluator.integers(&read.pieces[0].bit)?)?;
        let is_placed = |n: usize, k: usize| {
            let start = trellis.start(first_row + n, k) as i64;
            (row_ends[n] + column_ends[k]).rem_euclid(trellis.ring_bits as i64)
                == (-start).rem_euclid(trellis.ring_bits as i64)
        };
        let leader = |n: usize| n.saturating_sub((first_row + n) % tile_rows);
        let rows_agree = (0..bound.n).all(|n| is_placed(n, 0) && rows[n] == rows[leader(n)]);
        let columns_agree =
            (0..bound.k).all(|k| is_placed(0, k) && columns[k] == columns[k - k % tile_columns]);
        if !rows_agree || !columns_agree {
            return Err(irregular());
        }
        let row = |(n, bit): (usize, i64)| (bit as usize / 8, trellis.origin(first_row + n));
        Ok(Self {
            member: located.member,
            rows: rows.into_iter().enumerate().map(row).collect(),
            tiles: columns.into_iter().step_by(tile_columns).map(|bit| bit as usize / 8).collect(),
        })
    }
}

/// Reads the views of rows.
pub(super) struct Views<'a> {
    rings: Rings,
    bytes: &'a [u8],
    layout: RecordLayout,
    ring_words: usize,
    view_words: usize,
}

impl<'a> Views<'a> {
    /// `places` has the column in each place.
    pub fn new(bound: &Bound<'_, 'a>, layout: RecordLayout, places: &[u32]) -> Result<Self> {
        let computed: &Computed = layout.numerics().decoding.computed().expect("it is a trellis");
        let (trellis, block) = (computed.trellis().expect("it is one"), layout.numerics().block);
        let in_order = (0..bound.k as u32).chain(std::iter::repeat(PADDING));
        ensure!(
            places.iter().zip(in_order).all(|(place, column)| *place == column),
            Unsupported,
            "the groups of a trellis are whole runs of {block} columns, in order"
        );
        let (rings, view_words) =
            (Rings::new(bound, trellis)?, trellis.view_words(computed.state_bits));
        let (bytes, ring_words) = (bound.bytes(rings.member), trellis.ring_words());
        Ok(Self { rings, bytes, layout, ring_words, view_words })
    }

    /// Writes the states of one block of the rows from `first` on into `lanes`, and no codes.
    pub fn read(
        &self,
        first: usize,
        lanes: std::ops::Range<usize>,
        block: usize,
        words: &mut [Words],
    ) {
        // Most rings are short, and clearing room for the longest would take longer than the rest.
        match self.ring_words {
            ..=64 => self.read_with(&mut [0; 64], first, lanes, block, words),
            _ => self.read_with(&mut [0; MAX_RING_WORDS], first, lanes, block, words),
        }
    }

    /// Writes the codes of one block of a row, and its states too if the record has room for them.
    pub fn read_codes(&self, row: usize, lane: usize, block: usize, words: &mut [Words]) {
        let mut own = self.layout.storage();
        self.read(row, 0..1, block, &mut own);
        self.layout.compute_codes(&mut own, 0);
        words.iter_mut().zip(own).for_each(|(word, own)| word[lane] = own[0]);
    }

    fn read_with(
        &self,
        room: &mut [u32],
        first: usize,
        lanes: std::ops::Range<usize>,
        block: usize,
        words: &mut [Words],
    ) {
        let (ring, mut held) = (&mut room[..self.ring_words], None);
        let views = words[self.layout.states.clone()].chunks_exact_mut(self.view_words);
        for (tile, view) in (block * views.len()..).zip(views) {
            let Some(across) = self.rings.tiles.get(tile) else {
                view.iter_mut().for_each(|words| words[lanes.clone()].fill(0));
                continue;
            };
            for (lane, &(down, origin)) in lanes.clone().zip(&self.rings.rows[first..]) {
                if held.replace(down + across) != Some(down + across) {
                    let stored = self.bytes[down + across..].as_chunks().0;
                    let pairs = ring.iter_mut().rev().zip(stored);
                    pairs.for_each(|(word, bytes)| *word = u32::from_le_bytes(*bytes));
                }
                for (words, bits) in view.iter_mut().zip(Trellis::view(ring, origin)) {
                    words[lane] = bits;
                }
            }
        }
    }
}
