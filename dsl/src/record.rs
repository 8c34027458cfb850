//! A block with its layout removed: what a scheme's reader writes, and all that the
//! decoder, the packer and the reference read.

use crate::numerics::{Factor, Numerics, QUAD, Small};
use crate::panel::PANEL;

/// One word of each of [`PANEL`] records. Records lie side by side, one in each lane, so
/// that the packer's shifts and masks work on whole vectors.
pub type Words = [u32; PANEL];

/// Where one part of the formula lies in a record: a word for each of its groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    /// The index of the first word.
    pub first: usize,
    /// Weights that share a word.
    pub group: usize,
}

/// Where a [`Factor`] lies in a record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FactorParts {
    /// Bit patterns in the factor's float format.
    pub float: Part,
    /// Integers in two's complement.
    pub small: Option<Part>,
}

/// The words of a record. The codes come first, one to a byte, the earliest in the lowest.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordLayout {
    numerics: Numerics,
    /// The scale's words.
    pub scale: FactorParts,
    /// The zero's words, in two's complement.
    pub zero: Option<Part>,
    /// The offset's words.
    pub offset: Option<FactorParts>,
    /// The length of a record.
    pub words: usize,
}

impl RecordLayout {
    /// The layout for `numerics`.
    pub fn new(numerics: &Numerics) -> Self {
        let mut words = numerics.block / QUAD;
        let mut part = |group: usize| {
            let first = words;
            words += numerics.block / group;
            Part { first, group }
        };
        let zero = numerics.zero.map(|zero| part(zero.group));
        let mut parts = |factor: Factor| FactorParts {
            float: part(factor.float.group),
            small: factor.small.map(|small| part(small.group)),
        };
        let (scale, offset) = (parts(numerics.scale), numerics.offset.map(parts));
        Self { numerics: numerics.clone(), scale, zero, offset, words }
    }

    /// The numerics that this is the layout of.
    pub fn numerics(&self) -> &Numerics {
        &self.numerics
    }

    /// Zeroed storage for [`PANEL`] records.
    pub fn storage(&self) -> Vec<Words> {
        vec![[0; PANEL]; self.words]
    }

    /// The record in `lane` of `words`.
    pub fn record<'a>(&'a self, words: &'a [Words], lane: usize) -> Record<'a> {
        Record { layout: self, words, lane }
    }

    /// Fills `lane` with a valid record for tests and timings. `pick(max)` chooses from
    /// `0..=max`, for every code and small integer and for the sign and digits of every float.
    pub fn synthesize(&self, words: &mut [Words], lane: usize, mut pick: impl FnMut(u32) -> u32) {
        let numerics = &self.numerics;
        for word in &mut words[..numerics.block / QUAD] {
            word[lane] =
                u32::from_le_bytes([(); QUAD].map(|()| pick((1 << numerics.code_bits) - 1) as u8));
        }
        let mut fill = |part: Part, max: u32, word: &dyn Fn(u32) -> u32| {
            for words in &mut words[part.first..][..numerics.block / part.group] {
                words[lane] = word(pick(max));
            }
        };
        let mut smalls: Vec<(Small, Part)> = numerics.zero.zip(self.zero).into_iter().collect();
        for (factor, parts) in numerics.factors().zip([self.scale].into_iter().chain(self.offset)) {
            // Exponents stay in a narrow range that is finite and normal in every format.
            let shift = 8 * factor.float.format.bytes() as u32 - 16;
            let float = |bits: u32| (bits & 1) << (15 + shift) | ((0x3800 << shift) + (bits >> 1));
            fill(parts.float, (0x800 << shift) - 1, &float);
            smalls.extend(factor.small.zip(parts.small));
        }
        for (small, part) in smalls {
            fill(part, small.max.abs_diff(small.min), &|above| (small.min + above as i32) as u32);
        }
    }
}

/// A view of one record. Methods take the position of a weight in the block.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    layout: &'a RecordLayout,
    words: &'a [Words],
    lane: usize,
}

impl Record<'_> {
    /// The unsigned code.
    pub fn code(&self, i: usize) -> u8 {
        self.words[i / QUAD][self.lane].to_le_bytes()[i % QUAD]
    }

    /// The zero, or 0.
    pub fn zero(&self, i: usize) -> i32 {
        self.layout.zero.map_or(0, |part| self.word(part, i) as i32)
    }

    /// The scale's float and its integer, which is 1 if it has none.
    pub fn scale(&self, i: usize) -> (f32, i32) {
        self.factor(self.layout.numerics.scale, self.layout.scale, i)
    }

    /// The offset's float and its integer, which is 1 if it has none.
    pub fn offset(&self, i: usize) -> Option<(f32, i32)> {
        Some(self.factor(self.layout.numerics.offset?, self.layout.offset?, i))
    }

    /// Writes the block's weights. Every operation rounds to `f32`; none is fused.
    pub fn decode(&self, weights: &mut [f32]) {
        let numerics = &self.layout.numerics;
        let grain = numerics.grain();
        let product = |(float, small): (f32, i32)| float * small as f32;
        for (index, run) in weights[..numerics.block].chunks_exact_mut(grain).enumerate() {
            let first = index * grain;
            let (scale, zero) = (product(self.scale(first)), self.zero(first) as f32);
            for (i, weight) in run.iter_mut().enumerate() {
                *weight = scale * (numerics.level(self.code(first + i)) - zero);
            }
            if let Some(offset) = self.offset(first).map(product) {
                run.iter_mut().for_each(|weight| *weight += offset);
            }
        }
    }

    fn word(&self, part: Part, i: usize) -> u32 {
        self.words[part.first + i / part.group][self.lane]
    }

    fn factor(&self, factor: Factor, parts: FactorParts, i: usize) -> (f32, i32) {
        let float = factor.float.format.value(self.word(parts.float, i));
        (float, parts.small.map_or(1, |part| self.word(part, i) as i32))
    }
}
