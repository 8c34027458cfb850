//! Trellis codes: the state of each weight is a window that slides along a ring of bits.

use std::fmt::{self, Display};

use super::QUAD;
use crate::ir::record::PANEL;

/// Where the windows lie. A *tile* of some rows and columns has one ring, which is a stream of bits
/// from the lowest of its first word on. A window starts at `first` plus a stride for each set bit of
/// its column and of its row in the tile, modulo the ring's length.
///
/// The windows of a tile's rows may interleave, so that no row has bits of its own. A row's *view* is
/// the stretch of the ring that has all its windows. Records and decoding know only views.
#[derive(Clone, Debug, PartialEq)]
pub struct Trellis {
    /// The length of a ring: whole 32-bit words.
    pub ring_bits: usize,
    /// Where the window of the tile's first weight starts.
    pub first: usize,
    /// The stride of each bit of a column, from the lowest.
    pub column_strides: Vec<i32>,
    /// The stride of each bit of a row.
    pub row_strides: Vec<i32>,
}

impl Trellis {
    /// The most columns in a tile.
    pub const MAX_COLUMNS: usize = 256;

    /// The columns of a tile.
    pub fn columns(&self) -> usize {
        1 << self.column_strides.len()
    }

    /// The rows of a tile.
    pub fn rows(&self) -> usize {
        1 << self.row_strides.len()
    }

    /// The bits that each weight adds to the ring.
    pub fn width(&self) -> usize {
        self.ring_bits / (self.rows() * self.columns())
    }

    /// The length of a ring.
    pub fn ring_words(&self) -> usize {
        self.ring_bits / 32
    }

    /// Where the window of a column starts in any row's view. It repeats from tile to tile.
    pub fn offset(&self, column: usize) -> usize {
        let backward: i32 = self.column_strides.iter().map(|stride| -stride.min(&0)).sum();
        (backward + distance(&self.column_strides, column)) as usize
    }

    /// Where the view of a row starts in the ring. It repeats from tile to tile.
    pub fn origin(&self, row: usize) -> usize {
        let start = self.first as i32 - self.offset(0) as i32 + distance(&self.row_strides, row);
        start.rem_euclid(self.ring_bits as i32) as usize
    }

    /// Where the window of a weight starts in the ring.
    pub fn start(&self, row: usize, column: usize) -> usize {
        (self.origin(row) + self.offset(column)) % self.ring_bits
    }

    /// The length of a view, for windows of this width.
    pub fn view_words(&self, state_bits: u32) -> usize {
        let span: u32 = self.column_strides.iter().map(|stride| stride.unsigned_abs()).sum();
        (span + state_bits).div_ceil(32) as usize
    }

    /// The words of `ring` from bit `origin` on, round and round.
    #[inline]
    pub fn view(ring: &[u32], origin: usize) -> impl Iterator<Item = u32> {
        let mut at = origin / 32;
        std::iter::repeat_with(move || {
            let low = ring[at];
            at = if at + 1 == ring.len() { 0 } else { at + 1 };
            ((u64::from(ring[at]) << 32 | u64::from(low)) >> (origin % 32)) as u32
        })
    }

    /// The inverse of [`view`](Self::view): sets the bits of `ring` that are set in `view`.
    #[inline]
    pub fn merge(ring: &mut [u32], origin: usize, view: impl Iterator<Item = u32>) {
        let mut at = origin / 32;
        for word in view {
            let moved = u64::from(word) << (origin % 32);
            ring[at] |= moved as u32;
            at = if at + 1 == ring.len() { 0 } else { at + 1 };
            ring[at] |= (moved >> 32) as u32;
        }
    }

    pub(super) fn validate(&self, state_bits: u32) -> Result<(), String> {
        let fits = |strides: &[i32], most: usize| {
            strides.len() <= most.ilog2() as usize
                && strides.iter().all(|stride| (stride.unsigned_abs() as usize) < self.ring_bits)
        };
        if !fits(&self.column_strides, Self::MAX_COLUMNS)
            || !fits(&self.row_strides, PANEL)
            || self.columns() < QUAD
            || self.first >= self.ring_bits
        {
            return Err(format!(
                "the windows of a trellis lie within a ring that serves 1 to {PANEL} rows of {QUAD} to \
                 {} weights",
                Self::MAX_COLUMNS
            ));
        }
        let (weights, ring_bits) = (self.rows() * self.columns(), self.ring_bits);
        if !ring_bits.is_multiple_of(weights.max(32))
            || !(1..=state_bits.min(8) as usize).contains(&self.width())
        {
            return Err(format!(
                "this trellis has a ring of {ring_bits} bits for {weights} weights, but a ring is whole \
                 32-bit words, with 1 to 8 whole bits for each weight, and no more than a window has"
            ));
        }
        let (width, mut is_taken) = (self.width(), vec![false; weights]);
        let is_new = |at: usize| {
            let start = self.start(at / self.columns(), at % self.columns());
            start % width == self.first % width
                && !std::mem::replace(&mut is_taken[start / width], true)
        };
        (0..weights).all(is_new).then_some(()).ok_or_else(|| {
            format!(
                "in a trellis each weight has a window of its own, {width} bits after the last; half \
                 widths are not supported"
            )
        })
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let [ring_bits, first, columns, rows] = Vec::from_iter(text.split(':'))[..] else {
            return None;
        };
        let strides = |list: &str| -> Option<Vec<i32>> {
            list.split_terminator(',').map(|stride| stride.parse().ok()).collect()
        };
        Some(Self {
            ring_bits: ring_bits.parse::<u16>().ok()?.into(),
            first: first.parse().ok()?,
            column_strides: strides(columns)?,
            row_strides: strides(rows)?,
        })
    }
}

/// The sum of the strides of the set bits of `index`.
fn distance(strides: &[i32], index: usize) -> i32 {
    strides.iter().enumerate().map(|(bit, stride)| (index >> bit & 1) as i32 * stride).sum()
}

/// `ring_bits:first:column_strides:row_strides`.
impl Display for Trellis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [columns, rows] = [&self.column_strides, &self.row_strides]
            .map(|strides| Vec::from_iter(strides.iter().map(i32::to_string)).join(","));
        write!(f, "{}:{}:{columns}:{rows}", self.ring_bits, self.first)
    }
}
