//! Synthetic weights of any numerics.

use fastrand::Rng;
use nibblesmith::internal::Words;
use nibblesmith_dsl::ir::matrix::{MAX_REPEAT, Matrix, PADDING};
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map, Numerics, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout};
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_dsl::ir::transform::{Side, Transform};

/// Writes the record of one block of a matrix into a lane: `(row, block, lane, words)`.
pub type Records = Box<dyn Fn(usize, usize, usize, &mut [Words]) + Sync>;

/// The formats that a matrix may give to its floats.
pub const GIVEN_FORMATS: [FloatFormat; 3] = [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32];

/// A matrix of weights, before it is packed for any back end.
pub struct Weights {
    pub signature: Signature,
    pub matrix: Matrix,
    pub records: Records,
}

impl Weights {
    /// Random blocks, or if `is_extreme`, blocks that are all of the least or the greatest level.
    pub fn seeded(signature: &Signature, matrix: Matrix, is_extreme: bool, seed: u64) -> Self {
        let numerics = signature.numerics().bound_to(&matrix);
        let level =
            |code: u32| if numerics.map == Map::Rows { code as f32 } else { numerics.level(code) };
        let by_level = |a: &u32, b: &u32| level(*a).total_cmp(&level(*b));
        let codes = 0..1 << numerics.code_bits.min(8);
        let extremes = [codes.clone().min_by(by_level).unwrap(), codes.max_by(by_level).unwrap()];
        let has_codes = numerics.decoding.is_stored() && !matches!(numerics.map, Map::Plain(_));
        let layout = RecordLayout::new(&numerics);
        let records: Records = Box::new(move |row, block, lane, words| {
            let mut rng = Rng::with_seed(seed ^ (row << 16 | block) as u64);
            layout.synthesize(words, lane, |max| {
                if is_extreme { max * u32::from(rng.bool()) } else { rng.u32(..=max) }
            });
            if is_extreme && has_codes {
                let extreme = extremes[(row + block) % 2] * 0x0101_0101;
                words[..numerics.block / QUAD].iter_mut().for_each(|quad| quad[lane] = extreme);
            }
        });
        Self::coherent(signature, matrix, records)
    }

    /// A few random blocks in turn. Drawing all of a large matrix would take longer than timing it.
    pub fn repeating(signature: &Signature, matrix: Matrix) -> Self {
        const DISTINCT_BLOCKS: usize = 61;
        let (layout, mut rng) = (RecordLayout::new(signature.numerics()), Rng::with_seed(0));
        let mut blocks = vec![layout.storage(); DISTINCT_BLOCKS];
        for words in &mut blocks {
            (0..PANEL).for_each(|lane| layout.synthesize(words, lane, |max| rng.u32(..=max)));
        }
        let records: Records = Box::new(move |row, block, lane, words| {
            let sources = &blocks[(row / PANEL + block) % DISTINCT_BLOCKS];
            for (word, source) in words.iter_mut().zip(sources) {
                word[lane] = source[row % PANEL];
            }
        });
        Self::coherent(signature, matrix, records).with_finite_levels()
    }

    /// Random rows among rows of the greatest and least codes.
    pub fn mixed(signature: &Signature, matrix: Matrix) -> Self {
        let layout = RecordLayout::new(signature.numerics());
        let records: Records = Box::new(move |row, block, lane, words| {
            let mut rng = Rng::with_seed((row as u64) << 32 | block as u64);
            let constant = rng.u32(..);
            layout.synthesize(words, lane, |max| match row % 7 {
                1 => max,
                2 => 0,
                3 => max * rng.u32(..=1),
                // A table's extremes may be at any code.
                4 => max.checked_add(1).map_or(constant, |codes| constant % codes),
                _ => rng.u32(..=max),
            });
        });
        Self::coherent(signature, matrix, records).with_finite_levels()
    }

    /// Makes the scales of some rows zero, tiny or huge.
    pub fn with_degenerate_scales(self) -> Self {
        let numerics = self.signature.numerics();
        if matches!(numerics.map, Map::Plain(_)) {
            return self;
        }
        let scales = RecordLayout::new(numerics).scale.float;
        let count = numerics.block / scales.group;
        // `f16` has a subnormal, and its greatest. The others have 2^-40 and 2^20.
        let [tiny, huge] = match numerics.scale.float.format {
            FloatFormat::F16 => [0x0003, 0x7bff],
            FloatFormat::Bf16 => [0x2b80, 0x4980],
            FloatFormat::F32 | FloatFormat::Given => [0x2b80_0000, 0x4980_0000],
            FloatFormat::E4m3 => [0x01, 0x7e],
        };
        self.edited(move |row, lane, words| {
            if let Some(&bits) = [0, tiny, huge].get((row + 3) % 11) {
                words[scales.first..][..count].iter_mut().for_each(|word| word[lane] = bits);
            }
        })
    }

    /// Passes each record through `edit(row, lane, words)`.
    pub fn edited(self, edit: impl Fn(usize, usize, &mut [Words]) + Sync + 'static) -> Self {
        let original = self.records;
        let records: Records = Box::new(move |row, block, lane, words| {
            original(row, block, lane, words);
            edit(row, lane, words);
        });
        Self { records, ..self }
    }

    /// All weights, row after row, with the transform unfolded.
    pub fn decoded(&self) -> Vec<f32> {
        let (matrix, numerics) = (&self.matrix, &self.signature.numerics().bound_to(&self.matrix));
        let layout = RecordLayout::new(numerics);
        let (mut words, mut decoded) = (layout.storage(), vec![0.0; numerics.block]);
        let mut weights = vec![0.0; matrix.n * matrix.k];
        for row in 0..matrix.n {
            for first in (0..matrix.places(numerics)).step_by(numerics.block) {
                (self.records)(row, first / numerics.block, 0, &mut words);
                layout.record(&words, 0).decode(&mut decoded);
                for (place, weight) in (first..).zip(&decoded) {
                    if let Some(column) = matrix.column(place) {
                        weights[row * matrix.k + column] = weight * matrix.tensor_scale;
                    }
                }
            }
        }
        matrix.transform.unfold(&mut weights, [matrix.n, matrix.k]);
        weights
    }

    /// Makes independent records those of one matrix: blocks that share values get the same ones, and
    /// so do rows that share the rings of a trellis.
    fn coherent(signature: &Signature, matrix: Matrix, independent: Records) -> Self {
        let (numerics, layout) = (signature.numerics(), RecordLayout::new(signature.numerics()));
        let (first, scales) = (layout.scale.float.first, numerics.block / layout.scale.float.group);
        // So many blocks fill their `shared` words from the first block's `source` words.
        let (blocks, source, shared) = if signature.mode() == Mode::Quantized {
            (usize::MAX, first..first + 1, first..first + scales)
        } else {
            let values = layout.code_words()..layout.states.start;
            (if numerics.repeats { matrix.repeat } else { 1 }, values.clone(), values)
        };
        let levels = layout.levels.clone();
        let records: Records = Box::new(move |row, block, lane, words| {
            let (mut kept, mut table) = (Vec::new(), Vec::new());
            if !levels.is_empty() {
                independent(row, 0, lane, words);
                table.extend(words[levels.clone()].iter().map(|word| word[lane]));
            }
            if blocks > 1 {
                independent(row, block - block % blocks, lane, words);
                kept.extend(words[source.clone()].iter().map(|word| word[lane]));
            }
            independent(row, block, lane, words);
            for (word, kept) in words[shared.clone()].iter_mut().zip(kept.iter().cycle()) {
                word[lane] = *kept;
            }
            words[levels.clone()]
                .iter_mut()
                .zip(table)
                .for_each(|(word, level)| word[lane] = level);
            layout.synthesize_rings(words, lane, row, |[down, across, word]| {
                let tile = (down as u64) << 40 | (block as u64) << 20 | (across as u64) << 12;
                Rng::with_seed(tile | word as u64).u32(..)
            });
        });
        Self { signature: signature.clone(), matrix, records }
    }

    /// A code whose level is not finite would hide the rest of its row, and becomes 0.
    fn with_finite_levels(self) -> Self {
        let Numerics { map: Map::Floats(levels), block, .. } = self.signature.numerics().clone()
        else {
            return self;
        };
        if levels.iter().all(|level| level.is_finite()) {
            return self;
        }
        self.edited(move |_, lane, words| {
            let finite = |code: u8| if levels[usize::from(code)].is_finite() { code } else { 0 };
            for word in &mut words[..block / QUAD] {
                word[lane] = u32::from_le_bytes(word[lane].to_le_bytes().map(finite));
            }
        })
    }
}

/// Weights in order, with all that `numerics` leave to a matrix. `repeat` counts if they repeat.
pub fn ordered_matrix(numerics: &Numerics, shape: [usize; 2], repeat: usize) -> Matrix {
    let mut matrix = Matrix { gain: 0.75, ..Matrix::new(shape) };
    if numerics.repeats {
        (matrix.repeat, matrix.formats) = (repeat, [GIVEN_FORMATS[(repeat + 1) % 3]; 3]);
    }
    if numerics.map == Map::Given {
        let level = |code: u32| (code as f32 * 0.7).sin();
        matrix.levels = (0..1 << numerics.code_bits).map(level).collect();
    }
    matrix
}

/// Places for `k` columns, in any order and among some padding.
pub fn shuffled_columns(k: usize, block: usize, rng: &mut Rng) -> Vec<u32> {
    let mut columns = Vec::from_iter(0..k as u32);
    columns.resize((k + 1).next_multiple_of(block), PADDING);
    rng.shuffle(&mut columns);
    columns
}

/// A transform with these Hadamard blocks, the input's first, and vectors of either sign. The mode
/// `quantized` gets only the output's side.
pub fn random_transform(
    mode: Mode,
    [n, k]: [usize; 2],
    blocks: [usize; 2],
    rng: &mut Rng,
) -> Transform {
    let mut side = |len, block| {
        let factor = |_| (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
        Side { vector: Some((0..len).map(factor).collect()), block }
    };
    let input = if mode == Mode::Quantized { Side::default() } else { side(k, blocks[0]) };
    Transform { order: None, input, output: side(n, blocks[1]) }
}

/// `n` rows of `blocks` blocks, with anything that a matrix may give, and columns that are in
/// order, ragged, padded in the middle or shuffled.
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
    Matrix {
        columns: (order >= 3).then_some(columns),
        repeat: rng.choice([1, 2, 2, 3, 4, MAX_REPEAT]).unwrap(),
        formats: [(); 3].map(|()| rng.choice(GIVEN_FORMATS).unwrap()),
        gain: 0.5 + rng.f32(),
        levels: (0..1 << numerics.code_bits.min(8)).map(|_| rng.f32() - 0.5).collect(),
        ..Matrix::new([n, k])
    }
}
