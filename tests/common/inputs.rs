//! Seeded numerics, weights and activations.
#![allow(dead_code, reason = "each test uses a part")]

use std::fmt;

use fastrand::Rng;
use nibblesmith::internal::Words;
use nibblesmith_dsl::ir::matrix::{MAX_REPEAT, Matrix, PADDING};
use nibblesmith_dsl::ir::numerics::{
    Codebook, Decoding, Factor, Float, FloatFormat, Gain, Map, Numerics, Small,
};
use nibblesmith_dsl::ir::record::RecordLayout;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    Random,
    /// Each block is all of one code, against activations of the largest magnitude.
    Extreme,
    /// Rows of activations that are zero, subnormal, huge, on ties, infinite and NaN.
    Degenerate,
}

impl Fill {
    pub const ALL: [Self; 3] = [Self::Random, Self::Extreme, Self::Degenerate];
}

pub struct Inputs {
    pub signature: Signature,
    pub shape: [usize; 3],
    pub matrix: Matrix,
    pub x: Vec<f32>,
    layout: RecordLayout,
    fill: Fill,
    /// The codes of the least and the greatest level.
    extremes: [u32; 2],
    seed: u64,
}

impl Inputs {
    pub fn new(signature: &Signature, [m, n, k]: [usize; 3], fill: Fill, rng: &mut Rng) -> Self {
        Self::of(signature, m, Matrix::new([n, k]), fill, rng)
    }

    pub fn of(signature: &Signature, m: usize, matrix: Matrix, fill: Fill, rng: &mut Rng) -> Self {
        let (numerics, seed) = (&signature.numerics().bound_to(&matrix), rng.u64(..));
        let (n, k) = (matrix.n, matrix.k);
        let by_level = |a: &u32, b: &u32| numerics.level(*a).total_cmp(&numerics.level(*b));
        let codes = 0..1 << numerics.code_bits.min(8);
        let extremes = [codes.clone().min_by(by_level).unwrap(), codes.max_by(by_level).unwrap()];
        let first_kind = rng.usize(..7);
        let mut activation = |row: usize, i: usize| match (fill, (first_kind + row) % 7) {
            (Fill::Extreme, _) => [1.0, -1.0][row % 2],
            (Fill::Degenerate, 0) => 0.0,
            (Fill::Degenerate, 1) => f32::from_bits(rng.u32(..300)),
            (Fill::Degenerate, 2) => (rng.f32() - 0.5) * 1e30,
            (Fill::Degenerate, 3) => {
                if i.is_multiple_of(4) {
                    127.0
                } else {
                    rng.i8(-99..99) as f32 + 0.5
                }
            }
            (Fill::Degenerate, 4) if i == k / 2 => f32::NEG_INFINITY,
            (Fill::Degenerate, 5) if i == k - 1 => f32::NAN,
            _ => rng.f32() * 2.0 - 1.0,
        };
        // These are cast to codes.
        let gain = if signature.mode() == Mode::Quantized { 128.0 } else { 1.0 };
        let x: Vec<f32> = (0..m * k).map(|at| gain * activation(at / k, at % k)).collect();
        let (signature, layout) = (signature.clone(), RecordLayout::new(numerics));
        Self { signature, shape: [m, n, k], matrix, x, layout, fill, extremes, seed }
    }

    /// Writes the record of one block of the weights into a lane.
    pub fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        let numerics = self.layout.numerics();
        let synthesize = |block: usize, words: &mut [Words]| {
            let mut rng = Rng::with_seed(self.seed ^ (row << 16 | block) as u64);
            self.layout.synthesize(words, lane, |max| match self.fill {
                Fill::Extreme => max * u32::from(rng.bool()),
                _ => rng.u32(..=max),
            });
        };
        synthesize(block, words);
        let quads = numerics.block / 4;
        if numerics.repeats && !block.is_multiple_of(self.matrix.repeat) {
            let codes = words[..quads].to_vec();
            synthesize(block - block % self.matrix.repeat, words);
            words[..quads].copy_from_slice(&codes);
        }
        if self.signature.mode() == Mode::Quantized {
            let (mut first, scales) = (words.to_vec(), self.layout.scale.float);
            synthesize(0, &mut first);
            for words in &mut words[scales.first..][..numerics.block / scales.group] {
                words[lane] = first[scales.first][lane];
            }
        }
        let has_codes = numerics.decoding.is_stored() && !matches!(numerics.map, Map::Plain(_));
        if self.fill == Fill::Extreme && has_codes {
            let extreme = self.extremes[(row + block) % 2] * 0x0101_0101;
            words[..quads].iter_mut().for_each(|quad| quad[lane] = extreme);
        }
    }

    /// All weights, decoded.
    pub fn weights(&self) -> Vec<f32> {
        let (numerics, [_, n, k]) = (self.layout.numerics(), self.shape);
        let (mut words, mut decoded) = (self.layout.storage(), vec![0.0; numerics.block]);
        let mut weights = vec![0.0; n * k];
        for row in 0..n {
            for first in (0..self.matrix.places(numerics)).step_by(numerics.block) {
                self.read(row, first / numerics.block, 0, &mut words);
                self.layout.record(&words, 0).decode(&mut decoded);
                for (place, weight) in (first..).zip(&decoded) {
                    if let Some(column) = self.matrix.column(place) {
                        weights[row * k + column] = *weight;
                    }
                }
            }
        }
        weights
    }
}

impl fmt::Display for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [m, n, k] = self.shape;
        write!(f, "{}, {m}x{n}x{k}, {:?}", self.signature, self.fill)
    }
}

pub fn random_signature(code_bits: u32, rng: &mut Rng) -> Signature {
    let block = rng.choice([4, 16, 24, 32, 32, 40, 64, 96, 128, 192, 256, 256, 512]).unwrap();
    let groups: Vec<usize> = (block / 32..=block)
        .filter(|group: &usize| group.is_multiple_of(4) && block.is_multiple_of(*group))
        .collect();
    let group = |rng: &mut Rng| if rng.bool() { block } else { *rng.choice(&groups).unwrap() };
    let small = |rng: &mut Rng| {
        let (min, max) = rng.choice([(0, 15), (0, 255), (-128, 127), (-32, 31), (1, 31)]).unwrap();
        rng.bool().then_some(Small { group: *rng.choice(&groups).unwrap(), min, max, step: 1 })
    };
    let factor = |rng: &mut Rng| {
        let format = rng.choice([FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32]).unwrap();
        Factor { float: Float { group: group(rng), format }, small: small(rng) }
    };
    let codes = 1 << code_bits;
    let (width, lowest) = (rng.choice([7, 40, 129, 255]).unwrap(), rng.i32(-255..=256 - codes));
    let map = match rng.u8(..8) {
        0..3 => Map::Linear(rng.choice([0, -codes / 2]).unwrap()),
        3 => Map::Linear(lowest),
        4..7 => Map::Integers(
            (0..codes).map(|_| rng.i32(0..=width) + lowest.clamp(-width, 0)).collect(),
        ),
        _ => Map::Floats((0..codes).map(|_| rng.f32() - 0.5).collect()),
    };
    let (zero, offset) = (small(rng).filter(|_| rng.bool()), rng.bool().then(|| factor(rng)));
    let numerics = Numerics { zero, offset, ..Numerics::new(block, code_bits, map, factor(rng)) };
    let group = if rng.u8(..4) == 0 { 2 * block } else { group(rng) };
    let integer = rng.u8(..4) > 0 && numerics.integer_levels().is_some();
    Signature::new(numerics, if integer { Mode::I8 { group } } else { Mode::F32 }).unwrap()
}

/// A [`random_signature`] with some of what it never has: codebooks or repeats, steps, a gain, a
/// float zero, byte scales and given levels.
pub fn random_rich_signature(code_bits: u32, rng: &mut Rng) -> Signature {
    let plain = random_signature(code_bits, rng);
    let (mut numerics, block) = (plain.numerics().clone(), plain.numerics().block);
    numerics.gain = rng.choice([Gain::One, Gain::Fixed(0.3), Gain::Given]).unwrap();
    if plain.mode() == Mode::F32 && rng.bool() {
        numerics.map = Map::Given;
    }
    if rng.u8(..3) == 0 {
        (numerics.zero, numerics.scale.small) = (None, None);
        numerics.float_zero = Some(Float { format: FloatFormat::F16, ..numerics.scale.float });
    }
    numerics.repeats = rng.u8(..3) == 0;
    let Numerics { zero, float_zero, scale, offset, repeats, .. } = &mut numerics;
    let (mut floats, mut smalls): (Vec<_>, Vec<_>) =
        (float_zero.iter_mut().collect(), zero.iter_mut().collect());
    for Factor { float, small } in [scale].into_iter().chain(offset) {
        floats.push(float);
        smalls.extend(small);
    }
    for float in floats {
        let given = if *repeats { FloatFormat::Given } else { float.format };
        float.format = rng.choice([float.format, FloatFormat::E4m3, given, given]).unwrap();
        float.group = if *repeats { block } else { float.group };
    }
    for small in smalls {
        let steps = [(small.min, small.max, 1), (1, 31, 2), (7, 250, 27), (-9, 9, 3)];
        (small.min, small.max, small.step) = rng.choice(steps).unwrap();
        small.group = if *repeats { block } else { small.group };
    }
    if !numerics.repeats && rng.u8(..4) > 0 {
        numerics.decoding = Decoding::Codebooks(random_codebooks(&numerics, rng));
    }
    Signature::new(numerics, plain.mode()).unwrap()
}

fn random_codebooks(numerics: &Numerics, rng: &mut Rng) -> Vec<Codebook> {
    let dimensions = [4, 4, 8, 8, 12, 16, 32].into_iter();
    let dimensions: Vec<usize> =
        dimensions.filter(|len| numerics.block.is_multiple_of(*len)).collect();
    let (mut codebooks, mut left) = (Vec::new(), numerics.code_bits);
    while left > 0 {
        let (width, dimension) = (rng.u32(1..=left), *rng.choice(&dimensions).unwrap());
        let index_bits = rng.choice([1, 1, 2, 3, 7, 8, 9, 10, 12]).unwrap();
        let mut entries: Vec<u8> =
            (0..dimension << index_bits).map(|_| rng.u32(..1 << width) as u8).collect();
        if rng.u8(..3) == 0 {
            entries.chunks_mut(dimension).for_each(|row| row.fill(row[0]));
        }
        codebooks.push(Codebook { dimension, index_bits, width, entries });
        left -= width;
    }
    codebooks
}

/// `n` rows of `blocks` blocks, with anything that a matrix may give, and columns that are in
/// order, ragged, in padded runs or shuffled.
pub fn random_matrix(numerics: &Numerics, [n, blocks]: [usize; 2], rng: &mut Rng) -> Matrix {
    let places = blocks * numerics.block;
    let order = rng.u8(..5);
    let k = if order < 2 { places } else { places - rng.usize(..numerics.block) };
    let mut columns: Vec<u32> = (0..k as u32).collect();
    let gap = rng.usize(..=k);
    columns.splice(gap..gap, vec![PADDING; places - k]);
    match order {
        3 => columns.rotate_left(rng.usize(..places)),
        _ => rng.shuffle(&mut columns),
    }
    let formats = [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32];
    Matrix {
        columns: (order >= 3).then_some(columns),
        repeat: rng.choice([1, 2, 2, 3, 4, MAX_REPEAT]).unwrap(),
        formats: [(); 3].map(|()| rng.choice(formats).unwrap()),
        gain: 0.5 + rng.f32(),
        levels: (0..1 << numerics.code_bits.min(8)).map(|_| rng.f32() - 0.5).collect(),
        ..Matrix::new([n, k])
    }
}
