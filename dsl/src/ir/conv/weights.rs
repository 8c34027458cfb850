//! Any scheme's weights as plain numbers, row by row. `read(row, block, lane, words)` writes the
//! record of one block into a lane.

use crate::ir::matrix::Matrix;
use crate::ir::numerics::Numerics;
use crate::ir::record::{Record, RecordLayout, Words};
use crate::ir::signature::{Mode, Signature};

/// The greatest difference between a quantized activation and its zero point.
const ACTIVATION_SPAN: u64 = 255;

/// The weights as floats.
pub fn decode(
    numerics: &Numerics,
    matrix: &Matrix,
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<f32> {
    let (mut weights, mut block) = (vec![0.0; matrix.n * matrix.k], vec![0.0; numerics.block]);
    visit(numerics, matrix, read, |row, first, record| {
        record.decode(&mut block);
        for (i, column) in columns(matrix, first, numerics.block) {
            weights[row * matrix.k + column] = block[i];
        }
    });
    weights
}

/// Weights for quantized activations: each is its level times its row's scale. No sum of
/// products leaves `i32`.
#[derive(Clone, Debug, PartialEq)]
pub struct Integers {
    /// `[n, k]`.
    pub levels: Vec<i8>,
    /// `[n]`.
    pub scales: Vec<f32>,
}

impl Integers {
    /// Reads them, or says why these weights do not have that form.
    pub fn new(
        numerics: &Numerics,
        matrix: &Matrix,
        read: impl Fn(usize, usize, usize, &mut [Words]),
    ) -> Result<Self, String> {
        Signature::new(numerics.clone(), Mode::Quantized)?;
        let table = numerics.integer_levels().unwrap_or_default();
        let (mut levels, mut scales) = (vec![0; matrix.n * matrix.k], vec![None; matrix.n]);
        let mut stray = None;
        visit(numerics, matrix, read, |row, first, record| {
            for i in (0..numerics.block).step_by(numerics.scale.float.group) {
                let scale = record.scale(i).0;
                let usual: f32 = *scales[row].get_or_insert(scale);
                stray =
                    stray.or((usual.to_bits() != scale.to_bits()).then_some((row, usual, scale)));
            }
            for (i, column) in columns(matrix, first, numerics.block) {
                levels[row * matrix.k + column] = table[record.code(i) as usize] as i8;
            }
        });
        if let Some((row, usual, scale)) = stray {
            return Err(format!(
                "output channel {row} has the scales {usual} and {scale}, but `quantized` \
                 activations need one scale for each; use `f32` activations"
            ));
        }
        let integers = Self { levels, scales: scales.into_iter().flatten().collect() };
        if let Some((scale, row)) = integers.scales.iter().zip(0..).find(|it| !it.0.is_finite()) {
            return Err(format!("the scale of output channel {row} is {scale}"));
        }
        match integers.greatest_sum() {
            sum if sum <= i32::MAX as u64 => Ok(integers),
            sum => Err(format!(
                "a sum over these {} weights could reach {sum}, which is more than 32 bits hold",
                matrix.k
            )),
        }
    }

    /// A bound on the magnitude of any sum of a row's products with quantized activations.
    pub fn greatest_sum(&self) -> u64 {
        let magnitude = |row: &[i8]| row.iter().map(|level| u64::from(level.unsigned_abs())).sum();
        let rows = self.levels.chunks((self.levels.len() / self.scales.len().max(1)).max(1));
        ACTIVATION_SPAN * rows.map(magnitude).max().unwrap_or(0_u64)
    }
}

/// Calls `each(row, first place, record)` for every block.
fn visit(
    numerics: &Numerics,
    matrix: &Matrix,
    read: impl Fn(usize, usize, usize, &mut [Words]),
    mut each: impl FnMut(usize, usize, Record),
) {
    let layout = RecordLayout::new(&numerics.bound_to(matrix));
    let mut words = layout.storage();
    for row in 0..matrix.n {
        for block in 0..matrix.places(numerics) / numerics.block {
            read(row, block, 0, &mut words);
            each(row, block * numerics.block, layout.record(&words, 0));
        }
    }
}

/// The positions in a block that hold weights, with their columns.
fn columns(matrix: &Matrix, first: usize, block: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..block).filter_map(move |i| Some((i, matrix.column(first + i)?)))
}
