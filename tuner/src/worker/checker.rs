//! Compares a candidate with the reference, bit for bit, where kernels tend to go wrong.

use anyhow::{Result, bail};
use nibblesmith::internal::Panels;
use nibblesmith_dsl::reference;

use super::loader::{Loader, Runner};
use super::protocol::CheckSetup;
use super::values;
use crate::candidate::{Code, FailureKind};
use crate::shape::Shape;

pub struct Checker {
    loader: Loader,
    threads: Vec<usize>,
    problems: Vec<Problem>,
}

struct Problem {
    shape: Shape,
    /// Whether to run every count of rows that leaves a part of a tile, too.
    with_remainders: bool,
    weights: Panels,
    x: Vec<f32>,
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
        let shapes = ragged.into_iter().chain(setup.shapes.iter().map(|shape| (*shape, false)));
        let problems = shapes.map(|(shape, remainders)| Problem::new(&loader, shape, remainders));
        Ok(Self { problems: problems.collect::<Result<_>>()?, loader, threads: setup.threads })
    }

    pub fn check(&mut self, variant: &str, code: &Code) -> Result<()> {
        for &threads in &self.threads {
            let mut runner = self.loader.runner(variant, code, threads)?;
            for problem in &self.problems {
                problem.compare(&mut runner, 0, problem.shape.m, threads)?;
                if problem.with_remainders {
                    // A row's result does not depend on its batch, so one reference serves all.
                    for m in 1..=problem.shape.m.min(runner.variant.tile.m + 1) {
                        problem.compare(&mut runner, m.min(problem.shape.m - m), m, threads)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Problem {
    fn new(loader: &Loader, shape: Shape, with_remainders: bool) -> Result<Self> {
        let read = &values::extreme_weights(loader.signature().numerics());
        let x = values::extreme_activations(shape);
        let expected = reference::matmul(loader.signature(), shape.sizes(), &x, read);
        let weights = loader.pack([shape.n, shape.k], read)?;
        Ok(Self { shape, with_remainders, weights, x, expected })
    }

    /// Checks `m` rows from `first` on.
    fn compare(&self, runner: &mut Runner, first: usize, m: usize, threads: usize) -> Result<()> {
        let Shape { n, k, .. } = self.shape;
        // No expected value is NaN, so an output that is not written shows.
        let mut y = vec![f32::NAN; m * n];
        runner.matmul(&self.weights, &self.x[first * k..][..m * k], &mut y)?;
        let expected = &self.expected[first * n..];
        if let Some(at) = y.iter().zip(expected).position(|(a, b)| !reference::same(*a, *b)) {
            bail!(FailureKind::Wrong.because(format!(
                "at {m}x{n}x{k} with threads={threads}, y[{}][{}] is {:e} and not {:e}",
                at / n,
                at % n,
                y[at],
                expected[at]
            )));
        }
        Ok(())
    }
}
