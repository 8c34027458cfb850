//! A product, and what a device's result must be.

use anyhow::{Result, bail};
use nibblesmith::gpu::{Backend, Element};
use nibblesmith_dsl::gpu::bound::{self, Expected};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map, Numerics};
use nibblesmith_dsl::ir::record::RecordLayout;
use nibblesmith_dsl::ir::signature::Signature;

use super::array::{self, Form};
use crate::problem::shape::Shape;
use crate::target::candidate::FailureKind;
use crate::target::worker::values::{self, Records};

/// Of a large output, the rows and columns that the reference is worked out for.
const SAMPLED: [usize; 2] = [12, 64];

pub struct Product {
    pub x: Vec<f32>,
    rows: Vec<usize>,
    columns: Vec<usize>,
    /// For those rows and columns.
    pub expected: Vec<Expected>,
}

impl Product {
    /// With extreme activations, known in full.
    pub fn extreme(
        signature: &Signature,
        w: &Records,
        shape: Shape,
        input: Element,
        backend: Backend,
    ) -> Self {
        let mut x = array::rounded(values::extreme_activations(shape), input);
        // It must spoil its own row and no other. WGSL promises nothing about NaN.
        if backend == Backend::Cuda && shape.m > 7 {
            x[7 * shape.k + shape.k / 2] = f32::NAN;
        }
        let matrix = values::matrix(signature.numerics(), [shape.n, shape.k], 1);
        Self::new(signature, (&matrix, w), x, [shape.m, shape.n])
    }

    /// With random activations, known in a sample that has the first and last rows and columns.
    pub fn sampled(signature: &Signature, w: &Records, shape: Shape, input: Element) -> Self {
        let matrix = values::matrix(signature.numerics(), [shape.n, shape.k], 1);
        Self::sampled_of(signature, &matrix, w, shape.m, input)
    }

    pub fn sampled_of(
        signature: &Signature,
        matrix: &Matrix,
        w: &Records,
        m: usize,
        input: Element,
    ) -> Self {
        // Small, so that sums stay within `f16`.
        let x = array::random(m * matrix.k, input, 0).iter().map(|x| x / 16.0).collect();
        Self::new(signature, (matrix, w), array::rounded(x, input), SAMPLED)
    }

    fn new(
        signature: &Signature,
        (matrix, w): (&Matrix, &Records),
        x: Vec<f32>,
        most: [usize; 2],
    ) -> Self {
        let shape = Shape { m: x.len() / matrix.k, n: matrix.n, k: matrix.k };
        let (rows, columns) = (sample(shape.m, most[0]), sample(shape.n, most[1]));
        let chosen: Vec<f32> =
            rows.iter().flat_map(|row| &x[row * shape.k..][..shape.k]).copied().collect();
        let matrix = &Matrix { n: columns.len(), ..matrix.clone() };
        let expected = bound::matmul_of(
            signature,
            matrix,
            rows.len(),
            &chosen,
            |column, block, lane, words| w(columns[column], block, lane, words),
        );
        Self { x, rows, columns, expected }
    }

    /// Checks a `y` of the first rows, or of all.
    pub fn compare(&self, form: Form, y: &[u8]) -> Result<()> {
        self.compare_with(form, y, |sum, _| sum)
    }

    /// `finish` turns the sum in a row and a column into the output.
    pub fn compare_with(
        &self,
        form: Form,
        y: &[u8],
        finish: impl Fn(Expected, [usize; 2]) -> Expected,
    ) -> Result<()> {
        form.require_written(y)?;
        let places =
            self.rows.iter().flat_map(|&row| self.columns.iter().map(move |&column| [row, column]));
        let cells = places.zip(&self.expected).filter(|([row, _], _)| *row < form.rows);
        require_admitted(form, y, cells.map(|(place, sum)| (place, finish(*sum, place))))
    }
}

pub fn require_admitted(
    form: Form,
    y: &[u8],
    cells: impl Iterator<Item = ([usize; 2], Expected)>,
) -> Result<()> {
    let cells =
        cells.map(|([row, column], expected)| (row, column, form.value(y, row, column), expected));
    let mut wrong = cells.filter(|(.., got, expected)| !expected.admits(*got, form.element));
    let Some((row, column, got, Expected { value, tolerance })) = wrong.next() else {
        return Ok(());
    };
    bail!(FailureKind::Wrong.because(format!(
        "y[{row}][{column}] is {got:e} and not within {tolerance:.1e} of {:e}; {} more are wrong",
        value as f32,
        wrong.count()
    )))
}

/// [`values::extreme_weights`], with some rows whose scales are zero, tiny or huge.
pub fn degenerate_weights(numerics: &Numerics) -> Records {
    let (extreme, layout) = (values::extreme_weights(numerics), RecordLayout::new(numerics));
    if matches!(numerics.map, Map::Plain(_)) {
        return extreme;
    }
    let (part, count) = (layout.scale.float, numerics.block / layout.scale.float.group);
    // `f16` has a subnormal, and its greatest. The others have 2^-40 and 2^20.
    let [tiny, huge] = match numerics.scale.float.format {
        FloatFormat::F16 => [0x0003, 0x7bff],
        FloatFormat::Bf16 => [0x2b80, 0x4980],
        FloatFormat::F32 | FloatFormat::Given => [0x2b80_0000, 0x4980_0000],
        FloatFormat::E4m3 => [0x01, 0x7e],
    };
    Box::new(move |row, block, lane, words| {
        extreme(row, block, lane, words);
        if let Some(&bits) = [0, tiny, huge].get((row + 3) % 11) {
            words[part.first..][..count].iter_mut().for_each(|word| word[lane] = bits);
        }
    })
}

/// All of `0..len`, or its two ends and others up to `most`.
fn sample(len: usize, most: usize) -> Vec<usize> {
    if len <= most {
        return (0..len).collect();
    }
    let mut random = fastrand::Rng::with_seed(0);
    [0, len - 1].into_iter().chain((2..most).map(|_| random.usize(..len))).collect()
}
