//! Codebooks as tables of bytes, for sets that look 64 bytes up at once.
//!
//! A *plane* has a byte for each row of the codebook: two bits of each code of one quad.

use nibblesmith_dsl::cpu::panel::{self, Source};

use crate::engine::context;

/// Bits of an index that one permutation takes. Each further bit doubles the permutations.
const PERMUTED_BITS: u32 = 7;
/// With more permutations for four indices, a load for each lane is as fast.
const MOST_PERMUTATIONS: usize = 36;

context! {
    #[derive(Clone, PartialEq)]
    struct Plane {
        /// The bits of the index, above those that are permuted, on which it depends.
        selectors: Vec<u32>,
        /// 128 bytes for each value of those bits.
        pages: Vec<String>,
    }
}

pub(super) struct Planes {
    pub planes: Vec<Plane>,
    /// For each quad of a row, its planes with their places in the code.
    pub quads: Vec<Vec<PlaneBits>>,
}

pub(super) struct PlaneBits {
    pub plane: usize,
    pub code_bit: u32,
    pub width: u32,
}

impl Planes {
    /// `None` if permuting would not pay, or if indices do not come in whole vectors.
    pub fn new(lookup: &panel::Lookup, step: usize) -> Option<Self> {
        let low = lookup.fields[0];
        if low.bits != 8
            || !low.count.is_multiple_of(8)
            || !step.is_multiple_of(4 * lookup.dimension)
        {
            return None;
        }
        let mut planes = Vec::new();
        let mut of_quad = |slices: &Vec<panel::CodeSlice>| {
            let first = slices.iter().map(|slice| slice.code_bit).min().unwrap_or(0);
            let end = first + slices.iter().map(|slice| slice.width).sum::<u32>();
            let plane_bits = |code_bit: u32| {
                let byte = |row| two_bits(codes(lookup, slices, row) >> code_bit);
                let plane = Plane::new(&Vec::from_iter((0..lookup.tables[0].len()).map(byte)));
                let known = planes.iter().position(|known| *known == plane);
                let plane = known.unwrap_or_else(|| {
                    planes.push(plane);
                    planes.len() - 1
                });
                PlaneBits { plane, code_bit, width: (end - code_bit).min(2) }
            };
            (first..end).step_by(2).map(plane_bits).collect()
        };
        let quads = lookup.quads.iter().map(&mut of_quad).collect();
        let permutations: usize = planes.iter().map(|plane| plane.pages.len()).sum();
        (permutations <= MOST_PERMUTATIONS).then_some(Self { planes, quads })
    }
}

/// The quad of a row that `slices` make up.
fn codes(lookup: &panel::Lookup, slices: &[panel::CodeSlice], row: usize) -> u32 {
    let load = |slice: &panel::CodeSlice| {
        let (Source::Line(word) | Source::Table { word, .. }) = slice.source;
        slice.load(lookup.tables[word][row])
    };
    slices.iter().map(load).fold(0, |codes, bits| codes | bits)
}

/// The low two bits of each of four bytes, side by side.
fn two_bits(quad: u32) -> u8 {
    quad.to_le_bytes().iter().rfold(0, |byte, code| byte << 2 | code & 3)
}

impl Plane {
    /// `bytes` has a power of two of rows.
    fn new(bytes: &[u8]) -> Self {
        let rows = bytes.len();
        let matters = |bit: &u32| (0..rows).any(|row| bytes[row] != bytes[row ^ 1 << bit]);
        let selectors: Vec<u32> = (PERMUTED_BITS..rows.ilog2()).filter(matters).collect();
        let page = |page: usize| {
            let first: usize = (0..).zip(&selectors).map(|(at, bit)| (page >> at & 1) << bit).sum();
            let entry = |index: usize| {
                let gap = if index % 16 == 15 { '\n' } else { ' ' };
                format!("{:#04x},{gap}", bytes[(first + index) % rows])
            };
            (0..1 << PERMUTED_BITS).map(entry).collect::<String>().trim_end().into()
        };
        Self { pages: (0..1 << selectors.len()).map(page).collect(), selectors }
    }
}
