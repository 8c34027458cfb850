//! Seeded numerics, weights and activations.
#![allow(dead_code, reason = "each test uses a part")]

use std::fmt;

use fastrand::Rng;
use nibblesmith::internal::Words;
use nibblesmith_dsl::numerics::{Factor, Float, FloatFormat, Map, Numerics, Small};
use nibblesmith_dsl::record::RecordLayout;
use nibblesmith_dsl::signature::{Mode, Signature};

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
    pub x: Vec<f32>,
    layout: RecordLayout,
    fill: Fill,
    /// The codes of the least and the greatest level.
    extremes: [u32; 2],
    seed: u64,
}

impl Inputs {
    pub fn new(signature: &Signature, [m, n, k]: [usize; 3], fill: Fill, rng: &mut Rng) -> Self {
        let (numerics, seed) = (signature.numerics(), rng.u64(..));
        let by_level = |a: &u32, b: &u32| numerics.level(*a).total_cmp(&numerics.level(*b));
        let codes = 0..1 << numerics.code_bits;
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
        let x: Vec<f32> = (0..m * k).map(|at| activation(at / k, at % k)).collect();
        let (signature, layout) = (signature.clone(), RecordLayout::new(numerics));
        Self { signature, shape: [m, n, k], x, layout, fill, extremes, seed }
    }

    /// Writes the record of one block of the weights into a lane.
    pub fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        let mut rng = Rng::with_seed(self.seed ^ (row << 16 | block) as u64);
        if self.fill != Fill::Extreme {
            return self.layout.synthesize(words, lane, |max| rng.u32(..=max));
        }
        self.layout.synthesize(words, lane, |max| if rng.bool() { max } else { 0 });
        let quads = &mut words[..self.signature.numerics().block / 4];
        quads
            .iter_mut()
            .for_each(|quad| quad[lane] = self.extremes[(row + block) % 2] * 0x0101_0101);
    }

    /// All weights, decoded.
    pub fn weights(&self) -> Vec<f32> {
        let (block, [_, n, k]) = (self.signature.numerics().block, self.shape);
        let (mut words, mut weights) = (self.layout.storage(), vec![0.0; n * k]);
        for (index, weights) in weights.chunks_exact_mut(block).enumerate() {
            self.read(index * block / k, index % (k / block), 0, &mut words);
            self.layout.record(&words, 0).decode(weights);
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
