//! A block with its layout removed: what a scheme's reader writes, and all that the
//! decoder, the packer and the reference read.

use std::ops::Range;

use super::numerics::computed::BATCH;
use super::numerics::{Factor, Float, FloatFormat, Gain, Map, Numerics, QUAD, Small, Trellis};

/// Rows of weights in a panel.
pub const PANEL: usize = 16;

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

/// The words of a record. The codes come first, one to a byte, the earliest in the lowest;
/// a float has a word to itself. Codebook indices or states come last, as well as the codes that they
/// stand for, so that the record of [`Numerics::wide`] is the start of this one.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordLayout {
    numerics: Numerics,
    /// The scale's words.
    pub scale: FactorParts,
    /// The zero's words, in two's complement.
    pub zero: Option<Part>,
    /// The float zero's words.
    pub float_zero: Option<Part>,
    /// The offset's words.
    pub offset: Option<FactorParts>,
    /// The level of each code as an `f32`, under [`Map::Rows`].
    pub levels: Range<usize>,
    /// The words of each of the decoding's [indices](crate::ir::numerics::Decoding::indices).
    pub indices: Vec<Part>,
    /// The [words](crate::ir::numerics::Computed::record_words) of a computed decoding.
    pub states: Range<usize>,
    /// The length of a record.
    pub words: usize,
}

impl RecordLayout {
    /// The layout for `numerics`.
    pub fn new(numerics: &Numerics) -> Self {
        let mut words = code_words(numerics);
        let mut part = |group: usize| {
            let first = words;
            words += numerics.block / group;
            Part { first, group }
        };
        let zero = numerics.zero.map(|zero| part(zero.group));
        let float_zero = numerics.float_zero.map(|zero| part(zero.group));
        let mut parts = |factor: Factor| FactorParts {
            float: part(factor.float.group),
            small: factor.small.map(|small| part(small.group)),
        };
        let (scale, offset) = (parts(numerics.scale), numerics.offset.map(parts));
        let indices = numerics.decoding.indices().iter().map(|index| part(index.weights)).collect();
        let levels =
            words..words + if numerics.map == Map::Rows { 1 << numerics.code_bits } else { 0 };
        let words = levels.end;
        let computed = numerics.decoding.computed();
        let states = words..words + computed.map_or(0, |it| it.record_words(numerics.block));
        let (numerics, words) = (numerics.clone(), states.end);
        Self { numerics, scale, zero, float_zero, offset, levels, indices, states, words }
    }

    /// The words that hold the codes.
    pub fn code_words(&self) -> usize {
        code_words(&self.numerics)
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
        if let Map::Plain(format) = numerics.map {
            for word in &mut words[..numerics.block] {
                word[lane] = some_float(format, &mut pick);
            }
            words[self.scale.float.first][lane] = 1.0_f32.to_bits();
            return;
        }
        for word in words[..numerics.block / QUAD].iter_mut().filter(|_| self.states.is_empty()) {
            let code = |()| pick((1 << numerics.code_bits) - 1) as u8;
            word[lane] = u32::from_le_bytes([(); QUAD].map(code));
        }
        let mut fill = |part: Part, word: &mut dyn FnMut() -> u32| {
            for words in &mut words[part.first..][..numerics.block / part.group] {
                words[lane] = word();
            }
        };
        let mut smalls: Vec<(Small, Part)> = numerics.zero.zip(self.zero).into_iter().collect();
        let mut floats: Vec<(Float, Part)> =
            numerics.float_zero.zip(self.float_zero).into_iter().collect();
        for (factor, parts) in numerics.factors().zip([self.scale].into_iter().chain(self.offset)) {
            floats.push((factor.float, parts.float));
            smalls.extend(factor.small.zip(parts.small));
        }
        for (float, part) in floats {
            fill(part, &mut || some_float(float.format, &mut pick));
        }
        for (Small { min, max, step, .. }, part) in smalls {
            fill(part, &mut || (min + step * pick(((max - min) / step) as u32) as i32) as u32);
        }
        for (index, &part) in numerics.decoding.indices().iter().zip(&self.indices) {
            fill(part, &mut || pick((1 << index.bits) - 1));
        }
        for level in &mut words[self.levels.clone()] {
            level[lane] = some_float(FloatFormat::F32, &mut pick);
        }
        words[self.states.clone()].iter_mut().for_each(|word| word[lane] = pick(u32::MAX));
        self.look_up_codes(words, lane);
    }

    /// Records of a trellis agree on the bits that they share. This makes the one in `lane` that of
    /// `row`, with rings that `word` makes up from the number of their tile and their own.
    pub fn synthesize_rings(
        &self,
        words: &mut [Words],
        lane: usize,
        row: usize,
        word: impl Fn([usize; 3]) -> u32,
    ) {
        let Some(computed) = self.numerics.decoding.computed() else { return };
        let Some(trellis) = computed.trellis() else { return };
        let views = words[self.states.clone()].chunks_mut(trellis.view_words(computed.state_bits));
        for (across, view) in views.enumerate() {
            let ring = (0..trellis.ring_words()).map(|at| word([row / trellis.rows(), across, at]));
            let ring = Vec::from_iter(ring);
            for (word, bits) in view.iter_mut().zip(Trellis::view(&ring, trellis.origin(row))) {
                word[lane] = bits;
            }
        }
        self.compute_codes(words, lane);
    }

    /// Sets the codes in `lane` to those that are computed from its states, if it has any.
    pub fn compute_codes<const LANES: usize>(&self, words: &mut [[u32; LANES]], lane: usize) {
        let Some(computed) = self.numerics.decoding.computed() else { return };
        let ((codes, states), block) = (words.split_at_mut(self.states.start), self.numerics.block);
        for first in (0..block).step_by(BATCH) {
            let batch = computed.batch(block, first, |word| states[word][lane]);
            if computed.gives_levels() {
                codes[first..].iter_mut().zip(batch).for_each(|(word, level)| word[lane] = level);
                continue;
            }
            for (word, quad) in codes[first / QUAD..].iter_mut().zip(batch.as_chunks::<QUAD>().0) {
                word[lane] = u32::from_le_bytes(quad.map(|code| code as u8));
            }
        }
    }

    /// Sets the codes in `lane` to those that its indices or states stand for, if it has any.
    pub fn look_up_codes(&self, words: &mut [Words], lane: usize) {
        self.compute_codes(words, lane);
        for first in (0..self.numerics.block).step_by(QUAD) {
            let indices =
                self.indices.iter().map(|part| words[part.first + first / part.group][lane]);
            let Some(codes) = self.numerics.decoding.quad(first, indices) else { return };
            words[first / QUAD][lane] = codes;
        }
    }
}

fn code_words(numerics: &Numerics) -> usize {
    numerics.block / if numerics.has_byte_codes() { QUAD } else { 1 }
}

/// A finite, normal float of either sign, from a narrow range of exponents. One whose format is
/// given fits all that it may be.
fn some_float(format: FloatFormat, pick: &mut impl FnMut(u32) -> u32) -> u32 {
    let (least, spread, sign, unused) = match format {
        FloatFormat::E4m3 => (0x28, 0x1f, 7, 0),
        FloatFormat::F16 | FloatFormat::Bf16 => (0x3800, 0x7ff, 15, 0),
        FloatFormat::F32 => (0x3800 << 16, (0x800 << 16) - 1, 31, 0),
        FloatFormat::Given => (0x3c00, 0x7ff, 15, 16),
    };
    let bits = pick(spread);
    ((bits & 1) << sign | (least + (bits >> 1))) << unused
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
    pub fn code(&self, i: usize) -> u32 {
        match self.layout.numerics.map {
            Map::Plain(_) | Map::Computed => self.words[i][self.lane],
            _ => self.words[i / QUAD][self.lane].to_le_bytes()[i % QUAD].into(),
        }
    }

    /// The level of `code` in this record's row.
    #[inline]
    pub fn level(&self, code: u32) -> f32 {
        match self.layout.numerics.map {
            Map::Rows => {
                f32::from_bits(self.words[self.layout.levels.start + code as usize][self.lane])
            }
            _ => self.layout.numerics.level(code),
        }
    }

    /// The float zero, if there is one.
    pub fn float_zero(&self, i: usize) -> Option<f32> {
        let format = self.layout.numerics.float_zero?.format;
        Some(format.value(self.word(self.layout.float_zero?, i)))
    }

    /// The zero, or 0.
    pub fn zero(&self, i: usize) -> i32 {
        self.layout.zero.map_or(0, |part| self.word(part, i) as i32)
    }

    /// The scale's float, times the gain, and its integer, which is 1 if it has none.
    pub fn scale(&self, i: usize) -> (f32, i32) {
        let (float, small) = self.factor(self.layout.numerics.scale, self.layout.scale, i);
        match self.layout.numerics.gain {
            Gain::One => (float, small),
            Gain::Fixed(gain) => (float * gain, small),
            Gain::Given => unreachable!("a given gain is bound before it is read"),
        }
    }

    /// The offset's float and its integer, which is 1 if it has none.
    pub fn offset(&self, i: usize) -> Option<(f32, i32)> {
        Some(self.factor(self.layout.numerics.offset?, self.layout.offset?, i))
    }

    /// Writes the block's weights. Every operation rounds to `f32`; none is fused.
    pub fn decode(&self, weights: &mut [f32]) {
        let numerics = &self.layout.numerics;
        let finest_group = numerics.finest_group();
        let product = |(float, small): (f32, i32)| float * small as f32;
        for (index, run) in weights[..numerics.block].chunks_exact_mut(finest_group).enumerate() {
            let first = index * finest_group;
            let scale = product(self.scale(first));
            let zero = self.float_zero(first).unwrap_or(self.zero(first) as f32);
            for (i, weight) in run.iter_mut().enumerate() {
                *weight = scale * (self.level(self.code(first + i)) - zero);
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
