//! Any scheme's weights as plain numbers, row by row. `read(row, block, lane, words)` writes the
//! record of one block into a lane.

use crate::matrix::Matrix;
use crate::numerics::Numerics;
use crate::record::{Record, RecordLayout, Words};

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
        const RULE: &str = "a convolution of `quantized` activations needs weights that are 8-bit \
                            integers times one scale for each output channel";
        let floats = numerics.offset.is_some() || numerics.float_zero.is_some();
        let Some(table) = numerics.integer_levels().filter(|_| !floats) else {
            return Err(format!("{RULE}, and this scheme's are not; use `f32`"));
        };
        let (mut levels, mut scales) = (vec![0; matrix.n * matrix.k], vec![None; matrix.n]);
        let mut fault = None;
        visit(numerics, matrix, read, |row, first, record| {
            for (i, column) in columns(matrix, first, numerics.block) {
                let (scale, small) = record.scale(i);
                let level = small * (table[record.code(i) as usize] - record.zero(i));
                let usual: f32 = *scales[row].get_or_insert(scale);
                match level.try_into() {
                    Ok(level) if usual.to_bits() == scale.to_bits() => {
                        levels[row * matrix.k + column] = level;
                    }
                    _ if fault.is_some() => {}
                    Ok(_) => fault = Some(format!("{row} has the scales {usual} and {scale}")),
                    Err(_) => fault = Some(format!("{row} has the integer {level}")),
                }
            }
        });
        if let Some(fault) = fault {
            return Err(format!("{RULE}, but channel {fault}; use `f32`"));
        }
        let integers = Self { levels, scales: scales.into_iter().flatten().collect() };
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
