//! Compares a candidate with the reference, bit for bit, where kernels tend to go wrong.

use anyhow::{Result, bail};
use nibblesmith_dsl::ir::conv::{self, Integers};
use nibblesmith_dsl::ir::reference;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::loader::{Loader, Runner};
use super::packed::{Input, Packed};
use super::protocol::CheckSetup;
use super::values;
use crate::problem::convolution::Convolution;
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::target::candidate::{Code, FailureKind};

pub struct Checker {
    loader: Loader,
    threads: Vec<usize>,
    problems: Vec<Problem>,
}

struct Problem {
    size: Size,
    /// Whether to run every count of rows that leaves a part of a tile, too.
    with_remainders: bool,
    weights: Packed,
    x: Input,
    expected: Vec<f32>,
}

impl Checker {
    pub fn new(setup: CheckSetup) -> Result<Self> {
        let loader = Loader::new(&setup.signature)?;
        let block = loader.signature().numerics().block;
        // Primes, so that every tile is both filled and left with a remainder.
        let ragged = [
            (Shape { m: 29, n: 83, k: 3 * block }, true),
            (Shape { m: 13, n: 1, k: block }, true),
            (Shape { m: 13, n: 67, k: (setup.deepest / block + 1) * block }, false),
        ];
        let ragged = ragged.map(|(shape, remainders)| (Size::Matmul(shape), remainders));
        let sizes = ragged.into_iter().chain(setup.sizes.iter().map(|size| (*size, false)));
        // Groups of 2, 3, 4 and more blocks, where the matrix chooses.
        let problems = sizes.zip((2..8).cycle()).map(|((size, remainders), repeat)| {
            Problem::new(loader.signature(), size, remainders, repeat)
        });
        Ok(Self { problems: problems.collect::<Result<_>>()?, loader, threads: setup.threads })
    }

    pub fn check(&mut self, variant: &str, code: &Code) -> Result<()> {
        for &threads in &self.threads {
            let mut runner = self.loader.runner(variant, code, threads)?;
            for problem in &self.problems {
                problem.check(&mut runner, threads)?;
            }
        }
        Ok(())
    }
}

impl Problem {
    fn new(
        signature: &Signature,
        size: Size,
        with_remainders: bool,
        repeat: usize,
    ) -> Result<Self> {
        let (numerics, shape @ Shape { m, n, k }) = (signature.numerics(), size.shape());
        let mut matrix = values::matrix(numerics, [n, k], repeat);
        if numerics.repeats && with_remainders && n > 1 {
            // As a tensor scheme has them under act-order, or with groups that are not whole blocks.
            matrix.columns = Some(values::shuffled_columns(k, numerics.block));
        }
        let read = &values::coherent(signature, &matrix, values::extreme_weights(numerics));
        let inputs = size.conv().map_or(shape, |Convolution(geometry)| {
            let k = geometry.filter.inputs();
            Shape { m: geometry.input_len() / k, n, k }
        });
        let mut x = values::extreme_activations(inputs);
        if signature.mode() == Mode::Quantized {
            // They are cut to integers, which would leave nothing of the random ones.
            x.iter_mut().for_each(|x| *x *= 256.0);
        }
        let x = Input::new(signature.mode(), x);
        let weights = Packed::new(signature, size.conv(), matrix.clone(), read)?;
        let expected = match (size.conv(), &x.codes) {
            (None, _) => reference::matmul_of(signature, &matrix, m, &x.floats, read),
            (Some(Convolution(geometry)), None) => conv::reference::floats(
                &geometry,
                &x.floats,
                &conv::decode(numerics, &matrix, read),
            ),
            (Some(Convolution(geometry)), Some(codes)) => {
                let codes = Vec::from_iter(codes.iter().copied().map(i32::from));
                let integers =
                    Integers::new(numerics, &matrix, read).map_err(anyhow::Error::msg)?;
                conv::reference::integers(&geometry, &codes, 1.0, &integers)
            }
        };
        Ok(Self { size, with_remainders, weights, x, expected })
    }

    fn check(&self, runner: &mut Runner, threads: usize) -> Result<()> {
        // No expected value is NaN, so an output that is not written shows.
        let mut y = vec![f32::NAN; self.expected.len()];
        runner.run(&self.weights, &self.x, &mut y)?;
        compare(self.size, threads, &y, &self.expected)?;
        let (Packed::Matmul(panels), true) = (&self.weights, self.with_remainders) else {
            return Ok(());
        };
        // A row's result does not depend on its batch, so one reference serves all.
        let Shape { m: all, n, k } = self.size.shape();
        for m in 1..=all.min(runner.variant.tile.m + 1) {
            let (first, mut y) = (m.min(all - m), vec![f32::NAN; m * n]);
            runner.matmul(panels, &self.x.floats[first * k..][..m * k], &mut y)?;
            compare(Size::Matmul(Shape { m, n, k }), threads, &y, &self.expected[first * n..])?;
        }
        Ok(())
    }
}

fn compare(size: Size, threads: usize, y: &[f32], expected: &[f32]) -> Result<()> {
    let Some(at) = y.iter().zip(expected).position(|(a, b)| !reference::same(*a, *b)) else {
        return Ok(());
    };
    let place = match size {
        Size::Matmul(Shape { n, .. }) => format!("y[{}][{}]", at / n, at % n),
        Size::Conv(_) => format!("y[{at}]"),
    };
    let (found, expected) = (y[at], expected[at]);
    bail!(FailureKind::Wrong.because(format!(
        "at {size} with threads={threads}, {place} is {found:e} and not {expected:e}"
    )))
}
